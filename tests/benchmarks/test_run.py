import json
import subprocess
import sys

import pytest

from benchmarks import ROOT, run
from benchmarks.harness import results

# pytest cannot be entered twice in one process.
WITH_PLANTED_SUITE = """
import sys
from benchmarks import run
from tests.benchmarks.planted import Planted
run.SUITES["layers"].cases = lambda device: [Planted()] * (device == "cpu")
run.SUITES["options"].cases = lambda device: [Planted(), Planted("wrong")] * (device == "cpu")
sys.exit(run.main())
"""


def test_only_a_whole_suite_is_saved(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # under which pytest-benchmark times nothing
    out, stats = tmp_path / "out", tmp_path / "stats.json"
    arguments = ["layers", "options", "--seconds", "0.01", "--out", out, f"--benchmark-json={stats}", "-k", "GRU"]
    done = subprocess.run(
        [sys.executable, "-c", WITH_PLANTED_SUITE, *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 1, done.stderr
    assert "1 failed, 2 passed" in done.stdout
    assert "Not saved" in done.stdout

    (saved,) = results.load(out)
    assert saved.suite == "layers"
    assert saved.environment.threads >= 1
    assert {"rnnfast", "torch", "numba", "Python"} <= saved.environment.versions.keys()
    assert json.loads(stats.read_text())["benchmarks"][0]["extra_info"]["torch"]["ran"] == "oneDNN"


def test_an_unknown_suite_is_named(capsys):
    with pytest.raises(SystemExit):
        run.main(["lairs"])
    assert "no suite named 'lairs'" in capsys.readouterr().err
