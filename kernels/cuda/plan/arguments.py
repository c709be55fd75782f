"""What host and kernel agree on: the arguments of a launch, and the layout of the buffers that they point to.

Every kernel takes `(Arguments, Parameters, Parameters)`, the last two for the first and the second direction.
An address of zero stands for a tensor of zeros, or an option that is off. The rows of x, y, cells and the weight
matrices must be aligned as `alignment` says.
"""

import math
import struct
from typing import Annotated, NamedTuple, get_type_hints

from ...problem import Cell

Size = Annotated[int, "i"]  # T * B and every row length fit 32 bits; offsets are always formed in 64
Stride = Annotated[int, "q"]
Address = Annotated[int, "q"]
Real = Annotated[float, "real"]

SIZES = {"int16": 2, "float16": 2, "bfloat16": 2, "int32": 4, "float32": 4, "float64": 8}
HALVES = {"float16": "f16", "bfloat16": "bf16"}  # with PTX's names for them
SLOT = 8  # bytes that each value takes in the host's argument buffer
STATISTICS = 3  # a row's reciprocal deviations, kept after its scratch planes: input, recurrent and mixed


class Arguments(NamedTuple):
    """A backward kernel finds gradients in the y, cells and state fields. It reads y, cells and *_in."""

    steps: Size
    batch: Size
    hidden: Size
    directions: Size
    first: Size  # `records` covers `span` steps, which begin `first` steps into each direction's run
    span: Size
    records: Address  # (D, span, B, pitch of Planes.records)
    y: Address  # (T, B, D*H)
    cells: Address  # (T, B, D*H)
    h_in: Address  # (D, B, H), like the next three
    c_in: Address
    h_out: Address
    c_out: Address

    flags: Address  # (D, T, B) uint8
    feed_scale: Address  # (D, B, H)
    seeds: Address  # (2, D, B, H) int32
    threshold: Size  # zoneout keeps a value whose draw is below this
    zoneout: Real

    tiles: Size = 1  # persistent tiers: how many tiles of 8 rows each group takes in turn
    x: Address = 0  # (T, B, I), for a kernel that makes the input product
    x_step: Stride = 0
    x_row: Stride = 0
    mail: Address = 0  # grid tier: (groups * D, tiles, 2, Geometry.mail_bytes)
    signals: Address = 0  # (groups * D, SIGNAL_BYTES) of zeros

    gradients: Address = 0  # (D, T, B, pitch of Planes.gradients)
    bias_sums: Address = 0  # (rows of all groups, D, 2, G*H), to be summed over the first axis
    y_step: Stride = 0  # the gradient of y may be transposed or broadcast along T and B
    y_row: Stride = 0

    step: Size = 0  # step tier: which of the `span` steps this launch takes
    scratch: Address = 0  # (D, span if Planes.keeps_scratch else 1, B, pitch of Planes.scratch)
    feed: Address = 0  # (D, B, H): forward, h times feed_scale; backward, the recurrent product
    d_inner: Address = 0  # (D, B, H)
    carry: Address = 0  # (2, D, B, H) float32: a 16-bit layer's state between launches, unrounded


class Parameters(NamedTuple):
    """One direction's contiguous parameters."""

    weight_ih: Address = 0
    weight_hh: Address = 0
    bias_ih: Address = 0
    bias_hh: Address = 0
    gain_ih: Address = 0
    gain_hh: Address = 0
    gain_c: Address = 0
    bias_c: Address = 0


def computed(dtype: str) -> str:
    """The type of the sums and the state in a layer of `dtype`."""
    return "float32" if dtype in HALVES else dtype


def alignment(length: int, dtype: str) -> int:
    """The bytes in the kernels' widest access to rows of `length` values."""
    return math.gcd(length * SIZES[dtype], 16)


def codes(group: type, dtype: str) -> list[str]:
    """The `struct` code of each field of `group`."""
    real = "d" if dtype == "float64" else "f"
    found = (hint.__metadata__[0] for hint in get_type_hints(group, include_extras=True).values())
    return [real if code == "real" else code for code in found]


def packer(dtype: str) -> struct.Struct:
    """Lays a launch's values out one to a slot."""
    fields = codes(Arguments, dtype) + 2 * codes(Parameters, dtype)
    return struct.Struct("=" + "".join(f"{code}{SLOT - struct.calcsize(code)}x" for code in fields))


class Planes(NamedTuple):
    """Where things lie in the three buffers that hold a row per direction, step and sequence, in planes of H values.

    A record starts as the G planes of the input product. In training the forward step writes what it saves over
    them, so the whole sequence costs one buffer.
    """

    saved: int
    h: int  # the state that entered the step, after any reset
    c: int
    records: int  # how many planes there are

    inner: int  # scratch starts with the G planes of the recurrent product
    mixed: int
    scratch: int
    keeps_scratch: bool  # whether the backward pass reads it

    d_recurrent: int  # the gradients of the pre-activations start with the G planes of the input's
    d_mixed: int
    d_input_product: int  # these two differ from the above only under layer norm
    d_recurrent_product: int
    gradients: int


def planes(cell: Cell, training: bool) -> Planes:
    gates = cell.gates
    saved = gates if cell.layer_norm else 0  # the norm's gradient needs the normalised input product
    h = saved + cell.saved
    d_recurrent = 0 if cell.shared_gradient else gates
    end = d_recurrent + gates
    return Planes(
        saved=saved,
        h=h,
        c=h + 1,
        records=h + 1 + cell.has_c if training else gates,
        inner=gates,
        mixed=gates if cell.has_c else gates - 1,
        scratch=gates + cell.two_phase,
        keeps_scratch=training and (cell.layer_norm or cell.two_phase),
        d_recurrent=d_recurrent,
        d_mixed=end + 2 * gates if cell.has_c else end - 1,
        d_input_product=end if cell.layer_norm else 0,
        d_recurrent_product=end + gates if cell.layer_norm else d_recurrent,
        gradients=end + 2 * gates + cell.has_c if cell.layer_norm else end,
    )


def pitch(values: int) -> int:
    """The length of a row of `values`, rounded up so that rows start on a memory sector, as cuBLAS likes them."""
    return (values + 15) & -16
