import numpy as np
import pandas as pd
import pytest

from rnnfast.forecast import DataError
from rnnfast.forecast.data.covariates import Covariates
from rnnfast.forecast.data.frames import observations
from rnnfast.forecast.data.panel import Panel, split

WEEKDAYS = pd.bdate_range("2022-01-03", periods=100)
HOURS = pd.date_range("2024-03-04", periods=24 * 7 * 6, freq="h")
ZONED = pd.date_range("2024-03-11", periods=4 * 35, freq="6h").tz_localize("Europe/Berlin")
CALENDARS = {
    "weekday hours": HOURS[HOURS.day_of_week < 5],
    "shop hours": HOURS[(HOURS.hour >= 7) & (HOURS.hour <= 22)],
    "office hours": HOURS[(HOURS.day_of_week < 5) & (HOURS.hour >= 9) & (HOURS.hour < 17)],
    "short Saturdays": HOURS[(HOURS.hour >= 9) & (HOURS.hour < np.array([18] * 5 + [13, 0])[HOURS.day_of_week])],
    "nights": HOURS[(HOURS.hour >= 20) | (HOURS.hour < 4)],
    "three times a day": HOURS[HOURS.hour.isin([8, 13, 20])],
    "Monday, Wednesday, Friday": WEEKDAYS[WEEKDAYS.day_of_week % 2 == 0],
    "six-hourly local": ZONED,
    "1st and 15th": pd.date_range("2020-01-01", periods=60, freq="SMS"),
    "15th and last": pd.date_range("2020-01-01", periods=60, freq="SME"),
}
CALENDARS["trading hours"] = (CALENDARS["office hours"] + pd.Timedelta("30min")).tz_localize("America/New_York")


def counting(times):
    return pd.Series(np.arange(len(times), dtype=float), times, name="y")


def laid_out(data, spacing=None):
    return Panel.of(observations(data), spacing)


def following(panel, count):
    return list(panel.spacing.after(panel.tracks["y"].times[-1], np.arange(1, count + 1)))


@pytest.mark.parametrize("name", CALENDARS)
def test_closed_slots_are_no_steps_and_gaps_are_missing_ones(name):
    times = CALENDARS[name]
    cut = len(times) * 3 // 4
    data = counting(times[:cut])
    panel = laid_out(data.drop(times[[7, cut - 3]]))
    assert list(panel.tracks["y"].times) == list(data.index)
    np.testing.assert_array_equal(panel.tracks["y"].values, data.mask(data.isin([7, cut - 3])))
    assert following(panel, len(times) - cut) == list(times[cut:])


@pytest.mark.parametrize("name", ["weekday hours", "office hours"])
def test_one_whole_weekend_shows_that_weekends_are_closed(name):
    times = CALENDARS[name]
    assert following(laid_out(counting(times[times < "2024-03-16"])), 1) == [times[times >= "2024-03-16"][0]]


def test_two_days_with_the_same_hours_show_the_closed_ones():
    times = CALENDARS["shop hours"]
    assert following(laid_out(counting(times[:32])), 1) == [times[32]]


@pytest.mark.parametrize("frequency", ["10min", "h", "D"])
@pytest.mark.parametrize("share", [0.01, 0.1, 0.4])
def test_values_missing_at_random_close_nothing(frequency, share):
    times, rng = pd.date_range("2024-01-01", "2024-02-05", freq=frequency), np.random.default_rng(0)
    assert not any(laid_out(counting(times[rng.random(len(times)) > share])).spacing.week for _ in range(10))


def test_one_outage_closes_nothing():
    assert not laid_out(counting(HOURS[:240].delete(range(48, 72)))).spacing.week


@pytest.mark.parametrize("stray", ["2022-01-15", "2022-05-21"])
def test_a_stray_row_does_not_open_its_slot(stray):
    data = counting(WEEKDAYS)
    data[pd.Timestamp(stray)] = -1
    panel = laid_out(data)
    np.testing.assert_array_equal(panel.tracks["y"].values, np.arange(100))
    assert following(panel, 1) == [pd.Timestamp("2022-05-23")]
    assert f"usually closed: 1, the last at {stray}" in str(panel)


