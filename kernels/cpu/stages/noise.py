"""Dropout masks. Torch's generator is serial, and slower per weight than a layer's product."""

from typing import Any

from llvmlite import ir

from ... import noise
from ..codegen.frame import Share
from ..codegen.vector import I32, Emitter, Rows, VectorType, at_most, lanes_of, primitive
from . import portion


@primitive(VectorType)
def _draws(e: Emitter, like: Any, seed: Any, first: Any) -> Any:
    seeds, start = (e.splat(e.trunc(value, I32)) for value in (seed, first))
    steps = e.add(start, ir.VectorType(I32, e.lanes)(list(range(e.lanes))))
    return e.sitofp(noise.emit_draw(e.builder, seeds, steps), e.type)


def fill(share: Share, out: Rows, count: int, seed: int, threshold: float, scale: float) -> None:
    """Element i becomes zero if the seed's number at step i is below `threshold`, and otherwise `scale`."""
    begin, end = portion(count, share.group, share.groups)
    for column in range(begin, end, lanes_of(out)):
        out[0, column, end - column] = at_most(threshold, _draws(out, seed, column), scale, 0.0)
