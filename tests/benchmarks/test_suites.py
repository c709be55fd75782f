"""The suites' contenders compute what they claim to. Kernels have their own tests, so none is compiled here."""

import pytest
import torch

import rnnfast
from benchmarks.harness import tables
from benchmarks.harness.measure import measure, torch_dtype
from benchmarks.harness.results import OURS
from benchmarks.suites import SUITES, forecaster, grids, layers, options, serving, steps, variants, workload
from benchmarks.suites.grids import Shape
from benchmarks.suites.loop import NEED_NO_LOOP, python_loop
from rnnfast import engine
from rnnfast.compare import MODES

TINY = Shape(6, 5, 3, 4)


@pytest.fixture(autouse=True)
def _no_compilation():
    with engine.reference_only():
        yield


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("suite", SUITES)
def test_labels_tell_rows_apart(suite, device):
    cases = SUITES[suite].cases(device)
    assert len({case.label for case in cases}) == len(cases)
    assert cases or device == "cuda"


def test_the_gpu_grid_starts_with_float32_training_on_every_shape():
    first = layers.cases("cuda")[: 3 * len(grids.GPU)]
    assert {(case.dtype, case.mode) for case in first} == {("float32", "training")}
    assert {case.shape for case in first} == set(grids.GPU)


@pytest.mark.parametrize("dtype", layers.DTYPES["cuda"])
def test_stacked_packed_rows_can_be_measured_in_each_dtype(dtype):
    shape = TINY._replace(layers=2, bidirectional=True, packed=True)
    row = measure(layers.LayerCase("cpu", dtype, "training", shape, "LSTM"), seconds=1e-6)
    assert 0 < row.entries["torch"].error < 20 * torch.finfo(torch_dtype(dtype)).eps


@pytest.mark.parametrize("name", variants.VARIANTS)
def test_each_variant_can_be_measured(name):
    case = next(case for case in variants.cases("cpu") if case.name == name)
    tiny = case.layer._replace(shape=Shape(*TINY[:4], *case.layer.shape[4:]))
    row = measure(case._replace(layer=tiny), seconds=1e-6)
    assert [*row.entries, *row.unable] == [OURS, *["our padded call"] * (name == "packed"), "torch"]
    # oneDNN has no bfloat16 LSTM for a processor without such instructions.
    assert not row.unable or (name == "autocast" and "primitive descriptor" in row.unable["torch"])


@pytest.mark.parametrize("layout", steps.LAYOUTS)
def test_one_step_of_a_stack_can_be_measured_in_each_layout(layout):
    case = next(case for case in steps.cases("cpu") if case.layout == layout and case.layer.shape.layers == 3)
    assert list(measure(case, seconds=1e-6).entries) == [OURS, "torch"]


@pytest.mark.parametrize(
    ("weights", "cell", "mode", "peers"),
    [
        ("float32", "LSTM", serving.ONE, ["ONNX Runtime", "OpenVINO"]),
        ("float32", "GRU", serving.WHOLE, ["ONNX Runtime", "OpenVINO"]),
        ("int8", "LSTM", serving.BUSY, ["ONNX Runtime", "quantize_dynamic"]),
    ],
)
def test_the_serving_peers_carry_their_state_and_agree(weights, cell, mode, peers):
    shape, threads = Shape(3 if mode == serving.WHOLE else 1, 2, 24, 32, layers=2), torch.get_num_threads()
    row = measure(serving.ServingCase(weights, mode, shape, cell), seconds=1e-6)
    assert [name for name, entry in row.entries.items() if entry.error is not None] == [OURS, *peers]
    assert tables.times(min(map(row.speedup, peers))) in serving.summary([row])
    assert torch.get_num_threads() == threads


def test_a_plain_cpu_row_has_onnx_runtime_a_rate_and_memory():
    shape = Shape(8, 64, 3, 128)
    ours, theirs, exported = measure(
        layers.LayerCase("cpu", "float32", "inference", shape, "GRU"), 1e-6
    ).entries.values()
    assert exported.error < 1e-5
    assert ours.gflops * ours.ms * 1e6 == pytest.approx(2 * 8 * 64 * 3 * 128 * 131)
    assert theirs.peak_mib >= 8 * 64 * 128 * 4 / 2**20  # the output


def test_training_reaches_every_weight_and_inference_builds_no_graph():
    training, inference = (layers.LayerCase("cpu", "float32", mode, TINY, "LSTM") for mode in MODES)
    assert sum(name.startswith("gradient") for name in training.contest().libraries["torch"]().answer()) == 4
    answer = inference.contest().libraries["torch"]().answer()
    assert list(answer) == ["output", "h", "c"]
    assert not answer["output"].requires_grad


@pytest.mark.parametrize("name", ["input_dropout", "recurrent_dropout", "weight_dropout", "zoneout"])
@pytest.mark.parametrize("cell", workload.CELLS)
def test_the_loop_draws_noise_only_in_training(cell, name):
    torch.manual_seed(0)
    layer, x = getattr(torch.nn, cell)(3, 4), torch.randn(6, 5, 3)

    def repeats():
        return torch.equal(*(python_loop(layer, x, {name: 0.5})[0] for _ in range(2)))

    assert not repeats()
    layer.eval()
    assert repeats()
    torch.testing.assert_close(python_loop(layer.train(), x, {name: 0.0})[0], layer(x)[0])


@pytest.mark.parametrize("name", [*options.SETTINGS, *options.ARGUMENTS])
def test_each_loop_matches_the_reference(name):
    for case in options.cases("cpu"):
        if (case.option, case.mode) == (name, "training"):
            row = measure(case._replace(shape=TINY), seconds=1e-6)
            assert row.entries[OURS].error < 1e-5
            assert row.entries[OURS].handed_over
            assert ("torch" in row.entries) == (name in NEED_NO_LOOP)


def test_the_forecaster_suite_times_both_networks(monkeypatch):
    small = {"horizon": 2, "history": 4, "hidden_size": 4, "batch_size": 3, "segment": 1}
    monkeypatch.setitem(forecaster.CONFIGURATIONS, "small", forecaster.Configuration(small, rows=100, series=2))
    row = measure(forecaster.StepCase("cpu", "small"), seconds=1e-6)
    assert list(row.entries) == [OURS, "torch"]
    assert row.speedup("torch") > 0


@pytest.mark.parametrize(
    ("explanation", "expected"),
    [
        ("CPU kernel: wide\nCPU kernel: wide", ("CPU kernel: wide", False)),
        ("CUDA block tier, on torch's stream", ("CUDA block tier, on torch's stream", False)),
        ("torch, because there is no CPU kernel for it", ("torch, because there is no CPU kernel for it", True)),
        ("CPU kernel\ntorch, because", ("CPU kernel; torch, because", True)),
    ],
)
def test_a_row_says_when_torch_ran_it(monkeypatch, explanation, expected):
    monkeypatch.setattr(rnnfast, "explain", lambda call: explanation)
    assert workload.explain("training", print) == expected
