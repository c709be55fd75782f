"""On a GPU a plain call goes to whoever is faster, and only its speed shows who that is. Here in the emulator."""

import types

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import rnnfast
from emulator.backend import forget_plans
from rnnfast import compare, engine
from rnnfast.backends import cuda
from rnnfast.engine import operator, race
from tests.compare import TOLERANCES, assert_close, check_layer
from tests.cuda.targets import Emulated

OURS, TORCH = "CUDA", "torch, because it was faster"
both_verdicts = pytest.mark.parametrize("verdict", [OURS, TORCH], ids=["ours", "torch"])


class Track:
    """A stand-in clock, on which a call of torch's takes `torchs` seconds, and any other one."""

    def __init__(self):
        self.now, self.torchs, self.stored, self.reads = 0.0, 1.0, {}, 0

    def read(self):
        self.now, self.reads = self.now + 1, self.reads + 1
        return self.now

    def give(self, verdict):
        self.torchs = 0.5 if verdict == TORCH else 2.0


@pytest.fixture
def track(monkeypatch):
    track, run = Track(), operator.Operator.run

    def timed(self, tensors):
        track.now += track.torchs - 1
        return run(self, tensors)

    def fetch(_, key, build):
        return track.stored.get(repr(key)) or track.stored.setdefault(repr(key), build())

    monkeypatch.setattr(operator.Operator, "run", timed)
    monkeypatch.setattr(compare, "time", types.SimpleNamespace(perf_counter=track.read))
    monkeypatch.setattr(race, "cache", types.SimpleNamespace(fetch=fetch))
    monkeypatch.setattr(race, "_verdicts", {})
    with Emulated().running() as track.emulated:
        track.emulated.races = True
        yield track


def small(**settings):
    return rnnfast.GRU(3, 5, dtype=torch.float64, **settings), torch.randn(2, 3, 3, dtype=torch.float64)


@both_verdicts
def test_the_verdict_is_kept_for_its_size_class_and_on_disk(track, verdict):
    (layer, x), state = small(), torch.get_rng_state()
    track.give(verdict)
    assert layer(x)[0].shape == (2, 3, 5)
    assert torch.equal(state, torch.get_rng_state())
    reads = track.reads
    track.give(OURS if verdict == TORCH else TORCH)
    assert rnnfast.explain(layer, x[:, :2]).startswith(verdict)
    race._verdicts.clear(), forget_plans()
    assert rnnfast.explain(layer, x).startswith(verdict)
    assert track.reads == reads
    assert not rnnfast.explain(layer, x[:, :1]).startswith(verdict)


def test_a_narrow_lead_is_not_enough(track):
    track.torchs = 0.99
    assert rnnfast.explain(*small()).startswith(OURS)


@both_verdicts
@pytest.mark.parametrize("packed", [False, True])
def test_results_and_dropout_masks_are_the_same(track, verdict, packed):
    track.give(verdict)
    layer, x = small(num_layers=2, dropout=0.5, batch_first=True)
    x = pack_padded_sequence(x, [1, 3], True, enforce_sorted=False) if packed else x
    assert verdict in rnnfast.explain(layer, x)
    check_layer(layer, x, torch.randn(2, 2, 5, dtype=torch.float64))


@both_verdicts
def test_every_kind_of_backward_pass_is_the_same(track, verdict):
    track.give(verdict)
    layer, x = small()
    weights = list(layer.eval().parameters())

    def gradients():
        first = torch.autograd.grad(layer(x)[0].sin().sum(), weights, create_graph=True)
        losses = sum(g.square().sum() for g in first), layer(x)[0].relu_().sum()
        losses += tuple(checkpoint(layer, x, use_reentrant=False)[k].sum() for k in range(2))
        return [gradient for loss in losses for gradient in torch.autograd.grad(loss, weights)]

    found = gradients()  # the race takes place inside this
    assert rnnfast.explain(layer, x).startswith(verdict)
    with engine.reference_only():
        for got, want in zip(found, gradients(), strict=True):
            assert_close("a gradient", got, want, TOLERANCES[torch.float64])


@both_verdicts
@pytest.mark.parametrize(
    ("kind", "cudnn", "dtype"),
    [("GRU", True, torch.float16), ("GRU", False, torch.bfloat16), ("GRUCell", True, torch.bfloat16)],
)
def test_autocast_gives_torchs_dtype(track, verdict, kind, cudnn, dtype):
    """cuDNN's layers compute in float16, whichever type autocast was asked for."""
    track.give(verdict)
    layer, x = getattr(rnnfast, kind)(3, 5), torch.randn(1, 3)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=cudnn), torch.autocast("cpu", torch.bfloat16):
        ran, results = rnnfast.explain(layer, x), tree_leaves(layer(x))
    assert ran.startswith(verdict)
    assert verdict == TORCH or f" {str(dtype).removeprefix('torch.')}" in ran
    assert {result.dtype for result in results} == {dtype}


@pytest.mark.parametrize(
    ("kind", "cudnn", "matmul", "tf32"),
    [
        ("GRU", True, "highest", True),
        ("GRU", False, "highest", False),
        ("GRUCell", True, "highest", False),
        ("GRUCell", True, "high", True),
    ],
)
def test_tf32_follows_the_setting_that_torch_would_read(track, kind, cudnn, matmul, tf32):
    track.give(OURS)
    torch.set_float32_matmul_precision(matmul)
    try:
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=cudnn, allow_tf32=True):
            assert ("TF32" in rnnfast.explain(getattr(rnnfast, kind)(3, 5), torch.randn(1, 3))) == tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("why", ["deterministic", "capture"])
def test_without_a_clock_torch_gets_the_plain_calls_of_the_step_tier(track, why):
    track.give(OURS)
    layer, x = small()
    layer(x), layer(x, lengths=[2, 1, 2])
    reads, track.emulated.capturing = track.reads, why == "capture"
    with torch.backends.cudnn.flags(enabled=True, deterministic=why == "deterministic", allow_tf32=True):
        assert rnnfast.explain(layer, x).startswith("torch, because it cannot be timed")
        assert rnnfast.explain(layer, x, lengths=[2, 1, 2]).startswith(OURS)
    track.emulated.capturing = False
    assert rnnfast.explain(layer, x).startswith(OURS)
    assert track.reads == reads


def test_benchmark_mode_tries_the_next_plans(track, monkeypatch):
    real = cuda.programs

    def programs(*arguments):
        first, second = next(real(*arguments)), next(real(*arguments))

        def forward(strides):
            launch = second.forward(strides)
            return lambda *tensors: setattr(track, "now", track.now - 0.75) or launch(*tensors)

        return iter([first, types.SimpleNamespace(description="the next", persistent=False, forward=forward)])

    monkeypatch.setattr(cuda, "programs", programs)
    track.give(TORCH)
    with torch.no_grad():
        assert rnnfast.explain(*small()).startswith(TORCH)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            assert rnnfast.explain(*small()) == "the next"


def test_a_rival_that_cannot_run_loses(track, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(operator.Operator, "run", fail)
    assert rnnfast.explain(*small()).startswith(OURS)
    assert not track.stored
