import re

import pytest
import torch

import rnnfast
from rnnfast.cli import bench, main

RATIOS = r"( +\d+\.\d\dx( \([\d.]+ / [\d.]+ ms\))?){2}$"


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(bench, "SECONDS", 0)


def test_each_cell_gets_its_ratios_and_their_means(capsys):
    assert main(["bench", "--shape", "12", "5", "7", "40", "--shape", "3", "5", "7", "9"]) == 0
    out = capsys.readouterr().out
    for cell in ("LSTM", "GRU", "RNN"):
        for row in ("(12, 5, 7, 40)", "(3, 5, 7, 9)", "geometric mean"):
            assert re.search(f"{cell} +{re.escape(row)}{RATIOS}", out, re.MULTILINE), out
    assert "torch, because" not in out


def test_a_wrong_answer_gets_no_ratio(capsys, monkeypatch):
    forward = rnnfast.GRU.forward
    monkeypatch.setattr(rnnfast.GRU, "forward", lambda layer, x: forward(layer, 1.001 * x))
    assert main(["bench", "--shape", "12", "5", "7", "40"]) == 1
    assert re.search(r"GRU +\(12, 5, 7, 40\) +WRONG +WRONG", capsys.readouterr().out)


def test_the_other_cells_go_on_where_torch_cannot_run_one(capsys, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(torch._VF, "lstm", refuse, raising=False)
    assert main(["bench", "--shape", "12", "5", "7", "40"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"LSTM .* cannot run +cannot run", out)
    assert "LSTM (12, 5, 7, 40) training: no such instruction" in out
    assert re.search(f"GRU .*{RATIOS}", out, re.MULTILINE)


@pytest.mark.parametrize(("shape", "cause"), [("5 0 3 3", "at least 1"), ("1 1 1 1000000", "too large")])
def test_a_bad_shape_is_refused(shape, cause, capsys):
    assert main(["bench", "--shape", *shape.split()]) == 1
    out, error = capsys.readouterr()
    assert not out
    assert cause in error
