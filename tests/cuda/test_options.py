"""The options that torch lacks, alone and together, on each tier."""

import random

import pytest
import torch

from tests import compare

from .targets import thorough

SMOOTH = ["tanh", "sigmoid", "softsign"]


def forward_options(names, steps, batch, device):
    made = {
        "lengths": torch.randint(0, steps + 1, (batch,)),
        "mask": torch.rand(steps, batch) > 0.3,
        "reset": torch.rand(steps, batch) > 0.7,
    }
    return {name: made[name].to(device) if name in made else True for name in names}


def piecewise(layer):
    """Puts units well inside each piece: TF32's rounding across a kink would change a gradient outright."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter /= 8
        layer.bias_ih_l0 += torch.randint_like(layer.bias_ih_l0, 4) * 3 - 4.5
    return layer


def draw_options(rng, kind, activations):
    """Constructor options, and the names of forward options, each on about half of the time."""
    options = dict.fromkeys(("input_dropout", "recurrent_dropout", "weight_dropout", "zoneout"), 0.3)
    options |= {"bidirectional": True, "bias": False}
    options["nonlinearity" if kind == "rnn" else "activation"] = rng.choice(activations)
    if kind != "rnn":
        options["gate_activation"] = rng.choice(["softsign", "tanh"])
    names = ["lengths", "mask", "reset", *["return_cells"] * (kind == "lstm")]
    return {k: v for k, v in options.items() if rng.random() < 0.5}, [name for name in names if rng.random() < 0.5]


@pytest.mark.parametrize(
    ("seed", "kind", "tier", "sizes"),
    [
        thorough(0, "lstm", "block", (1, 48)),
        thorough(1, "gru", "block", (1, 48)),
        thorough(2, "rnn", "block", (1, 96)),
        (3, "gru", "cluster", (120, 200)),
        thorough(4, "rnn", "cluster", (220, 256)),
        thorough(5, "lstm", "grid", (40, 100)),
    ],
)
def test_drawn_combinations_in_the_persistent_tiers(target, seed, kind, tier, sizes):
    rng = random.Random(seed)
    options, names = draw_options(rng, kind, SMOOTH)
    layer = target.layer(kind, rng.randint(1, 6), rng.randint(*sizes), **options)
    steps, batch = rng.randint(2, 5), rng.randint(2, 12)
    x, hx = target.inputs(layer, steps, batch, state=rng.random() < 0.5)
    target.check(tier, layer, x, hx, **forward_options(names, steps, batch, target.device))


@pytest.mark.parametrize(
    ("seed", "kind", "fixed"),
    [
        thorough(0, "lstm", {"layer_norm": True}),
        thorough(1, "gru", {"layer_norm": True}),
        thorough(2, "rnn", {"layer_norm": True}),
        thorough(3, "gru", {"reset_after": False}),
        thorough(4, "gru", {"reset_after": False, "layer_norm": True}),
        thorough(5, "lstm", {}),
    ],
)
def test_drawn_combinations_in_the_step_tier(target, seed, kind, fixed):
    rng = random.Random(seed)
    options, names = draw_options(rng, kind, [*SMOOTH, "relu", "identity", "hard_sigmoid"])
    layer = target.layer(kind, rng.randint(2, 6), rng.randint(8, 300), dtype=torch.float64, **options, **fixed)
    steps, batch = rng.randint(2, 4), rng.randint(2, 4)
    x, hx = target.inputs(layer, steps, batch, state=rng.random() < 0.5)
    target.check("step", layer, x, hx, **forward_options(names, steps, batch, target.device))


@pytest.mark.parametrize(
    ("tier", "kind", "hidden", "more"),
    [
        ("cluster", "lstm", 91, {}),
        thorough("grid", "lstm", 45, {"dtype": torch.bfloat16}),
        ("step", "lstm", 40, {"layer_norm": True, "dtype": torch.bfloat16}),
        thorough("step", "gru", 9, {"reset_after": False, "dtype": torch.float16}),
        thorough("step", "lstm", 9, {"layer_norm": True, "dtype": torch.float64}),
        ("step", "gru", 9, {"layer_norm": True, "reset_after": False, "dtype": torch.float64}),
    ],
)
def test_everything_at_once_with_nan_in_the_skipped_steps(target, tier, kind, hidden, more):
    if not target.real:
        target.become(sm_count=7)  # so that a group takes several tiles
    layer = target.layer(kind, 3, hidden, bidirectional=True, recurrent_dropout=0.3, zoneout=0.3, **more)
    steps, batch = 4, 4 if tier == "step" else 11
    x, hx = target.inputs(layer, steps, batch)
    options = forward_options(["mask", "reset", *["return_cells"] * (kind == "lstm")], steps, batch, target.device)
    x[~options["mask"]] = torch.nan
    target.check(tier, layer, x, hx, **options)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("dtype", [torch.float64, thorough(torch.float16)], ids=str)
def test_a_stack_with_a_projection(target, dtype):
    options = {"num_layers": 3, "bidirectional": True, "proj_size": 4, "recurrent_dropout": 0.3, "zoneout": 0.3}
    layer = target.layer("lstm", 3, 9, dtype=dtype, **options)
    x, (h, c) = target.inputs(layer, 3, 2)
    target.check("step", layer, x, (h[..., :4], c), **forward_options(["mask", "reset"], 3, 2, target.device))


def test_zoneout_takes_the_expectation_in_eval_with_piecewise_activations(target):
    layer = piecewise(target.layer("gru", 3, 24, activation="identity", gate_activation="hard_sigmoid", zoneout=0.3))
    x, hx = target.inputs(layer, 3, 5)
    target.check("block", layer, x, hx)
    target.check("block", layer.eval(), x, hx)


@pytest.mark.parametrize("nonlinearity", [thorough("relu")])
def test_a_piecewise_rnn_on_tensor_cores(target, nonlinearity):
    layer = piecewise(target.layer("rnn", 3, 24, nonlinearity=nonlinearity))
    target.check("block", layer, *target.inputs(layer, 3, 5))


@pytest.mark.parametrize(("inputs", "hidden"), [(3, 13), (65, 91)])
def test_nan_stays_in_its_row_and_infinity_saturates(target, inputs, hidden):
    layer = target.layer("lstm", inputs, hidden)
    x, hx = target.inputs(layer, 3, 5)
    clean = compare.results(layer, x, hx)
    x[1, 1, 0], x[1, 2, 0] = torch.nan, torch.inf
    found = compare.results(layer, x, hx)
    assert found["output"][1:, 1].isnan().all()
    assert found["output"][:, 2].isfinite().all()
    for name in ("output", "gradient of x"):
        assert torch.equal(found[name][:, [0, 3, 4]], clean[name][:, [0, 3, 4]])
