"""Models that hold our layers under torch's tracers, FLOP counter and compiler."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import rnnfast
from rnnfast import backends
from rnnfast.backends import Unsupported
from rnnfast.engine import ops
from tests.cases import KINDS, draw_case
from tests.compare import assert_same_results

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layer = getattr(rnnfast, kind)(3, 4, num_layers=2, bidirectional=True, batch_first=True, **options)
        self.cell = rnnfast.GRUCell(8, 2)

    def forward(self, x):
        return self.cell(self.layer(x)[0][:, -1])


@each_kind
@pytest.mark.parametrize("record", [torch.jit.trace, lambda model, _: torch.jit.script(model)])
def test_torchscript_runs_other_shapes(kind, record):
    model, x = Model(kind), torch.randn(5, 7, 3)
    expected = model(x)
    torch.testing.assert_close(record(model, torch.randn(2, 4, 3))(x), expected)
    torch.testing.assert_close(model(x), expected)


def test_script_refuses_an_option():
    with pytest.raises(ValueError, match="zoneout"):
        torch.jit.script(Model("LSTM", zoneout=0.1))


@each_kind
@pytest.mark.parametrize(
    "record",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: make_fx(model)(x),
        lambda model, _: torch.fx.symbolic_trace(model),
    ],
)
def test_graph_capture(kind, record):
    model, x = Model(kind), torch.randn(2, 4, 3)
    model(x)
    torch.testing.assert_close(record(model, torch.randn(2, 4, 3))(x), model(x))


def test_a_trace_that_unrolls_time_says_so():
    with pytest.warns(RuntimeWarning, match="fits only this length"):
        torch.jit.trace(Model("GRU", reset_after=False), torch.randn(2, 4, 3))


@each_kind
@pytest.mark.parametrize("one_dnn", [False, True])
def test_the_flop_counter_counts_what_it_does_for_torch(kind, one_dnn, monkeypatch):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return counter.get_flop_counts()

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", one_dnn)
    model, x = Model(kind), torch.randn(2, 4, 3)
    model(x)
    ours = flops(model)
    assert rnnfast.explain(model, x).startswith("CPU kernel")
    assert ours == flops(rnnfast.restore(model))
    assert sum(ours["Global"].values()) > 0


def test_the_flop_counter_counts_the_products_of_a_layer_with_options():
    with FlopCounterMode(display=False) as counter:
        rnnfast.LSTM(3, 4, activation="relu")(torch.randn(5, 2, 3))
    assert counter.get_total_flops() == 2 * 5 * 2 * 16 * (3 + 4)


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_compiled_model(allow_rnn):
    model, x = Model("LSTM"), torch.randn(2, 4, 3)
    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        outputs = [run(x) for run in (torch.compile(model, backend="aot_eager", fullgraph=allow_rnn), model)]
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), list(model.parameters()))) for out in outputs))


def test_compiled_model_with_packed_input():
    layer = rnnfast.GRU(3, 4)

    def run(x):
        return layer(pack_padded_sequence(x.sin(), [4, 2]))[0].data.cos()

    x = torch.randn(4, 2, 3)
    torch.testing.assert_close(torch.compile(run, backend="aot_eager")(x), run(x))


@each_kind
def test_functional_compiles_to_a_graph_of_fixed_size(kind):
    layer, function = getattr(rnnfast, kind)(3, 4, num_layers=2), getattr(rnnfast.functional, kind.lower())
    sizes = []
    for steps in (3, 300):
        counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(steps, 2, 3)
        compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=False)
        torch.testing.assert_close(compiled(x, None, layer.all_weights), layer(x))
        sizes.append(counter.op_count)
        assert "rnnfast.layer" in counter.graphs[0].code
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("seed", range(300, 304))
def test_compiled_options_with_dynamic_shapes(seed):
    layer, x, hx, options = draw_case(seed, batch=(7,), steps=(5,))
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
        compiled.named_parameters = layer.named_parameters
        assert_same_results(compiled, layer, x, hx, **options)


def test_inductor():
    layer, x = rnnfast.LSTM(3, 4, bidirectional=True), torch.randn(5, 2, 3)

    weights = layer.all_weights

    def run(x):
        return rnnfast.functional.lstm(x, None, weights, bidirectional=True)

    compiled = torch.compile(run, fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x)[0].sum(), list(layer.parameters())) for f in (compiled, run)))


@pytest.mark.parametrize("declined", [False, True])
def test_the_operator_recomputes_when_its_ticket_is_bare(declined, monkeypatch):
    layer, x = rnnfast.GRU(3, 4), torch.randn(5, 2, 3)
    expected = torch.autograd.grad(layer(x)[0].sum(), list(layer.parameters()))

    def decline(*_):
        raise Unsupported("declined")

    if declined:
        monkeypatch.setattr(backends.load("cpu"), "programs", decline)
        monkeypatch.setattr(ops, "_kernels", ops._kernels.__wrapped__)
    compiled = torch.compile(rnnfast.functional.gru, backend="aot_eager", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        output = compiled(x, None, layer.all_weights)[0]
    torch.testing.assert_close(torch.autograd.grad(output.sum(), list(layer.parameters())), expected)
