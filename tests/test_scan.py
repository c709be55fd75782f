"""`scan` means its loop: with every keyword, under torch's tools, and for steps that cannot be fused."""

import copy
import itertools
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import rnnfast
from rnnfast import UnfusedWarning
from rnnfast.tracing.loop import _warn_once
from rnnfast_kernels import cache
from tests.tracing.loops import assert_like_loop, loop, results

T, B, H = 6, 3, 5


class Leaky(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.ih, self.hh, self.inner, self.rate = nn.Linear(H, H), nn.Linear(H, H), inner or nn.Identity(), 0.5
        self.double()

    def forward(self, x, h):
        return torch.lerp(h, self.inner(self.ih(x) + self.hh(h)).tanh(), self.rate)


@pytest.fixture
def given():
    _warn_once.cache_clear()
    return torch.randn(T, B, H, dtype=torch.float64), torch.randn(B, H, dtype=torch.float64)


@pytest.mark.parametrize(("batch_first", "reverse"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.filterwarnings("ignore::rnnfast.UnfusedWarning")
def test_the_keywords_are_those_of_the_layers(batch_first, reverse, fused, given):
    layer = rnnfast.GRU(H, H, bidirectional=True, batch_first=batch_first, dtype=torch.float64)
    x, h = given[0].transpose(0, 1) if batch_first else given[0], given[1]
    steering = {"lengths": [T, 0, 4], "mask": torch.rand(x.shape[:2]) < 0.7, "reset": torch.rand(x.shape[:2]) < 0.3}
    x[~steering["mask"]] = torch.nan

    def step(x, h):
        return torch.gru_cell(x.flip(1).flip(1), h if fused else h.flip(0).flip(0), *layer.all_weights[reverse])

    def expected(_, x, h):
        output, last = layer(x, h.expand(2, B, H), **steering)
        return output.chunk(2, -1)[reverse], last[int(reverse)]

    def scan(*arguments):
        return rnnfast.scan(*arguments, batch_first=batch_first, reverse=reverse, **steering)

    ran = "CPU kernel" if fused else "the loop"
    assert_like_loop(step, x, h, layer.all_weights[reverse], ran=ran, scan=scan, expected=expected)


def test_a_changed_attribute_or_mode_takes_effect(given, monkeypatch):
    step = Leaky(nn.Dropout(0.5)).eval()
    for step.rate in (0.5, 0.25):
        assert_like_loop(step, *given, step.parameters())
    with monkeypatch.context() as patch:  # a number that has changed once is never compiled in again
        patch.setattr(cache, "fetch", None)
        for step.rate in (0.1, 0.9):
            assert_like_loop(step, *given, step.parameters())
    step.hh = nn.Linear(H, H, dtype=torch.float64)
    assert_like_loop(step, *given, step.parameters())
    with pytest.warns(UnfusedWarning, match="dropout"):
        assert "dropout" in rnnfast.explain(rnnfast.scan, step.train(), *given)


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Odd(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.calls, self.kept, self.hidden = how, 0, [], itertools.count()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, a):
        return self.how(self, a)


def counted(self, a):
    self.calls += 1
    return a if self.calls < 4 else -a


def hooked():
    module = nn.Identity()
    module.register_forward_hook(lambda *_: None)
    return module


class Tally(nn.Module):
    calls = 0

    def forward(self, a):
        Tally.calls += 1
        return a


def out_of_reach():
    return STASH


STASH = []
UNFUSABLE = {
    "batch_norm": lambda: nn.BatchNorm1d(H),
    "dropout": lambda: nn.Dropout(0.3),
    "random numbers": lambda: Odd(lambda _, a: a + torch.randn(B, H)),
    "which it draws": lambda: Odd(lambda _, a: -a if random.random() < 0.15 else a),
    "Python state": Tally,
    "bool": lambda: Odd(lambda _, a: a if (a > 0).all() else -a),
    "item": lambda: Odd(lambda _, a: a * a[0, 0].item()),
    "hook on Identity": hooked,
    "counter or a list": lambda: Odd(counted),
    "such as a counter": lambda: Odd(lambda self, a: self.kept.append(None) or a),
    "second step": lambda: Odd(lambda self, a: a * next(self.hidden)),
    "keeps after the step": lambda: Odd(lambda _, a: out_of_reach().append(a.detach()) or a),
    "add in place": lambda: Odd(lambda self, a: a * self.seen.add_(1).clone()),
    "mul in place": lambda: Odd(lambda _, a: (a[:, :].mul_(2), a)[1]),
    "mean with these arguments": lambda: Odd(lambda _, a: a - a.mean(0)),
    "getitem with these arguments": lambda: Odd(lambda _, a: a[[2, 0, 1]]),
    "softmax": lambda: nn.Softmax(-1),
    "grad or autocast mode": lambda: Odd(lambda _, a: Surrogate.apply(a)),
    "gives torch.float32": lambda: Odd(lambda _, a: a.float().double()),
}


@pytest.mark.parametrize("cause", UNFUSABLE)
def test_what_cannot_be_fused_is_the_loop_with_one_warning(cause, given):
    steps = [Leaky(UNFUSABLE[cause]())]
    steps.append(copy.deepcopy(steps[0]))
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for run, step in zip((rnnfast.scan, loop), steps, strict=True):
            torch.manual_seed(1)
            random.seed(1), STASH.clear()
            Tally.calls = 0
            found.append([results(run, step, *given, list(step.parameters())) for _ in range(2)])
            found[-1] += [step.state_dict(), getattr(step.inner, "calls", 0), len(STASH), torch.rand(1)]
    torch.testing.assert_close(*found, rtol=1e-12, atol=1e-12)
    causes = [str(warning.message) for warning in caught if warning.category is UnfusedWarning]
    assert len(causes) == 1
    assert cause in causes[0] or (cause == "bool" and "all" in causes[0])


def test_a_step_that_closes_over_its_first_state(given):
    x, context = given[0], given[1].requires_grad_()
    torch.testing.assert_close(
        *(run(lambda x, h: (h * context + x).tanh(), x, context) for run in (rnnfast.scan, loop))
    )


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_few_steps_and_no_rows(steps, given):
    step, (x, h) = Leaky(), given
    for rows in (B, 0):
        torch.testing.assert_close(*(run(step, x[:steps, :rows], h[:rows]) for run in (rnnfast.scan, loop)))


def test_double_backward_and_transforms(given):
    step, (x, h) = Leaky(), given

    def run(x, how=rnnfast.scan):
        return how(step, x, h)[0]

    assert torch.autograd.gradgradcheck(run, [x[:3].requires_grad_()], fast_mode=True)
    expected = torch.func.jacrev(lambda x: run(x, loop))(x)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(run)(x), expected)
    torch.testing.assert_close(torch.vmap(run)(x[None])[0], run(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = Leaky()

    def forward(self, x, h):
        return rnnfast.scan(self.step, x.sin(), h)[0].cos()


@pytest.mark.parametrize(
    ("wrap", "ran"),
    [
        (lambda model, _: torch.compile(model, backend="aot_eager"), "CPU kernel"),
        (lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True), "torch"),
        (lambda model, given: torch.export.export(model, given).module(), "torch"),
        (lambda model, _: lambda *given: checkpoint(model, *given, use_reentrant=False), "CPU kernel"),
    ],
    ids=["compile", "fullgraph", "export", "checkpoint"],
)
def test_torchs_tools(wrap, ran, given):
    torch.compiler.reset()
    model = Model()
    wrapped = wrap(model, given)
    outputs = wrapped(*given), loop(model.step, given[0].sin(), given[1])[0].cos()
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), list(model.parameters()))) for out in outputs))
    assert rnnfast.explain(wrapped, *given).startswith(ran)