def test_a_slot_that_opened_lately_is_open():
    saturdays = pd.date_range(end="2022-05-14", periods=3, freq="7D")
    assert following(laid_out(counting(WEEKDAYS.union(saturdays))), 1) == [pd.Timestamp("2022-05-21")]


def test_data_that_is_open_when_the_model_was_closed_is_refused():
    with pytest.raises(DataError, match="a Sunday, which were closed"):
        laid_out(counting(pd.date_range("2023-01-02", periods=28)), laid_out(counting(WEEKDAYS)).spacing)


def test_a_model_fitted_between_clock_changes_follows_local_time_across_one():
    assert laid_out(counting(ZONED), laid_out(counting(ZONED[:40])).spacing).lengths == [len(ZONED)]


def test_the_hour_that_the_clock_repeats_is_one_step():
    times = pd.date_range("2023-10-28", periods=100, freq="30min", tz="Europe/Berlin").tz_localize(None)
    panel = laid_out(counting(times))
    assert list(panel.tracks["y"].values[51:55]) == [51, 53, 54, 56]
    assert "the hour from 2023-10-29 02:00:00 is repeated" in str(panel)
    with pytest.raises(DataError, match=r"different values at the same time.*--resample"):
        laid_out(counting(times + pd.Timedelta("10h")))


@pytest.mark.parametrize(("frequency", "jitter"), [("min", 2), ("90s", 3), ("h", 40), ("D", 5), ("1s", 0.05)])
def test_jitter_is_removed(frequency, jitter):
    times = pd.date_range("2024-01-01", periods=70, freq=frequency)
    shaken = times + pd.to_timedelta(np.random.default_rng(0).integers(-10, 11, 70) * jitter / 10, unit="s")
    data = pd.DataFrame({"y": np.arange(70.0), "x": 1.0}, shaken)
    panel = Panel.of(observations(data[:60], Covariates(future=("x",))), None, Covariates(future=("x",)))
    assert [*panel.tracks["y"].times, *following(panel, 10)] == list(times)
    assert list(panel.knowing(data[["x"]][60:]).tracks["y"].covariates.index) == list(times)
    assert split(data[:31], data[31:], least=8)[0].lengths == [31, 31]


@pytest.mark.parametrize("frequency", ["W-FRI", "SME"])
def test_a_date_that_a_holiday_moved_keeps_its_step(frequency):
    times = pd.date_range("2023-01-01", periods=42, freq=frequency)
    panel = laid_out(counting(times[:40] - pd.to_timedelta(np.isin(np.arange(40), [5, 39]).astype(int), unit="D")))
    assert (panel.lengths, following(panel, 2)) == ([40], list(times[40:]))


def test_daily_readings_at_any_hour_are_daily():
    times = pd.date_range("2024-01-01 06:00", periods=30) + pd.to_timedelta(np.arange(30) ** 2 % 97, unit="min")
    assert str(laid_out(counting(times)).spacing) == "1 day"


def test_irregular_times_are_offered_resampling():
    times = pd.Timestamp("2024") + pd.to_timedelta(np.random.default_rng(0).integers(60, 1500, 200).cumsum(), unit="s")
    with pytest.raises(DataError, match="--resample 15min and --how"):
        laid_out(counting(times))


def test_a_sparse_or_new_series_does_not_stop_the_others():
    days = pd.date_range("2023-01-01", periods=60)
    parts = {"full": days, "sparse": days[::5], "new": days[-1:]}
    data = pd.concat(pd.DataFrame({"unique_id": name, "ds": times, "y": 1.0}) for name, times in parts.items())
    panel = laid_out(data)
    assert panel.lengths == [60, 56, 1]
    assert "most steps of 'sparse' count as missing" in str(panel)
    assert "few values to go on for 'new'" in str(panel)


def test_seasons_count_open_steps():
    assert laid_out(counting(CALENDARS["office hours"])).spacing.seasons[:2] == [8, 40]
    assert laid_out(counting(WEEKDAYS)).spacing.seasons == [5, 261]
    assert laid_out(counting(CALENDARS["1st and 15th"])).spacing.seasons == [24]
