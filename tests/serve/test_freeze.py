"""`rnnfast.freeze`: a frozen layer is called like the original, and gives what that gives on rounded weights."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils import _pytree as pytree

import rnnfast
from emulator.backend import Emulation
from rnnfast import engine, zoo
from rnnfast.compare import TOLERANCES
from rnnfast_kernels.cpu.codegen import compiler
from tests.compare import assert_close

LAYERS = {
    "lstm": lambda: nn.LSTM(13, 37, 2, bidirectional=True, dropout=0.5),
    "projected": lambda: rnnfast.LSTM(5, 40, 2, proj_size=11, batch_first=True),
    "gru": lambda: nn.GRU(13, 37, 3, bias=False, batch_first=True),
    "rnn": lambda: nn.RNN(3, 2, nonlinearity="relu"),
    "options": lambda: rnnfast.GRU(
        7, 19, reset_after=False, layer_norm=True, zoneout=0.2, recurrent_dropout=0.3, weight_dropout=0.3
    ),
    "slstm": lambda: zoo.SLSTM(7, 36, heads=3, num_layers=2, bidirectional=True),
    "ligru": lambda: zoo.LiGRU(7, 20, batch_first=True),
    "indrnn": lambda: zoo.IndRNN(7, 20, num_layers=2),
}


def tensors(results):
    return [leaf for leaf in pytree.tree_leaves(results) if leaf is not None and leaf.is_floating_point()]


def rounded(model, weights):
    """A copy in float64 whose matrices hold what `weights` can."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() > 1 and weights != "int8":
            parameter.copy_(parameter.to(getattr(torch, weights)))
    return rnnfast.accelerate(model).double()


def check(frozen, exact, *args, limit=TOLERANCES[torch.float32], **keywords):
    doubled = pytree.tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args)
    with engine.reference_only():
        expected = exact(*doubled, **keywords)
    actual = frozen(*args, **keywords)
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    for k, (got, want) in enumerate(zip(tensors(actual), tensors(expected), strict=True)):
        assert got.dtype == torch.float32
        assert_close(f"result {k}", got, want, limit)
    return actual


@pytest.mark.parametrize("weights", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_form_of_call(name, weights):
    layer = LAYERS[name]()
    frozen, exact = rnnfast.freeze(layer, weights), rounded(layer, weights)
    limit = {"limit": 0.04} if weights == "int8" else {}  # tests/cpu judges its arithmetic exactly
    leading, lengths = (5, 9) if layer.batch_first else (9, 5), [3, 9, 1, 9, 4]
    x = torch.randn(*leading, layer.input_size)

    _, state = check(frozen, exact, x, **limit)
    check(frozen, exact, x.transpose(0, 1).contiguous().transpose(0, 1), state, **limit)
    check(frozen, exact, x[0], **limit)
    check(frozen, exact, pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False), state, **limit)
    mask, reset = torch.rand(2, *leading) < 0.5
    check(frozen, exact, x, state, lengths=lengths, mask=mask, reset=reset, **limit)
    if isinstance(state, tuple):
        check(frozen, exact, x, return_cells=True, **limit)
    assert f"frozen {weights} weights" in rnnfast.explain(frozen, x)
    assert not list(frozen.parameters())


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, rnnfast.RNNCell])
def test_cells(kind):
    cell = kind(13, 37)
    cell.bias_hh = None
    frozen, exact = rnnfast.freeze(cell), rounded(cell, "float32")
    check(frozen, exact, torch.randn(4, 13), check(frozen, exact, torch.randn(4, 13)))
    check(frozen, exact, torch.randn(13))


@pytest.mark.parametrize("kind", [zoo.MinGRU, zoo.MinLSTM, zoo.PeepholeLSTM])
def test_the_rest_of_the_zoo(kind):
    layer = kind(20, 20, num_layers=2)
    check(rnnfast.freeze(layer), rounded(layer, "float32"), torch.randn(6, 3, 20))