def test_autocast(given):
    cell, x, h = rnnfast.zoo.MinGRU(H, H).cells[0], given[0].float(), given[1].float()
    with torch.autocast("cpu", torch.bfloat16):
        assert rnnfast.explain(rnnfast.scan, cell, x, h).startswith("CPU kernel")
        torch.testing.assert_close(rnnfast.scan(cell, x, h), loop(cell, x, h), rtol=0, atol=2e-2)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda x, h: (x[:0], h), ValueError, "T > 0"),
        (lambda x, h: ((x, x[1:]), h), ValueError, "same T and B"),
        (lambda x, h: (x, h[1:]), ValueError, "3 rows"),
        (lambda x, h: (x, None), TypeError, "state should be a tensor"),
        (lambda x, h: (x, (h, h)), ValueError, r"return its 2 state"),
    ],
)
def test_bad_calls(change, error, cause, given):
    with pytest.raises(error, match=cause):
        rnnfast.scan(lambda x, _: F.relu(x), *change(*given))


def test_how_often_a_step_is_called(given):
    step = Leaky(Odd(lambda _, a: a * 1 + 0 if out_of_reach().append(None) is None else a))
    del step.inner.hidden
    counts = []
    for step.rate in (0.3, 0.3, 0.4, 0.4):
        STASH.clear()
        torch.testing.assert_close(rnnfast.scan(step, *given), loop(step, *given))
        counts.append(len(STASH) - T)
    assert counts == [2, 1, 2, 1]


def test_a_schedule_that_the_step_cannot_be_seen_to_hold(given):
    step = Leaky(Odd(lambda self, a: a * next(self.hidden)))
    for rates in ([0.5] * T, [0.5] * T, [0.5, 0.1, 0.2, 0.3, 0.4, 0.6]):
        found = []
        for run in (rnnfast.scan, loop):
            step.inner.hidden = iter(rates)
            with warnings.catch_warnings(action="ignore"):
                found.append(run(step, *given))
        torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("ignore::rnnfast.UnfusedWarning")
def test_a_step_that_changes_its_input_in_place_does_so_once(given):
    def step(x, h):
        return (x.double().div_(4) + h).tanh()

    torch.testing.assert_close(*(run(step, given[0].clone(), given[1]) for run in (rnnfast.scan, loop)))


@pytest.mark.filterwarnings("ignore::rnnfast.UnfusedWarning")
@pytest.mark.parametrize("last", [torch.tanh, torch.sin], ids=["fused", "loop"])
def test_skipped_steps_give_no_nan_where_the_step_is_undefined_at_zero(last, given):
    (x, h), linear, lengths = given, nn.Linear(H, H, bias=False, dtype=torch.float64), [T, 4, 2]

    def step(x, h):
        return last(linear(linear(x) / linear(x).norm(dim=-1, keepdim=True)) + h)

    rows = [loop(step, x[:length, [row]], h[[row]])[0].sum() for row, length in enumerate(lengths)]
    losses = rnnfast.scan(step, x, h, lengths=lengths)[0].sum(), sum(rows)
    torch.testing.assert_close(*(torch.autograd.grad(loss, linear.weight) for loss in losses))


def test_a_first_state_of_one_row_is_shared(given):
    step, (x, h) = Leaky(), given
    assert_like_loop(step, x, h[:1], step.parameters())
