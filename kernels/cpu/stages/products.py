"""Matrix products, and the conversions between torch's weight layout and the one they read.

A packed matrix has `depth` rows. Each member's vectors are cut into panels as wide as a register tile, and a panel
is stored densely, so a tile streams through it. With a depth of one, that is simply a padded row.
"""

from ..codegen.tiles import PANEL, product_tile, tile_rows, transpose_tile, transposed_product_tile
from ..codegen.vector import Rows, absent, inline, lanes_of, prefetch, reshaped, shifted, zero_of
from ..runtime.records import Share
from . import blocks

DEPTH_BLOCK = 512  # keeps a panel and the rows it meets in the second-level cache


@inline
def panel_at(packed: Rows, vector: int, first: int, last: int, depth: int) -> Rows:
    """Column `vector` of a packed matrix, for the member who owns vectors [first, last)."""
    start = vector - (vector - first) % PANEL
    lanes = lanes_of(packed)
    return reshaped(shifted(packed, 0, (start * depth + vector - start) * lanes), min(PANEL, last - start) * lanes)


@inline
def tile_height(rows: int, vectors: int) -> int:
    """The height for the next tile. The last two tiles are evened out, since a short tile runs below peak."""
    most = tile_rows(vectors)
    return rows if rows <= most else most if rows >= 2 * most else (rows + 1) // 2


def multiply(
    share: Share, source: Rows, packed: Rows, start: Rows, out: Rows, units: int, gates: int, depth: int
) -> None:
    """out = start + source @ packed."""
    lanes = lanes_of(out)
    first, last = blocks(share, units, lanes)
    first, last = first * gates, last * gates
    for k in range(0, depth, DEPTH_BLOCK):
        if share.team > 1:  # other cores have just written the source, and a tile would wait for it line by line
            for r in range(share.rows):
                for column in range(k, min(k + DEPTH_BLOCK, depth), lanes):
                    prefetch(source, r, column)
        for vector in range(first, last, PANEL):
            panel = shifted(panel_at(packed, vector, first, last, depth), k, 0)
            vectors, column, r = min(PANEL, last - vector), vector * lanes, 0
            while r < share.rows:
                rows = tile_height(share.rows - r, vectors)
                tile, addend = shifted(out, r, column), shifted(out if k else start, r, column)
                product_tile(shifted(source, r, k), panel, addend, tile, rows, vectors, min(DEPTH_BLOCK, depth - k))
                r += rows


def accumulate(share: Share, source: Rows, gradient: Rows, packed: Rows, units: int, gates: int, depth: int) -> None:
    """packed += source.T @ gradient: a weight's gradient from one chunk."""
    lanes = lanes_of(packed)
    first, last = blocks(share, units, lanes)
    first, last = first * gates, last * gates
    for vector in range(first, last, PANEL):
        panel, right = panel_at(packed, vector, first, last, depth), shifted(gradient, 0, vector * lanes)
        vectors, k = min(PANEL, last - vector), 0
        while k < depth:
            rows, tile = tile_height(depth - k, vectors), shifted(panel, k, 0)
            addend = absent(tile) if share.fresh else tile
            transposed_product_tile(shifted(source, 0, k), right, addend, tile, rows, vectors, share.rows)
            k += rows


def accumulate_bias(share: Share, gradient: Rows, packed: Rows, units: int, gates: int) -> None:
    """packed += the sum of the rows of `gradient`."""
    lanes = lanes_of(packed)
    first, last = blocks(share, units, lanes)
    for column in range(first * gates * lanes, last * gates * lanes, lanes):
        even = odd = zero_of(packed)
        for r in range(1, share.rows, 2):
            even, odd = even + gradient[r - 1, column], odd + gradient[r, column]
        if share.rows % 2:
            even += gradient[share.rows - 1, column]
        packed[0, column] = even + odd if share.fresh else even + odd + packed[0, column]


def pack(share: Share, weight: Rows, packed: Rows, units: int, gates: int, depth: int) -> None:
    """packed = weight.T, for a (gates * units, depth) weight."""
    lanes = lanes_of(packed)
    first, last = blocks(share, units, lanes)
    for block in range(first, last):
        count = units - block * lanes
        for gate in range(gates):
            column = panel_at(packed, block * gates + gate, first * gates, last * gates, depth)
            rows = shifted(weight, gate * units + block * lanes, 0)
            if depth == 1:
                column[0, 0] = rows[0, 0, count]
                continue
            if count < lanes:
                for k in range(depth):
                    column[k, 0] = 0.0
            for k in range(0, depth, lanes):
                transpose_tile(shifted(rows, 0, k), shifted(column, k, 0), count, depth - k)


def pack_for_backward(share: Share, weight: Rows, packed: Rows, units: int, gates: int, width: int, depth: int) -> None:
    """packed = weight, for a (gates * units, width) weight, its rows reordered to match a row of gate gradients."""
    lanes = lanes_of(packed)
    first, last = blocks(share, width, lanes)
    for run in range((depth + lanes - 1) // lanes):
        block, gate = divmod(run, gates)
        rows = shifted(weight, gate * units + block * lanes, 0)
        for vector in range(first, last):
            column = shifted(panel_at(packed, vector, first, last, depth), run * lanes, 0)
            for r in range(min(lanes, depth - run * lanes)):
                if block * lanes + r < units:
                    column[r, 0] = rows[r, vector * lanes, width - vector * lanes]
                else:
                    column[r, 0] = 0.0


def unpack(share: Share, packed: Rows, weight: Rows, units: int, gates: int, depth: int, groups: int) -> None:
    """weight = the transposed sum of every group's packed matrix.

    `packed` is this group's, and its stride leads to the next. The groups share the work,
    and each sum runs in the same order every time.
    """
    lanes = lanes_of(packed)
    first, last = blocks(share, units, lanes)
    vectors = (last - first) * gates
    for index in range(vectors * share.group // groups, vectors * (share.group + 1) // groups):
        block, gate = first + index // gates, index % gates
        vector, count = block * gates + gate, units - block * lanes
        sums = panel_at(shifted(packed, -share.group, 0), vector, first * gates, last * gates, depth)
        for group in range(1, groups):
            other = panel_at(shifted(packed, group - share.group, 0), vector, first * gates, last * gates, depth)
            for k in range(depth):
                sums[k, 0] += other[k, 0]
        rows = shifted(weight, gate * units + block * lanes, 0)
        if depth == 1:
            rows[0, 0, count] = sums[0, 0]
            continue
        for k in range(0, depth, lanes):
            transpose_tile(shifted(sums, k, 0), shifted(rows, 0, k), depth - k, count)
