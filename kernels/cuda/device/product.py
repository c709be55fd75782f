"""The products on tensor cores: where their weights live, and how their operand and sums are laid out.

Weights are the M side and a tile's 8 sequences the N side. K is counted here in 32-bit words, each one TF32 value or
two of 16 bits, and in words the two kinds of fragment are alike. The order of M and of K inside a product is free,
and is chosen so that every access is a wide one. With g, t = divmod(lane, 4), a thread holds, of 16 rows by 16 words
of weights, rows 2g and 2g+1 at words 4t to 4t+3. It multiplies them by words 4t to 4t+3 of sequence g, one 16-byte
load, and gets rows 2g and 2g+1 of sequences 2t and 2t+1, one 16-byte store.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..plan.arguments import SIZES
from ..plan.geometry import BLOCK_BYTES, SIDE, Geometry
from . import memory, ptx
from .compiler import Jitted, each, fold, int32, jit, uint32
from .lanes import join, split, zeros

_load4, _zeros4 = ptx.shared_loader("int32", 4), zeros("float32", 4)


class Product(NamedTuple):
    load: Callable[..., Jitted]  # (address of the matrix, first unit of the block) -> weights
    locate: Callable[..., Jitted]  # this thread's operand: see the two kinds below
    multiply: Callable[..., Jitted]  # (weights, operand) -> this warp's sums, as one store per tile


@jit
def operand_offset(row: int, byte: int) -> int:
    """Runs of 32 bytes of K, in which the rows follow one another, so that a warp writes contiguous bytes.

    Odd runs swap rows in pairs: the 16-byte loads of a quarter warp, two rows of two runs, then miss each other.
    """
    run = byte >> 5
    return int32(run * 256 + (row ^ (run & 1) << 1) * 32 + (byte & 31))


@jit
def later_run(address: int, run: int) -> int:
    """From an address in the operand to the same place `run` runs further on."""
    return int32((address ^ (run & 1) * 64) + run * 256)


@jit
def sum_offset(row: int, m: int) -> int:
    """Each thread's four sums stay together. The xor spreads over all the banks both their stores and the owners'
    loads, whether those take 1, 2 or 4 units."""
    g, t = m >> 1 & 7, row >> 1
    return int32((m >> 4) * BLOCK_BYTES + 16 * (8 * t + (g ^ (t & 2) ^ (t & 1) * 5)) + 8 * (row & 1) + 4 * (m & 1))


@jit
def own_sums() -> int:
    """Where in a tile this thread stores its sums."""
    return sum_offset(2 * (ptx.thread() & 3), 2 * (ptx.thread() >> 2 & 7))


@jit
def further(address: int, m: int) -> int:
    """From the address of a sum to that of the one `m` further on. Below 16, m shares no bit with the first's."""
    return int32((address ^ 8 * (m & 15)) + (m >> 4) * BLOCK_BYTES)


@jit
def _add(total: Jitted, value: Jitted) -> Jitted:
    return total + value


@jit
def _zero(_: int) -> Jitted:
    return _zeros4()


