"""The Keras layers against Keras itself. This is also the check of our activations and masks against Keras's."""

import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rnnfast
from benchmarks.harness.measure import measure
from benchmarks.suites import keras_fit
from benchmarks.suites.grids import Shape
from rnnfast.engine import masks
from rnnfast_kernels.cell.operations import ACTIVATIONS
from tests.compare import TOLERANCES, assert_close

os.environ["KERAS_BACKEND"] = "torch"
os.environ["KERAS_TORCH_DEVICE"] = "cpu"
keras = pytest.importorskip("keras")
fast = importlib.import_module("rnnfast.keras")

# Keras 3.16 says so of its own recurrent layers, whenever they get a mask.
pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

B, T, I, H = 5, 6, 3, 7
CELLS = ["SimpleRNN", "LSTM", "GRU"]
ACTIVATIONS = ["linear" if name == "identity" else name for name in ACTIVATIONS]
# Full, padded on the right, padded on the left, with holes, and empty.
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0, 1, 0, 0, 1, 0], [0] * 6]).bool()
EVERYTHING = {"return_sequences": True, "return_state": True}

each_cell = pytest.mark.parametrize("cell", CELLS)
each_gated_cell = pytest.mark.parametrize("cell", CELLS[1:])
each_mask = pytest.mark.parametrize("mask", [None, MASK], ids=["unmasked", "masked"])


def twins(make, shape=(B, T, I)):
    """`make(module)` built on our layers and on Keras's, with the same random weights."""
    ours, theirs = make(fast), make(keras.layers)
    for layer in (ours, theirs):
        if not layer.built:
            layer.build(shape)
    for mine, other in zip(ours.trainable_weights, theirs.trainable_weights, strict=True):
        other.assign(torch.rand(other.shape) - 0.5)
        mine.assign(other)
    return ours, theirs


def layers(cell, units=H, **arguments):
    return twins(lambda module: getattr(module, cell)(units, **arguments))


def states(cell, directions=1):
    return [torch.randn(B, H) for _ in range(directions * (2 if cell == "LSTM" else 1))]


def stack(module, cell, batch=None, **arguments):
    """A model in which the cell appears under Bidirectional and alone."""
    layer = getattr(module, cell)
    return keras.Sequential(
        [
            keras.Input((T, I), batch),
            keras.layers.Masking(),
            keras.layers.Bidirectional(layer(H, return_sequences=True, **arguments)),
            layer(H, **arguments),
            keras.layers.Dense(1),
        ]
    )


def padded():
    return (torch.randn(B, T, I) * MASK[..., None]).numpy()


def kernels_run(function, *args, **kwargs):
    with torch.random.fork_rng(()), rnnfast.engine.logging_to(log := []):
        function(*args, **kwargs)
    return sum("CPU kernel" in line for line in log)


def results(layer, x, state, **arguments):
    """Every output, and every gradient under fixed random output gradients, by name."""
    inputs = [tensor.detach().requires_grad_() for tensor in (x, *state)]
    outputs = keras.tree.flatten(layer(inputs[0], initial_state=inputs[1:] or None, **arguments))
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randint(-8, 9, out.shape, generator=generator).to(out) / 8 for out in outputs]
    gradients = torch.autograd.grad(outputs, inputs + [weight.value for weight in layer.trainable_weights], upstream)
    return {f"output {i}": out for i, out in enumerate(outputs)} | {f"gradient {i}": g for i, g in enumerate(gradients)}


def check(ours, theirs, state=(), *, kernels=1, dtype=torch.float32, x=None, **arguments):
    x, actual = torch.randn(B, T, I) if x is None else x, {}
    assert kernels_run(lambda: actual.update(results(ours, x, state, **arguments))) == kernels
    expected = results(theirs, x, state, **arguments)
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert tensor.dtype == expected[name].dtype, name
        assert_close(name, tensor, expected[name], TOLERANCES[dtype])


def check_weights(ours, theirs):
    for mine, other in zip(ours.weights, theirs.weights, strict=True):
        assert_close(other.path, mine.value, other.value, TOLERANCES[torch.float32])


