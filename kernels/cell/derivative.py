"""A cell's backward step, and what the forward step must save for it, derived from the graph."""

import functools
from typing import NamedTuple

from . import graph
from .graph import ZERO, Value
from .operations import OPERATIONS
from .step import Cell


class Derivative(NamedTuple):
    """Every gradient is an expression in `saved`, `state`, `vector`, `d_state` and `d_source` leaves.

    A back end takes the rounds in reverse: it evaluates `linked` for a round's links, which needs `d_source` only of
    later rounds, and takes that back through each link. Where a link's source is a state itself, no `d_source` stands
    for it: the back end adds that to `states`, so a product can accumulate in place.
    """

    saved: tuple[Value, ...]  # of the forward graph
    linked: tuple[tuple[Value, ...], ...]  # per link and gate. Two that are equal are the same object
    states: tuple[Value, ...]  # as they entered the step
    vectors: tuple[Value, ...]  # per `cell.vectors`, to be summed over steps and rows


@functools.cache
def derivative(cell: Cell) -> Derivative:
    seeds = [(update, graph.d_state(k)) for k, update in enumerate(cell.updates)]
    inner = [k for k, link in enumerate(cell.links) if not link.is_input and link.state is None]
    seeds += [(cell.links[k].source, graph.d_source(k)) for k in inner]
    forward = graph.ordered(value for value, _ in seeds)

    gradients: dict[Value, Value] = {}

    def add(value: Value, gradient: Value | None) -> None:
        if gradient is not None:
            gradients[value] = gradients.get(value, ZERO) + gradient

    for seed in seeds:
        add(*seed)
    for value in reversed(forward):
        if value.operands and value in gradients:
            parts = OPERATIONS[value.operation].gradient(value, gradients[value], *value.operands)
            for operand, part in zip(value.operands, parts, strict=True):
                add(operand, part)

    groups = [[graph.linked(k, gate) for gate in range(link.gates)] for k, link in enumerate(cell.links)]
    groups += [[graph.state(k) for k in range(cell.states)], [graph.vector(k) for k in cell.vectors]]
    results = [[gradients.get(leaf, ZERO) for leaf in group] for group in groups]
    saved = _to_save(forward, [result for group in results for result in group])
    stand_ins = {value: graph.saved(k) for k, value in enumerate(saved)}
    *linked, states, vectors = (tuple(graph.substitute(result, stand_ins) for result in group) for group in results)
    return Derivative(saved, tuple(linked), states, vectors)


def _to_save(forward: list[Value], results: list[Value]) -> tuple[Value, ...]:
    """The earliest forward values that `results` read and cannot compute from the state and what is saved already.

    Arithmetic is cheaper than memory here: an LSTM saves its four gates, and works out c and its tanh again.
    """
    own = set(forward)
    backward = [value for value in graph.ordered(results) if value not in own]
    read = {operand for value in backward for operand in value.operands}
    known, saved = set(), []
    for value in forward:
        if value.operation != "linked" and all(operand in known for operand in value.operands):
            known.add(value)
        elif value in read:
            known.add(value)
            saved.append(value)
    return tuple(saved)
