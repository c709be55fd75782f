"""Rows made regular on request: combined by period, and with a value for the steps that have none."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from rnnfast.forecast.data.spacing import DAY, HOUR, MINUTE, SECOND, Spacing
from rnnfast.forecast.errors import DataError, check_choice, show
from rnnfast.forecast.limits import check_size

UNITS = {
    "s|secs?|seconds?": Spacing("clock", SECOND),
    "mins?|minutes?": Spacing("clock", MINUTE),
    "h|hours?|hourly": Spacing("clock", HOUR),
    "d|days?|daily": Spacing("day", 1),
    "w|weeks?|weekly": Spacing("day", 7),
    "(?-i:M|MS|ME)|mo|months?|monthly": Spacing("month", 1),
    "q[se]?|quarters?|quarterly": Spacing("month", 3),
    "y[se]?|years?|yearly": Spacing("month", 12),
    "": Spacing("number", 1),
}
A_MONDAY = pd.Timestamp("1970-01-05")


@dataclass(frozen=True)
class Periods:
    """The frames here are indexed by series name and time, in any order."""

    spacing: Spacing | None
    how: str | None
    absent: str | None

    @classmethod
    def asked(cls, resample: str | int | None, how: str | None, absent: str | None) -> Self:
        check_choice("how", how, (None, "sum", "mean", "last"))
        check_choice("absent", absent, (None, "zero", "missing"))
        if (resample is None) != (how is None):
            raise ValueError("--resample and --how go together, as in --resample 1d --how sum (or mean, or last)")
        if resample is None:
            return cls(None, None, absent)
        for unit, one in UNITS.items():
            if (match := re.fullmatch(rf"(?i)([1-9]\d{{0,5}})? ?(?:{unit})", str(resample))) and match[0]:
                spacing = replace(one, size=one.size * int(match[1] or 1))
                local = spacing.unit == "clock" and spacing.size > HOUR
                return cls(replace(spacing, unit="wall") if local else spacing, how, absent)
        raise ValueError(f"resample must be a step such as 15min, 1h, 1d, 1w, 1month or 1year; got {resample!r}")

    def apply(self, frame: pd.DataFrame, empty: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
        """`empty` has the columns of values, and says which of their fields held nothing at all."""
        if self.spacing is not None:
            frame = self._combined(frame, self.spacing, list(empty.columns), notes)
            empty = pd.DataFrame(False, frame.index, empty.columns)
        absent = self.absent or (self.how and ("zero" if self.how == "sum" else "missing"))  # a sum of no rows is 0
        return frame if absent is None or empty.columns.empty else self._filled(frame, empty, absent, notes)

    def _combined(self, frame: pd.DataFrame, spacing: Spacing, values: list[str], notes: list[str]) -> pd.DataFrame:
        ids, times = frame.index.get_level_values(0), frame.index.get_level_values(1)
        if isinstance(times, pd.DatetimeIndex) == (spacing.unit == "number"):
            like = "a number, as the times are" if spacing.unit != "number" else "a step of time, such as 1d"
            raise DataError(f"resample must be {like}")
        starts, order = _starts(times, spacing), times.argsort(kind="stable")
        notes.append(f"Resampled: the {self.how} of each {spacing}, dated by its start")
        if self.how == "sum" and values:
            for start in _partial(times, starts, spacing):
                notes.append(f"Left out the period from {show(start)}, of which the file has only a part")
                order = order[starts[order] != start]
        order = order[ids.factorize()[0][order].argsort(kind="stable")]  # series stay in order of appearance
        groups = frame.iloc[order].groupby([ids[order], starts[order]], sort=False)
        rules = {name: "mean" if is_numeric_dtype(column) else "last" for name, column in frame.items()}
        combined = groups.agg(rules | dict.fromkeys(values, str(self.how)))
        combined[values] = combined[values].where(groups[values].count() > 0)
        return combined

    def _filled(self, frame: pd.DataFrame, empty: pd.DataFrame, absent: str, notes: list[str]) -> pd.DataFrame:
        """With a row at each open step from a series' first value to the file's last."""
        values = list(empty.columns)
        valued = frame.index[frame[values].notna().any(axis=1)]
        times = valued.get_level_values(1)
        if len(distinct := times.unique().sort_values()) < 2:
            return frame
        spacing = self.spacing.closing(distinct) if self.spacing else Spacing.infer([distinct])
        if not spacing.is_open(distinct).all():  # a slot that is seldom used is absent in the other weeks
            spacing = replace(spacing, week="")
        even = spacing.snap(distinct, distinct)
        ticks = spacing.ticks(even) - spacing.ticks(even[:1])
        if (ticks % spacing.size).any():
            raise DataError("the times are uneven, so it is unclear which steps are absent; also give --resample")
        steps = (ticks // spacing.size)[distinct.get_indexer(times)]

        ids = valued.get_level_values(0).unique()
        codes = ids.get_indexer(valued.get_level_values(0))
        firsts, stop = pd.Series(steps).groupby(codes).min().to_numpy(), int(steps.max()) + 1
        check_size("values in the data", int((stop - firsts).sum()) * frame.shape[1], "resample to a longer step")
        every = np.concatenate([code * stop + np.arange(first, stop) for code, first in enumerate(firsts)])
        all_times = frame.index.get_level_values(1)
        own = (spacing.ticks(spacing.snap(all_times, distinct)) - spacing.ticks(even[:1])) // spacing.size
        taken = (ids.get_indexer(frame.index.get_level_values(0)) * stop + own)[(own >= 0) & (own < stop)]
        code, step = np.divmod(np.setdiff1d(every, taken), stop)
        new = pd.MultiIndex.from_arrays([ids[code], spacing.after(even[0], step)])
        frame = pd.concat([frame, frame.iloc[:0].reindex(new)])
        if absent == "missing":
            return frame

        series, when = (frame.index.get_level_values(level) for level in (0, 1))
        zeros = np.vstack([empty.to_numpy(), np.ones((len(new), len(values)), bool)])
        for place, name in enumerate(values):
            begins = pd.Series(when).where(frame[name].notna().to_numpy()).groupby(series).transform("min")
            zeros[:, place] &= (when > begins.array) & (when <= distinct[-1])
        if zeros.any():
            notes.append(f"Absent values that count as 0: {zeros.sum():,}; --absent missing leaves them unknown")
        frame[values] = np.where(zeros, 0, frame[values])
        return frame


def _starts(times: pd.Index, spacing: Spacing) -> pd.Index:
    """Of the period that each time is in. Weeks start on Monday."""
    if not isinstance(times, pd.DatetimeIndex):
        return times.min() + (times - times.min()) // spacing.size * spacing.size
    wall = times.tz_localize(None)
    if spacing.unit == "month":
        starts = pd.DatetimeIndex((spacing.ticks(times) // spacing.size * spacing.size).astype("datetime64[M]"))
    else:
        length = pd.Timedelta(spacing.size * (DAY if spacing.unit == "day" else 1), "us")
        starts = wall - (wall - A_MONDAY) % length
    if spacing.unit == "clock":  # the two hours of one name, as the clock goes back, stay apart
        return times - (wall - starts)
    return starts.as_unit(times.unit).tz_localize(times.tz, np.ones(len(times), bool), "shift_forward")


def _partial(times: pd.Index, starts: pd.Index, spacing: Spacing) -> list[object]:
    """The first and last periods, if the rows begin later or end sooner in them than in nearly all the others."""
    periods = pd.Series(times).groupby(starts).agg(["min", "max"])
    if len(periods) < 4:
        return []
    begins = periods.index
    every = spacing.after(begins[0], np.arange(1, (np.ptp(spacing.ticks(begins)) // spacing.size) + 2))
    ends = every[every.searchsorted(begins, "right")]
    unused = {0: (periods["min"] - begins) / (ends - begins), -1: (ends - periods["max"]) / (ends - begins)}
    return [begins[at] for at, share in unused.items() if share.iloc[at] > share.iloc[1:-1].quantile(0.95) + 0.02]
