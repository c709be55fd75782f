"""The planner on each generation's limits, and what its kernels cost per step."""

import itertools

import pytest

import emulator
from benchmarks.gpu import kernel_report
from benchmarks.suites import grids
from emulator.devices import DEVICES
from rnnfast_kernels.cell.builtin import builtin
from rnnfast_kernels.cuda.plan import planner
from rnnfast_kernels.cuda.plan.geometry import FRAGMENT, ROWS
from rnnfast_kernels.cuda.runtime import build
from rnnfast_kernels.problem import Problem

from .targets import thorough

limits = kernel_report.limits
H100 = limits(emulator.H100)
KINDS = ["lstm", "gru", "rnn"]


def problem(kind, hidden, batch=32, dtype="float32", inputs=4, steps=10, **more):
    return Problem(builtin(kind), dtype, steps, batch, (inputs,), hidden, training=True, **more)


def choose(problem, limits, tf32):
    return planner.plans(problem, limits, tf32)[0]


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_plan_covers_its_weights_and_fits_the_device(device, kind):
    sizes = itertools.product([*range(1, 1100, 83), 4096], ("float32", "float16"), (1, 200, 100_000))
    for hidden, dtype, batch in sizes:
        call = problem(kind, hidden, batch, dtype, directions=2)
        plan = choose(call, limits(device), tf32=True)
        assert plan.tier != "step" or hidden > 500 or batch > 200
        for g in filter(None, (plan.forward, plan.backward)):
            assert hidden <= g.blocks * g.units
            assert g.warps * g.tiles * g.chunks * 16 * g.depth >= g.work.gates * g.units * g.blocks * g.units
            resident = device.resident_clusters(1, g.blocks) if g.tier == "cluster" else device.sm_count // g.blocks
            tiles = planner.tiles_per_group(g, call, limits(device), resident)
            groups = planner.groups(batch, tiles)
            assert groups * tiles * ROWS >= batch
            assert device.occupancy(g.resident * g.tiles * FRAGMENT + 64, g.threads, g.shared(tiles))
            assert g.tier != "cluster" or g.blocks <= min(8, device.max_cluster)
            assert g.tier != "grid" or 2 * groups <= resident


@pytest.mark.parametrize(
    ("device", "hidden", "tier"),
    [
        ("sm_80", 96, "block"),
        ("sm_80", 250, "grid"),
        ("sm_80", 768, "grid"),
        ("sm_89", 64, "block"),
        ("sm_89", 128, "grid"),
        ("sm_89", 512, "grid"),
        ("sm_90", 32, "block"),
        ("sm_90", 250, "cluster"),
        ("sm_90", 1024, "grid"),
        ("sm_90", 2048, "step"),
        ("sm_120", 250, "cluster"),
        ("sm_120", 512, "grid"),
    ],
)
def test_an_lstms_tier_follows_the_device(device, hidden, tier):
    assert choose(problem("lstm", hidden, 8), limits(DEVICES[device]), tf32=True).tier == tier


def test_a_geforce_card_is_not_given_an_h100s_tensor_cores():
    call, geforce = problem("lstm", 256, 8), H100._replace(capability=(12, 0))
    g = choose(call, H100, tf32=True).forward
    assert planner.cycles(g, call, geforce) > 1.5 * planner.cycles(g, call, H100)


def test_the_plans_to_time_differ_and_end_with_the_step_tier():
    found = planner.plans(problem("lstm", 64), H100, tf32=True)
    assert len(set(found)) == len(found) > 3
    assert {plan.tier for plan in found[:-1]} == set(planner.TIERS)
    assert found[-1].tier == "step"
    assert len(planner.plans(problem("lstm", 64), H100, tf32=False)) == 1


def test_a_large_batch_of_large_weights_is_left_to_cublas():
    assert choose(problem("lstm", 1024, 4096), H100, tf32=True).tier == "step"


def test_every_row_of_the_grid_is_persistent_on_an_h100():
    for shape, dtype in itertools.product(grids.GPU, kernel_report.DTYPES):
        tiers = {kernel.source.tier for kernel in kernel_report.kernels(shape, dtype, H100)}
        assert ("step" in tiers) == (shape.steps == 1), (shape, dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("directions", [1, 2])
def test_h_250_at_b_200_is_one_wave_on_an_h100(kind, directions):
    call = problem(kind, 250, 200, directions=directions)
    plan = choose(call, H100, tf32=True)
    for g in (plan.forward, plan.backward):
        resident = emulator.H100.resident_clusters(1, g.blocks)
        assert directions * planner.groups(200, planner.tiles_per_group(g, call, H100, resident)) <= resident


def test_batch_sizes_and_lengths_lead_to_few_kernels():
    sizes = itertools.product(range(1, 5000, 23), (2, 50, 300, 10**5))
    plans = {choose(problem("gru", 128, batch, steps=steps), H100, True) for batch, steps in sizes}
    assert len(plans) <= 12


@pytest.mark.parametrize(
    ("kind", "dtype", "hidden", "device"),
    [
        thorough("lstm", "float32", 64, "sm_80"),
        ("lstm", "float16", 64, "sm_80"),
        ("gru", "bfloat16", 192, "sm_90"),
        thorough("rnn", "float32", 128, "sm_90"),
        ("lstm", "float32", 128, "sm_89"),
    ],
)
def test_a_step_has_no_bank_conflict_and_wastes_no_sector(kind, dtype, hidden, device):
    device = limits(DEVICES[device])
    plan = choose(problem(kind, hidden, 8, dtype, inputs=65), device, tf32=True)
    for backward in (False, True):
        (source,) = build.sources(plan, backward)
        g, step = source.geometry, kernel_report.one_step(source, device.capability)
        assert step.bank_conflicts == 0
        assert step.global_sectors == step.minimum_sectors
        assert step.barriers == g.blocks * g.warps * ((4 if g.tier == "grid" else 2) - g.within_warp)
        assert step.instructions["mma"] == g.work.gates * hidden**2 // (8 * g.depth)  # no padding


def test_the_kernel_report(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(grids, "GPU", (grids.Shape(15, 7, 5, 250),))
    assert kernel_report.main(["--ptx", str(tmp_path), "-k", "float32 rnn"]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [dict(zip(kernel_report.HEADER[1:], line.split()[4:], strict=True)) for line in lines if line[:3] == "(15"]
    assert [row["pass"] for row in rows] == ["inference", "forward", "backward"]
    for row in rows:
        ptx = (tmp_path / f"15_7_5_250_float32_rnn_{row['pass']}.ptx").read_text()
        assert (row["tier"], row["spills"], row["float64"], row["conflicts"]) == ("cluster", "0", "0", "0")
        assert 32 < int(row["registers"]) <= 255
        assert int(row["instructions"]) > int(row["mma"]) == ptx.count("mma.sync.aligned.m16n8k8") > 0
        assert ".local" not in ptx
