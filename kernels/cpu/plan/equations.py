"""The pointwise work of a step, for any sizes: the cell's graph with the options and norms written into it.

A phase is what can be computed between two rounds of links. It reads and writes *names*, which are leaves such as
`state[k]` or `saved[phase, gate]`; the schedule gives each a place in memory. Here `linked[k, gate]` is a link's bare
product, since its norm, its gain and the bias that follows them are pointwise, given the row's `moments`.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...cell import graph
from ...cell.derivative import derivative
from ...cell.graph import ZERO, Value
from ...cell.operations import below
from ...cell.step import Link, Part
from ...problem import Problem, Wanted

Store = tuple[Value, Value]  # a name and its value


def name(kind: str, index: int = 0, gate: int = 0) -> Value:
    return Value(kind, detail=(index, gate))


class Phase(NamedTuple):
    projected: bool  # its rows are P wide, not H
    stores: tuple[Store, ...]
    skipped: tuple[Store, ...] = ()  # for a row that is skipped


class Equations(NamedTuple):
    phases: tuple[tuple[Phase, ...], ...]  # before each round inside the step, in the pass's order; then the last
    gradients: tuple[int, ...] = ()  # for each link, which `gradient` is that of its bare product
    sums: tuple[tuple[Part, int], ...] = ()  # which `sum` is the gradient of a parameter


def sizeless(problem: Problem) -> Problem:
    """All that the equations depend on."""
    any_size = problem._replace(dtype="", steps=1, batch=1, inputs=(), hidden=1, directions=1, initial=False)
    return any_size._replace(
        projection=2 * bool(problem.projection), packed=bool(problem.packed), zoneout=bool(problem.zoneout)
    )


def resets(problem: Problem) -> bool:
    return problem.flags and not problem.packed


def bare_state(problem: Problem, link: Link) -> int | None:
    """The state that a link takes as it is, if there is one."""
    return None if link.masked and problem.recurrent_dropout else link.state


def source_number(problem: Problem, link: Link) -> int:
    """Links that take the same rows share the `source` of the first of them."""
    return [_source(problem, other) for other in problem.cell.links].index(_source(problem, link))


def _source(problem: Problem, link: Link) -> Value:
    return link.source * name("mask") if link.masked and problem.recurrent_dropout else link.source


def _is_projected(problem: Problem, source: Value) -> bool:
    return problem.width(source) != problem.hidden


def _affine(link: Link) -> bool:
    """Whether its bias is added here, and not by its product."""
    return link.bias is not None and (link.gain is not None or link.weight is None)


def _normal(k: int, gate: int) -> Value:
    return (graph.linked(k, gate) - name("moments", k, 0)) * name("moments", k, 1)


def _results(problem: Problem) -> dict[Value, Value]:
    """What each link gives, in terms of its bare product."""
    results = {}
    for k, link in enumerate(problem.cell.links):
        for gate in range(link.gates):
            value = _normal(k, gate) * name("gain", k, gate) if link.gain else graph.linked(k, gate)
            results[graph.linked(k, gate)] = value + name("bias", k, gate) if _affine(link) else value
    return results


def _zoned(problem: Problem, k: int, kept: Value, new: Value) -> Value:
    """`kept` for the units of state k that zoneout holds and `new` for the others; without seeds, the expectation."""
    if not problem.zoneout:
        return new
    if problem.seeded:
        return below(name("draw", k), name("threshold"), kept, new)
    return sum((value * name("chance", n) for n, value in enumerate((kept, new)) if value is not ZERO), ZERO)


class _Phases:
    """Collects stores by phase. A value is computed once, by the first phase that needs it, and carried to others."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.stores: dict[tuple[int, bool], dict[Value, Value]] = collections.defaultdict(dict)
        self.skipped: dict[tuple[int, bool], dict[Value, Value]] = collections.defaultdict(dict)

    def add(self, number: int, projected: bool, target: Value, value: Value, skipped: Value | None = None) -> None:
        self.stores[number, projected][target] = value
        if skipped is not None:
            self.skipped[number, projected][target] = skipped

    def first_needed(self, projected: bool) -> dict[Value, int]:
        found: dict[Value, int] = {}
        for number in range(self.count):
            for value in graph.ordered(self.stores[number, projected].values()):
                found.setdefault(value, number)
        return found

    def finish(self) -> tuple[tuple[Phase, ...], ...]:
        for projected in (False, True):
            self._carry(projected)
        return tuple(
            tuple(
                Phase(projected, tuple(stores.items()), tuple(self.skipped[number, projected].items()))
                for projected in (False, True)
                if (stores := self.stores[number, projected])
            )
            for number in range(self.count)
        )

    def _carry(self, projected: bool) -> None:
        when, phases = self.first_needed(projected), [self.stores[number, projected] for number in range(self.count)]
        uses = [(operand, number) for value, number in when.items() for operand in value.operands]
        uses += [(value, number) for number, stores in enumerate(phases) for value in stores.values()]
        stored = {
            value: target
            for number, stores in enumerate(phases)
            for target, value in stores.items()
            if target.operation in ("source", "saved", "normal") and when[value] == number
        }
        carried: dict[Value, Value] = {}
        for value, number in uses:
            if value.operands and when[value] < number and value not in carried:
                carried[value] = stored.get(value) or name("carried", 2 * len(carried) + projected)
                phases[when[value]][carried[value]] = value
        for number, stores in enumerate(phases):
            earlier = {value: target for value, target in carried.items() if when[value] < number}
            stores.update({target: graph.substitute(value, earlier) for target, value in stores.items()})


