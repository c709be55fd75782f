"""Steps in ordinary torch code are fused, and give the loop's outputs and gradients."""

import importlib
import inspect
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rnnfast
from rnnfast.functional import block_linear
from tests.tracing.loops import assert_like_loop, loop, results

pytestmark = pytest.mark.filterwarnings("error::rnnfast.UnfusedWarning", "ignore::DeprecationWarning")
T, B, I, H = 5, 3, 7, 12


@pytest.fixture(autouse=True)
def _float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


UNARY = {
    "neg": lambda a: -a,
    "abs": abs,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "exp": lambda a: a.clamp(max=2).exp(),
    "expm1": lambda a: a.clamp_max(2).expm1(),
    "log": lambda a: (a * a + 0.5).log(),
    "log1p": lambda a: a.square().log1p(),
    "sqrt": lambda a: (1 + a**2).sqrt(),
    "rsqrt": lambda a: (1 + a**4).rsqrt(),
    "reciprocal": lambda a: 2 / (1 + abs(a)) + (2 + a.tanh()).reciprocal(),
    "pow": lambda a: a.tanh() ** 3 + abs(a) ** 1.5 + 2.0 ** a.tanh() + (1 + a * a) ** -0.5,
    "erf": torch.erf,
    "sign": lambda a: a.sign() + a,
    "detach": lambda a: a.detach() * a.tanh(),
    "clamp": lambda a: a.clamp(-1, 1) + a.clamp_min(0),
    "compare": lambda a: (
        ((a > 0) & ~(a >= 1) | (a < -1)).to(a.dtype) * a + (a <= 0).type_as(a) + (a == 0) * (a < 3) * a
    ),
    "masked_fill": lambda a: a.masked_fill(a != 1, 0.5) + a.where(a > 0, 0.25),
    "gelu_tanh": lambda a: F.gelu(a, approximate="tanh"),
    "softplus": lambda a: F.softplus(a) + F.softplus(a, 2, 3),
    "leaky_relu": lambda a: F.leaky_relu(a, 0.2),
    "celu": lambda a: F.celu(a, 0.5),
    "in_place": lambda a: (a * 2).add_(1).relu_(),
    **{
        name: getattr(F, name)
        for name in "relu relu6 hardtanh hardswish elu selu gelu silu mish logsigmoid softsign".split()  # noqa: SIM905
    },
}
BINARY = {
    "add": lambda a, b: torch.add(a, b, alpha=0.5),
    "sub": lambda a, b: 1 - a - b,
    "mul": lambda a, b: a * b.tanh(),
    "div": lambda a, b: a / (1 + b * b),
    "maximum": torch.max,
    "minimum": torch.minimum,
    "lerp": lambda a, b: torch.lerp(a, b, a.sigmoid()),
    "where": lambda a, b: torch.where(a > b, a.tanh(), b),
    "addcmul": lambda a, b: torch.addcmul(a, a.tanh(), b, value=0.5) + torch.addcdiv(a, b, 1 + a * a),
}


