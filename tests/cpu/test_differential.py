"""Drawn calls, on fenced memory, are as near to float64 as torch is. `make stress` runs 10,000 of them."""

import copy
import os
import random
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

import rnnfast
from rnnfast import engine, reference
from rnnfast_kernels.cells import NORM_EPSILON
from rnnfast_kernels.cpu.plan import launch
from tests.cases import KINDS, draw_case
from tests.compare import TOLERANCES, assert_close, results

CASES = int(os.environ.get("RNNFAST_TEST_CASES", 150))
ROUNDINGS = 4
REGIMES = {  # factors on the input, the weights and the biases
    "ordinary": (1, 1, 1),
    "saturated": (30, 1, 30),
    "large weights": (1, None, 1),
    "tiny": (1e-6, 1, 1e-6),
}


def convert(values, function):
    return pytree.tree_map_only(torch.Tensor, lambda t: function(t) if t.is_floating_point() else t, values)


def relaid(tensor, rng):
    """The same values with their axes in another order in memory, or with gaps between the rows."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    gapped = torch.nn.functional.pad(tensor.permute(order), (0, rng.choice((0, 1, 7))), value=torch.nan)
    return gapped.contiguous()[..., : tensor.shape[order[-1]]].permute(*map(order.index, range(tensor.dim())))


def on_reference(layer, x, hx, options):
    with engine.reference_only():
        return results(layer, x, hx, **options)


def with_roundings(layer, x, hx, options, eps, seed):
    """The reference's results when each input, weight, product and activation is off by one rounding, up or down."""
    generator, layer = torch.Generator().manual_seed(seed), copy.deepcopy(layer)

    def nudged(tensor):
        return tensor * (1 + eps * (2 * torch.randint(2, tensor.shape, generator=generator).double() - 1))

    def in_place(tensor):
        """Unseen by autograd, so that an activation's gradient is worked out from its rounded output."""
        tensor.data.copy_(nudged(tensor.data))
        return tensor

    def rounded(tensor):
        tensor = nudged(tensor)
        tensor.register_hook(nudged)  # and so is its gradient
        return tensor

    def product(value, gain, bias):
        """Every product of the reference comes here. A norm's gradient is a difference of rounded terms."""
        value = rounded(value)
        if gain is not None:
            centred = value - rounded(value.mean(-1, keepdim=True))
            value = rounded(centred) * rounded((centred.square().mean(-1, keepdim=True) + NORM_EPSILON).rsqrt()) * gain
        return rounded(value if bias is None else value + bias)

    for parameter in layer.parameters():
        in_place(parameter)
    activations = {"tanh": lambda x: in_place(x.tanh()), "sigmoid": lambda x: in_place(x.sigmoid())}
    with (
        mock.patch.dict(reference.ACTIVATIONS, activations),
        mock.patch.object(reference, "_normalise", product),
    ):
        return on_reference(layer, *convert((x, hx), nudged), options)


def errors(actual, expected):
    return {name: (actual[name].double() - tensor).abs().max().item() for name, tensor in expected.items()}


def assert_as_accurate_as_torch(layer, x, hx, options):
    """Each error is at most twice that of torch's operations in the same dtype, or a few roundings.

    A rounding is measured by what it does: a recurrence with large weights magnifies one by orders of magnitude.
    """
    actual, dtype = results(layer, x, hx, **options), x.data.dtype
    exact, inputs = copy.deepcopy(layer).double(), convert((x, hx), torch.Tensor.double)
    expected = on_reference(exact, *inputs, options)
    own = errors(actual, expected)
    eps = torch.finfo(dtype).eps
    limits = {name: ROUNDINGS * eps * tensor.abs().max().item() for name, tensor in expected.items()}

    def excess():
        return {name: f"{own[name]:.3g} > {limits[name]:.3g}" for name in own if not own[name] <= limits[name]}

    def allow(factor, other):
        limits.update({name: max(limits[name], factor * error) for name, error in errors(other, expected).items()})

    if excess():
        allow(2, on_reference(layer, x, hx, options))
    for seed in range(8):
        if excess():
            allow(ROUNDINGS, with_roundings(exact, *inputs, options, eps, seed))
    if failures := excess():
        pytest.fail(str(failures))


@pytest.mark.parametrize("seed", range(CASES))
def test_drawn_call(seed, fences, threads, monkeypatch):
    rng = random.Random(-seed - 1)
    dtype = rng.choice((torch.float32,) * 5 + (torch.float64,) * 3 + (torch.float16, torch.bfloat16))
    sizes = {"hidden": range(1, rng.choice((18, 70, 200))), "batch": range(1, rng.choice((4, 30, 120)))}
    layer, x, hx, options = draw_case(seed, packed=rng.random() < 0.3, dtype=dtype, steps=range(1, 13), **sizes)
    monkeypatch.setattr(launch, "CORES", 8)  # plans for more threads than this machine may have
    threads(rng.choice((1, 2, 3, 8)))

    # 16-bit results are float32 ones rounded once, and float16 has no room for the extremes.
    regime = rng.choice(list(REGIMES)) if dtype.itemsize > 2 else "ordinary"
    on_input, on_weights, on_biases = REGIMES[regime]
    for name, parameter in layer.named_parameters():
        factor = on_biases if name.startswith("bias") else on_weights
        if factor is None and name.startswith("weight"):
            parameter.data.view(-1)[:: rng.randrange(5, 50)].uniform_(-60, 60)
        parameter.data = fences.copy(parameter.data * (factor or 1))
    x, hx = convert((x, hx), lambda tensor: tensor * on_input)
    if rng.random() < 0.5 and not isinstance(x, PackedSequence):
        x, hx = convert((x, hx), lambda tensor: relaid(tensor, rng))
    assert_as_accurate_as_torch(layer, *convert((x, hx), fences.copy), options)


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
