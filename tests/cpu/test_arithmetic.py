"""The vector functions, seen through a cell that applies one of them to its input."""

import math

import numpy as np
import pytest
import torch

from rnnfast.backends import interpreter
from rnnfast_kernels.cell import graph
from rnnfast_kernels.cell.operations import OPERATIONS
from rnnfast_kernels.cell.step import Cell, Link
from rnnfast_kernels.problem import Inputs, Problem
from tests.cpu.contract import run

# In extended precision where NumPy has the function. `math.erf` is itself good to one unit of float64.
EXACT = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "erf": np.vectorize(math.erf),
    **{name: getattr(np, name) for name in ("tanh", "exp", "expm1", "log", "log1p", "sqrt")},
}
ARITY = {name: operation.gradient.__code__.co_argcount - 2 for name, operation in OPERATIONS.items()}
pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def applying(name, *operands):
    """A problem and its inputs, for one step over rows of operands."""
    links = tuple(Link(graph.sequence(k)) for k in range(len(operands)))
    cell = Cell(name, (), links, (graph.apply(name, *(graph.linked(k, 0) for k in range(len(links)))),))
    width, dtype = len(operands[0]), str(operands[0].dtype).removeprefix("torch.")
    problem = Problem(cell, dtype, 1, 1, (width,) * len(links), width)
    return problem, Inputs(tuple(x.view(1, 1, -1) for x in operands), (), ((),))


@pytest.mark.parametrize("name", EXACT)
def test_relative_error_is_a_few_units_of_rounding(name, dtype):
    info = torch.finfo(dtype)
    everywhere = torch.logspace(math.log10(info.tiny), math.log10(info.max) - 0.01, 30_000, dtype=torch.float64)
    spans = [torch.rand(30_000, dtype=torch.float64) * reach for reach in (2, 7, math.log(info.max))]
    magnitudes = torch.cat([everywhere, *spans, 1 - everywhere[everywhere < 1]])
    x = torch.cat([magnitudes, -magnitudes]).to(dtype)
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.numpy().astype(np.longdouble))
    normal = (abs(exact) > 2 * info.tiny) & (abs(exact) < info.max)
    actual = run(*applying(name, x))[0][0].flatten().numpy()
    assert np.abs(actual[normal] / exact[normal] - 1).max() < 3 * info.eps


@pytest.mark.parametrize("name", OPERATIONS)
def test_infinities_nan_zeros_and_ties_are_torchs(name, dtype):
    info = torch.finfo(dtype)
    special = torch.tensor([torch.inf, info.max / 8, 1e3, 1, 0], dtype=dtype)
    special = torch.cat([special, -special, special[:1] * 0])
    operands = torch.cartesian_prod(*[special] * ARITY[name]).view(-1, ARITY[name]).T.contiguous()
    problem, inputs = applying(name, *operands)
    actual, expected = run(problem, inputs)[0][0], interpreter.run(problem, inputs).sequences[0]
    torch.testing.assert_close(actual, expected, rtol=3 * info.eps, atol=info.tiny, equal_nan=True)
    exact = (expected == 0) | (expected.abs() == 1)
    assert torch.equal(actual[exact], expected[exact])
    if name not in ("relu", "softplus"):  # whose zeros are all positive
        assert torch.equal(actual[exact].signbit(), expected[exact].signbit())


def test_the_logarithm_of_a_denormal(dtype):
    x = torch.finfo(dtype).tiny / torch.tensor([2, 3, 1e6], dtype=dtype)
    torch.testing.assert_close(run(*applying("log", x))[0][0].flatten(), x.log(), rtol=torch.finfo(dtype).eps, atol=0)
