"""Outputs and all gradients of each cell and tier, against the float64 reference."""

import pytest
import torch

import emulator
import rnnfast
from tests import compare

from .targets import only, thorough

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("kind", [thorough("rnn"), thorough("gru"), "lstm"])
def test_step_tier_in_float64(target, kind):
    layer = target.layer(kind, 3, 261, bidirectional=True, dtype=torch.float64)  # more units than a block has threads
    target.check("step", layer, *target.inputs(layer, 3, 2))


@pytest.mark.parametrize("kind", [thorough("rnn"), thorough("gru"), "lstm"])
@pytest.mark.usefixtures("true_float32")
def test_step_tier_in_true_float32(target, kind):
    layer = target.layer(kind, 5, 19)
    target.check("step", layer, *target.inputs(layer, 4, 3, state=False))


@pytest.mark.parametrize(
    ("kind", "dtype"), [thorough("rnn", HALVES[1]), thorough("gru", HALVES[1]), ("lstm", HALVES[0])], ids=str
)
def test_step_tier_in_16_bits(target, kind, dtype):
    layer = target.layer(kind, 5, 19, bias=False, bidirectional=True, dtype=dtype)
    target.check("step", layer, *target.inputs(layer, 4, 3))
    target.check("step", layer, *target.inputs(layer, 1, 3))


@pytest.mark.parametrize("tier", ["step", "block"])
def test_a_16_bit_lstm_keeps_c_in_float32(target, tier):
    """Each step adds 0.25 to a c of 256, which bfloat16 would round away."""
    target.require(tier)
    layer = target.layer("lstm", 5, 19, dtype=torch.bfloat16).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    layer.bias_ih_l0.view(4, 19).T[:] = torch.tensor([-1.1, 30, 30, 0])
    x, (h, c) = target.inputs(layer, 16, 1)
    with only(tier):
        assert (layer(x, (h, c.fill_(256)))[1][1] == 260).all()


# An I of 65 and over is always left to cuBLAS, and `inputs` asks for the others to be projected in the kernel.
@pytest.mark.parametrize(
    ("tier", "kind", "dtype", "inputs", "hidden"),
    [
        thorough("block", "rnn", torch.float32, 65, 100),
        ("block", "gru", torch.float32, 20, 30),
        thorough("block", "lstm", torch.float32, 3, 13),
        ("block", "lstm", torch.float32, 65, 64),
        thorough("block", "rnn", torch.bfloat16, 40, 128),
        thorough("block", "gru", torch.float16, 65, 31),
        ("block", "lstm", torch.bfloat16, 5, 64),
        ("cluster", "rnn", torch.float32, 5, 250),
        thorough("cluster", "gru", torch.float32, 65, 250),
        thorough("cluster", "lstm", torch.float32, 5, 250),
        thorough("cluster", "rnn", torch.float16, 65, 70),
        ("cluster", "gru", torch.bfloat16, 34, 128),
        ("cluster", "lstm", torch.float16, 65, 91),
        thorough("grid", "rnn", torch.float32, 65, 150),
        thorough("grid", "gru", torch.float32, 6, 70),
        ("grid", "lstm", torch.float32, 65, 45),
        thorough("grid", "rnn", torch.bfloat16, 65, 96),
        thorough("grid", "gru", torch.float16, 65, 75),
        ("grid", "lstm", torch.bfloat16, 64, 80),
    ],
    ids=str,
)
def test_persistent_tiers(target, tier, kind, dtype, inputs, hidden):
    layer = target.layer(kind, inputs, hidden, bidirectional=True, dtype=dtype)
    x, hx = target.inputs(layer, 4, 11 if hidden < 200 else 7)
    target.check(tier, layer, x, hx, geometry={"inputs": inputs})
    target.check(tier, layer, *target.inputs(layer, 2, 1, state=False), geometry={"inputs": inputs})


@pytest.mark.parametrize("tier", [thorough("cluster"), "grid"])
def test_warps_that_own_no_units(target, tier):
    layer = target.layer("lstm", 65, 64)
    target.check(tier, layer, *target.inputs(layer, 4, 3), geometry={"warps": 8, "owners": 128})


