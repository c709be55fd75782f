"""A cell's backward step as the kernels run it.

The first round's products come last, and a persistent kernel exchanges their sums between one turn and the next. Every
gradient is linear in them, so it is split in two: `main` works out all the rest, and `returning` adds their share.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

from ...cell import graph
from ...cell.derivative import derivative
from ...cell.graph import ZERO, Value
from . import places
from .forward import Planes, Variant, forward, part_of, projected_state
from .places import MASK, RESET, SKIPPED, Stage, where

# With these, the zeros in a row that does not exist can give NaN, which must not reach a sum over rows.
_UNBOUNDED = {"divide", "log", "log1p", "sqrt", "exp", "expm1"}


class Backward(NamedTuple):
    rounds: tuple[Stage, ...]  # the gradients of the links of each round after the first, from the last one down
    main: Stage
    returning: Stage
    results: tuple[tuple[Value, ...], ...]  # per link and gate: the place of the gradient of its product or source
    totals: dict[Value, int]  # for each gate of each parameter that is no matrix, the plane that sums its gradient
    gradients: int  # how many planes there are

    @property
    def total_planes(self) -> int:
        return len(set(self.totals.values()))


@functools.cache
def backward(variant: Variant) -> Backward:
    cell, ahead = variant.cell, forward(variant)
    linked, states, vectors = _gradients(variant)
    first_round = {_returned(variant, feed.plane) for feed in ahead.feeds if feed.round == 1}
    everything = [*(value for gates in linked for value in gates), *states, *vectors.values()]
    known = set(places.read(everything, "carried", "output", "scratch", "projected")) - first_round
    guarded = variant.flags or any(part.operation in _UNBOUNDED for part in graph.ordered(everything))

    def early(value: Value, skipped: Value = ZERO) -> Value:
        value = _without(value, first_round)
        return where(SKIPPED, skipped, value) if guarded else value

    def late(value: Value) -> Value:
        value = _without(value, known) if first_round.intersection(graph.leaves([value])) else ZERO
        plain = set(graph.leaves([value])) <= {*first_round, MASK}  # the products of a skipped row are zero already
        return where(SKIPPED, ZERO, value) if guarded and not plain else value

    stages: list[Stage] = [{} for _ in range(max(2, len(cell.rounds)))]
    main, returning = stages[1], stages[0]
    for k, value in enumerate(states):
        main[places.partial(k)] = early(value, places.carried(k))
        returning[places.carried(k)] = variant.unless(RESET, places.partial(k) + late(value))

    # Links that get the same gradients, as an LSTM's two do, share their planes. The latest round writes them.
    planes, results, placed = Planes(), dict[int, tuple[Value, ...]](), set()
    own_feed = {feed.links[0]: feed.plane for feed in ahead.feeds if not feed.weighted}
    for number, links in reversed(list(enumerate(cell.rounds))):
        for k in links:
            link, run = cell.links[k], linked[k]
            if link.gain:
                run = tuple(value * part_of(link.gain, gate) for gate, value in enumerate(run))
            if k in own_feed:
                results[k] = (places.scratch(own_feed[k]),)
            else:
                start = planes.place(*run)
                results[k] = tuple(places.gradient(start + gate) for gate in range(link.gates))
            for place, value in zip(results[k], run, strict=True):
                if place in placed:
                    continue
                placed.add(place)
                if late(value) is ZERO:
                    stages[max(number, 1)][place] = early(value)
                else:  # an input that the first round's source reads
                    waiting = places.partial(len(places.written(main, "partial")))
                    main[waiting], returning[place] = early(value), waiting + late(value)

    sums = Planes()
    totals = {place: sums.place(value) for place, value in vectors.items()}
    for plane, value in enumerate(sums):
        main[places.total(plane)] = places.total(plane) + early(value)
        if late(value) is not ZERO:
            returning[places.total(plane)] = places.total(plane) + late(value)
    by_link = tuple(results[k] for k in range(len(cell.links)))
    return Backward(tuple(reversed(stages[2:])), main, returning, by_link, totals, len(planes))


def _returned(variant: Variant, plane: int) -> Value:
    """Where the gradient of a feed's operand comes back."""
    link = variant.cell.links[forward(variant).feeds[plane].links[0]]
    return (places.projected if link.state == projected_state(variant.cell) else places.scratch)(plane)


def _gradients(variant: Variant) -> tuple[list[tuple[Value, ...]], list[Value], dict[Value, Value]]:
    """Those of the links' results, of the states that entered, and of each gate of the parameters with one per unit."""
    cell, ahead, back = variant.cell, forward(variant), derivative(variant.cell)
    names = ahead.recorded | {graph.vector(k): places.parameter(k, 0) for k in cell.vectors}
    direct = [ZERO] * cell.states  # what reaches a state without passing through the cell's graph
    for k in range(cell.states):
        value = places.carried(k) + (places.output(k) if k < variant.outputs else ZERO)
        direct[k] = places.kept(k) * value if variant.zoneout else ZERO
        names[graph.d_state(k)] = value - direct[k]
    for feed in ahead.feeds:
        link, value = cell.links[feed.links[0]], _returned(variant, feed.plane)
        if link.masked and variant.recurrent_dropout:
            value = value * MASK
        if link.state is None:
            names[graph.d_source(feed.links[0])] = value
        else:
            direct[link.state] += value
    # A feed's links add their products up, so the first one's gradient stands for all.
    absent = {graph.d_source(k) for feed in ahead.feeds for k in feed.links[1:]}

    def placed(value: Value) -> Value:
        return graph.substitute(_without(value, absent), names)

    linked = [tuple(map(placed, gates)) for gates in back.linked]
    vectors = {places.parameter(k, 0): placed(value) for k, value in zip(cell.vectors, back.vectors, strict=True)}
    for k, link in enumerate(cell.links):
        for gate, value in enumerate(linked[k]):
            if link.bias:
                vectors[part_of(link.bias, gate)] = value
            if link.gain:
                vectors[part_of(link.gain, gate)] = value * ahead.recorded[ahead.normalised[k][gate]]
    return linked, [placed(value) + more for value, more in zip(back.states, direct, strict=True)], vectors


def _without(gradient: Value, absent: Collection[Value]) -> Value:
    """`gradient` with zero for some of the leaves that it is linear in, and without the terms that then vanish."""
    new = dict.fromkeys(absent, ZERO)
    for part in graph.ordered([gradient]):
        if not any(operand in new for operand in part.operands):
            continue
        operands = tuple(new.get(operand, operand) for operand in part.operands)
        a, b = (operands * 2)[-2:]  # the last two
        if part.operation == "add":
            new[part] = a + b
        elif part.operation == "subtract":
            new[part] = -b if a is ZERO and b is not ZERO else a - b
        elif (a is b is ZERO) if len(operands) > 2 else ZERO in operands:  # a selection, or else a product
            new[part] = ZERO
        else:
            new[part] = Value(part.operation, operands)
    return new.get(gradient, gradient)
