"""Random numbers for dropout masks and zoneout. Torch's generator is serial, and slower than a layer's products."""

from typing import Any

import numpy as np
from llvmlite import ir

from ... import noise
from ..codegen.vector import I32, I64, Emitter, Rows, Vector, VectorType, at_most, inline, lanes_of, primitive


@primitive(VectorType)
def _draws(e: Emitter, like: Any, seed: Any, first: Any) -> Any:
    seeds, start = (e.splat(e.trunc(value, I32)) for value in (seed, first))
    steps = e.add(start, ir.VectorType(I32, e.lanes)(list(range(e.lanes))))
    return e.sitofp(noise.emit_draw(e.builder, seeds, steps), e.type)


def fill(begin: int, end: int, out: Rows, seed: int, threshold: float, scale: float) -> None:
    """Element i becomes zero if the seed's number at step i is below `threshold`, and otherwise `scale`."""
    for column in range(begin, end, lanes_of(out)):
        out[0, column, end - column] = at_most(threshold, _draws(out, seed, column), scale, 0.0)


@primitive(VectorType)
def draw(e: Emitter, seeds: Any, r: Any, column: Any, count: Any, t: Any) -> Any:
    """Zoneout's numbers for a vector of units, from their int32 seeds."""
    integers, mask = ir.VectorType(I32, e.lanes), e.first_lanes(count)
    pointer = e.gep(e.pointer(seeds, r, I64(0)), [e.mul(column, I64(4))])
    return e.sitofp(noise.emit_draw(e.builder, e.read(pointer, mask, integers), e.splat(e.trunc(t, I32))), e.type)


@inline
def zone(seeds: Rows, zoneout: float, r: int, column: int, count: int, t: int, kept: Vector, new: Vector) -> Vector:
    """`kept` for the units that zoneout holds and `new` for the others; without seeds, the expectation."""
    if seeds:
        return at_most(np.rint(zoneout * 2**noise.BITS), draw(seeds, r, column, count, t), new, kept)
    return kept * zoneout + new * (1.0 - zoneout) if zoneout else new
