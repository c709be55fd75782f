"""Compiles expressions of a cell's graph into a stage that applies them to rows of units.

This emits LLVM IR without Numba, so a new cell's stages take a fraction of a second.
"""

import enum
import functools
from collections.abc import Sequence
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


def _blocks_at_once(stores: Sequence[Move]) -> tuple[int, ...]:
    """How many vectors each loop along a row takes at a time.

    A polynomial is a long chain of dependencies, and a core does not see past a few of them into the next vector.
    Taking four made an LSTM's pass 7% to 16% quicker. Where memory sets the pace, as going backward, it was slower.
    """
    slow = sum(value.operation in POLYNOMIALS for value in ordered(move.value for move in stores))
    return (1,) if slow < 2 else (4, 2, 1) if slow <= 6 else (2, 1)


class _Stage:
    """Emits a loop over rows, and in it one over the member's vectors."""

    def __init__(self, function: Function, dtype: str) -> None:
        self.function, self.frame = function, Frame(ir.Module())
        self.vector = VectorType(getattr(types, dtype))
        self.e = e = Emitter(self.frame.builder, self.vector)
        self.units, share, lanes = self.frame.number(len(function.ports)), self.frame.share, I64(e.lanes)
        self.rows = [self.frame.rows(index) for index in range(len(function.ports))]

        blocks, before = e.udiv(e.add(self.units, I64(e.lanes - 1)), lanes), e.block
        with e.if_then(e.icmp_signed(">", share.team, I64(1))):  # as `stages.portion`
            parts = [e.udiv(e.mul(blocks, e.add(share.member, I64(n))), share.team) for n in range(2)]
            inside = e.block
        self.first, self.last = e.phi(I64), e.phi(I64)
        for end, whole, part in zip((self.first, self.last), (I64(0), blocks), parts, strict=True):
            end.add_incoming(whole, before)
            end.add_incoming(part, inside)
        whole = e.udiv(self.units, lanes)
        self.edge = e.select(e.icmp_signed("<", whole, self.last), whole, self.last)  # where whole vectors end
        self.has_edge = e.and_(e.icmp_signed("<", self.edge, self.last), e.icmp_signed("<", self.first, self.last))
        self.mask = e.first_lanes(e.urem(self.units, lanes))

    def module(self) -> Any:
        e, function = self.e, self.function
        flags = self.frame.rows(len(function.ports) + 1)
        with cgutils.for_range(e.builder, self.frame.share.rows) as loop:
            if function.flag:
                byte = e.read(self._row(flags, loop.index), of=ir.IntType(8))
                with e.if_else(cgutils.is_true(e.builder, e.and_(byte, byte.type(function.flag)))) as branches:
                    for branch, stores in zip(branches, (function.flagged, function.stores), strict=True):
                        with branch:
                            self._along_row(stores, loop.index)
            else:
                self._along_row(function.stores, loop.index)
        e.ret_void()
        return llvm.parse_assembly(str(e.module))

    def _row(self, rows: tuple[Any, Any], r: Any) -> Any:
        address, stride = rows
        return self.e.gep(self.e.inttoptr(address, cgutils.voidptr_t), [self.e.mul(r, stride)])

    def _along_row(self, stores: Sequence[Move], r: Any) -> None:
        if not stores:
            return
        e, self.starts = self.e, [self._row(rows, r) for rows in self.rows]
        start = self.first
        for count in _blocks_at_once(stores):
            end = e.sub(self.edge, e.srem(e.sub(self.edge, start), I64(count)))
            with cgutils.for_range_slice(e.builder, start, end, I64(count)) as (block, _):
                self._vectors(stores, [e.add(block, I64(n)) for n in range(count)], None)
            start = end
        with e.if_then(self.has_edge):
            self._vectors(stores, [self.edge], self.mask)

    def _vectors(self, stores: Sequence[Move], blocks: Sequence[Any], mask: Any) -> None:
        """Several blocks are joined into one long vector, so that their instructions alternate."""
        e = self.e

        def load(leaf: Value) -> Any:
            parts = [self._load(*leaf.detail, block=block, mask=mask) for block in blocks]
            while len(parts) > 1:
                parts = [
                    e.shuffle(a, b, list(range(2 * a.type.count))) for a, b in zip(parts[::2], parts[1::2], strict=True)
                ]
            return parts[0]

        long = Emitter(e.builder, self.vector, len(blocks))
        results = evaluate((move.value for move in stores), load, arithmetic(long))
        for n, block in enumerate(blocks):
            for move, result in zip(stores, results, strict=True):
                part = e.shuffle(result, result, list(range(n * e.lanes, (n + 1) * e.lanes)))
                self._store(move.port, move.gate, part, block, mask)

    def _pointer(self, index: int, gate: int, block: Any) -> Any:
        e, (access, gates) = self.e, self.function.ports[index]
        if access in (Access.PADDED, Access.SUM):
            column = e.add(e.mul(block, I64(gates * e.lanes)), I64(gate * e.lanes))
        elif access is Access.ROW:
            column = I64(gate)
        else:
            column = e.add(e.mul(block, I64(e.lanes)), e.mul(self.units, I64(gate)))
        return e.gep(self.starts[index], [e.mul(column, I64(4 if access is Access.SEEDS else e.itemsize))])

    def _present(self, index: int) -> Any:
        return self.e.if_then(cgutils.is_true(self.e.builder, self.rows[index][0]))

    def _load(self, index: int, gate: int, *, block: Any, mask: Any) -> Any:
        e, access, pointer = self.e, self.function.ports[index].access, self._pointer(index, gate, block)
        if access is Access.NUMBER:
            number = e.bitcast(self.rows[index][0], ir.DoubleType())
            return e.splat(e.fptrunc(number, e.type.element))
        if access is Access.ROW:
            return e.splat(e.read(pointer, of=e.type.element))
        if access is Access.SEEDS:
            seeds, t = e.read(pointer, mask, ir.VectorType(I32, e.lanes)), e.splat(e.trunc(self.frame.share.t, I32))
            return e.sitofp(noise.emit_draw(e.builder, seeds, t), e.type)
        if access is Access.OPTIONAL:
            before = e.block
            with self._present(index):
                value, inside = e.read(pointer, mask), e.block
            merged = e.phi(e.type)
            merged.add_incoming(e.zero, before)
            merged.add_incoming(value, inside)
            return merged
        return e.read(pointer, mask if access is Access.DENSE else None)

    def _store(self, index: int, gate: int, value: Any, block: Any, mask: Any) -> None:
        e, access, pointer = self.e, self.function.ports[index].access, self._pointer(index, gate, block)
        if access is Access.OPTIONAL:
            with self._present(index):
                e.write(pointer, value, mask)
        elif access is Access.DENSE:
            e.write(pointer, value, mask)
        elif access is Access.SUM:
            e.write(pointer, e.fadd(e.read(pointer), value, flags=FUSE))
        else:
            e.write(pointer, value if mask is None or access is Access.NARROW else e.select(mask, value, e.zero))
