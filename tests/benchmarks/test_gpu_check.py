import contextlib
import time

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu import tune
from benchmarks.harness import results
from benchmarks.harness.results import OURS, Entry, Row
from benchmarks.harness.worker import JobFailed, Worker
from benchmarks.suites.grids import Shape
from benchmarks.suites.layers import LayerCase
from emulator.backend import Emulation
from tests.benchmarks.planted import Planted


@pytest.fixture(autouse=True)
def _restore_strict_mode(monkeypatch):
    monkeypatch.setenv("RNNFAST_STRICT", "1")


def plant_test(monkeypatch, folder, body):
    (folder / "test_planted.py").write_text(f"import time\ndef test_planted(): {body}\n")
    monkeypatch.setattr(gpu_check, "TESTS", [str(folder / "test_planted.py")])


def test_dry_run(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check.layers, "CELLS", ["RNN"])  # each cell and shape costs seconds of compilation
    monkeypatch.setattr(gpu_check, "DRY_RUN_GRID", gpu_check.DRY_RUN_GRID[:1])
    status = gpu_check.main(["--dry-run", "--out", str(tmp_path)])

    log = (tmp_path / "check.log").read_text()
    assert (status, log.splitlines()[-1]) == (0, "PASSED"), log
    assert "<Function " in (tmp_path / "tests.log").read_text()
    (run,) = results.load(tmp_path)
    assert [row.label.mode for row in run.rows] == ["training", "inference"]
    assert all(entry.ms > 0 and entry.error < 1e-5 for row in run.rows for entry in row.entries.values())
    assert "CPU kernel" in run.rows[0].entries[OURS].ran
    assert len(list(tmp_path.iterdir())) == 3


def test_the_grid_goes_on_past_every_kind_of_failure(tmp_path, monkeypatch):
    faults = ["crash", "none", "hang", "raise", "wrong", "none"]
    monkeypatch.setattr(gpu_check.layers, "cases", lambda device, grid: list(map(Planted, faults)))
    monkeypatch.setattr(gpu_check, "BUDGET", gpu_check.Budget(case=8, timing=0.01))
    plant_test(monkeypatch, tmp_path, "syntax error")
    saved = []
    save = results.Results.save
    monkeypatch.setattr(results.Results, "save", lambda run, out: (saved.append(list(run.rows)), save(run, out)))

    assert gpu_check.main(["--dry-run", "--out", str(tmp_path / "out")]) == 1

    (run,) = results.load(tmp_path / "out")
    crash, first, hang, error, wrong, last = (row.failure for row in run.rows)
    assert crash.startswith("crashed: Killed")
    assert (first, hang, error, last) == (None, "no answer in 8 s", "ValueError: planted", None)
    assert wrong.startswith("WrongAnswer: rnnfast: output")
    assert [sum(row.failure == "not reached" for row in rows) for rows in saved] == [5, 4, 3, 2, 1, 0]
    assert "FAILED (5), first:\ntests: pytest's exit status is 2" in (tmp_path / "out" / "check.log").read_text()


def test_tuning_dry_run(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "DRY_RUN_GRID", gpu_check.DRY_RUN_GRID[:1])
    monkeypatch.setattr(gpu_check, "BUDGET", gpu_check.Budget(timing=0.01))
    assert gpu_check.main(["--dry-run", "--tune", "-k", "RNN inference", "--out", str(tmp_path)]) == 0
    (run,) = results.load(tmp_path)
    assert len(run.rows) > 2
    assert run.rows[-1].label.case == "(3, 2, 4, 8) on step"
    assert (tmp_path / "check.log").read_text().count("the planner's choice") == 1


def test_a_candidate_runs_on_its_own_plan():
    found = tune.candidates(
        LayerCase("cpu", "float32", "inference", Shape(3, 2, 65, 32), "RNN"), tune.device_limits("cpu")
    )
    by_tier = {candidate.plan.tier: candidate for candidate in found}
    assert set(by_tier) == {"block", "cluster", "grid", "step"}
    with Emulation().running():
        for tier in ("grid", "step"):
            contest = tune.run(tune.Candidate.contest, by_tier[tier])
            assert f"CUDA {tier} tier" in contest.contenders[OURS].ran.description

    rows = [
        Row(each.label, {OURS: Entry(ms, 0), "torch": Entry(6, 0)})
        for each, ms in zip(found[::-1], (3, 2, 4), strict=False)
    ]
    (verdict,) = tune.verdicts(rows)
    assert verdict.endswith(f"choice 2.00x torch, but 3.00x on {rows[1].label.case.split(' on ')[1]}")


def test_the_timing_shrinks_to_fit_the_time_that_is_left():
    budget = gpu_check.Budget(total=500, timing=0.25)
    assert [budget.timing_for(300, elapsed) for elapsed in (100, 410, 600)] == pytest.approx([0.25, 0.1, 0])


def test_a_worker_has_one_thread():
    with contextlib.closing(Worker(deadline=time.monotonic() + 60)) as worker:
        assert worker.call(torch.get_num_threads) == 1


def test_a_hanging_test_is_stopped(tmp_path, monkeypatch):
    plant_test(monkeypatch, tmp_path, "time.sleep(3600)")
    assert gpu_check._run_tests(tmp_path / "log", False, time.monotonic() + 1) == ["tests: out of time"]


def test_the_deadline_overrules_a_case_limit():
    worker = Worker(deadline=time.monotonic() + 1)
    with pytest.raises(JobFailed, match="no answer in 1 s"):
        worker.call(time.sleep, 3600, limit=3600)
    with pytest.raises(JobFailed, match="not reached before the deadline"):
        worker.call(abs, 1, limit=3600)


@pytest.mark.skipif(torch.cuda.is_available(), reason="would run the whole check")
def test_no_gpu_is_a_failure(tmp_path, capsys):
    assert gpu_check.main(["--out", str(tmp_path)]) == 1
    assert "no usable cuda device" in capsys.readouterr().out
