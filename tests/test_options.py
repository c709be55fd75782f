"""What each option means, checked without the reference; the back ends' tests compare combinations with it."""

import copy

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import rnnfast
from rnnfast.engine import masks
from rnnfast_kernels.cell.operations import ACTIVATIONS
from tests.cases import KINDS, draw_case, pair, random_state
from tests.compare import check_layer

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    other = ACTIVATIONS[ACTIVATIONS.index(name) - 1]
    x = 4 * torch.randn(3, 5, 6, dtype=torch.float64)  # large enough to reach the flat parts
    check_layer(rnnfast.RNN(6, 11, nonlinearity=name, dtype=torch.float64), x)
    for cls in (rnnfast.LSTM, rnnfast.GRU):
        check_layer(cls(6, 11, activation=name, gate_activation=other, dtype=torch.float64), x)


@pytest.mark.parametrize("seed", range(24))
def test_gradcheck(seed):
    layer, x, hx, options = draw_case(seed, hidden=(3, 9), batch=(1, 3), steps=(1, 4))
    names, parameters = zip(*layer.named_parameters(), strict=True)
    state = [] if hx is None else tree_leaves(hx)

    def run(x, *tensors):
        torch.manual_seed(seed)
        hx = tuple(tensors[:2]) if len(state) == 2 else tensors[0] if state else None
        weights = dict(zip(names, tensors[len(state) :], strict=True))
        return tuple(tree_leaves(torch.func.functional_call(layer, weights, (x, hx), options)))

    inputs = [tensor.detach().nan_to_num().requires_grad_() for tensor in (x, *state, *parameters)]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@each_kind
def test_lengths_are_pack_run_unpack(kind):
    ours, theirs = pair(kind, 3, 7, num_layers=2, bidirectional=True)
    x, hx, lengths = torch.randn(6, 4, 3), random_state(ours, 4), torch.tensor([3, 5, 1, 5])
    packed, state = theirs(pack_padded_sequence(x, lengths, enforce_sorted=False), hx)
    torch.testing.assert_close(ours(x, hx, lengths=lengths), (pad_packed_sequence(packed, total_length=6)[0], state))
    torch.testing.assert_close(ours(x, hx, lengths=[0] * 4), (torch.zeros(6, 4, 14), hx))


@each_kind
def test_a_mask_removes_steps(kind):
    ours, theirs = pair(kind, 3, 7, num_layers=2, bidirectional=True)
    x, mask = torch.randn(7, 3), torch.tensor([0, 1, 1, 0, 0, 1, 0]).bool()
    expected, state = theirs(x[mask])
    output, final = ours(x.masked_fill(~mask[:, None], torch.nan), mask=mask)
    torch.testing.assert_close((output[mask], final), (expected, state))
    assert not output[~mask].any()


@each_kind
def test_resets_equal_running_the_pieces_separately(kind):
    ours, theirs = pair(kind, 3, 7, num_layers=2, bidirectional=True, batch_first=True)
    x = torch.randn(2, 8, 3, requires_grad=True)
    reset = torch.tensor([[0, 0, 0, 1, 0, 0, 0, 1], [1, 1, 0, 0, 0, 0, 0, 0]])
    pieces = [x[0].split([3, 4, 1]), x[1].split([1, 7])]
    expected = torch.stack([torch.cat([theirs(piece)[0] for piece in row]) for row in pieces])
    output = ours(x, reset=reset)[0]
    torch.testing.assert_close(output, expected)
    (gradient,) = torch.autograd.grad(output[0, 3:7].sum(), x)
    assert gradient[0].any(dim=1).tolist() == [False] * 3 + [True] * 4 + [False]


def test_a_reset_on_a_masked_step_applies():
    layer, x = rnnfast.GRU(3, 4), torch.randn(3, 3)
    output, _ = layer(x, mask=torch.tensor([True, False, True]), reset=torch.tensor([False, True, False]))
    torch.testing.assert_close(output[2:], layer(x[2:])[0])


