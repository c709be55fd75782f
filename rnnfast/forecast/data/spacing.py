"""The calendar of a data set: how far apart its steps are, and which times come next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any, Literal

import numpy as np
import pandas as pd

from rnnfast.forecast.data.opening import open_slots

MONDAY_TO_FRIDAY = "1111100"
SECOND = 10**6  # in microseconds, the unit of "clock" and "wall"
MINUTE, HOUR, DAY = 60 * SECOND, 3600 * SECOND, 86_400 * SECOND
LENGTHS = {"day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND, "millisecond": 1000, "microsecond": 1}
YEAR = 365.25
MONDAY = -3 * DAY  # the last one before 1970
MOST_JITTER = 5 * MINUTE  # or a quarter of the step, if that is less
MOST_SHIFT = 2  # days by which a weekend or holiday may move a date that comes weekly or twice a month


@dataclass(frozen=True)
class Spacing:
    """A step of `size` units. "clock" is elapsed time. "wall", days and months follow the local clock."""

    unit: Literal["number", "clock", "wall", "day", "month"]
    size: int
    # "1" for each open slot of the week, Monday first, or empty if all are. A closed slot is no step.
    # For months: the weekdays on which one is dated.
    week: str = ""
    days_of_month: tuple[int, ...] = (1,)  # 31 is the last day of any month. With several, each is a unit
    skips_holidays: bool = False  # as models of format 1 were trained: a few days that no series has are no steps

    @classmethod
    def infer(cls, series: Sequence[pd.Index]) -> "Spacing":
        """The step of sorted, distinct times, of which at least one series has two. They need not all fit it."""
        if not isinstance(series[0], pd.DatetimeIndex):
            return cls("number", _step(_gaps([times.to_numpy() for times in series])))
        walls = [_wall(times) for times in series]
        gaps = _gaps(walls)
        gap = _step(gaps[gaps > 0]) if gaps.max() > 0 else HOUR  # the local clock may repeat an hour
        if gap % DAY and not (_gaps([_elapsed(times) for times in series]) % gap).any():
            return cls("clock", gap)._opening(walls)
        if not (gaps % (gap if gap % DAY else DAY)).any():
            return cls("wall", gap)._opening(walls) if gap % DAY else _of_dates(walls)

        usual = float(np.median(gaps))
        for size in (round(usual / length) * length for length in LENGTHS.values() if length > 1):
            if 0 < size <= DAY and all(_phase(wall, size, _slack(size)) is not None for wall in walls):
                even = [_wall(cls("wall", size).snap(times, times)) for times in series]
                return _of_dates(even) if size == DAY else cls("wall" if size > HOUR else "clock", size)._opening(even)
        if not gap % DAY or (usual > 0.8 * DAY and _gaps([wall // DAY for wall in walls]).all()):
            return _of_dates(walls)
        # Uneven times that are the same each day, such as 9:00, 12:00 and 17:00, are open slots of a finer step.
        finer = cls("wall", int(np.gcd.reduce(gaps)))._opening(walls)
        return finer if finer.week and all(finer.is_open(times).all() for times in series) else cls("clock", gap)

    def for_data(self, series: Sequence[pd.Index]) -> "Spacing":
        """This step for other data, which may date its months differently, or show that it keeps to local time."""
        if self.unit not in ("month", "clock") or all(len(times) < 2 for times in series):
            return self
        found = Spacing.infer(series)
        if (found.unit, found.size) == ("wall", self.size) and self.unit == "clock":
            return replace(self, unit="wall") if not found.week else self
        return found if found.unit == self.unit == "month" and found.days == self.days else self

    @property
    def has_closed_slots(self) -> bool:
        return bool(self.week) and self.unit != "month"

    @property
    def days(self) -> float:
        """About how long a step is, with its share of the closed time; 0 if times are numbers."""
        if self.has_closed_slots:
            return 7 / len(self._open)
        month = YEAR / 12 / len(self.days_of_month)
        return self.size * {"number": 0, "clock": 1 / DAY, "wall": 1 / DAY, "day": 1, "month": month}[self.unit]

    @property
    def seasons(self) -> list[int]:
        """The steps in an open day, a week and a year, of those that span several."""
        if not self.days:
            return []
        per_day = 1 / self.days
        if self.has_closed_slots:
            per_day = _commonest(np.unique(self._open // (len(self.week) // 7), return_counts=True)[1])
        return [round(steps) for steps in (per_day, 7 / self.days, YEAR / self.days) if steps >= 2]

    def closing(self, times: pd.Index) -> "Spacing":
        """With the slots closed that these times show to be."""
        return self if self.unit in ("number", "month") else self._opening([_wall(times)])

    def is_open(self, times: pd.Index) -> np.ndarray:
        if not self.has_closed_slots:
            return np.ones(len(times), bool)
        return np.isin((_wall(times) - MONDAY) // self._length % len(self.week), self._open)

    def snap(self, times: pd.Index, like: pd.Index) -> pd.Index:
        """If `like` only jitters about even steps, `times` moved to the nearest of those. Otherwise as they are."""
        if self.unit in ("number", "month") or not isinstance(times, pd.DatetimeIndex) or times.empty:
            return times
        read, length = _elapsed if self.unit == "clock" else _wall, self._length
        if (phase := _phase(read(like), length, _slack(length))) is None:
            return times
        off = _offsets(read(times) - phase, length)
        off[np.abs(off) > _slack(length)] = 0
        return times - pd.to_timedelta(off, unit="us") if off.any() else times

    def ticks(self, times: pd.Index) -> np.ndarray:
        """Each time as a whole number of units, not counting closed slots."""
        match self.unit:
            case "number":
                return times.to_numpy(np.int64)
            case "clock":
                return _elapsed(times)
            case "month":
                return self._month_ticks(_wall(times))
        return self._closed_up(_wall(times)) // (DAY if self.unit == "day" else 1)

    def after(self, last: Any, steps: np.ndarray) -> pd.Index:
        """The times that lie `steps` steps after the time `last`."""
        if self.unit == "number":
            return pd.Index(last + steps * self.size)
        if self.unit == "clock":
            return last + pd.to_timedelta(steps * self.size, unit="us")
        wall = _wall(pd.DatetimeIndex([last]))
        if self.unit == "month":
            walls = self._month_days(self._month_ticks(wall) + steps * self.size) * DAY + wall % DAY
        else:
            walls = self._opened_out(self._closed_up(wall) + steps * self._length)
        times = pd.DatetimeIndex(walls.astype("datetime64[us]"))
        return times.tz_localize(last.tz, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")

    def __str__(self) -> str:
        if self.unit == "number":
            return str(self.size)
        if self.unit == "month" and len(self.days_of_month) > 1:
            return f"1/{len(self.days_of_month)} month"
        size, unit = self.size, "weekday" if self.has_closed_slots else str(self.unit)
        if self.unit in ("clock", "wall"):
            unit, size = next((name, size // length) for name, length in LENGTHS.items() if size % length == 0)
        hours = f" ({len(self._open):,} open steps a week)" if self.week and self.unit == "wall" else ""
        return f"{size} {unit}{'s' * (size != 1)}{hours}"

    @property
    def _length(self) -> int:
        return self.size * (DAY if self.unit == "day" else 1)

    @cached_property
    def _open(self) -> np.ndarray:
        return np.flatnonzero(np.frombuffer(self.week.encode(), "S1") == b"1")

    def _opening(self, walls: list[np.ndarray]) -> "Spacing":
        """With the slots closed that these times leave empty."""
        if DAY % self._length or self._length < SECOND:
            return self
        week = open_slots(np.unique((np.concatenate(walls) - MONDAY) // self._length), DAY // self._length)
        return replace(self, unit="day" if self.unit == "day" else "wall", week=week) if week else self

    def _closed_up(self, walls: np.ndarray) -> np.ndarray:
        """Local times on a clock that stands still in closed slots. A time in one falls in the open slot before."""
        if not self.week:
            return walls
        slots, within = np.divmod(walls - MONDAY, self._length)
        weeks, slots = np.divmod(slots, len(self.week))
        return (weeks * len(self._open) + self._open.searchsorted(slots, "right") - 1) * self._length + within

    def _opened_out(self, closed_up: np.ndarray) -> np.ndarray:
        if not self.week:
            return closed_up
        steps, within = np.divmod(closed_up, self._length)
        weeks, steps = np.divmod(steps, len(self._open))
        return MONDAY + (weeks * len(self.week) + self._open[steps]) * self._length + within

    def _month_ticks(self, walls: np.ndarray) -> np.ndarray:
        if len(self.days_of_month) == 1:
            return _months(walls)
        first = (_months(walls).min() - 1) * len(self.days_of_month)
        dates = self._month_days(np.arange(first, (_months(walls).max() + 2) * len(self.days_of_month)))
        return first + ((dates[1:] + dates[:-1]) / 2).searchsorted(walls // DAY)  # the nearest

    def _month_days(self, ticks: np.ndarray) -> np.ndarray:
        """As days since 1970."""
        months, part = np.divmod(ticks, len(self.days_of_month))
        starts, nexts = ((months + n).astype("datetime64[M]").astype("datetime64[D]") for n in (0, 1))
        days = np.minimum(starts + np.array(self.days_of_month)[part], nexts) - 1
        if self.week:
            days = np.busday_offset(days, 0, "forward" if self.days_of_month == (1,) else "backward", self.week)
        return days.astype(np.int64)


def phases(times: pd.Index, cycles: Sequence[str]) -> np.ndarray:
    """The sine and cosine of each time's place in each of the cycles "day", "week" and "year": (times, 2 * cycles)."""
    if not cycles:
        return np.empty((len(times), 0))
    lengths = np.array([{"day": 1, "week": 7, "year": YEAR}[cycle] for cycle in cycles])
    angles = 2 * np.pi * (_wall(times)[:, None] / DAY / lengths % 1)
    return np.hstack([np.sin(angles), np.cos(angles)])


