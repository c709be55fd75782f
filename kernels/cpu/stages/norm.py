"""Layer norm over a row of gates. Sums along a row need all of it, so here a team splits the rows."""

from ...cells import NORM_EPSILON
from ..codegen.vector import Rows, Vector, head, inline, lanes_of, sqrt, total, zero_of
from ..runtime.records import Share
from . import blocks, portion


@inline
def _moments(source: Rows, r: int, width: int, edge: int, count: int, size: float) -> tuple[Vector, Vector]:
    """A row's mean, and the reciprocal of its deviation. From `edge` on, only `count` lanes of a vector are used."""
    lanes = lanes_of(source)
    mean = variance = zero_of(source)
    for column in range(0, edge, lanes):
        mean += source[r, column]
    for column in range(edge, width, lanes):
        mean += head(source[r, column], count)
    mean = total(mean) / size
    for column in range(0, edge, lanes):
        centred = source[r, column] - mean
        variance += centred * centred
    for column in range(edge, width, lanes):
        centred = head(source[r, column] - mean, count)
        variance += centred * centred
    return mean, 1.0 / sqrt(total(variance) / size + NORM_EPSILON)


def normalise(
    share: Share, source: Rows, gain: Rows, bias: Rows, out: Rows, normal: Rows, scale: Rows, units: int, gates: int
) -> None:
    """out = normal * gain + bias, where `normal` is the source less its mean, times `scale`. Works in place."""
    lanes = lanes_of(out)
    width, size = (units + lanes - 1) // lanes * lanes * gates, float(units * gates)
    edge, count = units // lanes * lanes * gates, units % lanes  # the padded block, and the lanes it uses
    first, last = portion(share, share.rows)
    if first == last:
        return
    upcoming = _moments(source, first, width, edge, count, size)
    for r in range(first, last):
        mean, factor = upcoming
        if r + 1 < last:  # the moments are one long chain of dependencies, which this row's stores can hide
            upcoming = _moments(source, r + 1, width, edge, count, size)
        if scale:
            scale[r, 0] = factor
        for column in range(0, width, lanes):
            value = (source[r, column] - mean) * factor
            if normal:
                normal[r, column] = value if column < edge else head(value, count)
            out[r, column] = value * gain[0, column] + bias[0, column] if bias else value * gain[0, column]


def normalise_backward(
    share: Share, d_out: Rows, gain: Rows, normal: Rows, scale: Rows, d_source: Rows, units: int, gates: int
) -> None:
    """The gradient of the source of `normalise`. Expects and leaves zeros in the padding. Works in place."""
    lanes, zero = lanes_of(d_out), zero_of(d_out)
    width, size = (units + lanes - 1) // lanes * lanes * gates, float(units * gates)
    edge, count = units // lanes * lanes * gates, units % lanes
    for r in range(*portion(share, share.rows)):
        mean, along = zero, zero
        for column in range(0, width, lanes):
            # Stored, not multiplied again: fused into the subtraction below, it would no longer cancel its own mean.
            value = d_source[r, column] = d_out[r, column] * gain[0, column]
            mean += value
            along += value * normal[r, column]
        mean, along, factor = total(mean) / size, total(along) / size, scale[r, 0]
        for column in range(0, width, lanes):
            value = (d_source[r, column] - mean - normal[r, column] * along) * factor
            d_source[r, column] = value if column < edge else head(value, count)


def accumulate_norm(
    share: Share, d_out: Rows, normal: Rows, d_gain: Rows, d_bias: Rows, units: int, gates: int
) -> None:
    """Adds one step's gradients of the gain and the bias."""
    lanes = lanes_of(d_out)
    first, last = blocks(share, units, lanes)
    for column in range(first * gates * lanes, last * gates * lanes, lanes):
        gain = bias = zero_of(d_out)
        for r in range(share.rows):
            gain += d_out[r, column] * normal[r, column]
            bias += d_out[r, column]
        d_gain[0, column] += gain
        d_bias[0, column] += bias