@functools.cache
def forward(problem: Problem) -> Equations:
    """For a `sizeless` problem."""
    return Equations(_forward(problem)[0].finish())


def _forward(problem: Problem) -> tuple[_Phases, list[Value]]:
    """The phases, and how the backward pass gets each value that the derivative saves."""
    cell, results = problem.cell, _results(problem)
    phases, last = _Phases(len(cell.rounds)), len(cell.rounds) - 1
    for number, links in enumerate(cell.rounds[1:]):
        for link in (cell.links[k] for k in links):
            if bare_state(problem, link) is None:
                target, value = name("source", source_number(problem, link)), _source(problem, link)
                phases.add(number, _is_projected(problem, link.source), target, graph.substitute(value, results), ZERO)

    for k, update in enumerate(cell.updates):
        projected = _is_projected(problem, graph.state(k))
        new = _zoned(problem, k, graph.state(k), graph.substitute(update, results))
        phases.add(last, projected, name("next", k), new, graph.state(k))
        if k < problem.outputs:
            phases.add(last, projected, name("output", k), new, None if problem.packed else ZERO)
    return phases, _save(problem, phases) if problem.training else []


def _save(problem: Problem, phases: _Phases) -> list[Value]:
    """Adds the stores that fill the tape. What is there already, or in a sequence, is not stored again."""
    cell, results, last = problem.cell, _results(problem), phases.count - 1
    when = {projected: phases.first_needed(projected) for projected in (False, True)}
    known = {} if resets(problem) or problem.zoneout else {new: name("next", k) for k, new in enumerate(cell.updates)}
    for k, link in enumerate(cell.links):
        for gate in range(link.gates):
            leaf, normal = graph.linked(k, gate), _normal(k, gate)
            if link.gain:
                phases.add(when[link.projects].get(normal, last), link.projects, name("normal", k, gate), normal)
                known[leaf] = graph.substitute(results[leaf], {normal: name("normal", k, gate)})
            elif link.is_input and not link.weight:
                known[leaf] = results[leaf]

    counts = [0] * phases.count
    for value in derivative(cell).saved:
        if value not in known:
            number = when[False][full := graph.substitute(value, results)]
            known[value] = name("saved", number, counts[number])
            phases.add(number, False, known[value], full)
            counts[number] += 1
    return [known[value] for value in derivative(cell).saved]


@functools.cache
def backward(problem: Problem, wanted: Wanted, upstream: tuple[bool, ...]) -> Equations:
    """For a `sizeless` problem. `upstream` says which of the output sequences have a gradient.

    The gradient of a link whose source is a state waits for the last phase, as its product adds to that phase's result.
    """
    cell, derived = problem.cell, derivative(problem.cell)
    phases, last = _Phases(len(cell.rounds)), len(cell.rounds) - 1
    leaves = {graph.saved(n): value for n, value in enumerate(_forward(problem)[1])}
    arriving = [graph.d_state(k) for k in range(cell.states)]
    for k, given in enumerate(upstream):
        arriving[k] += name("d_output", k) if given else ZERO
    leaves |= {graph.d_state(k): _zoned(problem, k, ZERO, gradient) for k, gradient in enumerate(arriving)}
    if problem.recurrent_dropout:
        leaves |= {
            graph.d_source(k): graph.d_source(k) * name("mask") for k, link in enumerate(cell.links) if link.masked
        }

    numbered: dict[tuple[str, bool, tuple[Value, ...]], int] = {}

    def add(kind: str, number: int, projected: bool, values: Iterable[Value]) -> int:
        """Equal rows are stored once."""
        key = kind, projected, tuple(values)
        if key not in numbered:
            index = numbered[key] = len(numbered)
            for gate, value in enumerate(key[2]):
                phases.add(number, projected, name(kind, index, gate), value, ZERO if kind == "gradient" else None)
        return numbered[key]

    def full(values: Sequence[Value]) -> list[Value]:
        return [graph.substitute(value, leaves) for value in values]

    turns = {k: last - number for number, links in enumerate(cell.rounds) for k in links}
    turns |= {k: last for k, link in enumerate(cell.links) if link.state is not None}
    gradients, sums = [0] * len(cell.links), []
    for k in sorted(turns, key=turns.__getitem__):
        link, number, values = cell.links[k], turns[k], full(derived.linked[k])
        if wanted.parameters and link.bias and _affine(link):
            sums.append((link.bias, add("sum", number, link.projects, values)))
        if wanted.parameters and link.gain:
            along = (value * name("normal", k, gate) for gate, value in enumerate(values))
            sums.append((link.gain, add("sum", number, link.projects, along)))
        if wanted.parameters and link.weight and not link.is_input:
            state, index = bare_state(problem, link), source_number(problem, link)
            value = name("source", index) if state is None else graph.state(state)
            phases.add(last, _is_projected(problem, link.source), name("listed", index), value, ZERO)
        if link.gain:
            values = [value * name("gain", k, gate) for gate, value in enumerate(values)]
        gradients[k] = add("gradient", number, link.projects, values)

    if wanted.parameters:
        vectors = zip(cell.vectors, full(derived.vectors), strict=True)
        sums += [(Part(parameter), add("sum", last, False, [value])) for parameter, value in vectors]
    for k, value in enumerate(full(derived.states)):
        around = _zoned(problem, k, arriving[k], ZERO)
        phases.add(last, _is_projected(problem, graph.state(k)), graph.d_state(k), value + around)
    return Equations(phases.finish(), tuple(gradients), tuple(sums))
