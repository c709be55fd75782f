"""What layer norm sums along a row of gates; the rest of it is pointwise. Here a team splits the rows."""

from ...problem import SKIP
from ..codegen.frame import Share
from ..codegen.scalar import read_byte
from ..codegen.vector import Rows, Vector, element, head, inline, lanes_of, set_element, sqrt, total, zero_of
from . import portion


@inline
def _sum(source: Rows, r: int, units: int, gates: int, centre: Vector, square: bool) -> Vector:
    """Of a row less `centre`, or of the squares of that, in every lane. Four sums hide an addition's latency."""
    lanes = lanes_of(source)
    edge, count = units // lanes * lanes * gates, units % lanes  # the padded block, and the lanes it uses
    a = b = c = d = zero_of(source)
    column = 0
    while column + 4 * lanes <= edge:
        p, q = source[r, column] - centre, source[r, column + lanes] - centre
        u, v = source[r, column + 2 * lanes] - centre, source[r, column + 3 * lanes] - centre
        a, b, c, d = (a + p * p, b + q * q, c + u * u, d + v * v) if square else (a + p, b + q, c + u, d + v)
        column += 4 * lanes
    while column < (edge + gates * lanes if count else edge):
        p = source[r, column] - centre if column < edge else head(source[r, column, count] - centre, count)
        a, b = b, a + p * p if square else a + p
        column += lanes
    return total((a + b) + (c + d))


def moments(share: Share, source: Rows, out: Rows, units: int, gates: int, epsilon: float) -> None:
    """Each row of `out` gets two numbers: the mean of the source's row, and the reciprocal of its deviation."""
    size = float(units * gates)
    first, last = portion(share.rows, share.member, share.team)
    # In two sweeps, so that the next row's sum need not wait for this one's long chain of dependencies.
    for r in range(first, last):
        set_element(out, r, 0, _sum(source, r, units, gates, zero_of(source), False) / size)
    for r in range(first, last):
        set_element(out, r, 1, 1.0 / sqrt(_sum(source, r, units, gates, element(out, r, 0), True) / size + epsilon))


def backward(share: Share, gradient: Rows, normal: Rows, moments: Rows, units: int, gates: int, flags: Rows) -> None:
    """Turns the gradient of the normalised rows into that of their source. Expects and leaves zeros in the padding."""
    lanes, zero = lanes_of(gradient), zero_of(gradient)
    width, size = (units + lanes - 1) // lanes * lanes * gates, float(units * gates)
    edge, count = units // lanes * lanes * gates, units % lanes
    for r in range(*portion(share.rows, share.member, share.team)):
        if flags and read_byte(flags.address + r * flags.stride) & SKIP:
            continue
        mean = along = other_mean = other_along = zero
        for column in range(0, width, lanes):
            value = gradient[r, column]
            mean, other_mean = other_mean, mean + value
            along, other_along = other_along, along + value * normal[r, column]
        mean, along, scale = total(mean + other_mean) / size, total(along + other_along) / size, element(moments, r, 1)
        for column in range(0, edge, lanes):
            gradient[r, column] = (gradient[r, column] - mean - normal[r, column] * along) * scale
        for column in range(edge, width, lanes):
            gradient[r, column] = head((gradient[r, column] - mean - normal[r, column] * along) * scale, count)
