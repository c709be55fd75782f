"""The words that follow a `Launch`: strides, zoneout's probability, then addresses, with zero for what is absent.

The addresses are those of the tape, the steering tensors, the outputs, the inputs and each direction's parameters. A
backward pass has the outputs' gradients in the outputs' place, and appends the gradients of the inputs and parameters.
"""

import functools
import struct

from . import records
from .records import View

STRIDE_WORDS = 15  # direction, step and row, for each of x, y, cells, dx and the flags
ZONEOUT = View(records.OPERAND, 0, slot=STRIDE_WORDS)
TAPE, _FLAGS, STARTS, FEED_SCALE, H_SEEDS, C_SEEDS = range(STRIDE_WORDS + 1, STRIDE_WORDS + 7)
_Y, LAST_H, LAST_C, _CELLS, _X, FIRST_H, FIRST_C, PARAMETERS = range(C_SEEDS + 1, C_SEEDS + 9)
WEIGHT_IH, WEIGHT_HH, BIAS_IH, BIAS_HH, GAIN_IH, GAIN_HH, GAIN_C, BIAS_C, WEIGHT_HR = range(
    PARAMETERS, PARAMETERS + records.PARAMETERS
)
X, Y, CELLS, _DX = (View(records.SEQUENCE, 0, 3 * index, slot) for index, slot in enumerate((_X, _Y, _CELLS, _X)))
FLAGS = View(records.PADDED, 0, 12, _FLAGS)


def gradient(view: View, directions: int) -> View:
    """Where a backward pass puts the gradient of an input or a parameter."""
    view = _DX if view == X else view
    return view._replace(slot=view.slot + PARAMETERS - _X + directions * records.PARAMETERS)


@functools.cache
def launch_format(addresses: int) -> struct.Struct:
    return struct.Struct(f"{len(records.Launch._fields)}q{8 * STRIDE_WORDS}sd{addresses}q")
