"""Products on weights in torch's own layout, for so few rows that packing would cost more. Sizes are one head's."""

from ..codegen.frame import Share
from ..codegen.tiles import dot_tile
from ..codegen.vector import Rows, element, lanes_of, shifted, zero_of
from . import blocks


def multiply(
    share: Share, source: Rows, weight: Rows, bias: Rows, out: Rows, units: int, gates: int, depth: int, heads: int
) -> None:
    """out = source @ weight.T + bias."""
    lanes = lanes_of(out)
    for head in range(heads):
        origin, first, last = blocks(share, units, lanes, head, heads)
        for gate in range(gates):
            for block in range(first, last):
                unit, column = (block - origin) * lanes, (block * gates + gate) * lanes
                row = (gate * heads + head) * units + unit
                start = bias[0, row, units - unit] if bias else zero_of(out)
                for r in range(share.rows):
                    sums = dot_tile(shifted(source, r, head * depth), shifted(weight, row, 0), units - unit, depth)
                    out[r, column] = sums + start


def pull(
    share: Share, gradient: Rows, weight: Rows, start: Rows, out: Rows, units: int, gates: int, depth: int, heads: int
) -> None:
    """out = start + gradient @ weight."""
    lanes = lanes_of(out)
    for head in range(heads):
        origin, first, last = blocks(share, depth, lanes, head, heads)
        own = shifted(gradient, 0, head * ((units + lanes - 1) // lanes) * gates * lanes)
        for r in range(share.rows):
            for column in range(first * lanes, last * lanes, lanes):
                out[r, column] = start[r, column] if start else zero_of(out)
            for gate in range(gates):
                for unit in range(0, units, lanes):
                    rows, at = shifted(weight, (gate * heads + head) * units + unit, 0), unit * gates + gate * lanes
                    for block in range(first, last):
                        sums, column = zero_of(out), (block - origin) * lanes
                        for lane in range(min(lanes, units - unit)):
                            sums += element(own, r, at + lane) * rows[lane, column, depth - column]
                        out[r, block * lanes] += sums


def outer(
    share: Share, source: Rows, gradient: Rows, weight: Rows, units: int, gates: int, depth: int, heads: int
) -> None:
    """weight = gradient.T @ source: the whole of a weight's gradient."""
    lanes = lanes_of(weight)
    for head in range(heads if weight else 0):
        origin, first, last = blocks(share, units, lanes, head, heads)
        own = shifted(source, 0, head * depth)
        for gate in range(gates):
            for unit in range((first - origin) * lanes, min((last - origin) * lanes, units)):
                row = (gate * heads + head) * units + unit
                at = ((origin + unit // lanes) * gates + gate) * lanes + unit % lanes
                factor = element(gradient, 0, at) if share.rows else zero_of(weight)
                for column in range(0, depth, lanes):
                    weight[row, column, depth - column] = factor * own[0, column] if share.rows else factor
                for r in range(1, share.rows):
                    factor = element(gradient, r, at)
                    for column in range(0, depth, lanes):
                        weight[row, column, depth - column] += factor * own[r, column]
