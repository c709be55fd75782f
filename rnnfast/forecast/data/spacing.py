"""The calendar of a data set: how far apart its steps are, and which times come next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

EVERY_DAY, MONDAY_TO_FRIDAY = "1111111", "1111100"
DAY = 86_400 * 10**6  # in microseconds, the unit of "clock"
YEAR = 365.25


@dataclass(frozen=True)
class Spacing:
    """A step of `size` units. Days and months follow the wall clock, so daylight saving does not shift them."""

    unit: Literal["number", "clock", "day", "month"]
    size: int
    weekdays: str = EVERY_DAY  # the days that count, Monday first; for months, the days on which one is dated
    day_of_month: int = 1  # 31 is the last day of any month

    @classmethod
    def infer(cls, series: Sequence[pd.Index]) -> "Spacing":
        """The commonest step in sorted, distinct times, of which at least one series has two."""
        if not isinstance(series[0], pd.DatetimeIndex):
            return cls("number", _commonest([np.diff(times) for times in series]))
        gaps: list[np.ndarray] = [np.diff(_wall(times).astype(np.int64)) for times in series]
        gap = _commonest(gaps)
        if gap % DAY:
            return cls("clock", gap)

        dates = pd.DatetimeIndex(np.concatenate([_wall(times) for times in series]))
        fixed = not (np.concatenate(gaps) % gap).any() and dates.day.nunique() > 1 and not dates.is_month_end.all()
        if gap >= 28 * DAY and not fixed:
            size = _commonest([np.diff(cls("month", 1).ticks(times)) for times in series]) or 1
            first, last = int(dates.day.min()), int(dates.day.max())
            if first == last and not dates.is_month_end.all():
                return cls("month", size, day_of_month=first)
            weekdays = MONDAY_TO_FRIDAY if dates.day_of_week.max() < 5 and not dates.is_month_end.all() else EVERY_DAY
            return cls("month", size, weekdays, 1 if last <= 7 else last if weekdays == EVERY_DAY else 31)
        if gap == DAY and (dates.max() - dates.min()).days >= 14:  # a weekday that two weeks lack is never open
            seen = set(dates.day_of_week.unique())
            return cls("day", 1, "".join(str(int(day in seen)) for day in range(7)))
        return cls("day", gap // DAY)

    @property
    def has_closed_days(self) -> bool:
        return self.unit == "day" and self.weekdays != EVERY_DAY

    @property
    def days(self) -> float:
        """About how long a step is; 0 if times are numbers."""
        open_day = 7 / self.weekdays.count("1")
        return self.size * {"number": 0, "clock": 1 / DAY, "day": open_day, "month": YEAR / 12}[self.unit]

    def ticks(self, times: pd.Index) -> np.ndarray:
        """Each time as a whole number of units."""
        match self.unit:
            case "number":
                return times.to_numpy(np.int64)
            case "clock":
                return times.to_numpy("datetime64[us]").astype(np.int64)
            case "day":
                return np.busday_count(np.datetime64(0, "D"), _wall(times).astype("datetime64[D]"), self.weekdays)
            case "month":
                return _wall(times).astype("datetime64[M]").astype(np.int64)

    def after(self, last: Any, steps: np.ndarray) -> pd.Index:
        """The times that lie `steps` steps after the time `last`."""
        units = steps * self.size
        if self.unit == "number":
            return pd.Index(last + units)
        if self.unit == "clock":
            return last + pd.to_timedelta(units, unit="us")
        wall = last.tz_localize(None).to_datetime64()
        day = wall.astype("datetime64[D]")
        if self.unit == "day":
            days = np.busday_offset(day, units, "backward", self.weekdays)
        else:
            months = wall.astype("datetime64[M]") + units.astype("timedelta64[M]")
            ends = months + np.timedelta64(1, "M") - np.timedelta64(1, "D")
            days = np.minimum(months + np.timedelta64(self.day_of_month - 1, "D"), ends)
            days = np.busday_offset(days, 0, "forward" if self.day_of_month == 1 else "backward", self.weekdays)
        times = pd.DatetimeIndex(days + (wall - day))
        return times.tz_localize(last.tz, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")

    def __str__(self) -> str:
        size, unit = self.size, "weekday" if self.has_closed_days else str(self.unit)
        if unit == "number":
            return str(size)
        if unit == "clock":
            lengths = {"hour": DAY // 24, "minute": 60 * 10**6, "second": 10**6, "millisecond": 1000, "microsecond": 1}
            unit, size = next((name, size // length) for name, length in lengths.items() if size % length == 0)
        return f"{size} {unit}{'s' * (size != 1)}"


def phases(times: pd.Index, cycles: Sequence[str]) -> np.ndarray:
    """The sine and cosine of each time's place in each of the cycles "day", "week" and "year": (times, 2 * cycles)."""
    if not cycles:
        return np.empty((len(times), 0))
    lengths = np.array([{"day": 1, "week": 7, "year": YEAR}[cycle] for cycle in cycles])
    angles = 2 * np.pi * (_wall(times).astype(np.int64)[:, None] / DAY / lengths % 1)
    return np.hstack([np.sin(angles), np.cos(angles)])


def _wall(times: pd.Index) -> np.ndarray:
    return pd.DatetimeIndex(times).tz_localize(None).to_numpy("datetime64[us]")


def _commonest(gaps: list[np.ndarray]) -> int:
    values, counts = np.unique(np.concatenate(gaps), return_counts=True)
    return int(values[counts.argmax()])