@functools.cache
def _accumulator(dtype: str, tiles: int) -> tuple[Jitted, Jitted, Jitted]:
    """`start()`, `accumulate(sums, fragments, words)` and `finish(sums)`, over a warp's tiles."""
    mma, tile_numbers = ptx.mma(dtype), tuple(range(tiles))
    # An mma takes four times as long as its issue, so each warp keeps about four sums going.
    chain_numbers = tuple(range(max(1, 4 // tiles)))
    single_chain = len(chain_numbers) == 1

    @jit
    def start_tile(_: int) -> Jitted:
        return each(_zero, chain_numbers)

    @jit
    def accumulate_tile(chains: Jitted, fragment: Jitted, words: Jitted) -> Jitted:
        """Adds each of a fragment's two products to the oldest of the running sums."""
        b0, b1, b2, b3 = split(words)
        chains = chains[1:] + (mma(fragment[0], b0, b1, chains[0]),)  # noqa: RUF005 (Numba cannot unpack here)
        return chains[1:] + (mma(fragment[1], b2, b3, chains[0]),)  # noqa: RUF005

    @jit
    def finish_tile(chains: Jitted) -> Jitted:
        c = split(chains[0] if single_chain else fold(_add, chains[0], chains[1:]))
        return join((c[0], c[2], c[1], c[3]))

    return (
        jit(lambda: each(start_tile, tile_numbers)),
        jit(lambda sums, fragments, words: each(accumulate_tile, sums, fragments, words)),
        jit(lambda sums: each(finish_tile, sums)),
    )


@functools.cache
def _row_reader(dtype: str, length: int) -> tuple[Jitted, Jitted]:
    """`fetch(base, index, live)` of 16 bytes from a row of `length` values, and `words(raw)` of that for an mma."""
    count = 16 // SIZES[dtype]
    width, narrow, widen = math.gcd(length, count), memory.narrower(dtype), memory.widener(dtype)
    as_fetched = dtype != "float32" and width > 1
    return memory.fetcher(dtype, count, width), jit(lambda raw: raw if as_fetched else narrow(widen(raw)))


# Both readers are `load(address, unit, first_tile, tile, first_k, k)`. `tile` and `k` are constants that count on from
# the warp's first, so that its many loads share a few addresses. With one each, the assembler runs out of registers.


@functools.cache
def _forward_fragments(dtype: str, gates: int, hidden: int, length: int, band_units: int, padded: bool) -> Jitted:
    """Reads a (G * hidden, length) matrix, for the band whose first unit is `unit`.

    A band's rows are ordered by gate, then unit, so that it makes all the gates of its units.
    """
    fetch, words = _row_reader(dtype, length)
    size, count = SIZES[dtype], 16 // SIZES[dtype]

    @jit
    def load_row(step: int, rows: int, k: int, unit: int, live: int) -> Jitted:
        return split(words(fetch(rows, step * length + k, 0 if padded and unit + step >= hidden else live)))

    @jit
    def load(address: int, unit: int, first_tile: int, tile: int, first_k: int, k: int) -> Jitted:
        lane = ptx.thread() & 31
        m, own = uint32((first_tile + tile) * SIDE + 2 * (lane >> 2)), int32(first_k + count * (lane & 3))
        gate, unit = int32(m // uint32(band_units)), int32(unit + m % uint32(band_units))
        rows = memory.row_address(address + size * own, gate * hidden + unit, size * length)
        live = int32((length - own - k if padded else count) if gate < gates else 0)
        even, odd = each(load_row, (0, 1), rows, k, unit, live)
        return join((even[0], odd[0], even[1], odd[1])), join((even[2], odd[2], even[3], odd[3]))

    return load


@functools.cache
def _backward_fragments(dtype: str, hidden: int, units: int, padded: bool) -> Jitted:
    """Reads the transpose of a block's rows of weight_hh, which are ordered by gate, then unit."""
    load_pair, narrow = memory.loader(dtype, 2, math.gcd(hidden, 2)), memory.narrower(dtype)
    size, count, paired = SIZES[dtype], 16 // SIZES[dtype], dtype != "float32"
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
    def load(address: int, unit: int, first_tile: int, tile: int, first_k: int, k: int) -> Jitted:
        lane = ptx.thread() & 31
        own, row = int32(first_tile * SIDE + 2 * (lane >> 2)), uint32(first_k + k + count * (lane & 3))
        gate, unit = int32(row // uint32(units)), int32(unit + row % uint32(units))
        rows = memory.row_address(address + size * own, gate * hidden + unit, size * hidden)
        found = each(load_word, starts, rows, tile * SIDE, unit, int32(hidden - own - tile * SIDE if padded else 2))
        return join(found[:2]), join(found[2:])

    return load


@functools.cache
def recurrent(g: Geometry, dtype: str, gates: int) -> Product:
    """The operand is in shared memory. `locate()` gives the offset at which this thread starts to read it."""
    backward, parts, tiles, chunks, resident = g.backward, g.parts, g.tiles, g.chunks, g.resident
    threads, band_units, depth = g.threads, g.band_units, g.depth
    tile_numbers, in_registers = tuple(range(tiles)), tuple(range(resident))
    overflows = resident < chunks
    in_shared = tuple(range(resident, chunks)) or (0,)
    start, accumulate, finish = _accumulator(dtype, tiles)
    padded = g.blocks * g.units > g.hidden
    if backward:
        fragments_at = _backward_fragments(dtype, g.hidden, g.units, padded)
    else:
        fragments_at = _forward_fragments(dtype, gates, g.hidden, g.hidden, band_units, padded)

    @jit
    def load_fragment(tile: int, chunk: int, address: int, unit: int) -> Jitted:
        band, part = (ptx.thread() >> 5) // parts, (ptx.thread() >> 5) % parts
        unit, first_tile = (unit, band * tiles) if backward else (unit + band * band_units, 0)
        return fragments_at(address, int32(unit), int32(first_tile), tile, int32(part * chunks * depth), chunk * depth)

    @jit
    def stowed_at(half: int, tile: int, chunk: int, own: int) -> int:
        return own + 16 * (((chunk - resident) * tiles + tile) * 2 + half) * threads

    @jit
    def stow_fragment(tile: int, chunk: int, own: int, address: int, unit: int) -> None:
        each(ptx.store_shared, each(stowed_at, (0, 1), tile, chunk, own), load_fragment(tile, chunk, address, unit))

    @jit
    def fetch_fragment(tile: int, chunk: int, own: int) -> Jitted:
        return each(_load4, each(stowed_at, (0, 1), tile, chunk, own))

    @jit
    def load_chunk(chunk: int, address: int, unit: int) -> Jitted:
        return each(load_fragment, tile_numbers, chunk, address, unit)

    @jit
    def load(address: int, unit: int) -> Jitted:
        own = int32(0)
        if overflows:
            own = ptx.pinned(ptx.shared_base() + 16 * ptx.thread())
            for chunk in range(resident, chunks):
                each(stow_fragment, tile_numbers, chunk, own, address, unit)
            # Each thread reads back only what it stored itself. This just stops the assembler from starting the loads
            # below early, when they would take the registers that these need.
            ptx.sync_block()
        return each(load_chunk, in_registers, address, unit), own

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
    def multiply(weights: Jitted, operand: int) -> Jitted:
        fragments, own = weights
        sums = fold(multiply_chunk, start(), in_registers, fragments, operand)
        if overflows:
            sums = fold(multiply_stowed, sums, in_shared, own, operand)
        return finish(sums)

    return Product(load, locate, multiply)


@functools.cache
def narrow_input(g: Geometry, dtype: str, gates: int) -> Product:
    """The operand comes from x straight into registers: `locate(address, live)` fetches it from a thread's row."""
    inputs, parts, tiles, band_units, depth = g.inputs, g.parts, g.input_tiles, g.band_units, g.depth
    tile_numbers, starts = tuple(range(tiles)), tuple(range(0, inputs, depth))
    start, accumulate, finish = _accumulator(dtype, max(tiles, 1))
    fragments_at = _forward_fragments(dtype, gates, g.hidden, inputs, band_units, padded=True)
    fetch, words = _row_reader(dtype, inputs)

    @jit
    def load_fragment(tile: int, k: int, address: int, unit: int) -> Jitted:
        band, part = (ptx.thread() >> 5) // parts, (ptx.thread() >> 5) % parts
        return fragments_at(address, int32(unit + band * band_units), int32(part * tiles), tile, int32(0), k)

    @jit
    def load_chunk(k: int, address: int, unit: int) -> Jitted:
        return each(load_fragment, tile_numbers, k, address, unit)

    @jit
    def fetch_chunk(k: int, address: int, live: bool) -> Jitted:
        own = depth // 4 * (ptx.thread() & 3)
        return fetch(address, own + k, (inputs - own if live else 0) - k)

    return Product(
        jit(lambda address, unit: each(load_chunk, starts, address, unit)),
        jit(lambda address, live: each(fetch_chunk, starts, address, live)),
        jit(lambda weights, raw: finish(fold(accumulate, start(), weights, each(words, raw)))),
    )