@each_cell
@each_mask
@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("return_sequences", [False, True])
def test_outputs_and_gradients(cell, mask, go_backwards, return_sequences):
    arguments = {"go_backwards": go_backwards, "return_sequences": return_sequences}
    check(*layers(cell, **arguments), mask=mask)
    check(*layers(cell, return_state=True, **arguments), states(cell), mask=mask)
    check(*layers(cell, return_state=True, zero_output_for_mask=True, **arguments), states(cell), mask=mask)


@each_cell
@pytest.mark.parametrize("mask", [MASK.float(), MASK[..., None], MASK.numpy()], ids=["float", "3-D", "NumPy"])
def test_forms_of_mask(cell, mask):
    check(*layers(cell, **EVERYTHING), mask=mask)


@each_cell
@pytest.mark.parametrize("index", range(len(ACTIVATIONS)), ids=ACTIVATIONS)
def test_activations(cell, index):
    """Each function appears once in each role, and an unbounded one always beside a bounded one."""
    gates = {} if cell == "SimpleRNN" else {"recurrent_activation": ACTIVATIONS[index - 2]}
    pair = layers(cell, activation=ACTIVATIONS[index], **gates, **EVERYTHING)
    # Unbounded gates would overflow on the large inputs that reach hard_sigmoid's flat parts.
    scale = 1 if gates and ACTIVATIONS[index - 2] in ("relu", "linear") else 5
    check(*pair, states(cell), mask=MASK, x=scale * torch.randn(B, T, I))


@each_mask
@pytest.mark.parametrize("use_bias", [True, False])
def test_gru_with_reset_before(mask, use_bias):
    check(*layers("GRU", reset_after=False, use_bias=use_bias, **EVERYTHING), states("GRU"), mask=mask)


@each_cell
@pytest.mark.parametrize("arguments", [{"use_bias": False}, {"unroll": True}, {"units": 1}], ids=str)
def test_other_arguments(cell, arguments):
    check(*layers(cell, **arguments, **EVERYTHING))


@each_cell
@each_mask
@pytest.mark.parametrize("return_sequences", [False, True])
def test_bidirectional(cell, mask, return_sequences):
    def make(module):
        layer = getattr(module, cell)(H, return_sequences=return_sequences, return_state=True)
        return keras.layers.Bidirectional(layer)

    check(*twins(make), states(cell, 2), mask=mask, kernels=2)


@each_gated_cell
def test_bidirectional_does_not_bypass_the_layers_for_cudnn(cell, monkeypatch):
    shortcut = f"_call_fused_{cell.lower()}"
    monkeypatch.setattr(keras.layers.Bidirectional, shortcut, lambda _, x, state: x, raising=False)
    assert kernels_run(keras.layers.Bidirectional(getattr(fast, cell)(H)), torch.randn(B, T, I)) == 2


@each_cell
def test_stateful(cell):
    ours, theirs = layers(cell, stateful=True, **EVERYTHING)
    for mask in (None, MASK, None):
        check(ours, theirs, mask=mask)
    ours.reset_state()
    theirs.reset_state()
    check(ours, theirs)


@each_cell
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("seed", [None, 1])
def test_dropout_draws_the_masks_of_keras(cell, training, seed):
    pair = layers(cell, dropout=0.4, seed=seed, **EVERYTHING)
    for _ in range(2):
        check(*pair, mask=MASK, training=training)


