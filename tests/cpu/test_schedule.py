"""Every schedule gives the interpreter's answers, whatever the cell and however the work is divided."""

import random

import pytest
import torch

from rnnfast.backends import cpu
from rnnfast_kernels.cell import graph
from rnnfast_kernels.cell.step import Cell, Link, Part
from rnnfast_kernels.cpu.codegen import compiler
from rnnfast_kernels.cpu.plan import stack
from rnnfast_kernels.cpu.plan.partition import Partition
from rnnfast_kernels.problem import Problem, Wanted
from tests.cpu.contract import EVERYTHING, check, random_inputs, run
from tests.cpu.problems import BUILT_IN, random_cell, random_partition, random_problem

WANTED = (*[EVERYTHING] * 5, Wanted(False, False, True), Wanted(True, False, False), Wanted(False, True, False))


@pytest.mark.parametrize("seed", range(96))
def test_built_in_cells_with_any_options_under_any_partition(seed, force, fences):
    force(random_partition(seed))
    cell = list(BUILT_IN.values())[seed % len(BUILT_IN)]
    check(random_problem(cell, seed), fences, random.Random(-seed).choice(WANTED))


@pytest.mark.parametrize("seed", range(24))
def test_any_graph_with_any_options_under_any_partition(seed, force, fences):
    force(random_partition(seed))
    heads = (1, 2, 3)[seed % 3]
    check(random_problem(random_cell(seed, heads), seed, heads=heads), fences, random.Random(-seed).choice(WANTED))


@pytest.mark.parametrize("name", ["lstm", "gru", "rnn"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 64, 128), (40, 1, 40, 256), (15, 200, 5, 250), (3, 7, 530, 515), (300, 5, 1, 1)]
)
def test_planned_partitions(name, shape, fences):
    steps, batch, inputs, hidden = shape
    check(Problem(BUILT_IN[name], "float32", steps, batch, (inputs,), hidden, training=True, initial=True), fences)


@pytest.mark.parametrize("patience", [0, 30])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_team_that_loses_members_gives_the_same_bits(count, patience, force, monkeypatch):
    problem = Problem(BUILT_IN["lstm, normed and projected"], "float32", 50, 3, (6,), 90, projection=40, training=True)
    inputs, upstream = random_inputs(problem), list(map(torch.randn, problem.output_shapes().flat()))
    force(lambda _: Partition(1, 5, 1, 8, False, False))
    alone = run(problem, inputs, upstream)
    monkeypatch.setattr(stack, "patience", lambda *_: patience)
    force(lambda _: Partition(1, 5, 1, 8, False, True), count)
    torch.testing.assert_close(run(problem, inputs, upstream), alone, rtol=0, atol=0)


@pytest.mark.parametrize("size", [3, 16])
def test_a_nan_stays_in_its_head(size):
    links = Link(graph.sequence(0)), Link(graph.state(0), weight=Part(0), heads=3)
    cell = Cell("heads", ("weight",), links, (graph.linked(0, 0) + graph.linked(1, 0),))
    problem = Problem(cell, "float64", 4, 2, (3 * size,), 3 * size, initial=True)
    inputs = random_inputs(problem)
    inputs.states[0][0, 1, size] = torch.nan
    expected = torch.zeros(4, 2, 3, size, dtype=torch.bool)
    expected[:, 1, 1] = True
    assert torch.equal(run(problem, inputs)[0][0].isnan(), expected.flatten(2))


def test_equal_functions_share_their_code():
    def program(name, parameters):
        x = graph.linked(0, 0) * graph.vector(parameters.index("scale"))
        cell = Cell(name, parameters, (Link(graph.sequence(0)),), (graph.state(0) + x,))
        return cpu.CpuProgram(Problem(cell, "float64", 2, 2, (5,), 5), 1)

    program("one", ("scale",))
    loaded = len(compiler._loaded)
    program("another", ("unused", "scale"))
    assert len(compiler._loaded) == loaded
