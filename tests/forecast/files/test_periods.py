import numpy as np
import pandas as pd
import pytest

from rnnfast.forecast import DataError, read_series
from rnnfast.forecast.data.frames import observations
from rnnfast.forecast.data.panel import Panel

RNG = np.random.default_rng(0)
TIMES = pd.Timestamp("2023-01-02") + pd.to_timedelta(np.sort(RNG.integers(0, 140 * 86_400, 2000)), unit="s")
SALES = pd.Series(RNG.integers(1, 50, 2000).astype(float), TIMES.rename("time"), name="amount")
SPARSE = "date,item,units\n" + "".join(f"2024-01-{day},bolt,1\n" for day in range(10, 20)) + "2024-01-12,nut,5\n"


@pytest.mark.parametrize("how", ["sum", "mean", "last"])
@pytest.mark.parametrize(("step", "rule"), [("1d", "D"), ("week", "W-MON"), ("12h", "12h")])
def test_periods_agree_with_pandas(read, how, step, rule):
    expected = SALES.resample(rule, closed="left", label="left").agg(how)
    frame = read(SALES[::-1].to_csv(), resample=step, how=how)
    assert len(frame) >= len(expected) - 2 * (how == "sum")
    pd.testing.assert_series_equal(frame["amount"], expected[frame.index], check_freq=False, check_index_type=False)


def test_a_sum_leaves_out_a_period_that_has_only_begun(read):
    frame = read(SALES.to_csv(), resample="1month", how="sum")
    assert frame.index[-1] == pd.Timestamp("2023-04-01")
    assert any("Left out the period from 2023-05-01" in note for note in frame.attrs["notes"])


def test_a_sum_is_zero_on_an_open_day_without_rows(read):
    sales = SALES[(TIMES.day_of_week < 6) & (TIMES.normalize() != "2023-02-01")]
    zero, unknown = (read(sales.to_csv(), resample="1d", how="sum", absent=absent) for absent in (None, "missing"))
    assert (zero["amount"]["2023-02-01"], unknown["amount"].isna().sum()) == (0, 1)
    assert 6 not in zero.index.day_of_week


def test_series_and_covariates_are_resampled_apart(read):
    text = "t,shop,sold,price,kind\n1,z,1,2,a\n2,z,3,4,b\n3,z,5,6,a\n1,b,7,8,a\n"
    frame = read(text, time="t", id="shop", covariates=["price", "kind"], resample=2, how="sum")
    assert frame.dropna().to_numpy().tolist() == [["z", 1, 4, 3, "b"], ["z", 3, 5, 6, "a"], ["b", 1, 7, 8, "a"]]


def test_local_days_follow_daylight_saving(tmp_path):
    hours = pd.date_range("2023-10-26", "2023-11-01 23:00", freq="h", tz="Europe/Paris", name="time")
    pd.DataFrame({"a": 1.0}, hours).to_parquet(tmp_path / "a.parquet")
    assert list(read_series(tmp_path / "a.parquet", resample="1d", how="sum")["a"]) == [24, 24, 24, 25, 24, 24, 24]


def test_absent_rows_are_zero_from_a_series_first_value_to_the_files_last(read):
    frame = read(SPARSE.replace("15,bolt,1", "15,bolt,NA"), absent="zero").groupby("unique_id")["y"]
    assert list(frame.get_group("nut")) == [5, *[0] * 7]
    assert frame.get_group("bolt").isna().sum() == 1


def test_empty_fields_are_absent_too(read):
    frame = read("date,a,b\n2024-01-12,1,\n2024-01-13,,2\n2024-01-14,3,\n2024-01-16,4,\n2024-01-17,,\n", absent="zero")
    np.testing.assert_array_equal(frame.T, [[1, 0, 3, 0, 4, np.nan], [np.nan, 2, 0, 0, 0, np.nan]])


@pytest.mark.parametrize("frequency", ["D", "h", "MS"])
def test_both_flags_that_a_sparse_file_is_offered_work(read, frequency):
    times = pd.date_range("2000", periods=300, freq=frequency)[RNG.random(300) < 0.3]
    text = pd.Series(1, times, name="a").to_csv()
    with pytest.raises(DataError, match="--absent zero or --absent missing"):
        Panel.of(observations(read(text)))
    for absent in "zero", "missing":
        track = Panel.of(observations(read(text, absent=absent))).tracks["a"]
        assert list(track.times) == list(pd.date_range(times[0], times[-1], freq=frequency))
        assert (np.nansum(track.values), np.isnan(track.values).any()) == (len(times), absent == "missing")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resample": "1d"}, "go together"),
        ({"how": "sum"}, "go together"),
        ({"resample": "5m", "how": "sum"}, "must be a step such as"),
        ({"resample": 5, "how": "sum"}, "must be a step of time"),
        ({"absent": "zero"}, "also give --resample|more than the limit"),
        ({"absent": "one"}, "absent must be"),
    ],
)
def test_refusals_name_the_cause(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(SALES.to_csv(), **options)