def test_return_cells_gives_c_at_every_step():
    ours, theirs = pair("LSTM", 3, 5, num_layers=2, batch_first=True)
    x = torch.randn(2, 4, 3)
    expected = torch.stack([theirs(x[:, : t + 1])[1][1][-1] for t in range(4)], dim=1)
    torch.testing.assert_close(ours(x, return_cells=True)[2], expected)


def passthrough(size, **options):
    """y = x + y_prev, unit by unit."""
    layer = rnnfast.RNN(size, size, nonlinearity="identity", bias=False, **options)
    layer.load_state_dict({"weight_ih_l0": torch.eye(size), "weight_hh_l0": torch.eye(size)})
    return layer


def test_input_dropout_keeps_one_mask_per_sequence():
    y = passthrough(50, input_dropout=0.25)(torch.ones(4, 40, 50))[0]
    torch.testing.assert_close(y, y[:1] * torch.arange(1, 5).view(4, 1, 1))
    torch.testing.assert_close(y[0].unique(), torch.tensor([0, 4 / 3]))
    assert (y[0] == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert len(y[0].unique(dim=0)) == 40


def test_recurrent_dropout_keeps_one_mask_per_sequence():
    y = passthrough(50, recurrent_dropout=0.5)(torch.zeros(3, 40, 50), torch.ones(1, 40, 50))[0]
    torch.testing.assert_close(y, y[:1] ** torch.arange(1, 4).view(3, 1, 1))
    assert (y[0] == 0).float().mean() == pytest.approx(0.5, abs=0.03)


def test_weight_dropout_masks_the_matrices_and_spares_the_biases():
    layer = rnnfast.LSTM(30, 40, weight_dropout=0.25)
    layer(torch.randn(4, 3, 30))[0].sum().backward()
    for name, parameter in layer.named_parameters():
        assert (parameter.grad == 0).float().mean() == pytest.approx(0.25 if "weight" in name else 0, abs=0.02)


def test_zoneout_draws_afresh_for_each_unit_and_step():
    layer = passthrough(64, zoneout=0.3)
    y = layer(torch.ones(200, 16, 64))[0]
    kept = (y.diff(dim=0) == 0).float()
    assert kept.mean() == pytest.approx(0.3, abs=0.005)
    for axis in range(3):
        assert (kept * kept.roll(1, axis)).mean() == pytest.approx(0.09, abs=0.004)
    torch.testing.assert_close(layer.eval()(torch.ones(3, 1, 64))[0][:, 0, 0], torch.tensor([0.7, 1.4, 2.1]))


@pytest.mark.parametrize(("p", "value"), [(0.0, 1.0), (1.0, 0.0)])
def test_dropout_masks_at_the_ends_of_the_range(p, value):
    assert (masks.dropout_mask((300_001,), p, torch.empty(0)) == value).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_seed_gives_the_same_mask_under_a_transform(dtype):
    def mask(like):
        torch.manual_seed(3)
        return masks.dropout_mask((701, 53), 0.3, like)

    like = torch.empty(1, dtype=dtype)
    assert torch.equal(mask(like), torch.func.vmap(mask, randomness="same")(like)[0])
    assert torch.equal(mask(like) == 0, mask(like.float()) == 0)


@each_kind
def test_dropouts_are_off_in_eval(kind):
    _, theirs = pair(kind, 3, 5)
    ours = getattr(rnnfast, kind)(3, 5, input_dropout=0.5, recurrent_dropout=0.5, weight_dropout=0.5).eval()
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(4, 2, 3)
    torch.testing.assert_close(ours(x), theirs(x))


def test_layer_norm_is_that_of_ba_et_al():
    layer = rnnfast.LSTM(3, 5, layer_norm=True)
    for parameter in layer.parameters():
        parameter.data.normal_()
    x, (h, c) = torch.randn(1, 2, 3), random_state(layer, 2)
    gates = F.layer_norm(x @ layer.weight_ih_l0.T, [20], layer.gain_ih_l0, layer.bias_ih_l0)
    i, f, g, o = (gates + F.layer_norm(h @ layer.weight_hh_l0.T, [20], layer.gain_hh_l0, layer.bias_hh_l0)).chunk(4, -1)
    new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    new_h = o.sigmoid() * F.layer_norm(new_c, [5], layer.gain_c_l0, layer.bias_c_l0).tanh()
    torch.testing.assert_close(layer(x, (h, c)), (new_h, (new_h, new_c)))
    torch.testing.assert_close(rnnfast.functional.lstm(x, (h, c), layer.all_weights), (new_h, (new_h, new_c)))


def test_layer_norm_leaves_torchs_initialisation_and_starts_neutral():
    torch.manual_seed(0)
    layer = rnnfast.LSTM(3, 5, bidirectional=True, layer_norm=True)
    first = copy.deepcopy(layer.state_dict())
    torch.manual_seed(0)
    theirs = torch.nn.LSTM(3, 5, bidirectional=True).state_dict()
    for name, tensor in first.items():
        assert torch.equal(tensor, theirs.get(name, torch.full_like(tensor, name.startswith("gain"))))
    torch.manual_seed(0)
    layer.reset_parameters()
    torch.testing.assert_close(layer.state_dict(), first)


@pytest.mark.parametrize("seed", range(200, 212))
def test_no_fallback_drops_an_option(seed):
    layer, x, hx, options = draw_case(seed, hidden=(5,), batch=(3,), steps=(4,))

    def seeded(run, *args, **kwargs):
        torch.manual_seed(seed)
        return run(*args, **kwargs)

    expected = seeded(layer, x, hx, **options)
    exported = torch.export.export(layer, (x, hx), options).module()
    torch.testing.assert_close(seeded(exported, x, hx, **options), expected)
    transformed, _ = seeded(torch.func.vjp, lambda x: layer(x, hx, **options), x)
    torch.testing.assert_close(transformed, expected)

    x, hx, options = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (x, hx, options))
    assert tree_map(torch.Tensor.size, layer.to("meta")(x, hx, **options)) == tree_map(torch.Tensor.size, expected)