def _of_dates(walls: list[np.ndarray]) -> Spacing:
    """A step of a day or more."""
    gaps = _gaps([wall // DAY for wall in walls])
    gap = _commonest(gaps[gaps > 0])
    even, dates = not (gaps % gap).any(), pd.DatetimeIndex(np.concatenate(walls).astype("datetime64[us]"))
    ends = dates.is_month_end.all()
    if gap >= 28 and not (even and dates.day.nunique() > 1 and not ends):
        size = _step(_gaps([_months(wall) for wall in walls])) or 1
        first, last = int(dates.day.min()), int(dates.day.max())
        if first == last and not ends:
            return Spacing("month", size, days_of_month=(first,))
        week = MONDAY_TO_FRIDAY if dates.day_of_week.max() < 5 and not ends else ""
        return Spacing("month", size, week, (1 if last <= 7 else 31 if week else last,))
    if even and gap > 1:
        return Spacing("day", gap)

    if (parts := round(YEAR / 12 / np.median(gaps))) in (2, 3):
        usual = pd.Series(np.where(dates.is_month_end, 31, dates.day)).value_counts()[:parts]
        if len(usual) == parts and usual.sum() > 0.6 * len(dates):
            spacing, every = Spacing("month", 1, days_of_month=tuple(sorted(usual.index))), np.concatenate(walls)
            if np.abs(spacing._month_days(spacing._month_ticks(every)) - every // DAY).max() <= MOST_SHIFT:
                return spacing
    if gap % 7 == 0 and all(_phase(wall, gap * DAY, _slack(gap * DAY)) is not None for wall in walls):
        return Spacing("day", gap)
    return Spacing("day", 1)._opening(walls)


def _slack(length: int) -> int:
    """How far a time may be from its step."""
    return MOST_SHIFT * DAY if length % (7 * DAY) == 0 else min(length // 4, MOST_JITTER)


def _phase(times: np.ndarray, length: int, slack: int) -> int | None:
    """A time on the even steps that all `times` are within `slack` of, if there are such steps."""
    if not (np.diff(times) % length).any():
        return int(times[-1])
    middle = int(times[-1] + np.quantile(_offsets(times - times[-1], length), 0.5, method="lower"))
    scatter = np.abs(_offsets(times - middle, length))
    whole = middle - int(_offsets(np.array(middle), gcd(length, MINUTE)))  # the time that a logger was set to
    if abs(whole - middle) <= scatter.max() and np.abs(_offsets(times - whole, length)).max() <= slack:
        return whole
    return middle if scatter.max() <= slack else None


def _offsets(times: np.ndarray, length: int) -> np.ndarray:
    """From the nearest multiple of `length`."""
    return (times + length // 2) % length - length // 2


def _wall(times: pd.Index) -> np.ndarray:
    return _elapsed(times.tz_localize(None) if isinstance(times, pd.DatetimeIndex) and times.tz else times)


def _elapsed(times: pd.Index) -> np.ndarray:
    return times.to_numpy("datetime64[us]").astype(np.int64)


def _months(walls: np.ndarray) -> np.ndarray:
    return walls.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)


def _gaps(series: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.diff(times) for times in series])


def _step(gaps: np.ndarray) -> int:
    """The commonest gap, or the shortest if it is common too and alone divides the others, as in sparse data."""
    usual, least = _commonest(gaps), int(gaps.min())
    common = least and (gaps == least).sum() > max(2, (gaps == usual).sum() / 4)
    return least if common and (gaps % usual).any() and not (gaps % least).any() and least * 10 > usual else usual


def _commonest(numbers: np.ndarray) -> int:
    values, counts = np.unique(numbers, return_counts=True)
    return int(values[counts.argmax()])
