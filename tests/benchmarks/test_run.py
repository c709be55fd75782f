import json

import pytest

from benchmarks import run
from benchmarks.harness import results
from tests.benchmarks.planted import Planted


def test_each_suite_has_its_own_process_and_is_saved_only_if_whole(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # under which pytest-benchmark times nothing
    suites = {"odd": ["crash"], "options": ["none", "wrong"], "layers": ["none", "no peer"]}
    for suite, faults in suites.items():
        cases = list(map(Planted, faults))
        monkeypatch.setattr(run.SUITES[suite], "cases", lambda device, cases=cases: cases * (device == "cpu"))
    out, stats = tmp_path / "out", tmp_path / "stats.json"

    assert run.main([*suites, "--seconds", "0.01", "--out", str(out), f"--benchmark-json={stats}", "-k", "GRU"]) == 1

    printed = capfd.readouterr().out
    assert all(text in printed for text in ("1 failed, 1 passed", "Not saved", "Failed: odd, options\n"))
    (saved,) = results.load(out)
    assert saved.suite == "layers"
    assert [list(row.unable) for row in saved.rows] == [[], ["torch"]]
    assert saved.environment.threads >= 1
    assert {"rnnfast", "torch", "numba", "Python"} <= saved.environment.versions.keys()
    assert json.loads(stats.read_text())["benchmarks"][0]["extra_info"]["torch"]["ran"] == "oneDNN"


def test_an_unknown_suite_is_named(capsys):
    with pytest.raises(SystemExit):
        run.main(["lairs"])
    assert "no suite named 'lairs'" in capsys.readouterr().err