@pytest.mark.parametrize(
    "option",
    [
        {"zoneout": 1.5},
        {"input_dropout": -0.1},
        {"recurrent_dropout": float("nan")},
        {"weight_dropout": "0.1"},
        {"zoneout": True},
        {"activation": "gelu"},
        {"gate_activation": torch.tanh},
        {"layer_norm": "yes"},
        {"reset_after": None},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        rnnfast.GRU(3, 4, **option)


def test_options_of_another_cell_are_refused():
    with pytest.raises(ValueError, match="nonlinearity"):
        rnnfast.RNN(3, 4, nonlinearity="gelu")
    with pytest.raises(TypeError, match="reset_after"):
        rnnfast.LSTM(3, 4, reset_after=False)
    x, weights = torch.randn(2, 1, 3), rnnfast.LSTM(3, 4).all_weights
    for keyword in ({"reset_after": False}, {"nonlinearity": "relu"}):
        with pytest.raises(TypeError, match=next(iter(keyword))):
            rnnfast.functional.lstm(x, None, weights, **keyword)


@pytest.mark.parametrize(
    "argument",
    [
        {"mask": torch.ones(2, 5, dtype=torch.bool)},
        {"mask": torch.full((5, 2), 0.5)},
        {"mask": [[True] * 2] * 5},
        {"reset": torch.ones(5, 2, 1)},
        {"lengths": [1, 2, 3]},
        {"lengths": [1, 6]},
        {"lengths": [-1, 2]},
        {"lengths": torch.tensor([1.0, 2.0])},
    ],
)
def test_a_bad_argument_is_named(argument):
    with pytest.raises((ValueError, TypeError), match=next(iter(argument))):
        rnnfast.GRU(3, 4)(torch.randn(5, 2, 3), **argument)
