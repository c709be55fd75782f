"""Moving rows about, and what steers the state between steps: skips, resets, dropout masks and zoneout."""

from ...problem import SKIP
from ..codegen.vector import Rows, lanes_of, zero_of
from ..runtime.records import Share
from . import blocks, flagged
from .noise import zone


def copy(share: Share, source: Rows, out: Rows, width: int, flags: Rows, bit: int) -> None:
    """out = source, or zero where the source is absent or the row's flag has `bit`. Works in place."""
    if not out:
        return
    lanes = lanes_of(out)
    first, last = blocks(share, width, lanes)
    for r in range(share.rows):
        if not source or flagged(flags, r, bit):
            for column in range(first * lanes, last * lanes, lanes):
                out[r, column, width - column] = 0.0
        elif source.address != out.address:
            for column in range(first * lanes, last * lanes, lanes):
                out[r, column, width - column] = source[r, column, width - column]


def combine(share: Share, source: Rows, factor: Rows, start: Rows, out: Rows, width: int) -> None:
    """out = start + source * factor. The last two may be absent; only `factor` may be a caller's tensor."""
    lanes = lanes_of(out)
    first, last = blocks(share, width, lanes)
    for r in range(share.rows):
        for column in range(first * lanes, last * lanes, lanes):
            value = source[r, column] * factor[r, column, width - column] if factor else source[r, column]
            out[r, column] = value + start[r, column] if start else value


def hold(share: Share, old: Rows, new: Rows, out: Rows, width: int, flags: Rows) -> None:
    """Where a row is skipped, puts the old state back and zeroes the output if there is one."""
    lanes = lanes_of(new)
    first, last = blocks(share, width, lanes)
    for r in range(share.rows):
        if flagged(flags, r, SKIP):
            for column in range(first * lanes, last * lanes, lanes):
                new[r, column, width - column] = old[r, column]
                if out:
                    out[r, column, width - column] = 0.0


def emit(share: Share, old: Rows, new: Rows, out: Rows, width: int, seeds: Rows, zoneout: float) -> None:
    """Applies zoneout to the new state, and writes that to the output if there is one."""
    lanes = lanes_of(new)
    first, last = blocks(share, width, lanes)
    for r in range(share.rows):
        for column in range(first * lanes, last * lanes, lanes):
            count = width - column
            value = zone(seeds, zoneout, r, column, count, share.t, old[r, column], new[r, column])
            new[r, column, count] = value
            if out:
                out[r, column, count] = value


def emit_backward(
    share: Share, d_state: Rows, d_out: Rows, bypass: Rows, width: int, flags: Rows, seeds: Rows, zoneout: float
) -> None:
    """Adds the output's gradient to `d_state`, and moves to `bypass` the part that goes around the cell."""
    lanes, zero = lanes_of(d_state), zero_of(d_state)
    first, last = blocks(share, width, lanes)
    for r in range(share.rows):
        skip = flagged(flags, r, SKIP)
        for column in range(first * lanes, last * lanes, lanes):
            count, value = width - column, d_state[r, column]
            if skip:
                bypass[r, column], d_state[r, column] = value, zero
                continue
            if d_out:
                value += d_out[r, column, count]
            around = zone(seeds, zoneout, r, column, count, share.t, value, zero)
            bypass[r, column], d_state[r, column] = around, zone(seeds, zoneout, r, column, count, share.t, zero, value)
