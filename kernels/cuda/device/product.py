"""The products on tensor cores: how their weights, operand and sums are laid out.

Weights are the M side and a tile's 8 sequences the N side. K is counted here in 32-bit words, each one TF32 value or
two of 16 bits, and in words the two kinds of fragment are alike. The order of M and of K inside a product is free,
and is chosen so that every access is a wide one. With g, t = divmod(lane, 4), a thread holds, of 16 rows by 16 words
of weights, rows 2g and 2g+1 at words 4t to 4t+3. It multiplies them by words 4t to 4t+3 of sequence g, one 16-byte
load, and gets rows 2g and 2g+1 of sequences 2t and 2t+1, one 16-byte store.
"""

import functools

from ..plan.geometry import BLOCK_BYTES
from . import ptx
from .compiler import Jitted, each, fold, int32, jit
from .lanes import join, split, zeros

_zeros4 = zeros("float32", 4)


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
def accumulator(dtype: str, tiles: int) -> tuple[Jitted, Jitted, Jitted]:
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
