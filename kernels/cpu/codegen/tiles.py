"""The register tiles. They are emitted as LLVM IR because their shape must be unrolled to stay in registers."""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import cgutils, types

from .host import REGISTERS
from .vector import I64, Emitter, VectorType, inline, primitive

PANEL = 4 if REGISTERS == 32 else 2  # vectors across a tile
MOST_ROWS = 8  # each row takes an address register
CHAINS = 8  # independent multiply-adds that keep two pipes of latency four busy


def _tile_rows(vectors: int, spare: int) -> int:
    """As many as leave registers for one row of the right operand and one broadcast, and `spare` others."""
    return min(MOST_ROWS, (REGISTERS - vectors - 1 - spare) // vectors)


tile_rows = inline(_tile_rows)


class Terms:
    """The arithmetic of a tile. `narrow` has that of frozen weights, which may take `more` arguments."""

    def __init__(self, e: Emitter, *more: Any) -> None:
        self.e, self.more = e, more

    @classmethod
    def spare(cls) -> int:
        """The registers that it needs for itself."""
        return 0

    def ways(self, rows: int, vectors: int) -> int:
        """A small tile splits the depth to have enough chains."""
        return max(1, min(4, CHAINS // (rows * vectors)))

    def right(self, b: Any, k: Any, vector: int) -> Any:
        return self.e.read(self.e.pointer(b, k, I64(vector * self.e.lanes)))

    def add_product(self, left: Any, right: Any, total: Any) -> Any:
        return self.e.intrinsic("fmuladd", self.e.type, left, right, total)

    def add(self, total: Any, other: Any) -> Any:
        return self.e.fadd(total, other)

    def result(self, total: Any, r: Any, column: Any) -> Any:
        return total


def product_tile_of(kind: type[Terms], transposed: bool = False) -> Callable[..., None]:
    def shape(terms: Terms, rows: int, vectors: int, a: Any, b: Any, start: Any, out: Any, depth: Any) -> None:
        e = terms.e
        places = [(I64(r), I64(v * e.lanes)) for r in range(rows) for v in range(vectors)]
        ways = terms.ways(rows, vectors)
        sums = [[cgutils.alloca_once_value(e.builder, e.zero) for _ in places] for _ in range(ways)]

        def add_outer_product(k: Any, into: list[Any]) -> None:
            right = [terms.right(b, k, v) for v in range(vectors)]
            for r in range(rows):
                pointer = e.pointer(a, k, I64(r)) if transposed else e.pointer(a, I64(r), k)
                left = e.splat(e.read(pointer, of=e.type.element))
                for vector, slot in zip(right, into[r * vectors :], strict=False):
                    e.store(terms.add_product(left, vector, e.load(slot)), slot)

        rounds = e.udiv(depth, I64(ways))
        with cgutils.for_range(e.builder, rounds) as loop:
            for way in range(ways):
                add_outer_product(e.add(e.mul(loop.index, I64(ways)), I64(way)), sums[way])
        if ways > 1:
            with cgutils.for_range(e.builder, depth, start=e.mul(rounds, I64(ways))) as loop:
                add_outer_product(loop.index, sums[0])

        for place, *slots in zip(places, *sums, strict=True):
            e.store(terms.result(functools.reduce(terms.add, map(e.load, slots)), *place), slots[0])
        # Adding `start` last keeps a long sum accurate, and keeps a cache miss off the chain of multiply-adds.
        with e.if_then(e.icmp_signed("!=", e.extract_value(start, 0), I64(0))):
            for place, slot in zip(places, sums[0], strict=True):
                e.store(e.fadd(e.load(slot), e.read(e.pointer(start, *place))), slot)
        for place, slot in zip(places, sums[0], strict=True):
            e.write(e.pointer(out, *place), e.load(slot))

    def tile(e: Emitter, a: Any, b: Any, start: Any, out: Any, rows: Any, vectors: Any, depth: Any, *more: Any) -> None:
        done = e.append_basic_block()
        switch = e.switch(e.add(e.mul(vectors, I64(MOST_ROWS)), rows), done)
        for width in range(1, PANEL + 1):
            for height in range(1, _tile_rows(width, kind.spare()) + 1):
                e.position_at_end(e.append_basic_block())
                switch.add_case(I64(width * MOST_ROWS + height), e.block)
                shape(kind(e, *more), height, width, a, b, start, out, depth)
                e.branch(done)
        e.position_at_end(done)

    return primitive(types.none)(tile)


# (a, b, start, out, rows, vectors, depth): out = start + a @ b for one tile, with a null `start` as zero.
product_tile = product_tile_of(Terms)
transposed_product_tile = product_tile_of(Terms, transposed=True)  # the same with a.T


def _interleave(e: Emitter, a: Any, b: Any, span: int) -> tuple[Any, Any]:
    """Views (a, b) as 2 x 2 blocks of `span` lanes and transposes each."""
    low = [lane if not lane & span else e.lanes + lane - span for lane in range(e.lanes)]
    return e.shuffle(a, b, low), e.shuffle(a, b, [lane + span for lane in low])


def _spans(e: Emitter) -> list[int]:
    return [1 << bit for bit in range(e.lanes.bit_length() - 1)]


def _clamped(e: Emitter, r: int, rows: Any) -> Any:
    return e.select(e.icmp_signed("<", I64(r), rows), I64(r), e.sub(rows, I64(1)))


@primitive(types.none)
def transpose_tile(e: Emitter, source: Any, out: Any, rows: Any, columns: Any) -> None:
    """out = source.T for up to a vector's length of rows and columns. Nothing outside them is touched."""

    def emit(edge: bool) -> None:
        load_mask, store_mask = (e.first_lanes(columns), e.first_lanes(rows)) if edge else (None, None)
        indices = [_clamped(e, r, rows) if edge else I64(r) for r in range(e.lanes)]
        block = [e.read(e.pointer(source, r, I64(0)), load_mask) for r in indices]
        for span in _spans(e):
            for r in range(e.lanes):
                if not r & span:
                    block[r], block[r + span] = _interleave(e, block[r], block[r + span], span)
        for column, vector in enumerate(block):
            with e.if_then(e.icmp_signed("<", I64(column), columns) if edge else cgutils.true_bit):
                e.write(e.pointer(out, I64(column), I64(0)), vector, store_mask)

    whole = e.and_(*(e.icmp_signed(">=", size, I64(e.lanes)) for size in (rows, columns)))
    with e.if_else(whole) as (inside, edge):
        with inside:
            emit(edge=False)
        with edge:
            emit(edge=True)


@primitive(VectorType)
def dot_tile(e: Emitter, a: Any, b: Any, rows: Any, depth: Any) -> Any:
    """Lane r is the dot product of a's first row with b's row r. Lanes from `rows` on repeat the last."""
    sums = [cgutils.alloca_once_value(e.builder, e.zero) for _ in range(e.lanes)]
    indices = [_clamped(e, r, rows) for r in range(e.lanes)]

    def accumulate(column: Any, mask: Any) -> None:
        left = e.read(e.pointer(a, I64(0), column), mask)
        for r, slot in zip(indices, sums, strict=True):
            e.store(e.intrinsic("fmuladd", e.type, left, e.read(e.pointer(b, r, column), mask), e.load(slot)), slot)

    with cgutils.for_range(e.builder, e.udiv(depth, I64(e.lanes))) as loop:
        accumulate(e.mul(loop.index, I64(e.lanes)), None)
    rest = e.urem(depth, I64(e.lanes))
    with e.if_then(e.icmp_signed(">", rest, I64(0))):
        accumulate(e.sub(depth, rest), e.first_lanes(rest))

    block = [e.load(slot) for slot in sums]
    for span in _spans(e):
        block = [e.fadd(*_interleave(e, a, b, span)) for a, b in zip(block[::2], block[1::2], strict=True)]
    return block[0]
