"""Matrix products, and the conversions between torch's weight layout and the one they read.

A packed matrix has `depth` rows. Each member's vectors of each head are cut into panels as wide as a register tile,
and a panel is stored densely, so a tile streams through it. With a depth of one, that is simply a padded row.

`units` and `depth` are those of one head, and a weight is (gates * heads * units, depth).
"""

from ..codegen.frame import Share
from ..codegen.tiles import PANEL, product_tile, tile_rows, transpose_tile, transposed_product_tile
from ..codegen.vector import Rows, absent, inline, lanes_of, prefetch, reshaped, shifted, zero_of
from . import blocks, portion

DEPTH_BLOCK = 512  # keeps a panel and the rows it meets in the second-level cache


@inline
def panel_at(packed: Rows, vector: int, first: int, last: int, depth: int) -> Rows:
    """Column `vector` of a packed matrix, for the member who owns vectors [first, last) of its head."""
    start = vector - (vector - first) % PANEL
    lanes = lanes_of(packed)
    return reshaped(shifted(packed, 0, (start * depth + vector - start) * lanes), min(PANEL, last - start) * lanes)


@inline
def tile_height(rows: int, vectors: int, spare: int = 0) -> int:
    """The height for the next tile. The last two tiles are evened out, since a short tile runs below peak."""
    most = tile_rows(vectors, spare)
    return rows if rows <= most else most if rows >= 2 * most else (rows + 1) // 2


def multiply(
    share: Share,
    source: Rows,
    packed: Rows,
    start: Rows,
    out: Rows,
    units: int,
    gates: int,
    depth: int,
    heads: int,
    span: int,
) -> None:
    """out = start + source @ packed. Each head's columns of the source start `span` after the last's."""
    lanes = lanes_of(out)
    for head in range(heads):
        _, first, last = blocks(share, units, lanes, head, heads)
        first, last, own = first * gates, last * gates, shifted(source, 0, head * span)
        for k in range(0, depth if first < last else 0, DEPTH_BLOCK):
            if share.team > 1:  # other cores have just written the source, and a tile would wait for it line by line
                for r in range(share.rows):
                    for column in range(k, min(k + DEPTH_BLOCK, depth), lanes):
                        prefetch(own, r, column)
            for vector in range(first, last, PANEL):
                panel = shifted(panel_at(packed, vector, first, last, depth), k, 0)
                vectors, column, r = min(PANEL, last - vector), vector * lanes, 0
                while r < share.rows:
                    rows = tile_height(share.rows - r, vectors)
                    tile, addend = shifted(out, r, column), shifted(out if k else start, r, column)
                    product_tile(shifted(own, r, k), panel, addend, tile, rows, vectors, min(DEPTH_BLOCK, depth - k))
                    r += rows


def accumulate(
    share: Share, source: Rows, gradient: Rows, packed: Rows, units: int, gates: int, depth: int, heads: int
) -> None:
    """packed += source.T @ gradient: a weight's gradient from one chunk."""
    lanes = lanes_of(packed)
    for head in range(heads):
        _, first, last = blocks(share, units, lanes, head, heads)
        first, last = first * gates, last * gates
        for vector in range(first, last, PANEL):
            panel, right = panel_at(packed, vector, first, last, depth), shifted(gradient, 0, vector * lanes)
            vectors, k = min(PANEL, last - vector), 0
            while k < depth:
                rows, tile = tile_height(depth - k, vectors), shifted(panel, k, 0)
                left, addend = shifted(source, 0, head * depth + k), absent(tile) if share.fresh else tile
                transposed_product_tile(left, right, addend, tile, rows, vectors, share.rows)
                k += rows


def accumulate_bias(share: Share, gradient: Rows, packed: Rows, count: int, gates: int) -> None:
    """packed += the sum of the rows of `gradient`, which have `count` blocks."""
    lanes = lanes_of(packed)
    first, last = portion(count, share.member, share.team)
    for column in range(first * gates * lanes, last * gates * lanes, lanes):
        even = odd = zero_of(packed)
        for r in range(1, share.rows, 2):
            even, odd = even + gradient[r - 1, column], odd + gradient[r, column]
        if share.rows % 2:
            even += gradient[share.rows - 1, column]
        packed[0, column] = even + odd if share.fresh else even + odd + packed[0, column]


