import errno
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest
import torch

from rnnfast.cli import main
from rnnfast.forecast import Forecaster
from rnnfast.forecast.model.train import Trainer
from tests.forecast.samples import waves

FORECAST = ["forecast", "in.csv", "--horizon", "3", "--max-steps", "2", "--hidden-size", "16", "--samples", "2"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes and signals")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    waves(120).to_csv("in.csv")
    return tmp_path


@posix
def test_a_closed_pipe_costs_no_file(folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "rnnfast", *FORECAST, "--save", "m", "--plot", "out.png"]
    assert subprocess.run(command, stdout=writer, stderr=writer, check=False).returncode == 0
    os.close(writer)
    assert {path.name for path in folder.iterdir()} == {"in.csv", "m", "out.png"}


def test_without_standard_error_the_notes_stay_out_of_the_table(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert main(FORECAST) == 0
    assert len(capsys.readouterr().out.splitlines()) == 7


@posix
def test_an_open_descriptor_is_continued_not_replaced(folder):
    (folder / "log").write_text("earlier\n")
    with (folder / "log").open("a") as log:
        (folder / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")  # as /dev/stdout is
        assert main([*FORECAST, "--out", "stdout"]) == 0
        log.write("later\n")
    first, header, *_, last = (folder / "log").read_text().splitlines()
    assert (first, header[:9], last) == ("earlier", "unique_id", "later")


@pytest.mark.parametrize("command", ["forecast", "backtest"])
def test_a_failed_save_costs_no_other_output(capsys, monkeypatch, command):
    def save(model, path):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(Forecaster, "save", save)
    assert main([command, *FORECAST[1:], "--save", "m", "--out", "out.csv", "--quiet"]) == 1
    assert capsys.readouterr().err == "rnnfast: error: m: No space left on device\n"
    assert pd.read_csv("out.csv")["forecast"].notna().all()


@posix
def test_sigterm_keeps_the_best_model(monkeypatch):
    step, calls = Trainer.step, iter(range(100))
    monkeypatch.setattr(Trainer, "step", lambda self: signal.raise_signal(15) if next(calls) == 3 else step(self))
    assert main([*FORECAST, "--max-steps", "50", "--save", "m", "--out", "out.csv"]) == 0
    assert (Forecaster.load("m").fitted.checks[-1].step, len(pd.read_csv("out.csv"))) == (3, 6)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_running_out_of_memory_gets_one_line(capsys, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda self: torch.empty(2**60, dtype=torch.uint8))
    assert main([*FORECAST, "--quiet"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory; lower --batch-size" in line


def test_a_fault_of_ours_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(FORECAST)
