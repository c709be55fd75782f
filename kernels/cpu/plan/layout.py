"""Where a layer's values lie: on the tape, in scratch memory or in the caller's tensors."""

import enum
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ... import noise
from ...cell import graph
from ...cell.graph import Value
from ...cell.step import Link, Part
from ...problem import SKIP, Problem
from ..codegen import pointwise
from ..codegen.host import VECTOR_BYTES
from ..codegen.pointwise import Access, Function, Move, Port
from ..runtime import records
from ..runtime.records import View
from . import equations
from .equations import Phase, Store
from .partition import Partition
from .program import ABSENT, Arena, Draft, Stages, real

Key = tuple[str, int]  # a name without its gate


class Role(enum.IntEnum):
    SEQUENCE = enum.auto()
    FIRST = enum.auto()  # state
    PARAMETER = enum.auto()
    OUTPUT = enum.auto()
    LAST = enum.auto()
    FLAGS = enum.auto()
    STARTS = enum.auto()
    MASK = enum.auto()
    SEEDS = enum.auto()
    # Of a frozen link's product.
    WEIGHT = enum.auto()
    BIAS = enum.auto()
    SCALES = enum.auto()
    SUMS = enum.auto()


class Tensor(NamedTuple):
    """An operand of a layer, which the stack finds for it."""

    role: Role
    number: int = 0
    gradient: bool = False


class Place(NamedTuple):
    view: View
    access: Access = Access.PADDED
    gates: int = 1


