import numpy as np
import pandas as pd
import pytest

from rnnfast.forecast.data.frames import observations
from rnnfast.forecast.data.panel import Panel
from rnnfast.forecast.data.seasons import find_periods, find_season
from tests.forecast.samples import walks, waves


def panel(data):
    return Panel.of(observations(data))


@pytest.mark.parametrize("period", [4, 7, 12, 24, 30])
def test_finds_the_season_under_noise_and_trend(period):
    data = waves(600, period=period, noise=0.4).add(0.005 * np.arange(600), axis=0)
    assert find_season(panel(data)) == period
    assert find_periods(panel(data.to_numpy())) == (period,)


@pytest.mark.parametrize("data", [walks(600, 8), walks(600, 8).diff(), walks(6, 1)])
def test_finds_none_in_walks_or_noise(data):
    assert (find_season(panel(data)), find_periods(panel(data))) == (1, ())


@pytest.mark.parametrize(
    ("step", "periods"),
    [("YS", ()), ("QS", (4,)), ("MS", (12,)), ("W", (52,)), ("D", (7, 365)), ("B", (5, 261)), ("30min", (48, 336))],
)
def test_the_calendar_gives_periods_that_the_values_do_not_show_yet(step, periods):
    assert find_periods(panel(walks(30, 1).set_axis(pd.date_range("2020", periods=30, freq=step)))) == periods


def test_finds_a_week_beside_a_day_without_dates():
    hours = np.arange(1000)
    values = np.sin(2 * np.pi * hours / 24) * (2 - (hours % 168 < 48)) + np.random.default_rng(0).normal(0, 0.1, 1000)
    assert find_periods(panel(values)) == (24, 168)


def test_finds_a_period_that_the_calendar_lacks():
    assert 12 in find_periods(panel(waves(200, period=12)))