@pytest.mark.parametrize("dropout", [0, 0.4])
@pytest.mark.parametrize(
    ("cell", "arguments", "gates"),
    [("SimpleRNN", {}, 1), ("LSTM", {}, 4), ("GRU", {}, 3), ("GRU", {"reset_after": False}, 3)],
)
def test_recurrent_dropout_is_that_of_keras_given_one_mask_for_all_gates(cell, arguments, gates, dropout, monkeypatch):
    ours, theirs = layers(cell, dropout=dropout, recurrent_dropout=0.4, **arguments, **EVERYTHING)
    torch.manual_seed(1)
    on_h, on_x = masks.dropout_mask((B, H), 0.4, torch.empty(0)), masks.dropout_mask((B, I), 0.4, torch.empty(0))
    monkeypatch.setattr(theirs.cell, "get_recurrent_dropout_mask", lambda _: [on_h] * gates if gates > 1 else on_h)
    for layer in (ours, theirs) if dropout else ():
        monkeypatch.setattr(layer.cell, "get_dropout_mask", lambda _: [on_x] * gates if gates > 1 else on_x)

    name = "rnn" if cell == "SimpleRNN" else cell.lower()
    operation = getattr(rnnfast.functional, name)
    monkeypatch.setattr(rnnfast.functional, name, lambda *a, **k: torch.manual_seed(1) and operation(*a, **k))
    check(ours, theirs, states(cell), mask=MASK, training=True)


@each_cell
def test_recurrent_dropout_is_off_in_inference(cell):
    check(*layers(cell, recurrent_dropout=0.4, **EVERYTHING), states(cell))


@each_cell
def test_recurrent_dropout_follows_the_layers_seed(cell):
    x = torch.randn(B, T, I)

    def two_calls(seed, global_seed):
        torch.manual_seed(0)
        layer, _ = layers(cell, recurrent_dropout=0.4, seed=seed)
        before = torch.manual_seed(global_seed).get_state()
        outputs = torch.stack([layer(x, training=True) for _ in range(2)])
        assert torch.equal(before, torch.get_rng_state())
        return outputs

    first = two_calls(1, 0)
    assert not torch.equal(*first)
    assert torch.equal(first, two_calls(1, 5))
    assert not torch.equal(first, two_calls(2, 0))


@each_cell
@pytest.mark.parametrize("arguments", [{"activation": "elu"}, {"activation": torch.sin}, {"recurrent_dropout": 1.0}])
def test_keras_runs_what_the_kernels_cannot(cell, arguments):
    check(*layers(cell, **arguments, **EVERYTHING), mask=MASK, training=True, kernels=0)


@each_cell
def test_keras_broadcasts_a_state_of_one_row(cell):
    check(*layers(cell), [state[:1] for state in states(cell)], kernels=0)


@each_cell
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_mixed_precision(cell, name):
    check(*layers(cell, dtype=f"mixed_{name}", **EVERYTHING), states(cell), mask=MASK, dtype=getattr(torch, name))


@each_cell
def test_float64(cell):
    ours, theirs = layers(cell, dtype="float64", **EVERYTHING)
    x = torch.randn(B, T, I, dtype=torch.float64, requires_grad=True)
    # Keras's loop rounds its products to float32. Finite differences show that ours does not.
    check(ours, theirs, x=x, mask=MASK, dtype=torch.float32)
    assert torch.autograd.gradcheck(lambda x: ours(x, mask=MASK), x, atol=1e-8, rtol=1e-6, fast_mode=True)


@each_cell
@pytest.mark.parametrize("stateful", [False, True])
def test_fit_with_regularisers_and_constraints(cell, stateful):
    arguments = {"kernel_regularizer": "l2", "activity_regularizer": "l1", "recurrent_constraint": "unit_norm"}
    ours, theirs = twins(lambda module: stack(module, cell, B, stateful=stateful, **arguments))
    x, y, losses = padded(), torch.randn(B, 1).numpy(), []

    def fit(model):
        model.compile("sgd", "mse")
        losses.append(model.fit(x, y, batch_size=B, epochs=3, shuffle=False, verbose=0).history["loss"])

    assert kernels_run(fit, ours) == 3 * 3
    fit(theirs)
    np.testing.assert_allclose(*losses, rtol=1e-5)
    check_weights(ours, theirs)


def test_jit_compile():
    def make(module):
        return keras.Sequential([keras.Input((T, I)), module.LSTM(H)])

    ours, theirs = twins(make)
    x, y = padded(), torch.randn(B, H).numpy()
    ours.compile("sgd", "mse", jit_compile=True)
    theirs.compile("sgd", "mse")
    with torch.compiler.set_stance(force_backend="eager"):  # Inductor would take minutes, and a C++ compiler
        assert kernels_run(ours.train_on_batch, x, y) == 1
    theirs.train_on_batch(x, y)
    check_weights(ours, theirs)


