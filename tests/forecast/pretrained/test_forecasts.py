"""What the shipped weights make of series whose right forecast is known."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from tests.forecast.samples import default, small, to_long, walks

BANDS = ["forecast-lo-95", "forecast-lo-80", "forecast-median", "forecast-hi-80", "forecast-hi-95"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def dated(values, step="D"):
    return pd.DataFrame(values, pd.date_range("2020", periods=len(values), freq=step))


def untuned(data, horizon, **settings):
    """The model sees too little in `fit` to be tuned."""
    return default(horizon, **settings).fit(data[:3]).predict(data)


@pytest.mark.parametrize("length", [2, 3, 9, 24])
@pytest.mark.parametrize("horizon", [1, 12, 900])
def test_any_series_of_two_values_gets_a_forecast_at_any_horizon(rng, length, horizon):
    table = default(horizon).fit(dated(rng.normal(50, 2, length), "MS")).predict()
    assert len(table) == horizon
    assert (np.diff(table[BANDS], axis=1) >= 0).all()
    assert table["forecast-lo-95"][0] < 50 < table["forecast-hi-95"][0]
    assert table["forecast-median"][:12].between(35, 70).all()


@pytest.mark.parametrize("value", [5, -5])
def test_a_few_equal_values_go_on_with_wide_bands(value):
    table = default(3).fit([value, value]).predict()
    np.testing.assert_allclose(table[["forecast", "forecast-median"]], value, rtol=0.02)
    assert (table["forecast-hi-80"] - table["forecast-lo-80"] > 1).all()


def test_less_data_gives_wider_bands(rng):
    data = dated(rng.normal(50, 2, (60, 40)), "MS")
    few, many = (untuned(data[-length:], 6)["forecast-std"].median() for length in (3, 60))
    assert few > 1.5 * many > 2.5


def test_two_years_show_a_season(rng):
    truth = 100 + np.arange(36) + np.tile(rng.normal(0, 15, 12), 3)
    table = default(12).fit(dated(truth[:24] + rng.normal(0, 1, 24), "MS")).predict()
    assert np.abs(table["forecast"] - truth[24:]).mean() < 4


def test_a_line_goes_on_and_a_constant_stays():
    table = default(6).fit(np.c_[np.arange(1.0, 41), np.full(40, 7), np.zeros(40)]).predict()
    np.testing.assert_allclose(table["forecast"][:6], np.arange(41, 47), atol=0.5)
    assert table[["forecast", *BANDS]][6:].eq(np.repeat([7, 0], 6), axis=0).all(axis=None)


def test_a_week_is_found_beside_the_day(rng):
    steps = np.arange(12 * 336)
    truth = (30 + 8 * np.sin(2 * np.pi * steps / 48)) * np.where(steps % 336 < 96, 0.7, 1)
    table = untuned(dated(truth + rng.normal(0, 0.5, len(steps)), "30min")[:-336], 336)
    assert np.abs(table["forecast"] - truth[-336:]).mean() < 0.4  # as repeating last week would have


@pytest.mark.parametrize("on_the_day", [20, 0])
def test_a_rare_flag_is_not_explained_away_as_noise(rng, on_the_day):
    flag = np.r_[rng.random(430) < 0.05, [0, 0, 1, 0, 0, 0, 0]]
    truth = np.where(flag, on_the_day, 100)
    data = dated(flag).set_axis(["flag"], axis=1).assign(sales=truth + rng.normal(0, 3, 437) * (truth > 0))
    table = default(7, future_covariates="flag").fit(data[:430]).predict(future=data[["flag"]][430:])
    np.testing.assert_allclose(table["forecast"], truth[430:], atol=6)
    assert (table["forecast-hi-80"] - table["forecast-lo-80"]).max() < 16


@pytest.mark.parametrize("share", [0.03, 0.2])
def test_rare_sales_have_the_right_total_and_bands_that_include_zero(rng, share):
    data = dated((rng.random((400, 60)) < share) * rng.integers(1, 10, (400, 60)))
    table = default(7).fit(data, max_steps=1).predict()
    assert table["forecast"].mean() == pytest.approx(5 * share, rel=0.12)
    assert table["forecast-std"].mean() == pytest.approx(data.std().mean(), rel=0.25)
    assert (table[BANDS[:3]] == 0).all(axis=None)


@pytest.mark.parametrize("make", [default, small, lambda horizon: small(horizon, scaling="global")])
def test_a_series_that_was_never_negative_is_never_forecast_below_zero(rng, make):
    stock = np.maximum(0, 195 - np.arange(200) + rng.normal(0, 3, 200))
    table = make(30).fit(dated(np.c_[stock, stock - 1]), max_steps=10).predict(samples=3)
    never, once = (rows[["forecast", *BANDS]].min(axis=None) for _, rows in table.groupby("unique_id"))
    assert never == 0 > once


def test_a_series_that_has_shrunk_is_forecast_at_its_new_size(rng):
    values = (10 + rng.normal(0, 1, 400)) * np.where(np.arange(400) < 250, 10_000, 1)
    np.testing.assert_allclose(default(7).fit(dated(values)).predict()["forecast"], 10, atol=2)


@pytest.mark.parametrize("wild", [1e25, -1e25])
def test_one_wild_value_does_not_spoil_the_forecast(rng, wild):
    truth = 100 + 10 * np.sin(2 * np.pi * np.arange(132) / 12)
    values = np.where(np.arange(120) == 50, wild, truth[:120] + rng.normal(0, 1, 120))
    assert np.abs(default(12).fit(dated(values, "MS")).predict()["forecast"] - truth[120:]).mean() < 2


def test_bands_hold_their_share_and_are_skewed():
    data = dated(np.exp(0.06 * walks(72, 400).to_numpy()), "MS")
    table = untuned(data[:60], 12).assign(y=to_long(data[60:])["y"])
    assert 0.74 < table["y"].between(table["forecast-lo-80"], table["forecast-hi-80"]).mean() < 0.86
    below, above = np.diff(table[["forecast-lo-95", "forecast-median", "forecast-hi-95"]], axis=1).T
    assert np.median(above / below) > 1.1


def test_a_forecast_depends_on_neither_the_units_nor_the_other_series(rng):
    data = dated(100 + walks(300, 3).to_numpy())
    data.iloc[:280, 0], data.iloc[100, 1] = np.nan, 0
    model = default(5).fit(data[-3:])
    together = model.predict(data)
    for name, factor in enumerate([1e-30, 1, 1e30]):
        alone, expected = model.predict(data[[name]] * factor), together[together["unique_id"] == name]
        np.testing.assert_allclose(alone[BANDS] / factor, expected[BANDS], rtol=1e-4)
    assert_frame_equal(model.predict(data[[2]], horizon=50)[:5], model.predict(data[[2]]), rtol=1e-5)
