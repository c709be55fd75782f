"""Cells that are not built in, each of a shape that asks something else of the kernels."""

import random

from rnnfast_kernels.cell import graph
from rnnfast_kernels.cell.graph import apply, sequence, state
from rnnfast_kernels.cell.operations import OPERATIONS, at_most, below
from rnnfast_kernels.cell.step import Cell, Link, Part
from rnnfast_kernels.problem import Problem


class Sketch:
    """Collects a cell's links, and gives each of their parts a parameter of its own."""

    def __init__(self):
        self.parameters, self.links = [], []

    def _new(self, name):
        self.parameters.append(name)
        return len(self.parameters) - 1

    def vector(self):
        return graph.vector(self._new("vector"))

    def link(self, source, gates=1, parts=("weight", "bias"), **more):
        self.links.append(Link(source, gates, **{name: Part(self._new(name)) for name in parts}, **more))
        return [graph.linked(len(self.links) - 1, gate) for gate in range(gates)]

    def cell(self, name, *updates):
        return Cell(name, tuple(self.parameters), tuple(self.links), updates)


def tanh(x):
    return apply("tanh", x)


def sigmoid(x):
    return apply("sigmoid", x)


def problem(cell, dtype, steps, batch, hidden, inputs=3, **more):
    widths = tuple(inputs if link.weight else link.gates * hidden for link in cell.links if link.is_input)
    return Problem(cell, dtype, steps, batch, widths, hidden, **{"training": True, "initial": True} | more)


def smooth(name, x, y):
    """An operation of the vocabulary on two values, kept inside its domain."""
    if name in ("below", "at_most", "equal"):
        return apply(name, x, y, x * y, x - y)
    if name in ("add", "subtract", "multiply", "divide"):
        return apply(name, x, y * y + 1)
    return apply(name, x * x + 0.5 if name in ("log", "log1p", "sqrt") else x)


def every_operation():
    """No product. Its sequences come with a weight and without, and each state's gradient passes through all."""
    s = Sketch()
    (z,), (a, b) = s.link(sequence(0)), s.link(sequence(1), 2, parts=())
    x, y = tanh(state(0) * s.vector() + a), state(1) * b
    mixed = sum((smooth(name, x + 0.125 * n - 1, y) for n, name in enumerate(OPERATIONS)), graph.ZERO) / 8
    return s.cell("every operation", state(0) + sigmoid(z) * (mixed - state(0)), tanh(mixed))


def normed_scan():
    """No product, but norms of a bare sequence, of a state and of a value."""
    s = Sketch()
    z, x = s.link(sequence(0), 2, parts=("gain", "bias"), epsilon=1e-3)
    (h,) = s.link(state(0), parts=("gain",))
    return s.cell("normed", *s.link(sigmoid(z) * h + x, parts=("gain", "bias")))


def slstm(heads):
    """Four states, exponential gates, and a division that is 0 / 0 in a row that does not exist."""
    s = Sketch()
    h, c, n, m = map(state, range(4))
    inputs, recurrent = s.link(sequence(0), 4), s.link(h, 4, parts=("weight",), heads=heads, masked=True)
    i, f, z, o = (a + b for a, b in zip(inputs, recurrent, strict=True))
    f = m - apply("softplus", -f)
    m = apply("detach", below(i, f, f, i))
    i, f = apply("exp", i - m), apply("exp", f - m)
    c, n = f * c + i * tanh(z), f * n + i
    return s.cell("slstm", sigmoid(o) * c / n, c, n, m)


def two_operands(heads=1):
    """One round. A state feeds two links, and a function of both states, an input and a vector feeds a third."""
    s = Sketch()
    (a, b), (x,) = s.link(sequence(0), 2), s.link(sequence(1), parts=("bias",))
    (f,), (g, o) = (s.link(state(1), gates, heads=heads, masked=True) for gates in (1, 2))
    (u,) = s.link(tanh(state(0) * x + s.vector()) * state(1) / (1 + a * a), heads=heads, masked=True)
    c = sigmoid(f + a) * state(1) + tanh(g + b + u)
    return s.cell("two operands", sigmoid(o + s.vector() * c) * tanh(c), c)


def three_rounds():
    """Links with different heads, with a norm and without a weight. The first round reads a normed input."""
    s = Sketch()
    a, b = s.link(sequence(0), 2, parts=("weight", "gain"))
    (p,), (q,) = s.link(state(0) * a, heads=3), s.link(state(1), parts=("bias",))
    r, z = s.link(state(0), 2, parts=("weight", "gain", "bias"), masked=True)
    (m,), (n,) = (s.link(tanh(p) * q, heads=heads) for heads in (1, 2))
    (o,) = s.link(sigmoid(r) * m + s.vector(), masked=True)
    return s.cell("three rounds", tanh(o + n * z + b), at_most(q, 1, q, 1) * sigmoid(m))


def drawn(seed, rounds, heads=1):
    """Any number of states, and of links in each round. Beyond one round, any parts."""
    rng, s = random.Random(seed), Sketch()
    states = [state(k) for k in range(rng.randint(1, 3))]
    kinds = [("weight",), ("weight", "bias")]
    others = [("weight", "gain"), ("gain", "bias"), ("bias",)]
    kinds += others * (rounds > 1)
    pool = [*states, s.vector()]
    for k in range(rng.randint(1, 2)):
        pool += s.link(sequence(k), rng.randint(1, 3), parts=rng.choice([*kinds, *others, ()]))

    def mix(value):
        name = rng.choice(
            [name for name in OPERATIONS if rounds != 1 or name in ("tanh", "exp", "divide", "log", "erf")]
        )
        return tanh(value + smooth(name, rng.choice(pool), rng.choice(pool)) / 2)

    last = states
    for _ in range(rounds):
        sources = [rng.choice([value, mix(value)]) for value in rng.choices(last, k=2)]
        last = []
        for source in rng.choices(sources, k=rng.randint(1, 3)):
            parts = rng.choice(kinds)
            more = {"gates": rng.randint(1, 2), "heads": heads} if "weight" in parts else {}
            last += s.link(source, parts=parts, masked=rng.random() < 0.5, **more)
        pool += last
    everything = sum(pool[1:], pool[0]) / 4
    return s.cell("drawn", *(mix(everything + value) for value in states))