class Drawn(nn.Module):
    """A step of random operations on its input, states, parameters and earlier results."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.count, self.given = rng.randint(1, 4), nn.Linear(I, 2 * H)
        self.vector, self.scalar = nn.Parameter(torch.randn(H)), nn.Parameter(torch.randn(()))
        self.mask, self.rowwise, self.program = torch.rand(B, H) < 0.7, nn.ModuleList(), []
        makers = [
            lambda: nn.Linear(H, H * rng.randint(1, 2), bias=rng.random() < 0.5),
            lambda: nn.Linear(I + H, H),
            lambda: nn.LayerNorm(H),
            lambda: nn.ParameterList([torch.randn(3, H // 3, H // 3)]),
        ]
        for _ in range(rng.randint(4, 9)):
            if rng.random() < 0.3:
                self.rowwise.append(rng.choice(makers)())
                function = self.rowwise[-1]
            else:
                function = rng.choice([*UNARY.values(), *BINARY.values(), *BINARY.values()])
            self.program.append((function, rng.randrange(1, 4), rng.randrange(100)))

    def forward(self, x, state):
        values = [self.vector, self.scalar, self.mask * 1.0, *self.given(x).chunk(2, 1), *state]
        values.append(state[0] + values[3])
        for function, recent, any_one in self.program:
            a, b = values[-recent], values[any_one % len(values)]
            if isinstance(function, nn.ParameterList):
                values.append(block_linear(a, function[0]))
            elif isinstance(function, nn.Module):
                wide = getattr(function, "in_features", H) > H
                values += function(torch.cat([x, a], -1) if wide else a).split(H, -1)
            else:
                values.append(function(a, b) if function in BINARY.values() else function(a))
        return tuple((values[-1 - k] + values[-4 - k]).tanh() for k in range(self.count))


@pytest.mark.parametrize("seed", range(24))
def test_a_drawn_step(seed):
    torch.manual_seed(seed)
    step = Drawn(seed)
    assert_like_loop(step, torch.randn(T, B, I), tuple(torch.randn(step.count, B, H)), step.parameters())


@pytest.mark.parametrize("names", [[*UNARY][k::4] for k in range(4)] + [[*BINARY]], ids="-".join)
def test_every_function_at_its_kinks_and_ties(names):
    """Each has a state of its own, which it sees unchanged in the last step."""
    points = torch.tensor([-25, -6, -3, -1, -0.5, 0, 0.5, 1, 1.5, 3, 6, 25]).expand(B, H)

    def step(x, state):
        fresh = [state[0] * 0 + x, state[1] * 0 + x.flip(0)]
        return *fresh, *(UNARY[name](state[0]) if name in UNARY else BINARY[name](*state[:2]) for name in names)

    x = torch.stack([points[0], points[0].roll(1), points[0]]).expand(3, B, H)
    assert_like_loop(step, x, (points,) * (2 + len(names)))


def test_infinities_and_nan_give_what_torch_gives():
    names = "tanh sigmoid exp log1p clamp relu hardtanh elu softplus logsigmoid leaky_relu abs".split()  # noqa: SIM905

    def step(x, state):
        a = torch.where(state[0] > 5, 0.0, x)
        return a * 0 == 1, torch.maximum(a, -a), a.log(), a.sqrt(), *(UNARY[name](a) for name in names)

    def floats(x, state):
        return tuple(value.to(x.dtype) for value in step(x, state))

    x = torch.tensor([-torch.inf, torch.inf, torch.nan, -1e300, 1e300, 0, -1, 1e-300]).expand(3, 2, 8)
    state = (torch.zeros(2, 8),) * (4 + len(names))
    torch.testing.assert_close(rnnfast.scan(floats, x, state), loop(floats, x, state), equal_nan=True)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.ih, self.hh, self.bare = nn.Linear(I, 2 * H), nn.Linear(H, 2 * H), nn.Linear(H, 2 * H, bias=False)
        self.norm, self.embedding, self.gate = nn.LayerNorm(2 * H), nn.Embedding(9, H), nn.Linear(I, 1)
        self.blocks, self.square = nn.Parameter(torch.randn(3, 8, 4)), nn.Parameter(torch.randn(H, H) / 4)
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)


def gated(both, h):
    return h * both[:, :H].sigmoid() + both[..., H:].tanh()


FORMS = {
    "views and unbind": lambda m, x, h: torch.mul(*(m.ih(x) + m.hh(h)).view(B, 2, H).tanh().unbind(1)),
    "stack and flatten": lambda m, x, h: gated(torch.stack([h, h * h], 1).flatten(1) + m.ih(x), h),
    "a norm of a product": lambda m, x, h: gated(m.norm(m.bare(h)) + m.ih(x), h),
    "a norm of a sum": lambda m, x, h: gated(m.norm(m.hh(h) + m.ih(x)), h),
    "a norm of the input": lambda m, x, h: gated(m.norm(m.ih(x)) + m.hh(h), h),
    "a mean": lambda m, x, h: gated(m.ih(x), h * (h.square().mean(-1, keepdim=True) + 1).rsqrt()),
    "a norm by hand": lambda m, x, h: gated(
        m.ih(x), (h - h.mean(1).unsqueeze(1).expand_as(h)) / h.std(-1, keepdim=True)
    ),
    "rms_norm and glu": lambda m, x, h: F.glu(F.rms_norm(m.ih(x) + m.hh(h), (2 * H,), m.norm.weight)),
    "one gate for the row": lambda m, x, h: gated(m.ih(x), h * F.linear(h, m.square[:1], m.gate.bias).sigmoid()),
    "added in place, then cut": lambda m, x, h: gated(m.ih(x).add_(m.hh(h)), h),
    "a vector per head": lambda m, x, h: gated(m.ih(x), (h.view(-1, 4) * m.square[0, :4]).view(B, H)),
    "a view there and back": lambda m, x, h: gated((m.hh(h).view(B, 2, H) * m.square[:2]).view(B, -1), h),
    "keywords": lambda m, x, h: gated(torch.cat(tensors=[h, h.where(condition=h > 0, other=-h)], dim=1) + m.ih(x), h),
    "oblong blocks": lambda m, x, h: gated(m.ih(x) + block_linear(h, m.blocks), h),
    "a weight used twice": lambda m, x, h: gated(m.ih(x), (h @ m.square).tanh() @ m.square.T),
    "addmm": lambda m, x, h: gated(torch.addmm(m.ih(x), h, m.hh.weight.t()), h),
    "a function of the weights": lambda m, x, h: gated(m.ih(x), h @ torch.linalg.matrix_exp(m.square - m.square.T)),
    "anything on the input": lambda m, x, h: gated(m.ih(x.softmax(0).cumsum(-1)), h) * m.gate(x).sigmoid(),
    "an embedding": lambda m, x, h: gated(m.hh(h), m.embedding(x.argmax(-1))),
    "no input": lambda m, x, h: gated(m.hh(h), h),
    "no state": lambda m, x, h: m.ih(x)[:, H:] + torch.zeros_like(h),
    "dropout in eval mode": lambda m, x, h: gated(m.ih(x), F.dropout(h, 0.5, training=False)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form(form):
    parts = Parts()
    assert_like_loop(lambda x, h: FORMS[form](parts, x, h), torch.randn(T, B, I), torch.randn(B, H), parts.parameters())


@pytest.mark.parametrize(("batch", "hidden"), [(1, 4), (4, 4), (4, 1), (1, 1)])
def test_sizes_that_could_be_mistaken_for_each_other(batch, hidden):
    given = [torch.randn(shape, requires_grad=True) for shape in [(batch, 1), (hidden,), (1, 1), (batch, hidden)]]
    x = torch.randn(T, batch, hidden), torch.randn(T, batch, 1)

    def step(x, h):
        return (h * given[0] + given[1] * x[0] + given[2] * x[1] + given[3]).tanh()

    assert_like_loop(step, x, torch.randn(batch, hidden), given)


@pytest.mark.parametrize("package", [nn, rnnfast])
@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "RNNCell"])
def test_the_cell_classes(package, kind):
    cell, state = getattr(package, kind)(I, H, bias=kind != "RNNCell"), torch.randn(2, B, H)
    assert_like_loop(cell, torch.randn(T, B, I), tuple(state) if kind == "LSTMCell" else state[0], cell.parameters())


def published_cells():
    cells = importlib.import_module("torchrecurrent")
    return [cls for name, cls in vars(cells).items() if name.endswith("Cell") and inspect.isclass(cls)]


@pytest.mark.parametrize("cls", published_cells(), ids=lambda cls: cls.__name__)
def test_a_cell_of_torchrecurrent(cls):
    if "SGU" in cls.__name__:  # they use hardsigmoid, whose gradient in torch has only float32's digits
        torch.set_default_dtype(torch.float32)
    cell, x = cls(H, H), torch.randn(T, B, H)
    for parameter in cell.parameters():
        parameter.data += torch.randn_like(parameter) / 8
    first = cell(x[0])
    # Some return (output, state), and take only the state.
    paired = "Decoupled" in "".join(base.__name__ for base in cls.__mro__)
    step = (lambda x, both: cell(x, both[1])) if paired else cell
    assert_like_loop(step, x, first, cell.parameters())


def test_float32_and_sixteen_bits():
    cell, x, state = rnnfast.zoo.PeepholeLSTM(I, H).cells[0], torch.randn(T, B, I), tuple(torch.randn(2, B, H))
    for dtype, limit in (torch.float32, 1e-5), (torch.bfloat16, 3e-2):
        given = cell.to(dtype), x.to(dtype), tuple(part.to(dtype) for part in state)
        found = results(rnnfast.scan, *given, list(cell.parameters()))
        exact = results(
            loop, cell.double(), given[1].double(), tuple(s.double() for s in given[2]), list(cell.parameters())
        )
        assert all(
            got.dtype == dtype and (got - want).abs().max() < limit * want.abs().max()
            for got, want in zip(found, exact, strict=True)
        )
