import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import rnnfast

pytestmark = pytest.mark.filterwarnings("error:rnnfast.accelerate")


class Doubled(nn.GRU):
    """A user's subclass, with attributes that happen to share the names of our options."""

    def __init__(self, *args):
        super().__init__(*args)
        self.zoneout, self.layer_norm = 0.5, nn.LayerNorm(self.hidden_size)

    def forward(self, x):
        return 2 * self.layer_norm(super().forward(x)[0])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(4, 4), nn.GRU(4, 4), nn.RNN(4, 4, nonlinearity="relu")])
        self.doubled = Doubled(4, 4)
        self.cells = nn.ModuleList([nn.LSTMCell(4, 4), nn.GRUCell(4, 4), nn.RNNCell(4, 4, nonlinearity="relu")])

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)[0]
        x = self.doubled(x)[-1]
        return self.cells[0](x)[0] + self.cells[1](x) + self.cells[2](x)


def test_accelerate_keeps_the_numbers_and_runs_every_layer_on_our_kernels():
    model, x = Model(), torch.randn(5, 3, 4)
    expected = model(x)
    assert rnnfast.accelerate(model) is model
    torch.testing.assert_close(model(x), expected)
    assert [line.split(":")[0] for line in rnnfast.explain(model, x).splitlines()] == ["CPU kernel"] * 7
    assert isinstance(model.doubled, Doubled)


def test_a_live_optimiser_hooks_and_mode_carry_on():
    models, x, calls = [Model().eval()], torch.randn(5, 3, 4), []
    models.append(copy.deepcopy(models[0]))
    models[0].layers[0].register_forward_hook(lambda *_: calls.append(1))
    optimisers = [torch.optim.Adam(model.parameters(), fused=True) for model in models]
    for step in range(4):
        if step == 1:
            rnnfast.accelerate(models[0])
        for model, optimiser in zip(models, optimisers, strict=True):
            optimiser.zero_grad()
            model(x).square().sum().backward()
            optimiser.step()
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert len(calls) == 4
    assert not models[0].layers[0].training


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stay_accelerated(clone):
    model, x = rnnfast.accelerate(Model()), torch.randn(5, 3, 4)
    expected = model(x)
    assert torch.equal(clone(model)(x), expected)
    assert rnnfast.explain(clone(model), x) == rnnfast.explain(model, x)


def test_restore_gives_back_the_exact_classes_and_no_trace_of_us():
    model, x = Model(), torch.randn(5, 3, 4)
    classes = [type(module) for module in model.modules()]
    rnnfast.accelerate(rnnfast.accelerate(model))(x)
    assert rnnfast.restore(model) is model
    assert [type(module) for module in model.modules()] == classes
    assert model.doubled.zoneout == 0.5
    assert b"rnnfast" not in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_restore_then_quantize():
    model, x = nn.Sequential(rnnfast.LSTM(4, 8)), torch.randn(5, 3, 4)
    expected = model(x)[0]
    quantized = torch.ao.quantization.quantize_dynamic(rnnfast.restore(model), {nn.LSTM})
    assert type(quantized[0]) is torch.ao.nn.quantized.dynamic.LSTM
    torch.testing.assert_close(quantized(x)[0], expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("option", [{"zoneout": 0.1}, {"activation": "relu"}, {"layer_norm": True}])
def test_restore_refuses_an_option_and_changes_nothing(option):
    model = nn.Sequential(rnnfast.GRU(2, 2), rnnfast.LSTM(2, 2, **option))
    with pytest.raises(ValueError, match=f"layer '1'.*{next(iter(option))}"):
        rnnfast.restore(model)
    assert type(model[0]) is rnnfast.GRU


@pytest.mark.parametrize("undo", [False, True])
def test_a_parametrisation_survives_and_can_be_removed(undo):
    layer, x = parametrizations.orthogonal(nn.LSTM(4, 4), "weight_hh_l0"), torch.randn(5, 3, 4)
    expected = layer(x)
    assert rnnfast.explain(rnnfast.accelerate(layer), x).startswith("CPU kernel")
    parametrize.remove_parametrizations(rnnfast.restore(layer) if undo else layer, "weight_hh_l0")
    assert type(layer) is (nn.LSTM if undo else rnnfast.LSTM)
    torch.testing.assert_close(layer(x), expected)


class ByHand(nn.GRU):
    def forward(self, x):
        return nn.GRU.forward(self, x)


def patched(layer):
    layer.forward = functools.partial(layer.forward)
    return layer


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.jit.script(nn.GRU(4, 4)), "TorchScript"),
        (lambda: patched(nn.GRU(4, 4)), "forward was patched"),
        (lambda: ByHand(4, 4), r"ByHand.forward never calls super\(\).forward"),
        (lambda: nn.RNNBase("GRU", 4, 4), "RNNBase is not one of LSTM"),
    ],
)
def test_a_layer_that_stays_slow_is_named_and_the_rest_are_converted(make, cause):
    model = nn.ModuleDict({"slow": make(), "fast": nn.GRU(4, 4), "slow_too": make()})
    with pytest.warns(UserWarning, match=f"layer 'slow', layer 'slow_too': .*{cause}") as caught:
        rnnfast.accelerate(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert type(model["fast"]) is rnnfast.GRU


def test_a_model_without_a_recurrent_layer_warns():
    with pytest.warns(UserWarning, match="changed nothing: this Linear"):
        rnnfast.accelerate(nn.Linear(2, 2))
    rnnfast.accelerate(rnnfast.zoo.MinGRU(2, 2))
    with pytest.raises(TypeError, match="torch module or a Keras model, but is a list"):
        rnnfast.accelerate([nn.GRU(2, 2)])


def test_a_frozen_layer_has_no_way_back():
    with pytest.raises(ValueError, match="FrozenGRU is a subclass of rnnfast's"):
        rnnfast.restore(rnnfast.freeze(nn.GRU(4, 4)))


def test_a_patch_that_was_undone_is_no_obstacle():
    layer, x = nn.GRU(4, 4), torch.randn(5, 3, 4)
    expected = layer(x)
    layer.forward = layer.forward
    assert rnnfast.explain(rnnfast.accelerate(layer), x).startswith("CPU kernel")
    layer.forward = layer.forward
    torch.testing.assert_close(rnnfast.restore(layer)(x), expected)


def test_restore_refuses_to_leave_a_patch_that_would_fail():
    layer = patched(rnnfast.GRU(4, 4))
    with pytest.raises(ValueError, match="patched"):
        rnnfast.restore(layer)
    assert rnnfast.explain(rnnfast.accelerate(layer), torch.randn(5, 3, 4)).startswith("CPU kernel")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
def test_quantize_dynamic_points_to_freeze_and_restore():
    with pytest.warns(UserWarning, match=r"floating point.*rnnfast\.freeze.*rnnfast\.restore"):
        torch.ao.quantization.quantize_dynamic(nn.Sequential(rnnfast.LSTM(4, 8)))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_opacus_replaces_our_layers_as_it_does_those_of_torch(kind):
    model, x = nn.Sequential(getattr(rnnfast, kind)(4, 8)), torch.randn(5, 3, 4)
    validator = pytest.importorskip("opacus.validators").ModuleValidator  # imported after the layer was made
    assert [type(error).__name__ for error in validator.validate(model)] == ["ShouldReplaceModuleError"]
    fixed = validator.fix_and_validate(model)
    assert type(fixed[0]).__name__ == f"DP{kind}"
    torch.testing.assert_close(fixed(x), model(x))
    with pytest.raises(ValueError, match="zoneout"):
        validator.fix(getattr(rnnfast, kind)(4, 8, zoneout=0.1))
