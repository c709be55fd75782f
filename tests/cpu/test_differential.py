"""Drawn calls, on fenced memory, are as near to float64 as their arithmetic allows. `make stress` runs 10,000."""

import random
from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

import rnnfast
from rnnfast_kernels.cpu.plan import launch
from tests.cases import DRAWS, KINDS, Case, draw_case, relaid
from tests.compare import TOLERANCES, assert_close, inferred, results
from tests.judge import Judge, assert_right_twice, convert, runs_in_torch

ATTEMPTS = 12
PLANTED = {torch.float64: 1e-10, torch.float32: 0.01, torch.float16: 0.01, torch.bfloat16: 0.1}
REGIMES = {  # factors on the input, the weights and the biases
    "ordinary": (1, 1, 1),
    "saturated": (30, 1, 30),
    "large weights": (1, None, 1),
    "tiny": (1e-6, 1, 1e-6),
}


def draw(rng, dtype, fences):
    sizes = {"hidden": range(1, rng.choice((18, 70, 200))), "batch": range(1, rng.choice((4, 30, 120)))}
    layer, x, hx, options = draw_case(
        rng.getrandbits(32), packed=rng.random() < 0.3, dtype=dtype, steps=range(1, 13), **sizes
    )
    regime = "ordinary" if dtype == torch.float16 else rng.choice(list(REGIMES))  # it has no room for the extremes
    if dtype.itemsize == 2 and layer.weight_dropout:
        layer.weight_dropout = 0.5  # the weights are scaled in their own dtype, and only doubling them is exact
    on_input, on_weights, on_biases = REGIMES[regime]
    for name, parameter in layer.named_parameters():
        factor = on_biases if name.startswith("bias") else on_weights
        if factor is None and name.startswith("weight"):
            parameter.data.view(-1)[:: rng.randrange(5, 50)].uniform_(-60, 60)
        parameter.data = fences.copy(parameter.data * (factor or 1))
    x, hx = convert((x, hx), lambda tensor: tensor * on_input)
    if rng.random() < 0.5 and not isinstance(x, PackedSequence):
        x, hx = convert((x, hx), lambda tensor: relaid(tensor, rng))
    return Case(layer, *convert((x, hx), fences.copy), options)


def assert_planted_errors_are_caught(judge, found, size, rng):
    """In each tensor in turn: all its values off by `size`, and one value off by that share of the largest."""
    for name, tensor in found.items():
        if scale := tensor.abs().max():
            spoilt = tensor.detach().flatten().clone()
            spoilt[rng.randrange(len(spoilt))] += size * scale
            for wrong in (tensor * (1 + size), tensor * (1 - size), spoilt.view(tensor.shape)):
                assert judge.faults({name: wrong}), f"an error of {size} in {name} would pass"


@pytest.mark.parametrize("seed", range(DRAWS))
def test_drawn_call(seed, fences, threads, monkeypatch):
    """A chaotic or saturated call may have tensors that cannot be judged. The seed then draws another."""
    rng = random.Random(seed)
    dtype = rng.choice((torch.float32,) * 5 + (torch.float64,) * 3 + (torch.float16, torch.bfloat16))
    monkeypatch.setattr(launch, "CORES", 8)  # plans for more threads than this machine may have
    count = rng.choice((1, 2, 3, 8))

    for _ in range(ATTEMPTS):
        layer, x, hx, options = case = draw(rng, dtype, fences)
        calls = [partial(call, layer, x, hx, **options) for call in (results, inferred)]
        if dtype.itemsize == 2 and any(map(runs_in_torch, calls)):
            continue
        threads(1)
        judge = Judge(*case)
        threads(count)
        found, _ = (assert_right_twice(judge, call) for call in calls)
        assert found.keys() == judge.expected.keys()
        if not judge.blunt:
            threads(1)
            assert_planted_errors_are_caught(judge, found, PLANTED[dtype], rng)
            return
    pytest.fail(f"none of {ATTEMPTS} calls could be judged in full")


@pytest.mark.parametrize("kind", KINDS)
def test_errors_do_not_build_up_over_a_hundred_thousand_steps(kind):
    layer, x = getattr(rnnfast, kind)(3, 5), torch.randn(100_000, 1, 3)
    actual, expected = results(layer, x), results(layer.double(), x.double())
    for name, tensor in actual.items():
        assert_close(name, tensor, expected[name], TOLERANCES[torch.float32])


def test_decaying_gradients_become_zero_and_never_denormal():
    layer, x = rnnfast.RNN(4, 16), torch.randn(2000, 2, 4, requires_grad=True)
    layer(x)[1].sum().backward()
    assert not x.grad[0].any()
    assert x.grad[x.grad != 0].abs().min() >= torch.finfo().tiny


@pytest.mark.parametrize("flushing", [False, True])
def test_the_floating_point_mode_is_left_as_it_was(flushing, threads):
    def denormals():
        return (torch.full((100_000,), 1e-30) * 1e-10).view(torch.int32) != 0  # enough to use both threads

    threads(2)
    layer, x = rnnfast.GRU(8, 64), torch.randn(50, 64, 8)
    denormals()  # starts the pool, whose threads would inherit the mode
    torch.set_flush_denormal(flushing)
    try:
        before = denormals()
        results(layer, x)
        assert torch.equal(denormals(), before)
        assert before[0] != flushing
    finally:
        torch.set_flush_denormal(False)
