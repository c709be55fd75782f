import numpy as np
import pandas as pd

from benchmarks.accuracy import __main__ as command
from benchmarks.accuracy import tasks


def test_a_run_replaces_its_own_rows_and_draws_the_chart(tmp_path, monkeypatch):
    """Each series repeats exactly, but for a rise that the seasonal naive forecast misses."""
    times = pd.date_range("2015", periods=54, freq="MS")
    wide = pd.DataFrame({name: 50 + np.arange(54) + 9 * np.sin(np.arange(54) * np.pi / 6) for name in "ab"}, times)
    task = tasks.Task(tasks._long(wide, training=48, test=6), 6, 12, "MS")
    monkeypatch.setitem(tasks.TASKS, "Tourism yearly", lambda folder: task)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    results, chart = tmp_path / "results.csv", tmp_path / "chart.png"
    flags = ["--tasks", "Tourism yearly", "--seeds", "0", "--results", str(results), "--models", tasks.OURS]
    command.main(flags)
    command.main([*flags, tasks.ALONE, "--chart", str(chart)])
    found = pd.read_csv(results)
    assert list(found["model"]) == [tasks.OURS, tasks.ALONE]
    assert (found["mase"] < 0.2).all()
    assert chart.read_bytes().startswith(b"\x89PNG")
