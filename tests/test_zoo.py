import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import rnnfast
from rnnfast import engine, zoo
from tests.compare import TOLERANCES, assert_close

pytestmark = pytest.mark.filterwarnings("error::rnnfast.UnfusedWarning")
LAYERS = [zoo.SLSTM, zoo.MinGRU, zoo.MinLSTM, zoo.LiGRU, zoo.PeepholeLSTM, zoo.IndRNN]


def with_gradients(layer, *args, **keywords):
    torch.manual_seed(1)
    outputs = tree_leaves(layer(*args, **keywords))
    return [*outputs, *torch.autograd.grad(sum(out.sin().sum() for out in outputs), list(layer.parameters()))]


@pytest.mark.parametrize("cls", LAYERS)
def test_a_stack_is_fused_and_equals_its_loops(cls):
    heads = {"heads": 2} if cls is zoo.SLSTM else {}
    settings = {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.3, **heads}
    layer, x = cls(3, 6, **settings, dtype=torch.float64), torch.randn(4, 7, 3, dtype=torch.float64)
    state = tree_map(torch.Tensor.detach, layer(x)[1])
    keywords = {"lengths": [7, 0, 3, 5], "reset": torch.rand(4, 7) < 0.2, "return_cells": cls.cell.states > 1}
    assert all("CPU kernel" in line for line in rnnfast.explain(layer, x, state, **keywords).splitlines())
    with engine.reference_only():
        expected = with_gradients(layer, x, state, **keywords)
    for got, want in zip(with_gradients(layer, x, state, **keywords), expected, strict=True):
        assert_close("a result", got, want, TOLERANCES[torch.float64])


def test_without_peepholes_it_is_torchs_lstm_in_every_form():
    settings = {"num_layers": 2, "bidirectional": True, "dtype": torch.float64}
    ours, theirs = zoo.PeepholeLSTM(3, 6, **settings), torch.nn.LSTM(3, 6, **settings)
    for cell, (weight_ih, weight_hh, bias_ih, bias_hh) in zip(ours.cells, theirs.all_weights, strict=True):
        peepholes = dict.fromkeys(("peep_i", "peep_f", "peep_o"), torch.zeros(6))
        cell.load_state_dict(
            {"ih.weight": weight_ih, "hh.weight": weight_hh, "ih.bias": bias_ih + bias_hh, **peepholes}
        )
    x, state = torch.randn(5, 3, 3).double(), tuple(torch.randn(2, 4, 3, 6).double())
    for given in (x,), (x, state), (x[:, 0], tuple(part[:, 0] for part in state)):
        torch.testing.assert_close(ours(*given), theirs(*given))
    packed = pack_padded_sequence(x, [2, 5, 4], enforce_sorted=False)
    torch.testing.assert_close(*((pad_packed_sequence(y), h) for y, h in (ours(packed, state), theirs(packed, state))))


@pytest.mark.filterwarnings("ignore")
def test_the_slstm_is_that_of_the_xlstm_package():
    from xlstm.blocks.slstm.cell import sLSTMCell, sLSTMCellConfig

    theirs = sLSTMCell(sLSTMCellConfig(hidden_size=12, num_heads=3, backend="vanilla", dtype="float32"))
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) / 2
    projection, ours = torch.nn.Linear(5, 48, bias=False), zoo.SLSTM(5, 12, heads=3, batch_first=True)
    ours.cells[0].load_state_dict(  # as docs/scan.md shows
        {
            "ih.weight": projection.weight,
            "ih.bias": theirs._bias_,
            "weight_hh": theirs._recurrent_kernel_.unflatten(1, (4, -1)).transpose(0, 1),
        }
    )
    x, found = 3 * torch.randn(2, 40, 5).requires_grad_(), []
    output, state = theirs(projection(x))
    for y, last in (output.transpose(1, 2).flatten(2), state), ours(x):
        found.append([y, torch.stack(list(last)).view(4, 2, 12), *torch.autograd.grad(y.square().sum(), x)])
    for want, got in zip(*found, strict=True):
        assert_close("a result", got, want, TOLERANCES[torch.float32])


def test_the_slstm_survives_extreme_gates():
    layer = zoo.SLSTM(2, 4, heads=2)
    assert all(t.isfinite().all() for t in with_gradients(layer, 1000 * torch.randn(20, 3, 2)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: zoo.SLSTM(3, 10, heads=4), "divide"),
        (lambda: zoo.MinGRU(3, 4)(torch.randn(5, 2, 4)), "3 features"),
        (lambda: zoo.MinGRU(3, 4)(torch.randn(5, 2, 3), torch.randn(2, 4)), r"shape \(1, 2, 4\)"),
        (lambda: zoo.MinGRU(3, 4)(torch.randn(5, 2, 3), return_cells=True), "second state"),
    ],
)
def test_bad_calls(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
