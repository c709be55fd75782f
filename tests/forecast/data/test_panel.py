from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from rnnfast.forecast import DataError
from rnnfast.forecast.data.frames import observations
from rnnfast.forecast.data.panel import Panel, split
from tests.forecast.samples import to_long, waves

WIDE = waves(40)


def panel(data):
    return Panel.of(observations(data))


@pytest.mark.parametrize(
    "data",
    [
        WIDE,
        WIDE[::-1],
        WIDE.to_period(),
        WIDE.reset_index(),
        WIDE.reset_index().astype({"date": str}),
        WIDE.astype("Float64"),
        pd.concat([WIDE, WIDE[-3:]]),
        to_long(WIDE),
        to_long(WIDE).astype({"ds": str, "unique_id": "category"}).sample(frac=1, random_state=0),
    ],
)
def test_forms_of_a_frame_agree(data):
    tracks = panel(data).tracks
    assert set(tracks) == {"a", "b"}
    for name, track in tracks.items():
        np.testing.assert_array_equal(track.values, WIDE[name])
        assert list(track.times) == list(WIDE.index)


@pytest.mark.parametrize(("data", "names"), [(WIDE["a"], ["a"]), (list(WIDE["a"]), [0]), (WIDE.to_numpy(), [0, 1])])
def test_series_and_arrays(data, names):
    tracks = panel(data).tracks
    assert list(tracks) == names
    np.testing.assert_array_equal(tracks[names[0]].values, WIDE["a"])


def test_an_absent_row_is_a_missing_value():
    values = panel(WIDE.drop(WIDE.index[5])).tracks["a"].values
    assert (len(values), list(np.flatnonzero(np.isnan(values)))) == (40, [5])


def test_a_holiday_is_a_missing_step_except_for_a_model_of_format_1():
    data = pd.Series(1.0, pd.bdate_range("2021-01-04", periods=60).delete([7, *range(30, 40)]))
    now = panel(data)
    then = Panel.of(observations(data), replace(now.spacing, skips_holidays=True))
    tracks = now.tracks["y"], then.tracks["y"]
    assert [(len(track.values), np.isnan(track.values).sum()) for track in tracks] == [(60, 11), (59, 10)]
    assert list(tracks[1].times) == list(tracks[0].times.delete(7))


def test_other_data_keeps_its_own_day_of_the_month():
    starts, ends = (pd.Series(1.0, pd.date_range("2021", periods=12, freq=freq)) for freq in ("MS", "ME"))
    spacing = Panel.of(observations(ends), panel(starts).spacing).spacing
    assert spacing.after(ends.index[-1], np.array([2]))[0] == pd.Timestamp("2022-02-28")


def test_all_series_are_cut_at_one_time():
    data = waves(100)
    data.loc[data.index[:50], "b"] = np.nan
    training, whole = split(data, None, least=8)
    assert [track.times[-1] for track in training.tracks.values()] == [data.index[84]] * 2
    assert whole.lengths == [100, 50]


def test_a_fifth_is_held_out_or_at_least_the_horizon():
    assert split(waves(100), None, least=8)[0].lengths == [80, 80]
    assert split(waves(100), None, least=30)[0].lengths == [70, 70]


@pytest.mark.parametrize("data", [WIDE, WIDE.to_numpy(), WIDE.reset_index(drop=True)])
def test_validation_continues_the_data(data):
    training, whole = split(data[:25], data[25:], least=8)
    assert (training.lengths, whole.lengths) == ([25, 25], [40, 40])


@pytest.mark.parametrize("validation", [WIDE[20:], WIDE[25:].reset_index(drop=True)])
def test_validation_may_not_overlap_or_change_calendar(validation):
    with pytest.raises(DataError, match="validation must follow data"):
        split(WIDE[:25], validation, least=8)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("prices.csv", "read_series reads a file"),
        (np.zeros((3, 3, 3)), r"shape \(3, 3, 3\)"),
        (pd.DataFrame(), "no series"),
        (WIDE[:1], "too little data"),
        (WIDE.assign(b=np.nan), "'b' has no values"),
        (WIDE.assign(b=np.inf), "'b' is infinite at 2021-03-01"),
        (WIDE.assign(b="x"), "column 'b' is not numeric"),
        (WIDE.set_axis(["a", "a"], axis=1), "two columns are named 'a'"),
        (pd.concat([WIDE, WIDE[3:4] + 1]), "different values at the same time, 2021-03-04"),
        (WIDE.rename({WIDE.index[9]: pd.NaT}), "row 9 has no time"),
        (pd.Series(1.0, [0, 10, 20, 33]), "goes from 20 to 33, but the step is 10"),
        (pd.Series(1.0, [0, 1, 2, 10**15]), "only 4 of its"),
        (pd.Series(1.0, [0.5, 1.5]), "whole numbers"),
    ],
)
def test_refusals_name_the_cause(data, message):
    with pytest.raises(DataError, match=message):
        panel(data)