class Layout(Draft):
    """A draft of a pass over one layer, with a place for each name that both passes know."""

    def __init__(self, problem: Problem, partition: Partition) -> None:
        super().__init__(problem.dtype, partition)
        self.problem, self.cell = problem, problem.cell
        self.itemsize = np.dtype(problem.dtype).itemsize
        self.lanes = VECTOR_BYTES // self.itemsize
        self.rows = -(-problem.batch // partition.blocks)
        self.flags = self.operand(Tensor(Role.FLAGS)) if problem.flags else ABSENT
        self.starts = self.operand(Tensor(Role.STARTS)) if problem.packed else ABSENT
        self.places: dict[Key, Place] = {}
        self._tape = Arena(records.TAPE)
        self._place_tape()
        self._place_operands()
        self.record_bytes = self._tape.size
        self.scratch = Arena(records.SCRATCH, 0 if problem.training else 2 * self.record_bytes)

    def _place_tape(self) -> None:
        """A link's source is there also in inference, where taking turns saves the team a barrier at each step."""
        problem, places = self.problem, self.places
        read_whole = {equations.bare_state(problem, link) for link in self.cell.links}
        for k in range(self.cell.states):
            state = places["state", k] = self._taped(problem.state_width(k), private=k not in read_whole)
            places["next", k] = state._replace(view=state.view._replace(slot=1))
        for key, units, gates in self.written(equations.forward(equations.sizeless(problem)).phases):
            if key[0] in ("source", "saved"):
                places[key] = self._taped(units, gates, private=key[0] == "saved")
            elif key[0] == "normal":
                places[key] = Place(self._allot(self._tape, self.rows, units, gates, False), gates=gates)
        for k, link in enumerate(self.cell.links):
            if link.gain:
                places["moments", k] = Place(self._tape.narrow_rows(self.rows, self.itemsize, 2), Access.ROW, 2)

    def _place_operands(self) -> None:
        problem, places = self.problem, self.places
        for k, link in enumerate(self.cell.links):
            for kind, part in (("gain", link.gain), ("bias", link.bias)):
                if part:
                    places[kind, k] = Place(self.parameter(part, problem.units(link)), Access.DENSE, link.gates)
            if link.is_input and not link.weight:
                places["linked", k] = self.dense(Role.SEQUENCE, link.source.detail[0], gates=link.gates)
        for parameter in self.cell.vectors:
            places["vector", parameter] = self.dense(Role.PARAMETER, parameter)
        if problem.recurrent_dropout:
            places["mask", 0] = self.dense(Role.MASK)
        if problem.seeded:
            places["threshold", 0] = Place(real(round(problem.zoneout * 2**noise.BITS)), Access.NUMBER)
            for k in range(self.cell.states):
                places["draw", k] = Place(self.operand(Tensor(Role.SEEDS, k)), Access.SEEDS)
        for index, chance in enumerate((problem.zoneout, 1 - problem.zoneout)):
            places["chance", index] = Place(real(chance), Access.NUMBER)

    def written(self, phases: Iterable[Sequence[Phase]]) -> list[tuple[Key, int, int]]:
        """What some phases store, with its units and gates."""
        stores = [(target, phase) for group in phases for phase in group for target, _ in phase.stores]
        stores.sort(key=lambda store: _gate(store[0]))
        shapes = {_key(target): (self.width(phase), _gate(target) + 1) for target, phase in stores}
        return [(key, units, gates) for key, (units, gates) in shapes.items()]

    def width(self, phase: Phase) -> int:
        return self.problem.projection if phase.projected else self.problem.hidden

    def source(self, link: Link) -> Place:
        """Of a link inside the step."""
        state = equations.bare_state(self.problem, link)
        return self.places[
            ("source", equations.source_number(self.problem, link)) if state is None else ("state", state)
        ]

    def dense(self, role: Role, number: int = 0, *, gates: int = 1) -> Place:
        return Place(self.operand(Tensor(role, number)), Access.DENSE, gates)

    def gradient(self, role: Role, number: int, *, gates: int = 1) -> Place:
        """The caller's gradient of a tensor, which may be absent."""
        return Place(self.operand(Tensor(role, number, gradient=True)), Access.OPTIONAL, gates)

    def parameter(self, part: Part, units: int, depth: int | None = None, *, gradient: bool = False) -> View:
        """Rows of `depth` elements or, without that, one row that every batch row reads."""
        row = (depth or 1) * self.itemsize
        return self.operand(
            Tensor(Role.PARAMETER, part.parameter, gradient), part.gate * units * row, row if depth else 0
        )

    def vectors(self, units: int) -> int:
        return -(-units // self.lanes)

    def _allot(self, arena: Arena, rows: int, units: int, gates: int, private: bool) -> View:
        """`private` rows are ones of which no member ever needs more than its own units."""
        return arena.rows(rows, self.vectors(units), gates, self.partition.team if private else 1)

    def _taped(self, units: int, gates: int = 1, *, private: bool) -> Place:
        if units < self.lanes:  # padding would make most of a small layer's tape
            return Place(self._tape.narrow_rows(self.rows, units * self.itemsize, gates), Access.NARROW, gates)
        return Place(self._allot(self._tape, self.rows, units, gates, private), gates=gates)

    def step_rows(self, units: int, gates: int = 1, *, private: bool = True) -> Place:
        return Place(self._allot(self.scratch, self.rows, units, gates, private), gates=gates)

    def chunk_rows(self, units: int, gates: int = 1, *, private: bool = False) -> Place:
        view = self._allot(self.scratch, self.rows * self.partition.chunk_steps, units, gates, private)
        return Place(view._replace(space=records.CHUNK), gates=gates)

    def one_row(self, vectors: int) -> View:
        """Memory that every batch row shares."""
        return self.scratch.rows(1, vectors)._replace(stride=0)

    def compute(
        self,
        stages: Stages,
        units: int,
        stores: Sequence[Store],
        flagged: Sequence[Store] | None = None,
        flag: int = SKIP,
        *,
        places: dict[Key, Place] | None = None,
        scope: int | None = None,
    ) -> None:
        """Adds a pointwise stage. If there are flags, a row with `flag` gets the `flagged` stores instead."""
        flagged, flag = (flagged, flag) if flagged is not None and self.problem.flags else ((), 0)
        used = {key: (places or self.places)[key] for key in _keys((*stores, *flagged))}
        ports = tuple((key, Port(place.access, place.gates)) for key, place in used.items())
        address = _stage(ports, tuple(stores), flag, tuple(flagged), self.dtype)
        stages.run(address, *(place.view for place in used.values()), units, self.flags, scope=scope)

    def copy(
        self,
        stages: Stages,
        units: int,
        pairs: Sequence[tuple[Place | None, Place]],
        *,
        skips: bool = False,
        scope: int | None = None,
    ) -> None:
        """Copies each (source, target), with None as zero. If it `skips`, the rows that are skipped become zero."""
        places: dict[Key, Place] = {}
        stores = []
        for n, (source, target) in enumerate(pairs):
            places |= {("from", n): source or target, ("to", n): target}
            stores += [
                (equations.name("to", n, gate), equations.name("from", n, gate) if source else graph.ZERO)
                for gate in range(target.gates)
            ]
        zeros = [(target, graph.ZERO) for target, _ in stores] if skips else None
        self.compute(stages, units, stores, zeros, places=places, scope=scope)


def _key(name: Value) -> Key:
    return name.operation, name.detail[0]


def _gate(name: Value) -> int:
    return name.detail[1] if len(name.detail) > 1 else 0


@functools.cache
def _keys(stores: tuple[Store, ...]) -> list[Key]:
    return [_key(name) for name in graph.leaves(value for store in stores for value in store)]


@functools.cache
def _stage(
    ports: tuple[tuple[Key, Port], ...], stores: tuple[Store, ...], flag: int, flagged: tuple[Store, ...], dtype: str
) -> int:
    numbers = {key: number for number, (key, _) in enumerate(ports)}

    def moves(pairs: Iterable[Store]) -> tuple[Move, ...]:
        return tuple(Move(numbers[_key(name)], _gate(name), value) for name, value in pairs)

    loads = moves((leaf, leaf) for leaf in graph.leaves(value for _, value in (*stores, *flagged)))
    return pointwise.stage(
        Function(tuple(port for _, port in ports), loads, moves(stores), flag, moves(flagged)), dtype
    )
