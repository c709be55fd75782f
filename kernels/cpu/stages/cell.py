"""A cell's equations applied to rows of units. These are the only stages that are compiled per cell."""

from collections.abc import Callable
from typing import Any

from ...cells import equations
from ...problem import SKIP, Cell
from ..codegen.arithmetic import ARITHMETIC
from ..codegen.vector import Rows, Vector, head, inline, lanes_of, zero_of
from ..runtime.records import Share
from . import blocks, flagged


def _gate_access(gates: int) -> tuple[Callable[..., Any], Callable[..., None]]:
    """Functions that load and store the `gates` vectors of a block. A load always gives four; unused ones vanish.

    The gates are `pitch` elements apart: a vector's length, or less in narrow rows.
    """

    def load(rows: Rows, r: int, block: int, pitch: int) -> tuple[Vector, ...]:
        at = block * gates * pitch
        return rows[r, at], rows[r, at + pitch], rows[r, at + 2 * pitch], rows[r, at + 3 * pitch]

    def store(rows: Rows, r: int, block: int, pitch: int, values: tuple[Vector, ...], count: int) -> None:
        lanes = lanes_of(rows)
        for gate in range(gates):
            rows[r, (block * gates + gate) * pitch] = values[gate] if count >= lanes else head(values[gate], count)

    return inline(load), inline(store)


def forward(cell: Cell, first_phase: bool) -> Callable[..., None]:
    """Builds the stage that takes one step or, in the first phase of two, writes the inner value to `new_h`."""
    step = equations(cell, ARITHMETIC).forward
    (load_gx, _), (load_gh, _), (_, save) = map(_gate_access, (cell.gates, cell.recurrent_gates, cell.saved))
    has_c = cell.has_c

    def stage(
        share: Share,
        gx: Rows,
        gh: Rows,
        h: Rows,
        c: Rows,
        mixed: Rows,
        new_h: Rows,
        new_c: Rows,
        saved: Rows,
        y: Rows,
        units: int,
    ) -> None:
        lanes = lanes_of(gx)
        first, last = blocks(share, units, lanes)
        for r in range(share.rows):
            for block in range(first, last):
                at = block * lanes
                out, memory, values, inner = step(
                    load_gx(gx, r, block, lanes), load_gh(gh, r, block, lanes), h[r, at], c[r, at], mixed[r, at]
                )
                if first_phase:
                    new_h[r, at] = inner
                    continue
                new_h[r, at] = out
                if has_c:
                    new_c[r, at] = memory
                if saved:
                    save(saved, r, block, min(units, lanes), values, lanes)
                if y:
                    y[r, at, units - at] = out

    return stage


def backward(cell: Cell, first_phase: bool) -> Callable[..., None]:
    """Builds the stage that takes `dh` and `dc` back a step or, in the first phase of two, writes d_mixed to `dgx`."""
    step = equations(cell, ARITHMETIC).backward
    (_, store_gx), (_, store_gh), (load, _) = map(_gate_access, (cell.gates, cell.recurrent_gates, cell.saved))
    has_c = cell.has_c

    def stage(
        share: Share,
        saved: Rows,
        h: Rows,
        c: Rows,
        mixed: Rows,
        dy: Rows,
        dh: Rows,
        dc: Rows,
        d_inner: Rows,
        dgx: Rows,
        dgh: Rows,
        units: int,
        flags: Rows,
    ) -> None:
        lanes, zero = lanes_of(saved), zero_of(saved)
        first, last = blocks(share, units, lanes)
        for r in range(share.rows):
            if flagged(flags, r, SKIP):  # dh and dc pass through unchanged
                for block in range(first, last):
                    if first_phase:
                        dgx[r, block * lanes] = zero
                    else:
                        store_gx(dgx, r, block, lanes, (zero, zero, zero, zero), lanes)
                        store_gh(dgh, r, block, lanes, (zero, zero, zero, zero), lanes)
                continue
            for block in range(first, last):
                at, count = block * lanes, units - block * lanes
                d_out = dh[r, at] + (dy[r, at, count] if dy else zero)
                values = load(saved, r, block, min(units, lanes))
                d_input, d_recurrent, d_h, d_c, d_mixed = step(
                    values, h[r, at], c[r, at], d_out, dc[r, at], mixed[r, at], d_inner[r, at]
                )
                if first_phase:
                    dgx[r, at] = head(d_mixed, count)
                    continue
                store_gx(dgx, r, block, lanes, d_input, count)
                if dgh.address != dgx.address:
                    store_gh(dgh, r, block, lanes, d_recurrent, count)
                dh[r, at] = d_h
                if has_c:
                    dc[r, at] = d_c

    return stage
