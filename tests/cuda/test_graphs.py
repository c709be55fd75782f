"""Cells that the back end has never heard of, on each tier, against the interpreter in float64."""

import random

import pytest
import torch

from rnnfast.backends import cuda as backend
from rnnfast.backends.cuda import check
from rnnfast_kernels.cell.graph import apply, sequence
from rnnfast_kernels.cell.operations import OPERATIONS

from . import graphs
from .graphs import problem
from .targets import thorough

OPTIONS = {"directions": 2, "flags": True, "recurrent_dropout": True, "zoneout": 0.25, "seeded": True, "outputs": 2}


@pytest.mark.parametrize("dtype", ["float32", thorough("float64")])
def test_each_operation_is_accurate_and_treats_special_values_as_torch_does(target, dtype):
    s = graphs.Sketch()
    x, y = s.link(sequence(0), 2, parts=())
    operands = dict.fromkeys(("add", "subtract", "multiply", "divide"), (x, y))
    operands |= dict.fromkeys(("below", "at_most", "equal"), (x, y, 1, 2))
    cell = s.cell("each", *(apply(name, *operands.get(name, [x])) for name in OPERATIONS))
    values = torch.tensor([0, 1e-20, 1e-4, 0.3, 1, 2.5, 9, 80, 1e15, torch.inf, torch.nan]).double()
    pairs = torch.cartesian_prod(*[torch.cat([values, -values])] * 2)
    call = problem(cell, dtype, 1, 1, len(pairs), training=False, initial=False, outputs=0)
    inputs, like = [pairs.T.reshape(1, 1, -1)], [torch.zeros(shape) for shape in call.output_shapes().flat()]
    found = check.answers(call, next(backend.programs(call, target.device, False)), target.device, inputs, like)
    epsilon = torch.finfo(getattr(torch, dtype)).eps
    for name, (key, want) in zip(OPERATIONS, check.expected(call, inputs, like).items(), strict=True):
        # Sigmoid's argument is rounded once more, and hard_sigmoid's result cancels.
        limits = {"rtol": (64 if name == "sigmoid" else 4) * epsilon, "atol": epsilon * (name == "hard_sigmoid")}
        want = want.to(getattr(torch, dtype)).double()
        torch.testing.assert_close(found[key], want, **limits, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}")


@pytest.mark.parametrize(
    ("dtype", "options"), [("float64", {"directions": 2}), thorough("float32", OPTIONS), thorough("bfloat16", {})]
)
def test_a_step_without_a_product_is_one_kernel(target, dtype, options):
    target.check_graph("scan", problem(graphs.every_operation(), dtype, 6, 7, 41, **options))
    if not target.real:
        names = [launch.name.removeprefix("rnnfast_") for launch in target.driver.launches[-3:]]
        assert names == ["every_operation_scan_forward", "every_operation_scan_backward", "sums"]


@pytest.mark.parametrize("options", [thorough({}), thorough(OPTIONS | {"outputs": 1})])
def test_so_is_one_with_norms(target, options):
    target.check_graph("scan", problem(graphs.normed_scan(), "float64", 3, 2, 9, **options))


@pytest.mark.parametrize(
    ("tier", "dtype", "heads", "hidden", "options"),
    [
        ("block", "float32", 4, 4 * 22, {}),
        thorough("block", "float32", 1, 32, {"training": False}),
        thorough("cluster", "float16", 2, 2 * 64, OPTIONS),
        thorough("grid", "float32", 3, 3 * 37, OPTIONS),
        thorough("step", "float64", 3, 3 * 5, OPTIONS),
    ],
    ids=str,
)
def test_four_states_and_heads(target, tier, dtype, heads, hidden, options):
    target.check_graph(tier, problem(graphs.slstm(heads), dtype, 3, 11, hidden, **options), geometry={"inputs": 3})


@pytest.mark.parametrize(
    ("tier", "dtype", "heads", "hidden", "options"),
    [
        ("grid", "float32", 2, 2 * 27, OPTIONS),
        thorough("cluster", "float32", 1, 45, {}),
        thorough("cluster", "bfloat16", 2, 2 * 64, OPTIONS),
        thorough("block", "float16", 1, 30, OPTIONS),
        thorough("block", "float32", 1, 64, {}),
        thorough("step", "float64", 2, 6, OPTIONS),
    ],
    ids=str,
)
def test_two_operands_of_which_one_is_a_function(target, tier, dtype, heads, hidden, options):
    if not target.real:
        target.become(sm_count=9, seed=1)  # so that a group takes several tiles
    target.check_graph(tier, problem(graphs.two_operands(heads), dtype, 3, 11, hidden, **options))


@pytest.mark.parametrize("options", [{"initial": False, "directions": 2}, thorough(OPTIONS)], ids=str)
def test_any_rounds_and_links_on_the_step_tier(target, options):
    target.check_graph("step", problem(graphs.three_rounds(), "float64", 3, 2, 12, **options))


@pytest.mark.parametrize("seed", [0, *map(thorough, range(1, 24))])
def test_a_drawn_cell(target, seed):
    rng, tier = random.Random(seed), ("cluster", "step", "block", "scan", "grid", "step")[seed % 6]
    heads, rounds = rng.randint(1, 2), {"scan": 0, "step": rng.randint(2, 3)}.get(tier, 1)
    options = {"flags": True, "recurrent_dropout": True, "zoneout": 0.25, "directions": 2, "initial": False}
    options = {name: value for name, value in options.items() if rng.random() < 0.5}
    dtype, hidden = (
        "float32" if rounds == 1 else "float64",
        heads * rng.randint(*(5, 32) if tier == "block" else (33, 48)),
    )
    call = problem(graphs.drawn(seed, rounds, heads), dtype, rng.randint(2, 5), rng.randint(1, 12), hidden, **options)
    target.check_graph(tier, call)
