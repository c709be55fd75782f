"""The LSTM, the GRU and the simple RNN. Their parameters have torch's names and layout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from . import graph
from .graph import Value
from .operations import activate
from .step import Cell, Link, Part

PLAIN = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Step:
    """Collects a cell's links. A parameter that the cell was not given is absent from them."""

    def __init__(self, parameters: Sequence[str]) -> None:
        self.parameters, self.links = tuple(parameters), list[Link]()

    def link(self, suffix: str, source: Value, gates: int = 1, first: int = 0, **more: Any) -> list[Value]:
        names = {role: f"{role}_{suffix}" for role in ("weight", "bias", "gain")}
        parts: dict[str, Any] = {
            role: Part(self.parameters.index(n), first) for role, n in names.items() if n in self.parameters
        }
        if not parts:
            return [source]
        self.links.append(Link(source, gates, masked=suffix == "hh", **parts | more))
        return [graph.linked(len(self.links) - 1, gate) for gate in range(gates)]


def _lstm(step: _Step, act: Callable[[Value], Value], gate: Callable[[Value], Value], _: bool) -> list[Value]:
    h, c = graph.state(0), graph.state(1)
    i, f, g, o = map(Value.__add__, step.link("ih", graph.sequence(0), 4), step.link("hh", h, 4))
    c = gate(f) * c + gate(i) * act(g)
    h = gate(o) * act(*step.link("c", c))
    return [*step.link("hr", h, projects=True), c]


def _gru(step: _Step, act: Callable[[Value], Value], gate: Callable[[Value], Value], reset_after: bool) -> list[Value]:
    h = graph.state(0)
    gx, gh = step.link("ih", graph.sequence(0), 3), step.link("hh", h, 3 if reset_after else 2)
    r, z = gate(gx[0] + gh[0]), gate(gx[1] + gh[1])
    n = act(gx[2] + (r * gh[2] if reset_after else step.link("hh", r * h, first=2)[0]))
    return [n + z * (h - n)]


def _rnn(step: _Step, act: Callable[[Value], Value], *_: object) -> list[Value]:
    return [act(step.link("ih", graph.sequence(0))[0] + step.link("hh", graph.state(0))[0])]


_STEPS: dict[str, Callable[..., list[Value]]] = {"lstm": _lstm, "gru": _gru, "rnn": _rnn}


@functools.cache
def builtin(
    kind: str,
    parameters: tuple[str, ...] = PLAIN,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    reset_after: bool = True,
) -> Cell:
    """The cell "lstm", "gru" or "rnn". Biases, layer norm and a projection follow from the parameters named."""
    step = _Step(parameters)
    act, gate = (functools.partial(activate, name) for name in (activation, gate_activation))
    updates = _STEPS[kind](step, act, gate, reset_after)
    return Cell(kind, step.parameters, tuple(step.links), tuple(updates))
