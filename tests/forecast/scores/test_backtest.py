import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from benchmarks.accuracy import ours as benchmark
from benchmarks.accuracy import tasks
from rnnfast.forecast import DataError
from tests.forecast.samples import small, to_long, waves

DATA = waves(160)


@pytest.fixture(scope="module")
def model():
    return small(gap=0).fit(DATA[:120], max_steps=20)


def test_windows_begin_at_the_start_and_are_full(model):
    table = model.backtest(DATA, start=DATA.index[140], step=5, samples=2)
    assert list(table.columns) == [*model.predict(samples=1).columns, "cutoff", "y"]
    assert list(table["cutoff"].unique()) == list(DATA.index[[139, 144, 149, 154]])
    assert ((table["ds"] - table["cutoff"]).dt.days == np.tile([1, 2, 3, 4], 8)).all()
    assert list(table["y"]) == [
        DATA.loc[time, name] for name, time in zip(table["unique_id"], table["ds"], strict=True)
    ]


def test_a_window_is_the_forecast_that_its_past_alone_gives(model):
    table = model.backtest(DATA, start=DATA.index[156], samples=3)
    assert_frame_equal(table.drop(columns=["cutoff", "y"]), model.predict(DATA[:156], samples=3))


def test_by_default_it_begins_after_what_fit_saw(model):
    assert model.backtest(DATA, samples=1)["ds"].min() == DATA.index[120]


def test_scoring_what_fit_saw_comes_with_a_warning(model):
    with pytest.warns(UserWarning, match="has seen the data up to 2021-06-28"):
        model.evaluate(DATA[:120], samples=1)


def test_scores_agree_with_the_accuracy_benchmarks(model):
    task = tasks.Task(
        to_long(DATA).assign(part=lambda rows: np.where(rows["ds"] < DATA.index[120], "", "test")), 4, 12, "D"
    )
    expected = tasks.scores(task, benchmark.read(model.backtest(DATA, level=benchmark.LEVELS, samples=3), 4), stride=1)
    table = model.evaluate(DATA, samples=3)
    ours = table.loc["rnnfast"]
    found = {
        "mse": ours["RMSE"] ** 2,
        "mase": ours["MASE"],
        "quantile_loss": ours["quantile loss"],
        "mae_over_naive": ours["MAE"] / table.loc["seasonal naive", "MAE"],
        "inside_80": ours["coverage 80"],
        "inside_95": ours["coverage 95"],
    }
    assert found == pytest.approx(expected, rel=1e-4)


def test_naive_errors_on_a_line(model):
    line = pd.Series(np.arange(160.0), DATA.index)
    line.iloc[-1] = np.nan
    table = model.evaluate(line, start=DATA.index[120], samples=1)
    assert table.attrs["season"] == 7
    assert list(table["MAE"][1:]) == [2.5, 7]


@pytest.mark.parametrize(("start", "message"), [("2030-01-01", "no full window"), ("soon", "start must be a time")])
def test_a_bad_start_is_named(model, start, message):
    with pytest.raises(DataError, match=message):
        model.backtest(DATA, start=start)
