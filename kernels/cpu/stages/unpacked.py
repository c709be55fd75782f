"""Products on weights in torch's own (gates * units, depth) layout, for so few rows that packing would cost more."""

from ..codegen.tiles import dot_tile
from ..codegen.vector import Rows, element, lanes_of, shifted, zero_of
from ..runtime.records import Share
from . import blocks


def multiply(
    share: Share, source: Rows, weight: Rows, start: Rows, out: Rows, units: int, gates: int, depth: int
) -> None:
    """out = start + source @ weight.T."""
    lanes = lanes_of(out)
    first, last = blocks(share, units, lanes)
    for gate in range(gates):
        for block in range(first, last):
            tile, column = shifted(weight, gate * units + block * lanes, 0), (block * gates + gate) * lanes
            for r in range(share.rows):
                sums = dot_tile(shifted(source, r, 0), tile, units - block * lanes, depth)
                out[r, column] = sums + start[r, column] if start else sums


def pull(
    share: Share, gradient: Rows, weight: Rows, start: Rows, out: Rows, units: int, gates: int, depth: int
) -> None:
    """out = start + gradient @ weight."""
    lanes = lanes_of(out)
    first, last = blocks(share, depth, lanes)
    for r in range(share.rows):
        for column in range(first * lanes, last * lanes, lanes):
            out[r, column] = start[r, column] if start else zero_of(out)
        for gate in range(gates):
            for unit in range(0, units, lanes):
                rows, at = shifted(weight, gate * units + unit, 0), unit * gates + gate * lanes
                for column in range(first * lanes, last * lanes, lanes):
                    sums = zero_of(out)
                    for lane in range(min(lanes, units - unit)):
                        sums += element(gradient, r, at + lane) * rows[lane, column, depth - column]
                    out[r, column] += sums


def outer(share: Share, source: Rows, gradient: Rows, weight: Rows, units: int, gates: int, depth: int) -> None:
    """weight = gradient.T @ source: the whole of a weight's gradient."""
    lanes = lanes_of(weight)
    first, last = blocks(share, units, lanes)
    for gate in range(gates):
        for unit in range(first * lanes, min(last * lanes, units)):
            row, at = gate * units + unit, (unit // lanes * gates + gate) * lanes + unit % lanes
            factor = element(gradient, 0, at) if share.rows else zero_of(weight)
            for column in range(0, depth, lanes):
                weight[row, column, depth - column] = factor * source[0, column] if share.rows else factor
            for r in range(1, share.rows):
                factor = element(gradient, r, at)
                for column in range(0, depth, lanes):
                    weight[row, column, depth - column] += factor * source[r, column]
