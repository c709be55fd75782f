"""Which columns of a table give each row's time."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from rnnfast.forecast.data.dates import DATE, parse_times
from rnnfast.forecast.errors import DataError, listing
from rnnfast.forecast.files.numbers import looks_like_number

TIME_NAMES = {"ds", "date", "datetime", "time", "timestamp", "year", "month", "period", "step", "index"}
PARTS = {
    "year": ("year", "yr"),
    "quarter": ("quarter", "qtr"),
    "month": ("month", "mnth", "mo"),
    "day": ("day", "dy"),
    "hour": ("hour", "hr", "time"),
    "minute": ("minute",),
}
TIME_OF_DAY = r"(?i)^(\d\d?)(?:[:.](\d\d)(?:[:.](\d\d(?:\.\d+)?))?)?\s?(?:([ap])\.?m\.?)?$"
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


def time_columns(cells: pd.DataFrame, taken: Sequence[str], date_format: str | None) -> list[str]:
    """Dates and perhaps their hours; else a year and its parts; else a column named like a time, or that counts."""
    free = {str(name): column.dropna() for name, column in cells.items() if name not in taken and column.count()}
    lowered = {name.lower(): name for name in free}
    if "ds" in lowered:
        return [lowered["ds"]]
    parts = {part: lowered[name] for part, names in PARTS.items() for name in names if name in lowered}
    for name, column in free.items():
        if is_datetime64_any_dtype(column) or _mostly(column, DATE):
            clocks = [other for other in free if _mostly(free[other], r"\d\d?:\d\d.{0,10}")]
            hours = [other for other in (parts.get("hour"), *clocks) if other and other != name]
            if hours and column.duplicated().any() and _mostly(free[hours[0]].astype(str), TIME_OF_DAY):
                return [name, hours[0], *([parts["minute"]] if "minute" in parts else [])]
            return [name]
    if cells.shape[1] == 1:
        return []
    if "year" in parts and ("month" in parts or "quarter" in parts):
        return [name for part, name in parts.items() if part != "quarter" or "month" not in parts]
    if named := [name for name in free if name.lower() in TIME_NAMES]:
        return named[:1]
    if (first := cells.columns[0]) not in free:
        return []
    # Text here may be times in a spelling we don't know. Skipping it would lose the order of the rows.
    if date_format or not (is_numeric_dtype(free[first]) or looks_like_number(free[first]).mean() > 0.5):
        return [first]
    return [first] if count_step(free[first]) else []


def count_step(column: pd.Series) -> int:
    """The usual step of whole numbers that only rise or only fall, mostly by that step; else 0."""
    if len(column) < 2 or not column.astype(str).str.fullmatch(r"-?\d{1,18}").all():
        return 0
    steps = np.diff(column.astype("int64"))
    ordered = (steps > 0).all() or (steps < 0).all()
    return abs(int(np.median(steps))) if ordered and (steps == np.median(steps)).mean() > 0.5 else 0


def read_times(cells: pd.DataFrame, date_format: str | None) -> pd.Index:
    """One column of times; or dates, hours and minutes; or a year, month or quarter, day, hour and minute."""
    first, *rest = (column for _, column in cells.items())
    if not rest or not _mostly(first.dropna().astype(str), r"\d{4}"):
        times = pd.Index(first) if is_datetime64_any_dtype(first) else parse_times(_text(first), date_format)
    else:
        month, *rest = rest
        text = _text(month).str.lower()
        number = pd.to_numeric(text.str[:3].map(dict(zip(MONTHS, range(1, 13), strict=True))).fillna(_digits(text)))
        if str(month.name).lower() in PARTS["quarter"]:
            number = 3 * number - 2
        day = _digits(_text(rest.pop(0))) if rest else 1
        fields = pd.DataFrame({"year": _digits(_text(first)), "month": number, "day": day})
        times = pd.Index(pd.to_datetime(fields, errors="coerce"))
    if len(rest) > 2 or (rest and not isinstance(times, pd.DatetimeIndex)):
        raise DataError(
            f"cannot make times of {listing(cells)}; give a date and an hour, or a year, month, day and hour"
        )
    if rest:
        seconds = _seconds(_text(rest[0])) + sum(60 * _digits(_text(minutes)) for minutes in rest[1:])
        times = pd.DatetimeIndex(times).normalize() + pd.to_timedelta(seconds.to_numpy(), unit="s")
    if times.hasnans:
        line = cells.index[times.isna()][0]
        raise DataError(f"{cells.index.name} {line}: cannot read {listing(cells.loc[line].fillna(''))} as a time")
    return times


def _seconds(text: pd.Series) -> pd.Series:
    """Since midnight, from 18, 18:30, 18.30.00 or 6:30 pm."""
    hour, minute, second, half = (part for _, part in text.str.extract(TIME_OF_DAY).items())
    hours = pd.to_numeric(hour)
    hours = hours.where(half.isna(), hours % 12 + 12 * (half.str.lower() == "p")).where(hours <= 24)
    return 3600 * hours + 60 * pd.to_numeric(minute).fillna(0) + pd.to_numeric(second).fillna(0)


def _text(column: pd.Series) -> pd.Series:
    return column.astype(str).where(column.notna(), "")


def _digits(text: pd.Series) -> pd.Series:
    return pd.to_numeric(text.str.extract(r"^[qm]?(\d{1,4})(?:\.0)?$", expand=False))


def _mostly(column: pd.Series, pattern: str) -> bool:
    return column.dtype.kind == "O" and column.iloc[:50].str.fullmatch(pattern).mean() > 0.5
