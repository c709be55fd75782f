"""What is exported to ONNX runs in ONNX Runtime at another length and batch size, with the layer's own results."""

import collections
import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import rnnfast
from rnnfast import engine
from rnnfast.engine.export import ExportError
from rnnfast_kernels.cell.operations import ACTIVATIONS

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")
AXES = {"input": {0: "T", 1: "B"}, "lengths": {0: "B"}, "mask": {0: "T", 1: "B"}, "reset": {0: "T", 1: "B"}}


def draw(steps, batch, names, shortest=0):
    drawn = {
        "input": torch.randn(steps, batch, 3),
        "lengths": torch.tensor([steps, shortest, 2, 1, 3][:batch]),
        "mask": torch.rand(steps, batch) < 0.7,
        "reset": torch.rand(steps, batch) < 0.3,
    }
    return {name: drawn[name] for name in ("input", *names)}


@pytest.fixture
def exported(tmp_path):
    """Exports a model, checks its results, and counts its nodes by kind."""

    def run(model, *names, dynamo=False, shortest=0):
        example, path = draw(4, 2, names, shortest), tmp_path / "model.onnx"
        axes = {"dynamic_shapes" if dynamo else "dynamic_axes": {name: AXES[name] for name in example}}
        x, rest = example["input"], {name: example[name] for name in names}
        torch.onnx.export(model.eval(), (x,), path, kwargs=rest, input_names=[*example], dynamo=dynamo, **axes)
        given = draw(7, 5, names, shortest)
        found = onnxruntime.InferenceSession(path).run(None, {name: value.numpy() for name, value in given.items()})
        with engine.reference_only():
            torch.testing.assert_close(list(map(torch.tensor, found)), tree_leaves(model(**given)))
        return collections.Counter(node.op_type for node in onnx.load(path).graph.node)

    return run


class Call(nn.Module):
    """A model whose `forward` is a function of its layers and its arguments."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, input, lengths=None, mask=None, reset=None):
        return self.function(*self.layers, input, lengths, mask, reset)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("names", [(), ("lengths",)])
@pytest.mark.parametrize("shape", [{"bias": False}, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}])
def test_a_bare_layer_is_a_node_for_each_of_its_layers(kind, names, shape, exported):
    assert exported(getattr(rnnfast, kind)(3, 4, **shape), *names)[kind] == shape.get("num_layers", 1)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_the_place_of_the_reset_gate_are_attributes(name, exported):
    gate, both = "hard_sigmoid" if name == "identity" else "softsign", {"bidirectional": True}
    assert exported(rnnfast.LSTM(3, 4, activation=name, gate_activation=gate, **both))["LSTM"] == 1
    assert exported(rnnfast.GRU(3, 4, activation=gate, gate_activation=name, reset_after=False, **both))["GRU"] == 1
    assert exported(rnnfast.RNN(3, 4, nonlinearity=name, **both))["RNN"] == 1


def test_layouts_first_states_and_cells(exported):
    def function(lstm, gru, cell, x, lengths, *_):
        state = x[:1].sin(), x[:1].cos()
        y, state = lstm(x.transpose(0, 1), state, lengths=lengths)
        return y, state, gru(x[:, 0]), cell(x[-1])

    layers = rnnfast.LSTM(3, 3, batch_first=True), rnnfast.GRU(3, 4), rnnfast.GRUCell(3, 4, reset_after=False)
    nodes = exported(Call(function, *layers), "lengths")
    assert nodes["LSTM"] == nodes["GRU"] == 1


def test_a_branch_is_traced_on_the_real_output(exported):
    def function(layer, x, *_):
        y = layer(x)[0]
        return y if y.any() else y + 1

    assert exported(Call(function, rnnfast.GRU(3, 4)))["GRU"] == 1


def test_packed_input_exports_as_in_torch_unless_there_is_an_option(exported):
    def function(layer, x, lengths, *_):
        return pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]

    assert exported(Call(function, rnnfast.LSTM(3, 4)), "lengths", shortest=1)["LSTM"] == 1
    with pytest.raises(ExportError, match="padded input and lengths"):
        exported(Call(function, rnnfast.LSTM(3, 4, activation="relu")), "lengths", shortest=1)


@pytest.mark.parametrize("cause", ["layer_norm", "zoneout", "proj_size", "mask", "reset"])
def test_the_torchscript_exporter_refuses_what_needs_a_loop(cause, exported):
    options = {"layer_norm": True, "zoneout": 0.1, "proj_size": 2}
    layer = rnnfast.LSTM(3, 4, **({cause: options[cause]} if cause in options else {}))
    with pytest.raises(ExportError, match=f"{cause}.*dynamo=True"):
        exported(layer, *([] if cause in options else [cause]))


def test_the_torchscript_exporter_refuses_a_scan(exported):
    with pytest.raises(ExportError, match=r"a scan.*dynamo=True"):
        exported(rnnfast.zoo.MinGRU(3, 4))


@pytest.mark.parametrize("hidden", [False, True])
def test_a_step_that_counts_its_calls_is_refused(hidden, exported):
    counter, calls = itertools.count(1), []

    def step(x, h):
        return x + h / next(counter) if hidden else x + h * (calls.append(1) or len(calls) < 100)

    with pytest.raises(torch.onnx.OnnxExporterError, match="changes from one call to the next"):
        exported(Call(lambda x, *_: rnnfast.scan(step, x, x[0])), dynamo=True)


def test_the_default_exporter_writes_nodes_where_it_can_and_loops_for_the_rest(exported):
    """One model, since each export takes seconds."""

    def function(lstm, gru, rnn, normed, slstm, cell, x, lengths, mask, reset):
        scans = slstm(x, lengths=lengths), rnnfast.scan(cell, x, x[0], reverse=True)
        return lstm(x), gru(x, lengths=lengths), rnn(x), normed(x, mask=mask, reset=reset, return_cells=True), scans

    layers = (
        rnnfast.LSTM(3, 4),
        rnnfast.GRU(3, 4, bidirectional=True, reset_after=False, gate_activation="hard_sigmoid"),
        rnnfast.RNN(3, 4),
        rnnfast.LSTM(3, 4, layer_norm=True, zoneout=0.1, proj_size=2, bidirectional=True),
        rnnfast.zoo.SLSTM(3, 4, heads=2),
        rnnfast.GRUCell(3, 3),
    )
    nodes = exported(Call(function, *layers), "lengths", "mask", "reset", dynamo=True)
    assert [nodes[kind] for kind in ("LSTM", "GRU", "RNN", "Scan")] == [1, 1, 1, 4]
