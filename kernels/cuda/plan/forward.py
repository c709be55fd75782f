"""A cell's forward step as the kernels run it: the options written into its graph, and a place for every value."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...cell import graph
from ...cell.derivative import derivative
from ...cell.graph import ZERO, Value
from ...cell.step import Cell, Part
from ...problem import Problem
from . import places
from .places import MASK, RESET, SKIPPED, Stage, where


class Variant(NamedTuple):
    """What kernels are compiled for. Every other field of a `Problem` is an argument."""

    cell: Cell
    dtype: str
    training: bool = False
    outputs: int = 1
    flags: bool = False
    recurrent_dropout: bool = False
    zoneout: bool = False

    @classmethod
    def of(cls, problem: Problem) -> "Variant":
        return cls(**{name: getattr(problem, name) for name in cls._fields})._replace(zoneout=problem.zoneout > 0)

    def unless(self, condition: Value, value: Value, otherwise: Value = ZERO) -> Value:
        """`value`, but for the rows that a flag singles out."""
        return where(condition, otherwise, value) if self.flags else value


class Feed(NamedTuple):
    """A source that goes into recurrent links. Links with weights share one, and any other has its own."""

    round: int
    links: tuple[int, ...]
    operand: Value  # with the options applied
    plane: int  # of scratch: it holds the operand and, in the backward pass, the operand's gradient
    weighted: bool


class Forward(NamedTuple):
    feeds: tuple[Feed, ...]
    results: tuple[tuple[Value, ...], ...]  # per link and gate: the place of the product, or of the bare source
    normalised: dict[int, tuple[Value, ...]]  # the same after the norm, for the links that have one
    update: Stage  # from the links' results to the new states, the outputs and the record
    recorded: dict[Value, Value]  # from what the record keeps, and the derivative's names for that, to its place
    records: int  # how many planes each buffer has
    scratch: int


class Planes(list[Value]):
    """The contents of a buffer's planes."""

    def place(self, *run: Value) -> int:
        """The first of consecutive planes that hold `run`, which are added if there are none."""
        for start in range(len(self)):
            if tuple(self[start : start + len(run)]) == run:
                return start
        self.extend(run)
        return len(self) - len(run)


def part_of(part: Part, gate: int) -> Value:
    return places.parameter(part.parameter, part.gate + gate)


def projected_state(cell: Cell) -> int:
    """The number of the state that is P wide, or -1."""
    return 0 if any(link.projects for link in cell.links) else -1


@functools.cache
def forward(variant: Variant) -> Forward:
    cell = variant.cell
    groups = _feeds(cell)
    results, normalised, inputs, scratch = _locate(cell, groups)
    entered = [variant.unless(RESET, places.carried(k)) for k in range(cell.states)]
    names = {graph.state(k): value for k, value in enumerate(entered)}
    names |= {graph.vector(k): places.parameter(k, 0) for k in cell.vectors}
    names |= _linked(cell, [normalised.get(k, found) for k, found in enumerate(results)])

    feeds = []
    for plane, (number, links) in enumerate(groups):
        link = cell.links[links[0]]
        operand = graph.substitute(link.source, names)
        if link.masked and variant.recurrent_dropout:
            operand = operand * MASK
        if link.state is None:  # NaN from a skipped step, times a zero gradient, would ruin that of the weights
            operand = variant.unless(SKIPPED, operand)
        feeds.append(Feed(number, links, operand, plane, link.weight is not None))

    update: Stage = {}
    for k, (old, new) in enumerate(zip(entered, cell.updates, strict=True)):
        new = graph.substitute(new, names)
        if variant.zoneout:
            new = places.kept(k) * old + (1 - places.kept(k)) * new
        update[places.carried(k)] = variant.unless(SKIPPED, new, old)
        if k < variant.outputs:
            update[places.output(k)] = variant.unless(SKIPPED, new)

    # The record is written over the input products, so the whole sequence costs one buffer.
    planes, recorded = Planes(), {}
    if variant.training:
        back = derivative(cell)
        read = graph.leaves([*(value for gates in back.linked for value in gates), *back.states, *back.vectors])
        wanted = {graph.saved(k): graph.substitute(value, names) for k, value in enumerate(back.saved)}
        wanted |= {leaf: names[leaf] for leaf in read if leaf.operation == "state"}
        for run in normalised.values():
            planes.place(*run)
        wanted |= {value: value for value in (*planes, *(feed.operand for feed in feeds if feed.weighted))}
        recorded = {name: places.record(planes.place(value)) for name, value in wanted.items()}
        update |= {
            places.record(plane): value for plane, value in enumerate(planes) if value is not places.record(plane)
        }
    return Forward(tuple(feeds), results, normalised, update, recorded, max(inputs, len(planes)), scratch)


def _feeds(cell: Cell) -> list[tuple[int, tuple[int, ...]]]:
    """The round and the links of each."""
    found = collections.defaultdict(list)
    for number, links in enumerate(cell.rounds[1:], 1):
        for k in links:
            link = cell.links[k]
            found[number, (link.source, link.masked) if link.weight else k].append(k)
    return [(number, tuple(links)) for (number, _), links in found.items()]


def _locate(
    cell: Cell, feeds: Sequence[tuple[int, tuple[int, ...]]]
) -> tuple[tuple[tuple[Value, ...], ...], dict[int, tuple[Value, ...]], int, int]:
    """Each link's results, and its normalised ones. Then how many planes of the record and of scratch they take."""
    feed_of = {k: plane for plane, (_, links) in enumerate(feeds) for k in links}
    results, normalised, inputs, scratch = [], {}, 0, len(feeds)
    for k, link in enumerate(cell.links):
        gates = range(link.gates)
        if link.is_input:
            run = tuple(places.record(inputs + gate) for gate in gates)
            inputs += link.gates * bool(link.weight or link.gain)
        elif link.weight:
            run = tuple((places.projected if link.projects else places.scratch)(scratch + gate) for gate in gates)
            scratch += link.gates
        else:
            run = (places.scratch(feed_of[k]),)
        results.append(tuple(places.given(k, gate) for gate in gates) if link.is_input and not link.weight else run)
        if link.gain:
            normalised[k] = run
    return tuple(results), normalised, inputs, scratch


def _linked(cell: Cell, results: Sequence[Sequence[Value]]) -> dict[Value, Value]:
    """Each `linked` leaf with its gain and bias."""
    scaled, biases = {}, {}
    for k, link in enumerate(cell.links):
        for gate, value in enumerate(results[k]):
            leaf = graph.linked(k, gate)
            scaled[leaf] = value * part_of(link.gain, gate) if link.gain else value
            biases[leaf] = part_of(link.bias, gate) if link.bias else ZERO

    # Two results that are only ever added up need one bias between them, which a time loop works out ahead.
    roots = [*cell.updates, *(link.source for link in cell.links)]
    parts = graph.ordered(roots)
    uses = collections.Counter([*roots, *(operand for part in parts for operand in part.operands)])
    for part in parts:
        if part.operation == "add" and all(operand in biases and uses[operand] == 1 for operand in part.operands):
            earlier, later = sorted(part.operands, key=lambda leaf: leaf.detail)
            biases[earlier], biases[later] = biases[earlier] + biases[later], ZERO
    return {leaf: value + biases[leaf] for leaf, value in scaled.items()}
