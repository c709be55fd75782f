import numpy as np
import pandas as pd
import pytest

from rnnfast.forecast.data.spacing import Spacing

STEPS = np.arange(1, 13)
FREQUENCIES = [
    *("100ms", "15min", "h", "36h", "D", "2D", "B", "W-WED", "2W", "28D", "30D"),
    *("MS", "ME", "BME", "BMS", "QS", "QE", "YS", "YE"),
    pd.DateOffset(months=1),
    pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"),
]


@pytest.mark.parametrize("zone", [None, "America/New_York"])
@pytest.mark.parametrize("frequency", FREQUENCIES, ids=str)
def test_continues_any_calendar_despite_gaps(frequency, zone):
    times = pd.date_range("2021-02-15 09:00", periods=40, freq=frequency, tz=zone)
    known = times[:28].delete([5, 13])
    assert list(Spacing.infer([known]).after(known[-1], STEPS)) == list(times[28:])


@pytest.mark.parametrize("frequency", ["h", "D"])
@pytest.mark.parametrize("end", ["2021-03-13 20:00", "2021-11-06 20:00"])
def test_continues_across_a_clock_change(frequency, end):
    known = pd.date_range(end=end, periods=30, freq=frequency, tz="America/New_York")
    expected = pd.date_range(known[-1], periods=13, freq=frequency)[1:]
    assert list(Spacing.infer([known]).after(known[-1], STEPS)) == list(expected)


def test_last_trading_days_of_months_stay_monthly():
    known = pd.date_range(end="2024-02-29", periods=20, freq="BME").append(pd.DatetimeIndex(["2024-03-28"]))
    assert list(Spacing.infer([known]).after(known[-1], STEPS[:2])) == list(
        pd.to_datetime(["2024-04-30", "2024-05-31"])
    )


def test_numbers_keep_their_stride():
    known = pd.Index([1990, 1995, 2005, 2010])
    assert list(Spacing.infer([known]).after(2010, STEPS[:2])) == [2015, 2020]


@pytest.mark.parametrize(("frequency", "words"), [("15min", "15 minutes"), ("B", "1 weekday"), ("QS", "3 months")])
def test_describes_itself(frequency, words):
    assert str(Spacing.infer([pd.date_range("2021-01-01", periods=20, freq=frequency)])) == words