def pack(share: Share, weight: Rows, packed: Rows, units: int, gates: int, depth: int, heads: int) -> None:
    """packed = weight.T."""
    lanes = lanes_of(packed)
    for head in range(heads):
        origin, first, last = blocks(share, units, lanes, head, heads)
        for block in range(first, last):
            unit = (block - origin) * lanes
            for gate in range(gates):
                column = panel_at(packed, block * gates + gate, first * gates, last * gates, depth)
                rows = shifted(weight, (gate * heads + head) * units + unit, 0)
                if depth == 1:
                    column[0, 0] = rows[0, 0, units - unit]
                    continue
                if units - unit < lanes:
                    for k in range(depth):
                        column[k, 0] = 0.0
                for k in range(0, depth, lanes):
                    transpose_tile(shifted(rows, 0, k), shifted(column, k, 0), units - unit, depth - k)


def pack_for_backward(
    share: Share, weight: Rows, packed: Rows, units: int, gates: int, depth: int, heads: int, length: int
) -> None:
    """packed = weight, each head's rows reordered and padded to `length`, to match its row of gate gradients."""
    lanes = lanes_of(packed)
    for head in range(heads):
        origin, first, last = blocks(share, depth, lanes, head, heads)
        for run in range((length + lanes - 1) // lanes):
            block, gate = divmod(run, gates)
            rows = shifted(weight, (gate * heads + head) * units + block * lanes, 0)
            for vector in range(first, last):
                column = shifted(panel_at(packed, vector, first, last, length), run * lanes, 0)
                at = (vector - origin) * lanes
                for r in range(min(lanes, length - run * lanes)):
                    if block * lanes + r < units:
                        column[r, 0] = rows[r, at, depth - at]
                    else:
                        column[r, 0] = 0.0


def unpack(share: Share, packed: Rows, weight: Rows, units: int, gates: int, depth: int, heads: int) -> None:
    """weight = the transposed sum of every group's packed matrix. One of depth 1 is left as it was.

    `packed` is this group's, and its stride leads to the next. The groups share the work,
    and each sum runs in the same order every time.
    """
    lanes, every = lanes_of(packed), shifted(packed, -share.group, 0)
    for head in range(heads if weight else 0):
        origin, first, last = blocks(share, units, lanes, head, heads)
        for index in range(*portion(max(0, last - first) * gates, share.group, share.groups)):
            block, gate = first + index // gates, index % gates
            vector, unit = block * gates + gate, (block - origin) * lanes
            rows = shifted(weight, (gate * heads + head) * units + unit, 0)
            if depth == 1:
                row = zero_of(packed)
                for group in range(share.groups):
                    row += every[group, vector * lanes]
                rows[0, 0, units - unit] = row
                continue
            sums = panel_at(every, vector, first * gates, last * gates, depth)
            for group in range(1, share.groups):
                other = panel_at(shifted(every, group, 0), vector, first * gates, last * gates, depth)
                for k in range(depth):
                    sums[k, 0] += other[k, 0]
            for k in range(0, depth, lanes):
                transpose_tile(shifted(sums, k, 0), shifted(rows, 0, k), depth - k, units - unit)


def regroup(share: Share, by_head: Rows, plain: Rows, units: int, gates: int, heads: int, splits: int) -> None:
    """Copies from rows in which each head starts a new block to plain ones, or the other way if it `splits`.

    It is for a team of one, and zeroes the padding that follows a head.
    """
    lanes = lanes_of(plain)
    each = (units + lanes - 1) // lanes
    for r in range(share.rows):
        for head in range(heads):
            for block in range(each):
                unit, count = head * units + block * lanes, min(lanes, units - block * lanes)
                lane = unit % lanes
                for gate in range(gates):
                    at, to = ((head * each + block) * gates + gate) * lanes, (unit - lane) * gates + gate * lanes + lane
                    # The first `near` units lie in one block of the plain row, and the others start the next.
                    near, far = min(count, lanes - lane), to - lane + gates * lanes
                    if splits:
                        by_head[r, at] = plain[r, to, near]
                        if near < count:
                            by_head[r, at + near, count - near] = plain[r, far, count - near]
                    else:
                        plain[r, to, near] = by_head[r, at]
                        if near < count:
                            plain[r, far] = by_head[r, at + near, count - near]
