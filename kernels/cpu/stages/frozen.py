"""Products with weights that were packed ahead, in float32 or in fewer bits. `plan.packing` writes what they read.

Unlike in `products`, the panels do not follow a team's division, so one copy of the weights serves every call.
"""

import functools

from ..codegen import compiler
from ..codegen.frame import Share
from ..codegen.narrow import LOWEST, ROUNDING, TERMS, bytes_on, larger, largest, store_levels
from ..codegen.tiles import PANEL, product_tile_of
from ..codegen.vector import Rows, element, lanes_of, prefetch, reshaped, set_element, shifted, total, zero_of
from . import blocks
from .products import tile_height

FACTORS = 2  # numbers in front of a quantised row's bytes
SMALLEST_STEP = 1e-30  # whose reciprocal is finite


def quantise(share: Share, source: Rows, out: Rows, width: int) -> None:
    """Spreads each row over 256 levels, one of which is exactly zero. Every member does so for itself.

    A row of `out` has the step between levels, the level of zero, and then a byte per element. The step is NaN if any
    element is not finite.
    """
    lanes = lanes_of(source)
    # In two sweeps, so that the next row need not wait for this one's long chain of dependencies.
    for r in range(share.rows):
        above = below = poison = zero_of(source)
        for column in range(0, width, lanes):
            x = source[r, column, width - column]
            above, below, poison = larger(x, above), larger(0.0 - x, below), poison + (x - x)
        below = largest(below)
        step = larger(largest(above) * (1 / 255) + below * (1 / 255), SMALLEST_STEP)
        set_element(out, r, 0, step + total(poison))
        set_element(out, r, 1, below / step + (ROUNDING + LOWEST) - ROUNDING)
    for r in range(share.rows):
        per_step, zero = 1.0 / element(out, r, 0), element(out, r, 1)
        for column in range(0, width, lanes):
            store_levels(bytes_on(out, 4 * FACTORS + column), r, source[r, column, width - column] * per_step + zero)


@functools.cache
def multiply(weights: str) -> compiler.Kernel:
    """The stage for one format of weights."""
    tile, spare, integers = product_tile_of(TERMS[weights]), TERMS[weights].spare(), weights == "int8"
    lane_bytes = TERMS[weights].lane_bytes

    def stage(
        share: Share,
        source: Rows,
        packed: Rows,
        bias: Rows,
        scales: Rows,
        sums: Rows,
        out: Rows,
        units: int,
        gates: int,
        depth: int,
        heads: int,
    ) -> None:
        """out = source @ packed + bias. For int8 the source is quantised, and a lane takes four of its elements."""
        lanes, length = lanes_of(out), (depth + 3) // 4 if integers else depth
        across, panels = lanes * lane_bytes // 4, ((units + lanes - 1) // lanes * gates + PANEL - 1) // PANEL
        if share.team > 1 and not integers:  # as in `products.multiply`
            for r in range(share.rows):
                for column in range(0, heads * depth, lanes):
                    prefetch(source, r, column)
        for head in range(heads):
            origin, first, last = blocks(share, units, lanes, head, heads)
            first, last = (first - origin) * gates, (last - origin) * gates
            own = bytes_on(source, 4 * FACTORS + head * depth) if integers else shifted(source, 0, head * depth)
            low, high = first // PANEL, (last - 1) // PANEL
            for turn in range(high - low + 1 if first < last else 0):
                # To and fro: what the last step read last is what the second-level cache still holds.
                number = high - turn if share.t & 1 else low + turn
                vector, r = max(first, number * PANEL), 0
                vectors, column = min(last, (number + 1) * PANEL) - vector, (origin * gates + vector) * lanes
                start = (head * panels + number) * length * PANEL + vector % PANEL
                panel = reshaped(shifted(packed, 0, start * across), PANEL * across)
                while r < share.rows:
                    rows, addend = tile_height(share.rows - r, PANEL, spare), shifted(bias, 0, column)
                    more = shifted(source, r, 0), shifted(scales, 0, column), shifted(sums, 0, column)
                    tile(shifted(own, r, 0), panel, addend, shifted(out, r, column), rows, vectors, length, *more)
                    r += rows

    stage.__name__ = stage.__qualname__ = f"multiply_{weights}"  # which names it in the cache
    return stage
