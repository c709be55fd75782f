"""Seeded random cells, problems and partitions."""

import random

from rnnfast_kernels.cell import graph
from rnnfast_kernels.cell.builtin import PLAIN, builtin
from rnnfast_kernels.cell.graph import apply
from rnnfast_kernels.cell.operations import at_most, below
from rnnfast_kernels.cell.step import Cell, Link, Part
from rnnfast_kernels.cpu.plan.partition import Partition, largest_team
from rnnfast_kernels.problem import Problem

NORMED = (*PLAIN, "gain_ih", "gain_hh")
BUILT_IN = {
    "lstm": builtin("lstm"),
    "gru": builtin("gru"),
    "rnn": builtin("rnn"),
    "rnn without biases": builtin("rnn", PLAIN[:2], "softsign"),
    "gru, reset first": builtin("gru", reset_after=False),
    "gru, reset first, normed": builtin("gru", NORMED, reset_after=False),
    "lstm, projected": builtin("lstm", (*PLAIN, "weight_hr")),
    "lstm, normed and projected": builtin("lstm", (*NORMED, "gain_c", "bias_c", "weight_hr")),
}

# Each keeps values of moderate size moderate, so that no graph magnifies rounding.
UNARY = (
    *(lambda x, name=name: apply(name, x) for name in ("tanh", "sigmoid", "softsign", "softplus", "erf", "relu")),
    lambda x: apply("exp", -abs(x)),
    lambda x: apply("expm1", apply("tanh", x)),
    lambda x: apply("log", 1.5 + x * x),
    lambda x: apply("log1p", abs(x)),
    lambda x: apply("sqrt", 1 + x * x),
    lambda x: x + 0.5 * apply("detach", x),
    lambda x: 0.5 - x,
)
BINARY = (
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * apply("sigmoid", b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: below(a, b + 0.1, b, a),
    lambda a, b: at_most(a, 0.3, b, -a),
)


def random_cell(seed, heads=1):
    """One to four states, one or two sequences, and up to three more links, each with any of its parts."""
    rng, parameters, links = random.Random(seed), [], []
    states = [graph.state(k) for k in range(rng.randint(1, 4))]
    known, unused = list(states), list(states)

    def parameter(chance=1.0):
        if rng.random() >= chance:
            return None
        parameters.append(f"p{len(parameters)}")
        return Part(len(parameters) - 1)

    def expression(depth):
        if depth == 0:
            if rng.random() < 0.15:
                return graph.vector(parameter().parameter)
            return unused.pop(rng.randrange(len(unused))) if unused else rng.choice(known)
        value = rng.choice(BINARY)(expression(depth - 1), expression(rng.randrange(depth)))
        known.append(rng.choice(UNARY)(value) if rng.random() < 0.6 else value)
        return known[-1]

    def link(source):
        weight, is_input = parameter(0.65), source.operation == "sequence"
        gates = rng.randint(1, 3) if weight or is_input else 1
        inner = (
            {} if is_input else {"heads": rng.choice((1, heads, heads)) if weight else 1, "masked": rng.random() < 0.7}
        )
        links.append(Link(source, gates, weight, parameter(0.6), parameter(0.3), 0.1, **inner))
        for found in (known, unused):
            found += [graph.linked(len(links) - 1, gate) for gate in range(gates)]

    for number in range(rng.randint(1, 2)):
        link(graph.sequence(number))
    for _ in range(rng.randint(0, 3)):
        link(rng.choice(states) if rng.random() < 0.5 else expression(rng.randint(1, 2)))
    updates = [apply("tanh", expression(rng.randint(2, 3))) for _ in states]
    used = {leaf.detail[0] for leaf in graph.leaves([*updates, *(link.source for link in links)], "vector")}
    used |= {part.parameter for link in links for part in (link.weight, link.bias, link.gain) if part}
    updates[0] += sum((0.1 * graph.vector(k) for k in range(len(parameters)) if k not in used), graph.ZERO)
    return Cell(f"random {seed}", tuple(parameters), tuple(links), tuple(updates))


def random_problem(cell, seed, dtype="float64", heads=1):
    """Sizes lie on both sides of a vector's length, and each option is on about a third of the time."""
    rng = random.Random(seed)

    def often():
        return rng.random() < 0.35

    steps, batch = rng.choice((1, 2, 3, 7)), rng.choice((1, 2, 5, 13))
    hidden = heads * rng.choice((1, 3, 4, 8, 11, 16, 21, 40) if heads == 1 else (1, 3, 8, 11, 16))
    inputs = [
        rng.choice((3 if link.gain else 1, 5, 16, 19)) if link.weight else link.gates * hidden
        for link in cell.links
        if link.is_input
    ]
    stacks, packed, zoneout = len(inputs) == 1 and cell.links[0].weight, often(), 0.3 * often()
    return Problem(
        cell,
        dtype,
        steps,
        batch,
        tuple(inputs),
        hidden,
        directions=1 + often(),
        layers=rng.choice((1, 1, 2, 4)) if stacks else 1,
        projection=min(hidden, rng.choice((1, 6, 17))) if any(link.projects for link in cell.links) else 0,
        training=True,
        initial=not often(),
        outputs=rng.choice((0, 1, 1, 1, cell.states)),
        flags=packed or often(),
        packed=rng.randint(steps + batch - 1, steps * batch) * packed,
        recurrent_dropout=often(),
        zoneout=zoneout,
        seeded=bool(zoneout) and not often(),
    )


def random_partition(seed):
    def choose(problem):
        rng = random.Random(seed + sum(problem.inputs))
        groups = min(problem.batch, rng.choice((1, 1, 2, 3)))
        blocks = groups * min(problem.batch // groups, rng.choice((1, 2, 3)))
        team = min(rng.choice((1, 2, 2, 3)), largest_team(problem))
        if rng.random() < 0.25:
            return Partition(1, team, 1, problem.steps, unpacked=True, threaded=True)
        return Partition(groups, team, blocks, rng.choice((1, 2, 4, 64)), unpacked=False, threaded=True)

    return choose
