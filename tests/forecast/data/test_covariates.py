import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

from rnnfast.forecast import DataError
from tests.forecast.samples import default, new_windows, small, waves

RNG = np.random.default_rng(0)
DRIVER = RNG.standard_normal(602)


def error(model, data):
    table = model.backtest(data, samples=4)
    return (table["forecast"] - table["y"]).abs().mean()


@pytest.mark.parametrize(
    ("data", "covariates"),
    [
        ({"y": DRIVER, "x": DRIVER}, {"future_covariates": "x"}),
        ({"y": 2.0 * (DRIVER > 0), "x": np.where(DRIVER > 0, "on", "off")}, {"future_covariates": "x"}),
        ({"y": DRIVER[:-2], "x": DRIVER[2:]}, {"past_covariates": "x"}),
    ],
)
def test_a_covariate_explains_what_history_cannot(data, covariates):
    """Alone, y is noise with an error of 0.8 or more."""
    data = pd.DataFrame(data)
    model = small(2, history=24, segment=2, learning_rate=0.02, **covariates).fit(data[:500], max_steps=300)
    assert error(model, data) < 0.4


def test_a_past_covariate_is_not_read_beyond_the_origin():
    data = waves(100).assign(x=DRIVER[:100])
    model = small(past_covariates=["x"]).fit(data, max_steps=5)
    changed = data.assign(x=np.r_[DRIVER[:90], 50 * DRIVER[90:100]])
    before, after = (model.backtest(one, start=data.index[90], samples=2) for one in (data, changed))
    first = before["cutoff"] == data.index[89]
    assert_frame_equal(before[first], after[first])
    assert (before["forecast"] != after["forecast"])[~first].all()


def test_calendar_features_follow_the_day_of_the_week():
    windows = new_windows(small(7, calendar=True), waves(100, "a", period=7))
    first, next_day, next_week = windows.gather(windows.origins()[[0, 1, 7]]).covariates["calendar"]
    torch.testing.assert_close(first, next_week)
    torch.testing.assert_close(first[1:], next_day[:-1])
    assert len(first.round(decimals=3).unique(dim=0)) == 7


def test_a_category_that_training_did_not_see_is_refused():
    data = waves(44, "a").assign(offer=np.where(DRIVER[:44] > 0, "yes", "no"))
    model, message = default(future_covariates="offer").fit(data[:40]), "'offer' has the category 'Yes'.*'no', 'yes'"
    with pytest.raises(DataError, match=message):
        model.predict(future=data[["offer"]][40:].assign(offer="Yes"))
    data.iloc[40:] = [np.nan, "Yes"]
    with pytest.raises(DataError, match=message):
        model.fit(data)


def test_future_values_are_needed_for_every_step():
    data = waves(104).assign(x=DRIVER[:104])
    model = small(future_covariates=["x"]).fit(data[:100], max_steps=2)
    with pytest.raises(DataError, match="'a' lacks a future covariate at 2021-06-12"):
        model.predict(future=data[["x"]][100:103])
    table = model.predict(future=data[["x"]][100:], samples=2)
    assert (table["forecast"] != model.predict(future=-data[["x"]][100:], samples=2)["forecast"]).all()


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({}, "lacks the covariate column 'x'"),
        ({"x": np.inf}, "infinite"),
        ({"x": DRIVER[:100].astype(str)}, "32 kinds"),
    ],
)
def test_a_bad_covariate_is_named(column, message):
    with pytest.raises(DataError, match=message):
        small(past_covariates="x").fit(waves(100).assign(**column))