@each_cell
def test_symbolic_call_through_a_subclassed_model(cell):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.layer = getattr(fast, cell)(H, recurrent_dropout=0.1, seed=1, return_sequences=True)

        def call(self, x):
            return self.layer(x, training=True)

    model = Model()
    assert model(keras.Input((T, I))).shape == (None, T, H)
    assert kernels_run(model, torch.randn(B, T, I)) == 1


@each_cell
def test_same_configuration_and_initial_weights(cell):
    def built(module):
        keras.utils.set_random_seed(0)
        layer = getattr(module, cell)(H, dropout=0.1, go_backwards=True, name="layer")
        layer.build((B, T, I))
        return layer

    ours, theirs = built(fast), built(keras.layers)
    assert isinstance(ours, type(theirs))
    assert ours.get_config() == theirs.get_config()
    check_weights(ours, theirs)


@each_cell
@pytest.mark.parametrize(("source", "target"), [(fast, keras.layers), (keras.layers, fast)], ids=["to", "from"])
def test_weight_files_are_those_of_keras(cell, source, target, tmp_path):
    saved, loaded = stack(source, cell), stack(target, cell)
    saved.save_weights(tmp_path / "model.weights.h5")
    loaded.load_weights(tmp_path / "model.weights.h5")
    check_weights(loaded, saved)


def test_saved_models_load_in_a_new_process(tmp_path):
    x = padded()
    np.save(tmp_path / "x.npy", x)
    for cell in CELLS:
        model = stack(fast, cell)
        model.save(tmp_path / f"{cell}.keras")
        np.save(tmp_path / f"{cell}.npy", model.predict(x, verbose=0))
    script = f"""
import keras, numpy as np, rnnfast.keras
for cell in {CELLS}:
    model, x = keras.saving.load_model(cell + ".keras"), np.load("x.npy")
    assert rnnfast.explain(model.predict, x, verbose=0).count("CPU kernel") == 3
    np.testing.assert_array_equal(model.predict(x, verbose=0), np.load(cell + ".npy"))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@each_cell
def test_another_backend_warns_and_gets_the_loop_of_keras(cell, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(keras.backend, "backend", lambda: "jax")
        patch.setattr(keras.saving, "register_keras_serializable", lambda _: lambda cls: cls)
        with pytest.warns(UserWarning, match="KERAS_BACKEND=torch"):
            layer = runpy.run_path(fast.__file__)[cell]
    check(*twins(lambda module: (layer if module is fast else getattr(module, cell))(H)), kernels=0)


def nested(cell):
    """Keras's own layers: in a nested model, and under Bidirectional and TimeDistributed."""
    x = keras.Input((T, I))
    layer = getattr(keras.layers, cell)
    spread = keras.layers.TimeDistributed(layer(2))(keras.layers.Reshape((T, I, 1))(x))
    return keras.Model(x, [stack(keras.layers, cell)(x), spread])


@each_cell
@pytest.mark.filterwarnings("error:rnnfast.accelerate")
def test_accelerate_and_restore_a_loaded_model(cell, tmp_path):
    path, x = tmp_path / "model.keras", padded()
    nested(cell).save(path)
    model = keras.saving.load_model(path)
    expected, config, weights = model.predict(x, verbose=0), model.to_json(), list(map(id, model.weights))

    assert rnnfast.accelerate(model) is model
    assert kernels_run(model.predict, x, verbose=0) == 3 + T  # TimeDistributed calls its layer T times
    assert list(map(id, model.weights)) == weights
    torch.testing.assert_close(model.predict(x, verbose=0), expected)
    model.save(path)
    assert kernels_run(keras.saving.load_model(path).predict, x, verbose=0) == 3 + T

    assert rnnfast.restore(model) is model
    assert kernels_run(model.predict, x, verbose=0) == 0
    assert "rnnfast" not in model.to_json()
    assert len(model.to_json()) == len(config)
    torch.testing.assert_close(model.predict(x, verbose=0), expected, rtol=0, atol=0)


