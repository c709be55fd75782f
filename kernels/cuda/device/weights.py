"""A persistent kernel's weights: from torch's layout into fragments that stay on chip, and the products with them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ...cell.step import Link
from ..plan.arguments import SIZES
from ..plan.geometry import BLOCK_BYTES, SIDE, Geometry
from . import memory, ptx
from .compiler import Jitted, each, fold, int32, jit, pick, uint32
from .lanes import join, split
from .product import accumulator, operand_offset
from .sites import parameter_address

_load4 = ptx.shared_loader("int32", 4)
Matrices = tuple[tuple[Link, ...], ...]  # for each operand, the links whose weights multiply it


class Product(NamedTuple):
    load: Callable[..., Jitted]  # (arguments, first unit of the block within its head) -> weights
    locate: Callable[..., Jitted]  # this thread's operand: see the two kinds below
    multiply: Callable[..., Jitted]  # (weights, operand) -> this warp's sums, as one store per tile


@functools.cache
def _row_reader(dtype: str, length: int) -> tuple[Jitted, Jitted]:
    """`fetch(base, index, live)` of 16 bytes from a row of `length` values, and `words(raw)` of that for an mma."""
    count = 16 // SIZES[dtype]
    width, narrow, widen = math.gcd(length, count), memory.narrower(dtype), memory.widener(dtype)
    as_fetched = dtype != "float32" and width > 1
    return memory.fetcher(dtype, count, width), jit(lambda raw: raw if as_fetched else narrow(widen(raw)))


@functools.cache
def _row_finder(matrices: Matrices, dtype: str, g: Geometry, length: int) -> tuple[Jitted, Jitted]:
    """`row(a, operand, gate, unit, column)`: an address in the weights, and `exists(operand, gate)`.

    An operand's gates are numbered on through its links, as if their matrices were one.
    """
    gates, hidden, heads, size = g.work.gates, g.hidden, g.work.heads, SIZES[dtype]
    counts = tuple(sum(link.gates for link in links) for links in matrices)
    found = []
    for operand, links in enumerate(matrices):
        start = 0
        for link in links:
            assert link.weight
            offset = (link.weight.gate - start) * heads * hidden * length * size
            found.append((operand * gates + start, link.weight.parameter, offset))
            start += link.gates
    starts, parameters, offsets = zip(*found, strict=True)

    @jit
    def later(address: int, start: int, parameter: int, offset: int, a: Jitted, number: int) -> int:
        return parameter_address(a, parameter) + offset if start == 0 or number >= start else address

    @jit
    def row(a: Jitted, operand: int, gate: int, unit: int, column: int) -> int:
        matrix = fold(later, 0, starts, parameters, offsets, a, operand * gates + gate)
        head = ptx.block_z() if heads > 1 else 0
        return memory.row_address(matrix + size * column, (gate * heads + head) * hidden + unit, size * length)

    return row, jit(lambda operand, gate: gate < pick(counts, operand))


# Both readers are `load(a, operand, unit, first_tile, tile, first_k, k)`. `tile` and `k` are constants that count on
# from the warp's first, so that its many loads share a few addresses. With one each, the registers run out.


@functools.cache
def _forward_fragments(matrices: Matrices, dtype: str, g: Geometry, length: int, padded: bool) -> Jitted:
    """Reads rows of `length` values, for the band whose first unit is `unit`.

    A band's rows are ordered by gate, then unit, so that it makes all the gates of its units.
    """
    fetch, words = _row_reader(dtype, length)
    find_row, exists = _row_finder(matrices, dtype, g, length)
    hidden, band_units, count = g.hidden, g.band_units, 16 // SIZES[dtype]

    @jit
    def load_row(step: int, rows: int, k: int, unit: int, live: int) -> Jitted:
        return split(words(fetch(rows, step * length + k, 0 if padded and unit + step >= hidden else live)))

    @jit
    def load(a: Jitted, operand: int, unit: int, first_tile: int, tile: int, first_k: int, k: int) -> Jitted:
        lane = ptx.thread() & 31
        m, own = uint32((first_tile + tile) * SIDE + 2 * (lane >> 2)), int32(first_k + count * (lane & 3))
        gate, unit = int32(m // uint32(band_units)), int32(unit + m % uint32(band_units))
        rows = find_row(a, operand, gate, unit, own)
        live = int32((length - own - k if padded else count) if exists(operand, gate) else 0)
        even, odd = each(load_row, (0, 1), rows, k, unit, live)
        return join((even[0], odd[0], even[1], odd[1])), join((even[2], odd[2], even[3], odd[3]))

    return load


@functools.cache
def _backward_fragments(matrices: Matrices, dtype: str, g: Geometry) -> Jitted:
    """Reads the transpose of a block's rows of the weights, which are ordered by gate, then unit."""
    hidden, units, padded, even = g.hidden, g.units, g.padded, len(matrices) == 1
    find_row, exists = _row_finder(matrices, dtype, g, hidden)
    load_pair, narrow = memory.loader(dtype, 2, math.gcd(hidden, 2)), memory.narrower(dtype)
    count, paired = 16 // SIZES[dtype], dtype != "float32"
    starts = tuple(range(0, count, count // 4))

    @jit
    def load_row(step: int, rows: int, m: int, unit: int, live: int) -> Jitted:
        return split(load_pair(rows, step * hidden + m, 0 if padded and unit + step >= hidden else live))

    @jit
    def load_word(step: int, rows: int, m: int, unit: int, live: int) -> Jitted:
        """One word of K for each of the thread's two rows."""
        low = load_row(step, rows, m, unit, live)
        if paired:
            high = load_row(step + 1, rows, m, unit, live)
            return narrow(join((low[0], high[0], low[1], high[1])))
        return narrow(join(low))

    @jit
    def load(a: Jitted, operand: int, unit: int, first_tile: int, tile: int, first_k: int, k: int) -> Jitted:
        lane = ptx.thread() & 31
        own, row = int32(first_tile * SIDE + 2 * (lane >> 2)), uint32(first_k + k + count * (lane & 3))
        gate, unit = int32(row // uint32(units)), int32(unit + row % uint32(units))
        live = (hidden - own - tile * SIDE if padded else 2) if even or exists(operand, gate) else 0
        found = each(load_word, starts, find_row(a, operand, gate, unit, own), tile * SIDE, unit, int32(live))
        return join(found[:2]), join(found[2:])

    return load


@functools.cache
def recurrent(matrices: Matrices, dtype: str, g: Geometry) -> Product:
    """The operands are in shared memory, and `locate()` gives the offset at which this thread starts to read the
    first. There are weights and sums for each."""
    backward, parts, tiles, chunks, resident = g.backward, g.parts, g.tiles, g.chunks, g.resident
    threads, band_units, depth = g.threads, g.band_units, g.depth
    tile_numbers, in_registers = tuple(range(tiles)), tuple(range(resident))
    overflows, operands = resident < chunks, tuple(range(len(matrices)))
    stowed_bytes, operand_starts = g.local_start // len(matrices), tuple(n * g.operand_bytes for n in operands)
    in_shared = tuple(range(resident, chunks)) or (0,)
    start, accumulate, finish = accumulator(dtype, tiles)
    if backward:
        fragments_at = _backward_fragments(matrices, dtype, g)
    else:
        fragments_at = _forward_fragments(matrices, dtype, g, g.hidden, g.padded)

    @jit
    def load_fragment(tile: int, chunk: int, a: Jitted, operand: int, unit: int) -> Jitted:
        band, part = (ptx.thread() >> 5) // parts, (ptx.thread() >> 5) % parts
        unit, first_tile = (unit, band * tiles) if backward else (unit + band * band_units, 0)
        first_k = int32(part * chunks * depth)
        return fragments_at(a, operand, int32(unit), int32(first_tile), tile, first_k, chunk * depth)

    @jit
    def stowed_at(half: int, tile: int, chunk: int, own: int) -> int:
        return own + 16 * (((chunk - resident) * tiles + tile) * 2 + half) * threads

    @jit
    def stow_fragment(tile: int, chunk: int, own: int, a: Jitted, operand: int, unit: int) -> None:
        each(ptx.store_shared, each(stowed_at, (0, 1), tile, chunk, own), load_fragment(tile, chunk, a, operand, unit))

    @jit
    def fetch_fragment(tile: int, chunk: int, own: int) -> Jitted:
        return each(_load4, each(stowed_at, (0, 1), tile, chunk, own))

    @jit
    def load_chunk(chunk: int, a: Jitted, operand: int, unit: int) -> Jitted:
        return each(load_fragment, tile_numbers, chunk, a, operand, unit)

    @jit
    def load(operand: int, a: Jitted, unit: int) -> Jitted:
        own = int32(0)
        if overflows:
            own = ptx.pinned(ptx.shared_base() + operand * stowed_bytes + 16 * ptx.thread())
            for chunk in range(resident, chunks):
                each(stow_fragment, tile_numbers, chunk, own, a, operand, unit)
            # Each thread reads back only what it stored itself. This just stops the assembler from starting the loads
            # below early, when they would take the registers that these need.
            ptx.sync_block()
        return each(load_chunk, in_registers, a, operand, unit), own

    @jit
    def locate() -> int:
        warp, lane = ptx.thread() >> 5, ptx.thread() & 31
        return warp % parts * chunks * BLOCK_BYTES + operand_offset(lane >> 2, 16 * (lane & 3))

    @jit
    def multiply_chunk(sums: Jitted, chunk: int, fragments: Jitted, operand: int) -> Jitted:
        return accumulate(sums, fragments, _load4(operand + chunk * BLOCK_BYTES))

    @jit
    def multiply_stowed(sums: Jitted, chunk: int, own: int, operand: int) -> Jitted:
        return multiply_chunk(sums, chunk, each(fetch_fragment, tile_numbers, chunk, own), operand)

    @jit
    def multiply(weights: Jitted, offset: int, first: int) -> Jitted:
        (fragments, own), operand = weights, first + offset
        sums = fold(multiply_chunk, start(), in_registers, fragments, operand)
        if overflows:
            sums = fold(multiply_stowed, sums, in_shared, own, operand)
        return finish(sums)

    return Product(
        jit(lambda a, unit: each(load, operands, a, unit)),
        locate,
        jit(lambda weights, first: each(multiply, weights, operand_starts, first)),
    )


@functools.cache
def narrow_input(link: Link, dtype: str, g: Geometry) -> Product:
    """The operand comes from x straight into registers: `locate(address, live)` fetches it from a thread's row."""
    inputs, parts, tiles, band_units, depth = g.inputs, g.parts, g.input_tiles, g.band_units, g.depth
    tile_numbers, starts = tuple(range(tiles)), tuple(range(0, inputs, depth))
    start, accumulate, finish = accumulator(dtype, tiles)
    fragments_at = _forward_fragments(((link,),), dtype, g, inputs, padded=True)
    fetch, words = _row_reader(dtype, inputs)

    @jit
    def load_fragment(tile: int, k: int, a: Jitted, unit: int) -> Jitted:
        band, part = (ptx.thread() >> 5) // parts, (ptx.thread() >> 5) % parts
        return fragments_at(a, 0, int32(unit + band * band_units), int32(part * tiles), tile, int32(0), k)

    @jit
    def load_chunk(k: int, a: Jitted, unit: int) -> Jitted:
        return each(load_fragment, tile_numbers, k, a, unit)

    @jit
    def fetch_chunk(k: int, address: int, live: bool) -> Jitted:
        own = depth // 4 * (ptx.thread() & 3)
        return fetch(address, own + k, (inputs - own if live else 0) - k)

    return Product(
        jit(lambda a, unit: each(load_chunk, starts, a, unit)),
        jit(lambda address, live: each(fetch_chunk, starts, address, live)),
        jit(lambda weights, raw: finish(fold(accumulate, start(), weights, each(words, raw)))),
    )
