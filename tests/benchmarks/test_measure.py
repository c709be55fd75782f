import pytest
import torch

from benchmarks.harness import results, tables
from benchmarks.harness.measure import NO_TF32, measure
from benchmarks.harness.results import OURS, Environment, Results
from rnnfast import compare
from tests.benchmarks.planted import Planted


def test_a_wrong_answer_is_never_timed(monkeypatch):
    monkeypatch.delattr(compare, "race")
    with pytest.raises(compare.WrongAnswer, match="rnnfast: output is off"):
        measure(Planted("wrong"), 0)


def test_our_own_failure_fails_the_row():
    with pytest.raises(ValueError, match="planted"):
        measure(Planted("raise"), 0)


def test_a_peer_that_cannot_run_a_row_is_reported_as_such(tmp_path):
    alone, paired = measure(Planted("no peer"), 0), measure(Planted(), 0)
    assert list(alone.entries) == [OURS]
    assert alone.unable == {"torch": "RuntimeError: no such instruction"}
    assert "torch cannot run it (RuntimeError: no such instruction)" in tables.line(alone)
    assert "| torch | cannot run |" in tables.summary([alone])
    assert "(torch cannot run 1 of 2 rows)" in tables.summary([alone, paired])
    assert "|  | cannot run |" in tables.details([alone, paired])

    Results("layers", Environment("cpu", "Test CPU", 1, {}, ""), [alone]).save(tmp_path)
    assert results.load(tmp_path)[0].rows[0].unable == alone.unable


@pytest.mark.parametrize("dtype", ["float32", NO_TF32])
def test_tf32_is_off_for_the_rows_that_say_so(dtype, monkeypatch):
    seen, contest = [], Planted().contest()
    ours = contest.contenders[OURS]._replace(run=lambda: seen.append(torch.backends.cudnn.allow_tf32))
    monkeypatch.setattr(Planted, "label", Planted().label._replace(dtype=dtype))
    monkeypatch.setattr(Planted, "contest", lambda _: contest._replace(contenders={OURS: ours}))
    measure(Planted(), 0)
    assert set(seen) == {dtype == "float32"}
    assert torch.backends.cudnn.allow_tf32