def test_a_single_step_takes_the_step_tier(target):
    layer = target.layer("lstm", 5, 250)
    target.check("step", layer, *target.inputs(layer, 1, 3))


def test_stacked_batch_first_layers(target):
    dropout = 0 if target.real else 0.3  # on a GPU, torch's mask depends on the dtype, so float64 would get another
    layer = target.layer("gru", 65, 30, num_layers=2, bidirectional=True, batch_first=True, dropout=dropout)
    target.check("block", layer, *target.inputs(layer, 3, 5), geometry={"inputs": 0})


@pytest.mark.parametrize(("tier", "sm_count"), [("cluster", 9), thorough("grid", 8)])
def test_groups_take_tiles_in_turn_when_the_batch_outnumbers_them(emulated, tier, sm_count):
    emulated.become(sm_count=sm_count)  # room for two groups
    layer = emulated.layer("lstm", 5, 64)
    x, hx = emulated.inputs(layer, 4, 35)  # five tiles, so the last turn is empty
    emulated.check(tier, layer, x, hx, geometry={"blocks": 4})
    assert emulated.driver.launches[0].grid == (8, 1, 1)


def test_blocks_queue_when_the_batch_outnumbers_them(emulated):
    emulated.become(sm_count=1)
    layer = emulated.layer("lstm", 65, 64)
    emulated.check("block", layer, *emulated.inputs(layer, 3, 35))


@pytest.mark.parametrize(
    ("device", "kind", "hidden", "tier"),
    [
        (emulator.A100, "lstm", 128, "block"),  # half of these weights overflow into shared memory
        thorough(emulator.SM89, "lstm", 136, "grid"),
        (emulator.SM120, "gru", 170, "cluster"),
    ],
    ids=["sm_80", "sm_89", "sm_120"],
)
def test_other_devices(emulated, device, kind, hidden, tier):
    emulated.become(device)
    layer = emulated.layer(kind, 3, hidden)
    emulated.check(tier, layer, *emulated.inputs(layer, 3, 7))


@pytest.mark.parametrize(
    ("tier", "dtype", "inputs", "hidden", "batch"),
    [
        thorough("block", torch.float32, 3, 13, 3),
        ("block", torch.float32, 65, 64, 3),
        ("block", torch.bfloat16, 5, 64, 3),
        ("cluster", torch.float16, 65, 91, 3),
        thorough("cluster", torch.float16, 65, 91, 20),
        *[thorough("cluster", torch.float32, 5, 64, batch) for batch in (3, 35)],
        *[("grid", torch.float32, 65, 45, batch) for batch in (3, 35)],
        thorough("grid", torch.bfloat16, 64, 80, 20),
    ],
    ids=str,
)
def test_results_do_not_depend_on_the_order_of_warps_and_blocks(emulated, tier, dtype, inputs, hidden, batch):
    layer = emulated.layer("lstm", inputs, hidden, dtype=dtype)
    x, hx = emulated.inputs(layer, 5, batch)
    found = []
    for seed in range(3):
        emulated.become(seed=seed, sm_count=9)
        with only(tier, inputs=inputs):
            found.append(compare.results(layer, x, hx))
        assert tier in emulated.driver.launches[0].name
    assert all(torch.equal(other[name], found[0][name]) for other in found[1:] for name in other)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype"), [("lstm", torch.float32), ("gru", torch.float16), ("rnn", torch.bfloat16)], ids=str
)
@pytest.mark.parametrize(
    ("steps", "batch", "hidden"),
    [(40, 32, 64), (15, 200, 250), (20, 256, 256), (5, 2100, 192), (20, 64, 512), (20, 64, 1024)],
)
def test_large_shapes(gpu, kind, dtype, steps, batch, hidden):
    layer = gpu.layer(kind, 16, hidden, bidirectional=True, dtype=dtype)
    x, hx = gpu.inputs(layer, steps, batch)
    compare.check_layer(layer, x, hx, tolerance="tf32" if dtype == torch.float32 else None)
    assert "CUDA" in rnnfast.explain(layer, x, hx)
    first, second = (compare.results(layer, x, hx) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
