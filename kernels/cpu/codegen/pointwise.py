"""Compiles expressions of a cell's graph into a stage that applies them to rows of units.

This emits LLVM IR without Numba, so a new cell's stages take a fraction of a second.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import cgutils, types

from ... import noise
from ...cell.graph import Value, ordered, substitute
from ...cell.operations import evaluate
from . import compiler
from .arithmetic import POLYNOMIALS, arithmetic
from .frame import Frame
from .vector import FUSE, I32, I64, Emitter, VectorType

RUN = 4  # vectors


class Access(enum.Enum):
    """How a stage reaches one of its arguments."""

    PADDED = enum.auto()  # the kernels' own rows, [block][gate][lane]. Stores zero the padding
    SUM = enum.auto()  # the same, but stores add to what is there
    DENSE = enum.auto()  # torch's rows, [gate][unit]. Nothing outside them is touched
    OPTIONAL = enum.auto()  # the same, or a null address, which reads as zero
    NARROW = enum.auto()  # dense, shorter than a vector, and followed by room for a store to spill into
    ROW = enum.auto()  # one number per row and gate
    NUMBER = enum.auto()  # a float64
    SEEDS = enum.auto()  # dense int32, which read as zoneout's draws


class Port(NamedTuple):
    access: Access
    gates: int = 1


class Move(NamedTuple):
    """A load of a leaf, or a store of any value, at one gate of a port."""

    port: int
    gate: int
    value: Value


class Function(NamedTuple):
    """A stage. Its arguments are one per port, the number of units, and the rows' flags.

    For each vector of units all loads come before all stores, so it may work in place.
    """

    ports: tuple[Port, ...]
    loads: tuple[Move, ...]
    stores: tuple[Move, ...]
    flag: int = 0  # a row whose flags have this bit gets the other stores
    flagged: tuple[Move, ...] = ()


@functools.cache
def stage(function: Function, dtype: str) -> int:
    """The address of the compiled stage. Functions that differ only in what their leaves are called share it."""
    names = {value: Value("port", detail=(port, gate)) for port, gate, value in function.loads}

    def renamed(moves: Sequence[Move]) -> tuple[Move, ...]:
        return tuple(move._replace(value=substitute(move.value, names)) for move in moves)

    plain = function._replace(loads=(), stores=renamed(function.stores), flagged=renamed(function.flagged))
    return compiler.load((plain, dtype), lambda: stage_module(plain, dtype))


def stage_module(function: Function, dtype: str) -> Any:
    """For a function whose leaves are `port[index, gate]`."""
    return _Stage(function, dtype).module()


def _at_once(stores: Sequence[Move]) -> int:
    """How many vectors to work on together.

    A polynomial is a long chain of dependencies, and a core does not see past a few of them into the next vector.
    Taking four made an LSTM's pass 7% to 16% quicker. Where memory sets the pace, as going backward, it was slower.
    """
    slow = sum(value.operation in POLYNOMIALS for value in ordered(move.value for move in stores))
    return 1 if slow < 2 else RUN if slow <= 6 else RUN // 2


class _Spot(NamedTuple):
    """One vector of units."""

    row: Any
    block: Any
    count: Any = None  # the units from here to the end of the row, if they may not fill it


class _Stage:
    """Emits loops along the rows for runs of whole vectors, and down the columns for the rest.

    So the rows of a small layer, too, are worked on together, and do not each pay for starting a loop.
    """

    def __init__(self, function: Function, dtype: str) -> None:
        self.function, self.frame = function, Frame(ir.Module())
        self.vector, self.at_once = VectorType(getattr(types, dtype)), _at_once(function.stores)
        self.e = Emitter(self.frame.builder, self.vector)
        self.ports = [self.frame.rows(index) for index in range(len(function.ports))]
        self.units, self.flags = self.frame.number(len(self.ports)), self.frame.rows(len(self.ports) + 1)

    def module(self) -> Any:
        e, rows = self.e, self.frame.share.rows
        first, last = self._own_blocks()
        whole = e.udiv(self.units, I64(e.lanes))
        edge = e.select(e.icmp_signed("<", whole, last), whole, last)
        split = e.add(first, e.mul(e.sdiv(e.sub(edge, first), I64(RUN)), I64(RUN)))
        with e.if_then(e.icmp_signed("<", first, split)), cgutils.for_range(e.builder, rows) as loop:
            self._by_flag(loop.index, lambda stores, count: self._along(stores, count, loop.index, first, split))
        with cgutils.for_range(e.builder, last, start=split) as loop:
            self._down(loop.index)
        e.ret_void()
        return llvm.parse_assembly(str(e.module))

    def _own_blocks(self) -> list[Any]:
        """As `stages.portion`."""
        e, share = self.e, self.frame.share
        blocks, before = e.udiv(e.add(self.units, I64(e.lanes - 1)), I64(e.lanes)), e.block
        with e.if_then(e.icmp_signed(">", share.team, I64(1))):
            parts = [e.udiv(e.mul(blocks, e.add(share.member, I64(n))), share.team) for n in range(2)]
            inside = e.block
        return [
            self._merged((own, inside), (every, before)) for own, every in zip(parts, (I64(0), blocks), strict=True)
        ]

    def _merged(self, *incoming: tuple[Any, Any]) -> Any:
        merged = self.e.phi(incoming[0][0].type)
        for value, block in incoming:
            merged.add_incoming(value, block)
        return merged

    def _flagged(self, rows: Sequence[Any]) -> Any:
        """Whether any of these rows is."""
        e = self.e
        if not self.function.flag:
            return cgutils.false_bit
        flags = functools.reduce(e.or_, (e.read(self._row(self.flags, r), of=ir.IntType(8)) for r in rows))
        return cgutils.is_true(e.builder, e.and_(flags, flags.type(self.function.flag)))

    def _by_flag(self, r: Any, emit: Callable[[Sequence[Move], int], None]) -> None:
        """Emits a row's stores of either kind, with how many vectors they can take at once."""
        with self.e.if_else(self._flagged([r])) as (flagged, clear):
            with flagged:
                emit(self.function.flagged, 1)
            with clear:
                emit(self.function.stores, self.at_once)

    def _along(self, stores: Sequence[Move], count: int, r: Any, first: Any, last: Any) -> None:
        if stores:
            with cgutils.for_range_slice(self.e.builder, first, last, I64(count)) as (block, _):
                self._compute(stores, [_Spot(r, self.e.add(block, I64(n))) for n in range(count)])

    def _down(self, block: Any) -> None:
        """Takes rows together where none of them is flagged."""
        e, total, function = self.e, self.frame.share.rows, self.function
        count = e.sub(self.units, e.mul(block, I64(e.lanes)))
        with cgutils.for_range_slice(e.builder, I64(0), total, I64(self.at_once)) as (start, _):
            rows = [e.add(start, I64(n)) for n in range(self.at_once)]
            if self.at_once == 1:
                self._by_flag(start, lambda stores, _: self._compute(stores, [_Spot(start, block, count)]))
                return
            done = e.append_basic_block()
            with e.if_then(e.icmp_signed("<", rows[-1], total)), e.if_then(e.not_(self._flagged(rows))):
                self._compute(function.stores, [_Spot(r, block, count) for r in rows])
                e.branch(done)
            end = e.select(e.icmp_signed("<", rows[-1], total), e.add(rows[-1], I64(1)), total)
            with cgutils.for_range(e.builder, end, start=start) as loop:
                self._by_flag(loop.index, lambda stores, _: self._compute(stores, [_Spot(loop.index, block, count)]))
            e.branch(done)
            e.position_at_end(done)

    def _compute(self, stores: Sequence[Move], spots: Sequence[_Spot]) -> None:
        """Several spots are joined into one long vector, so that their instructions alternate."""
        e = self.e

        def load(leaf: Value) -> Any:
            parts = [self._load(leaf.detail[0], leaf.detail[1], spot) for spot in spots]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [e.shuffle(a, b, list(range(2 * a.type.count))) for a, b in pairs]
            return parts[0]

        long = Emitter(e.builder, self.vector, len(spots))
        results = evaluate((move.value for move in stores), load, arithmetic(long))
        for n, spot in enumerate(spots):
            for move, result in zip(stores, results, strict=True):
                part = e.shuffle(result, result, list(range(n * e.lanes, (n + 1) * e.lanes)))
                self._store(move.port, move.gate, spot, part)

    def _row(self, rows: tuple[Any, Any], r: Any) -> Any:
        address, stride = rows
        return self.e.gep(self.e.inttoptr(address, cgutils.voidptr_t), [self.e.mul(r, stride)])

    def _pointer(self, index: int, gate: int, spot: _Spot) -> Any:
        e, (access, gates) = self.e, self.function.ports[index]
        if access in (Access.PADDED, Access.SUM):
            column = e.add(e.mul(spot.block, I64(gates * e.lanes)), I64(gate * e.lanes))
        elif access is Access.ROW:
            column = I64(gate)
        else:
            column = e.add(e.mul(spot.block, I64(e.lanes)), e.mul(self.units, I64(gate)))
        size = 4 if access is Access.SEEDS else e.itemsize
        return e.gep(self._row(self.ports[index], spot.row), [e.mul(column, I64(size))])

    def _exactly(self, spot: _Spot, emit: Callable[[Any], Any]) -> Any:
        """Emits an access that touches nothing past the end of the row. `emit` takes a mask or None."""
        return emit(None) if spot.count is None else self.e.whole_or_part(spot.count, emit)

    def _present(self, index: int) -> Any:
        return self.e.if_then(cgutils.is_true(self.e.builder, self.ports[index][0]))

    def _load(self, index: int, gate: int, spot: _Spot) -> Any:
        e, access, pointer = self.e, self.function.ports[index].access, self._pointer(index, gate, spot)
        if access is Access.NUMBER:
            return e.splat(e.fptrunc(e.bitcast(self.ports[index][0], ir.DoubleType()), e.type.element))
        if access is Access.ROW:
            return e.splat(e.read(pointer, of=e.type.element))
        if access is Access.SEEDS:
            mask = None if spot.count is None else e.first_lanes(spot.count)
            seeds, t = e.read(pointer, mask, ir.VectorType(I32, e.lanes)), e.splat(e.trunc(self.frame.share.t, I32))
            return e.sitofp(noise.emit_draw(e.builder, seeds, t), e.type)
        if access is Access.OPTIONAL:
            before = e.block
            with self._present(index):
                found = self._exactly(spot, functools.partial(e.read, pointer)), e.block
            return self._merged(found, (e.zero, before))
        return self._exactly(spot, functools.partial(e.read, pointer)) if access is Access.DENSE else e.read(pointer)

    def _store(self, index: int, gate: int, spot: _Spot, value: Any) -> None:
        e, access, pointer = self.e, self.function.ports[index].access, self._pointer(index, gate, spot)
        if access is Access.OPTIONAL:
            with self._present(index):
                self._exactly(spot, functools.partial(e.write, pointer, value))
        elif access is Access.DENSE:
            self._exactly(spot, functools.partial(e.write, pointer, value))
        elif access is Access.SUM:
            e.write(pointer, e.fadd(e.read(pointer), value, flags=FUSE))
        elif access is Access.PADDED and spot.count is not None:
            e.write(pointer, e.select(e.first_lanes(spot.count), value, e.zero))
        else:
            e.write(pointer, value)
