import io
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import rnnfast
from rnnfast.cli import demo, main
from rnnfast.forecast import Forecaster, read_series
from tests.forecast.samples import to_long, waves

FORECAST = ["forecast", "in.csv", "--horizon", "3", "--max-steps", "2", "--seed", "5"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    waves(60, ("a", "=b")).assign(note="text").to_csv("in.csv")
    return tmp_path


def test_writes_the_table_that_predict_returns_and_a_chart(folder, capsys):
    assert main([*FORECAST, "--out", "out.csv", "--plot", "out.png"]) == 0
    out, err = capsys.readouterr()
    assert not out
    notes = (
        "Settings: horizon=3",
        "Used the pretrained network",
        "Skipped columns: 'note'",
        "Wrote out.png",
        "for the last value",
    )
    assert all(note in err for note in notes)
    expected = Forecaster(3, seed=5, verbose=False).fit(read_series("in.csv"), max_steps=2).predict()
    expected["unique_id"] = expected["unique_id"].replace("=b", "'=b")
    pd.testing.assert_frame_equal(pd.read_csv("out.csv", parse_dates=["ds"]), expected, check_dtype=False)
    assert (folder / "out.png").read_bytes().startswith(b"\x89PNG")


def test_prints_only_the_table(capsys):
    assert main([*FORECAST, "--columns", "a", "--quiet"]) == 0
    out, err = capsys.readouterr()
    assert (list(pd.read_csv(io.StringIO(out))["unique_id"]), err) == (["a"] * 3, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "./in.csv"], "would overwrite the input file"),
        (["--out", "soft.csv"], "would overwrite the input file"),
        (["--plot", "hard.png"], "would overwrite the input file"),
        (["--out", "x.png", "--plot", "x.png"], "would overwrite --out"),
        (["--save", "in.csv"], "would overwrite the input file"),
        (["--future", "f.csv", "--out", "f.csv"], "would overwrite the --future file"),
        (["--model", "m", "--out", "m"], "would overwrite the --model file"),
        (["--model", "in.csv"], "--seed is for training"),
        (["--future", "in.csv"], "name them with --future-covariates"),
        (["--future-covariates", "a"], "lacks a future covariate at 2021-04-30"),
        (["--level", "100"], "percentages"),
        (["--samples", "10001"], "samples must be at most"),
        (["--device", "abacus"], "device 'abacus' cannot be used"),
        (["--out", "out.xlsx"], "would hold CSV"),
        (["--out", "nowhere/out.csv"], "there is no folder"),
        (["--out", "."], "is a folder"),
        (["--plot", "chart.txt"], "must end in one of .png"),
        (["--columns", "c"], "no series named 'c'"),
        (["--horizon", "0"], "horizon must"),
        (["--horizon", "1000", "--no-pretrained"], "too little data"),
        (["--horizon", "1000000000"], "at most 10,000"),
        (["--max-steps", "0"], "max_steps must"),
        (["--time-limit", "nan"], "time_limit must"),
        (["--date-format", "%Q"], "cannot read"),
    ],
)
def test_refuses_in_one_line_before_training(folder, capsys, arguments, message):
    (folder / "soft.csv").symlink_to("in.csv")
    (folder / "hard.png").hardlink_to("in.csv")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main([*FORECAST, "--quiet", *arguments]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_saved_model_forecasts_the_same_without_training(folder, capsys):
    assert main([*FORECAST, "--columns", "a", "--cell", "gru", "--save", "m", "--loss-plot", "loss.png"]) == 0
    trained = capsys.readouterr().out
    assert main(["forecast", "in.csv", "--model", "m"]) == 0
    out, err = capsys.readouterr()
    assert (out, "Training" in err) == (trained, False)
    assert Forecaster.load("m").settings.cell == "gru"
    assert (folder / "loss.png").exists()


def test_future_covariates_come_from_a_second_file_or_from_later_rows(capsys):
    data = to_long(waves(63)).assign(offer=lambda rows: np.where(rows.index % 5, "no", "yes"))
    later = data["ds"] >= "2021-04-30"
    data[~later].to_csv("past.csv", index=False)
    data[later].drop(columns="y").to_csv("future.csv", index=False)
    data.assign(y=data["y"].mask(later)).to_csv("both.csv", index=False)
    flags = [*FORECAST[2:], "--future-covariates", "offer"]
    assert main(["forecast", "past.csv", "--future", "future.csv", *flags]) == 0
    first = capsys.readouterr().out
    assert main(["forecast", "both.csv", *flags]) == 0
    assert (capsys.readouterr().out, first.count("\n")) == (first, 7)


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize(("flags", "first"), [([], "2021-04-18"), (["--start", "2021-04-22"], "2021-04-22")])
def test_backtest_trains_on_the_earlier_part_only(capsys, long, flags, first):
    if long:
        to_long(waves(60)).to_csv("in.csv", index=False)
    assert main(["backtest", *FORECAST[1:], "--samples", "2", "--out", "out.csv", "--save", "m", *flags]) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split() == "MAE RMSE MASE quantile loss coverage 80 coverage 95".split()  # noqa: SIM905
    assert [row[:14].strip() for row in rows] == ["rnnfast", "last value", "seasonal naive"]
    table = pd.read_csv("out.csv")
    assert float(rows[0].split()[1]) == pytest.approx((table["forecast-median"] - table["y"]).abs().mean(), 1e-3)
    assert table["ds"].min() == first
    assert Forecaster.load("m").predict(samples=1)["ds"].min() == pd.Timestamp(first)


def test_a_saved_model_is_scored_only_on_rows_that_it_has_not_seen(capsys):
    assert main([*FORECAST, "--save", "m", "--quiet"]) == 0
    backtest = ["backtest", "in.csv", "--model", "m", "--samples", "1", "--out", "out.csv", "--quiet"]
    for rows, unseen in (50, 0), (60, 0), (62, 2):
        waves(rows, ("a", "=b")).to_csv("in.csv")
        assert main(backtest) == 1
        assert f"seen the data up to 2021-04-29, which leaves {unseen} unseen steps" in capsys.readouterr().err
    assert main([*backtest, "--start", "2021-04-20"]) == 0
    assert "these scores flatter it" in capsys.readouterr().err

    waves(70, ("a", "=b")).to_csv("in.csv")
    assert main(backtest) == 0
    assert (pd.read_csv("out.csv")["ds"].min(), capsys.readouterr().err) == ("2021-04-30", "")
    waves(60, ("a", "new")).to_csv("in.csv")
    assert main(backtest) == 0
    assert set(pd.read_csv("out.csv")["unique_id"]) == {"new"}


def test_doctor_checks_each_cell(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert f"torch {torch.__version__}" in out
    assert all(re.search(rf"{cell} +ok .* \d+-bit vectors", out) for cell in ("LSTM", "GRU", "RNN"))


def test_doctor_reports_a_wrong_answer(capsys, monkeypatch):
    forward = rnnfast.GRU.forward
    monkeypatch.setattr(rnnfast.GRU, "forward", lambda layer, x: forward(layer, 1.001 * x))
    assert main(["doctor"]) == 1
    assert re.search("GRU +WRONG", capsys.readouterr().out)


def test_a_failed_table_does_not_cost_the_chart(folder, monkeypatch):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stdout", closed)
    assert main([*FORECAST, "--plot", "out.png"]) == 1
    assert (folder / "out.png").exists()


def test_a_missing_file_or_flag_gets_one_line(capsys):
    assert main(["forecast", "absent.csv", "--horizon", "3"]) == 1
    assert capsys.readouterr().err == "rnnfast: error: absent.csv: No such file or directory\n"
    with pytest.raises(SystemExit, match="2"):
        main(["forecast", "in.csv"])
    assert capsys.readouterr().err.count("\n") == 1


def test_help_does_not_import_the_forecaster():
    command = [sys.executable, "-X", "importtime", "-m", "rnnfast", "forecast", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--horizon" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "rnnfast.cli" in imported
    assert not imported & {"pandas", "matplotlib"}


def test_demo_draws_and_times_both_layers(folder, capsys, monkeypatch):
    pytest.importorskip("vega_datasets")
    monkeypatch.setattr(demo, "run", partial(demo.run, max_steps=2, seconds=0))
    assert main(["demo"]) == 0
    timed = [line.split()[1] for line in capsys.readouterr().out.splitlines() if " ms" in line]
    assert timed == ["torch.nn.LSTM", "rnnfast"]
    assert (folder / "demo.png").stat().st_size


def test_demo_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "vega_datasets", None)
    assert main(["demo"]) == 1
    assert "pip install vega_datasets" in capsys.readouterr().err