def test_training_carries_on_after_accelerate():
    models, x, y = twins(lambda _: stack(keras.layers, "LSTM")), padded(), np.arange(B, dtype="float32")
    for model in models:
        model.compile("adam", "mse")
        model.train_on_batch(x, y)
    assert kernels_run(rnnfast.accelerate(models[0]).train_on_batch, x, y) == 3
    models[1].train_on_batch(x, y)
    check_weights(*models)


@each_cell
def test_a_layer_can_be_swapped_before_it_is_built(cell):
    x = torch.randn(B, T, I)
    assert kernels_run(rnnfast.accelerate(keras.layers.Bidirectional(getattr(keras.layers, cell)(H))), x) == 2
    layer = rnnfast.restore(getattr(fast, cell)(H))
    assert type(layer) is getattr(keras.layers, cell)
    assert layer(x).shape == (B, H)


def test_cudnn_is_kept_from_bidirectional_only_while_the_layers_are_ours():
    layer = keras.layers.Bidirectional(keras.layers.LSTM(H))
    layer.build((B, T, I))
    assert rnnfast.accelerate(layer).forward_layer.use_cudnn is False
    assert rnnfast.restore(layer).forward_layer.use_cudnn == "auto"


def test_a_registered_subclass_is_accelerated_and_saved_as_itself(tmp_path):
    @keras.saving.register_keras_serializable("tests")
    class Doubled(keras.layers.GRU):
        def call(self, sequences, initial_state=None):
            return 2 * super().call(sequences, initial_state)

    model, x = keras.Sequential([keras.Input((T, I)), Doubled(H)]), torch.randn(B, T, I)
    expected = model(x)
    assert kernels_run(rnnfast.accelerate(model), x) == 1
    torch.testing.assert_close(model(x), expected)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.layers[0]) is type(rnnfast.restore(model).layers[0]) is Doubled
    torch.testing.assert_close(loaded(x), expected)


def test_a_cell_of_the_users_own_is_never_taken_for_ours():
    class Halved(keras.layers.GRUCell):
        def call(self, inputs, states, training=False):
            return super().call(inputs / 2, states, training)

    swapped, x = keras.layers.GRU(H, use_cudnn=False), torch.randn(B, T, I)
    swapped.cell = Halved(H)
    expected = swapped(x)
    torch.testing.assert_close(rnnfast.accelerate(swapped)(x), expected)
    with pytest.warns(UserWarning, match="RNN is not one of LSTM, GRU, SimpleRNN"):
        rnnfast.accelerate(keras.layers.RNN(Halved(H)))


def test_layers_are_found_and_named_across_keras_and_torch():
    inner = keras.Sequential([keras.layers.Bidirectional(keras.layers.GRU(H, name="gru"), name="both")])
    outer = keras.layers.TorchModuleWrapper(torch.nn.Sequential(inner, torch.nn.GRUCell(2 * H, 2)))
    lines = rnnfast.explain(rnnfast.accelerate(outer), torch.randn(B, T, I)).splitlines()
    assert [line.partition("[")[2] for line in lines] == [
        "module.0.both.forward_gru]",
        "module.0.both.backward_gru]",
        "module.1]",
    ]


def test_example():
    example = {}
    path = Path(__file__).parents[1] / "examples" / "keras_simple_rnn.py"
    assert kernels_run(lambda: example.update(runpy.run_path(str(path)))) > 0
    np.testing.assert_allclose(example["predictions"], example["Y"], atol=1e-5)
    assert example["predictions"].round().ravel().tolist() == [0, 0, 1, 1]


def test_benchmark_times_fit_on_both_layers():
    row = measure(keras_fit.FitCase("cpu", "LSTM", shape=Shape(T, B, I, H)), seconds=1e-6)
    assert list(row.entries) == ["rnnfast", "Keras"]
    assert not row.entries["rnnfast"].handed_over
    assert all(entry.error < TOLERANCES[torch.float32] for entry in row.entries.values())