class Doubling(nn.GRU):
    def forward(self, x):
        return 2 * super().forward(x)[0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.drop, self.own = nn.Linear(4, 13), nn.Dropout(), Doubling(13, 37)
        self.first = self.again = nn.GRU(37, 37)
        self.first.register_forward_hook(lambda module, args, results: (results[0] + 1, results[1]))

    def forward(self, x):
        self.first.flatten_parameters()
        return self.again(self.first(self.own(self.drop(self.front(x))))[0])


def test_a_model_keeps_its_subclasses_hooks_and_ties_and_the_original_is_untouched():
    model, x = Model(), torch.randn(6, 2, 4)
    before = copy.deepcopy(model.state_dict())
    frozen, exact = rnnfast.freeze(model), rounded(model, "float32")
    assert (type(model.first), type(model.own), model.training) == (nn.GRU, Doubling, True)
    assert all(p.requires_grad and torch.equal(p, before[name]) for name, p in model.named_parameters())

    nn.init.zeros_(model.first.weight_hh_l0)
    check(frozen, exact, x)
    assert frozen.first is frozen.again
    assert isinstance(frozen.own, Doubling)
    assert rnnfast.explain(frozen, x).count("frozen") >= 2
    with pytest.raises(ValueError, match="leave out the forward method of Doubling"):
        frozen.own.stream()
    with pytest.raises(ValueError, match="leave out this layer's forward hooks"):
        frozen.first.stream()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [parametrizations.weight_norm, nn.utils.weight_norm, lambda layer, name: prune.l1_unstructured(layer, name, 0.5)],
)
def test_weights_that_are_computed_take_their_latest_value(wrap):
    layer, x = wrap(nn.GRU(13, 37), "weight_hh_l0"), torch.randn(6, 2, 13)
    for parameter in layer.parameters():
        parameter.data *= 1.5
    frozen = rnnfast.freeze(layer)
    torch.testing.assert_close(frozen(x), layer(x))
    assert not list(frozen.parameters())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_calls_keep_the_dtype_of_the_original(dtype):
    layer, x = nn.GRU(13, 37).to(dtype), torch.randn(6, 2, 13).to(dtype)
    frozen = rnnfast.freeze(layer)
    expected = rnnfast.freeze(layer.float())(x.float())
    torch.testing.assert_close(frozen(x), tuple(result.to(dtype) for result in expected), rtol=0, atol=0)
    torch.testing.assert_close(frozen.float()(x.float()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("make", [LAYERS["projected"], LAYERS["slstm"], lambda: Doubling(13, 37)])
def test_copies_and_pickles_give_the_same_bits(make, weights):
    frozen = rnnfast.freeze(make(), weights)
    x, file = torch.randn(6, 2, frozen.input_size), io.BytesIO()
    torch.save(frozen, file)
    file.seek(0)
    for twin in (copy.deepcopy(frozen), torch.load(file, weights_only=False), rnnfast.freeze(frozen, weights)):
        assert type(twin) is type(frozen)
        torch.testing.assert_close(twin(x), frozen(x), rtol=0, atol=0)


@pytest.mark.parametrize(("weights", "share"), [("float32", 1), ("float16", 1 / 2), ("int8", 1 / 4)])
def test_memory(weights, share):
    layer = nn.LSTM(256, 256, 2)
    frozen, whole = rnnfast.freeze(layer, weights), sum(parameter.nbytes for parameter in layer.parameters())
    assert frozen._block.nbytes / whole == pytest.approx(share, abs=0.012)
    assert len(pickle.dumps(frozen)) / whole == pytest.approx(share, abs=0.015)

    frozen.stream()(frozen(torch.randn(3, 1, 256))[0])
    block = weakref.ref(frozen._block)
    del frozen
    gc.collect()
    assert block() is None  # no plan keeps it


@pytest.mark.parametrize("kind", [rnnfast.LSTM, rnnfast.GRUCell])
def test_no_call_after_freeze_compiles(kind, monkeypatch, threads):
    frozen = rnnfast.freeze(kind(48, 200, zoneout=0.1, gate_activation="hard_sigmoid"), "int8")  # used nowhere else
    monkeypatch.setattr(compiler, "load", lambda key, _: pytest.fail(f"compiled {key}"))
    for count in (1, 2):
        threads(count)
        for steps, batch in ((1, 1), (2, 1), (300, 1), (1, 4), (7, 33), (2, 250)):
            x = torch.randn(steps, batch, 48)
            assert frozen.stream(batch)(x).shape == (steps, batch, 200)
            if kind is rnnfast.GRUCell:
                frozen(x[0], frozen(x[0]))
                continue
            for state in (None, frozen(x)[1]):
                for cells in (False, True):
                    frozen(x, state, return_cells=cells)
                    frozen(x, state, lengths=[1] * batch, return_cells=cells)
                    frozen(pack_padded_sequence(x, [steps] * batch), state, return_cells=cells)


def test_an_empty_batch_and_inference_mode():
    with torch.inference_mode():
        frozen = rnnfast.freeze(nn.LSTM(13, 37))
        stream = frozen.stream()
    assert [t.shape for t in tensors(frozen(torch.randn(5, 0, 13)))] == [(5, 0, 37), (1, 0, 37), (1, 0, 37)]
    stream.reset()
    assert stream(torch.randn(13)).shape == (37,)
    assert "frozen float32 weights" in rnnfast.explain(stream, torch.randn(13))


def test_torch_compile_and_fx_leave_it_whole():
    frozen, x = rnnfast.freeze(nn.GRU(13, 37)), torch.randn(6, 1, 13)
    stream, expected = frozen.stream(), frozen(x)[0]
    torch.testing.assert_close(torch.compile(lambda x: frozen(x)[0] + stream(x), backend="eager")(x), 2 * expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(frozen))(x)[0], expected)


def too_large():
    layer = nn.GRU(2, 2)
    nn.init.constant_(layer.weight_hh_l0, 1e5)
    return nn.Sequential(layer)


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda f, x: f(x.requires_grad_()), RuntimeError, "no gradients"),
        (lambda f, x: f(x, torch.zeros(1, 2, 37, requires_grad=True)), RuntimeError, "no gradients"),
        (lambda f, x: f.requires_grad_(), RuntimeError, "no gradients"),
        (lambda f, x: f(x[..., :12]), RuntimeError, "Expected 13, got 12"),
        (lambda f, x: f(x[None]), ValueError, "2D or 3D"),
        (lambda f, x: f(x, torch.zeros(1, 3, 37)), RuntimeError, r"Expected hidden size \(1, 2, 37\)"),
        (lambda f, x: f(x.double()), ValueError, "dtype"),
        (lambda f, x: f(x.to("meta")), RuntimeError, "same device"),
        (lambda f, x: f(x.numpy()), TypeError, "should be a tensor"),
        (lambda f, x: torch.vmap(f)(x[None]), RuntimeError, "transform"),
        (lambda f, x: f.to("meta"), RuntimeError, "packed for the CPU"),
        (lambda f, x: f.state_dict(), RuntimeError, "no state dict"),
        (lambda f, x: f.load_state_dict(nn.GRU(13, 37).state_dict()), RuntimeError, "no state dict"),
        (lambda f, x: setattr(f, "batch_first", True), AttributeError, "cannot change"),
        (lambda f, x: setattr(f, "bias_ih_l0", nn.Parameter(x)), AttributeError, "cannot change"),
        (lambda f, x: rnnfast.freeze(f, "int8"), ValueError, "frozen in float32 already"),
        (lambda f, x: rnnfast.freeze(f, "int4"), ValueError, "Unknown weights 'int4'"),
        (lambda f, x: rnnfast.freeze(nn.Linear(2, 2)), ValueError, "holds no LSTM"),
        (lambda f, x: rnnfast.freeze(too_large(), "float16"), ValueError, "layer '0': float16 cannot hold weight_hh"),
    ],
)
def test_errors(act, error, message):
    frozen, x = rnnfast.freeze(nn.GRU(13, 37)), torch.randn(6, 2, 13)
    frozen(x)
    with pytest.raises(error, match=message):
        act(frozen, x)


def test_on_cuda_it_runs_the_ordinary_kernels():
    layer, x = nn.GRU(16, 32, dropout=0.0), torch.randn(3, 2, 16)
    expected = rnnfast.freeze(layer, "bfloat16")(x)[0]
    with Emulation().running():
        with pytest.raises(ValueError, match="int8 weights run only on a CPU"):
            rnnfast.freeze(layer, "int8")
        frozen = rnnfast.freeze(layer, "bfloat16").train()
        stream = frozen.stream(2)
        assert "CUDA" in rnnfast.explain(stream, x[:2])
        assert_close("the stream", stream(x[2]), expected[2], TOLERANCES["tf32"])
        with pytest.raises(RuntimeError, match="no gradients"):
            frozen(x.requires_grad_())
