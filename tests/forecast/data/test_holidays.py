import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from rnnfast.forecast import DataError, Forecaster
from rnnfast.forecast.data.holidays import count_holidays
from rnnfast.forecast.data.spacing import Spacing
from tests.forecast.samples import default, new_windows, small


@pytest.mark.parametrize(
    ("place", "start", "step", "counts"),
    [
        ("US", "2023-07-02", "D", [0, 0, 1, 0]),
        ("us", "2023-07-03 12:00", "12h", [0, 1, 1, 0]),
        ("US", "2023-06-26", "W-MON", [0, 1, 0, 0]),  # weeks from their Mondays
        ("US", "2023-06-25", "W-SUN", [1, 0, 1, 0]),  # and up to their Sundays
        ("DE", "2023-03-01", "MS", [0, 2, 3, 0]),
        ("DE-BY", "2023-03-31", "ME", [0, 2, 3, 1]),
    ],
)
def test_counts_the_holidays_in_each_step(place, start, step, counts):
    times = pd.date_range(start, periods=4, freq=step, tz="America/New_York")
    assert list(count_holidays(place, times, Spacing.infer([times]))) == counts


def test_a_forecast_knows_a_holiday_that_moves():
    days = pd.date_range("2021-01-01", "2023-11-26")
    off = count_holidays("US", days, Spacing.infer([days]))
    sales = pd.Series(100 - 60 * off + np.random.default_rng(0).normal(0, 3, len(days)), days)
    table = default(7, holidays="US").fit(sales[:-7], max_steps=1).predict()
    np.testing.assert_allclose(table["forecast"], [100, 100, 100, 40, 100, 100, 100], atol=6)  # Thanksgiving

    windows = new_windows(small(holidays="US", history=8), sales)
    flags = windows.gather(windows.origins()[12:13]).covariates["future"].flatten()
    assert list(flags > 0) == list(off[12:24] > 0) != [False] * 12


def test_a_bad_place_or_undated_data_is_named():
    for place in "Narnia", "US-XX", 1, "":
        with pytest.raises(ValueError, match=r"^holidays must be a country's code"):
            Forecaster(3, holidays=place)
    with pytest.raises(DataError, match="holidays needs dates"):
        default(holidays="US").fit(np.arange(30.0))


def test_the_package_is_imported_only_when_asked_for():
    subprocess.run(
        [sys.executable, "-c", "import sys, rnnfast.forecast; assert 'holidays' not in sys.modules"], check=True
    )
