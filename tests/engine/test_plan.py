"""A repeated call uses a kept plan, so whatever changes between calls must still be noticed."""

import copy

import pytest
import torch
from torch import nn

import rnnfast
from rnnfast.engine import plan
from tests.cases import KINDS, pair, random_state
from tests.compare import assert_same_results


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_stack_is_prepared_once(kind, batch_first, monkeypatch):
    ours, theirs = pair(kind, 4, 18, num_layers=2, batch_first=batch_first)
    for _ in range(3):
        assert_same_results(ours, theirs, torch.randn(3, 3, 4), random_state(ours, 3))
        monkeypatch.setattr(plan, "_stack", None)


def test_a_tensor_given_twice_keeps_one_plan():
    ours, theirs = pair("LSTMCell", 4, 4)
    x = torch.randn(3, 4)
    for _ in range(3):
        torch.testing.assert_close(ours(x, (x, x)), theirs(x, (x, x)))
    assert [len(kept) for kept in plan._plans.values()] == [1]


@pytest.mark.parametrize(
    ("kind", "x", "state"), [("LSTM", (5, 8), (1, 8)), ("LSTM", (5, 4, 8), (1, 4, 8)), ("LSTMCell", (8,), (8,))]
)
def test_a_state_given_as_one_stacked_tensor(kind, x, state):
    (ours, theirs), x, state = pair(kind, 8, 8), torch.randn(x), torch.randn(2, *state)
    for _ in range(2):
        torch.testing.assert_close(ours(x, state), theirs(x, tuple(state)))


@pytest.mark.parametrize("kind", KINDS)
def test_repeated_calls_that_go_to_torch(kind):
    x = torch.randn(2, 2, 4, dtype=torch.bfloat16)
    layers, cells = pair(kind, 4, 18, batch_first=True, dtype=x.dtype), pair(f"{kind}Cell", 4, 18, dtype=x.dtype)
    for hx, cell_hx in [(None, None), (layers[1](x)[1], cells[1](x[0]))] * 2:
        torch.testing.assert_close(*(layer(x, hx) for layer in layers), rtol=0, atol=0)
        torch.testing.assert_close(*(cell(x[1], cell_hx) for cell in cells), rtol=0, atol=0)


def test_changes_between_calls_are_noticed():
    ours, theirs = pair("RNN", 4, 4)
    x = torch.randn(4, 4, 4)
    changes = [
        lambda layer: setattr(layer.weight_ih_l0, "data", layer.weight_ih_l0.data.T),
        lambda layer: layer.bias_ih_l0.requires_grad_(False),
        lambda layer: setattr(layer, "batch_first", True),
        lambda layer: setattr(layer, "mode", "RNN_RELU"),
        lambda layer: vars(layer).update(batch_first=False),
    ]
    for change in changes:
        assert_same_results(ours, theirs, x)
        change(ours), change(theirs)
        assert_same_results(ours, theirs, x)
        assert_same_results(ours, theirs, x.transpose(0, 1))


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
@pytest.mark.parametrize(
    "option",
    [
        {"zoneout": 0.5},
        {"recurrent_dropout": 0.5},
        {"input_dropout": 0.5},
        {"weight_dropout": 0.5},
        {"activation": "relu"},
    ],
    ids=str,
)
def test_an_option_set_later_takes_effect_on_an_accelerated_layer(kind, option):
    torch.manual_seed(0)
    made = getattr(rnnfast, kind)(4, 8, **option)
    layer, x, h = rnnfast.accelerate(pair(kind, 4, 8)[1]), torch.randn(1, 4), torch.randn(1, 8)
    before, found = layer(x, h)[0], []
    setattr(layer, *next(iter(option.items())))
    for module in layer, made:
        torch.manual_seed(1)
        found.append(module(x, h)[0])
    assert torch.equal(*found)
    assert not torch.equal(found[0], before)


def test_a_bad_option_set_later_is_refused():
    layer, x = rnnfast.accelerate(nn.GRU(4, 5)), torch.randn(3, 2, 4)
    layer.zoneout = 1
    assert not layer(x)[0].any()
    for layer.zoneout in 2.0, True:
        with pytest.raises(ValueError, match="zoneout"):
            layer(x)
    with pytest.raises(AttributeError, match="adds parameters"):
        layer.layer_norm = True


class Adapted(nn.LSTM):
    """Hands torch its weights as LoRA wrappers do, and has an attribute of its own that it sets late."""

    def __init__(self):
        super().__init__(8, 16)
        self.a, self.b = nn.Parameter(torch.randn(2, 16) / 4), nn.Parameter(torch.randn(64, 2) / 4)

    def forward(self, x, hx=None):
        self.zoneout = 0.5
        self._flat_weights = [self.weight_ih_l0, self.weight_hh_l0 + self.b @ self.a, self.bias_ih_l0, self.bias_hh_l0]
        return super().forward(x * self.zoneout, hx)


def test_a_subclass_that_sets_the_flat_weights():
    theirs, x = Adapted(), torch.randn(7, 3, 8)
    ours = rnnfast.accelerate(copy.deepcopy(theirs))
    for _ in range(2):
        assert_same_results(ours, theirs, x)
    assert "CPU kernel" in rnnfast.explain(ours, x)


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "RNNCell"])
def test_cells_without_units_inputs_or_one_bias(kind):
    for inputs, hidden in (10, 0), (0, 4), (3, 4):
        cells, x = pair(kind, inputs, hidden), torch.randn(3, inputs)
        for cell in cells:
            cell.bias_ih = None
        torch.testing.assert_close(*(cell(x) for cell in cells))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cell_with_options_is_one_step_of_its_layer(kind):
    options = {
        "layer_norm": True,
        "zoneout": 0.3,
        "recurrent_dropout": 0.3,
        "input_dropout": 0.3,
        "weight_dropout": 0.3,
    }
    layer, cell = getattr(rnnfast, kind)(3, 5, **options), getattr(rnnfast, f"{kind}Cell")(3, 5, **options)
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in layer.state_dict().items()})
    x, state = torch.randn(1, 3), torch.randn(2, 1, 5)
    found = []
    for module in layer, cell:
        torch.manual_seed(1)
        found.append(module(x, tuple(state) if kind == "LSTM" else state[0]))
    torch.testing.assert_close(found[0][1], found[1])


def test_packed_input_has_one_plan_for_any_number_of_rows():
    ours, theirs = pair("LSTM", 3, 5, num_layers=2, bidirectional=True)
    batches = [nn.utils.rnn.pack_padded_sequence(torch.randn(4, 3, 3), [4, n, 1]) for n in (1, 4, 2)]
    for packed in batches:
        assert_same_results(ours, theirs, packed)
    assert [len(kept) for kept in plan._plans.values()] == [1]
    state = ours(batches[1]._replace(data=batches[1].data.requires_grad_()))[1][0]
    batches[1].data.data = batches[0].data
    with pytest.raises(RuntimeError, match="packed rows"):
        state.sum().backward()
