"""What host and kernel agree on: the arguments of a launch, and the sizes of the buffers that they point to.

An address of zero stands for a tensor of zeros, or for something that is not wanted. The rows of sequences and of the
weight matrices must be aligned as `alignment` says.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from .forward import Variant, forward

# The host may give any of these in a form that is only worked out at the launch.
Size = Annotated[Any, "int32"]  # T * B and every row length fit 32 bits; offsets are always formed in 64
Address = Annotated[Any, "int64"]
Stride = Annotated[Any, "int64"]
Real = Annotated[Any, "real"]

SIZES = {"int16": 2, "float16": 2, "bfloat16": 2, "int32": 4, "float32": 4, "float64": 8}
HALVES = {"float16": "f16", "bfloat16": "bf16"}  # with PTX's names for them
SUMMED, SUM_THREADS = 16, 256  # how many sums one launch of the summation makes, and the size of its blocks


class Sequence(NamedTuple):
    """A (T, B, n) tensor whose rows are dense."""

    address: Address = 0
    step: Stride = 0
    row: Stride = 0


class Arguments(NamedTuple):
    """Those of every kernel of a layer. `places` says what the tensors mean in each pass."""

    sequences: tuple[Sequence, ...]
    outputs: tuple[Sequence, ...]  # (T, B, D*H). Forward they are dense
    entering: tuple[Address, ...]  # (D, B, H) for each state
    leaving: tuple[Address, ...]
    first_parameters: tuple[Address, ...]  # of each direction
    second_parameters: tuple[Address, ...]

    steps: Size = 0
    batch: Size = 0
    hidden: Size = 0
    projection: Size = 0
    directions: Size = 0
    first: Size = 0  # `records` covers `span` steps, which begin `first` steps into each direction's run
    span: Size = 0
    records: Address = 0  # (D, span, B, `record_pitch`)
    gradients: Address = 0  # (D, T, B, pitch of the planes)
    totals: Address = 0  # (rows, D, planes, H) in the computed type, to be summed over the first axis

    flags: Address = 0  # (D, T, B) uint8
    mask: Address = 0  # (D, B, H)
    seeds: Address = 0  # (D, B, H) int32 for each state, `seed_stride` apart
    seed_stride: Stride = 0
    threshold: Size = 0  # zoneout keeps a value whose draw is below this
    zoneout: Real = 0.0

    tiles: Size = 1  # persistent tiers: how many tiles of 8 rows each group takes in turn
    mail: Address = 0  # grid tier: (groups, tiles, 2, Geometry.mail_bytes)
    signals: Address = 0  # (groups, SIGNAL_BYTES) of zeros

    step: Size = 0  # step tier: which of the `span` steps this launch takes
    scratch: Address = 0  # (D, B, pitch of the planes)
    carry: Address = 0  # (planes, D, B, H) in the computed type

    @classmethod
    def blank(cls, variant: Variant) -> "Arguments":
        cell = variant.cell
        states, parameters = (0,) * cell.states, (0,) * len(cell.parameters)
        return cls((Sequence(),) * cell.sequences, (Sequence(),) * variant.outputs, states, states, *[parameters] * 2)


class Sums(NamedTuple):
    """The arguments of the kernel that adds up the rows of `Arguments.totals`."""

    sources: tuple[Address, ...] = (0,) * SUMMED  # a plane's first row
    targets: tuple[Address, ...] = (0,) * SUMMED
    rows: Size = 0
    hidden: Size = 0
    pitch: Stride = 0


def flat(arguments: tuple[Any, ...]) -> Iterator[Any]:
    """The values, in the order in which a kernel takes them."""
    for item in arguments:
        yield from flat(item) if isinstance(item, tuple) else (item,)


def computed(dtype: str) -> str:
    """The type of the sums and the state in a layer of `dtype`."""
    return "float32" if dtype in HALVES else dtype


def alignment(length: int, dtype: str) -> int:
    """The bytes in the kernels' widest access to rows of `length` values."""
    return math.gcd(length * SIZES[dtype], 16)


def pitch(values: int) -> int:
    """The length of a row of `values`, rounded up so that rows start on a memory sector, as cuBLAS likes them."""
    return (values + 15) & -16


def statistics(variant: Variant) -> int:
    """How many values follow a record's planes: the reciprocal deviation of each norm."""
    return len(forward(variant).normalised) * variant.training


def record_pitch(variant: Variant, hidden: int) -> int:
    return pitch(forward(variant).records * hidden + statistics(variant))
