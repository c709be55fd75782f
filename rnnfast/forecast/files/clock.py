"""Which columns of a table give each row's time."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from rnnfast.forecast.data.dates import DATE, TIME_WORD, holds_stamps, parse_times
from rnnfast.forecast.errors import DataError, listing
from rnnfast.forecast.files.numbers import looks_like_number

TIME_NAMES = {"ds", "date", "datetime", "time", "timestamp", "year", "month", "period", "step", "index"}
PARTS = {
    "year": ("year", "yr"),
    "quarter": ("quarter", "qtr"),
    "month": ("month", "mnth", "mo"),
    "week": ("week", "wk"),
    "day": ("day", "dy", "doy", "day of year", "day_of_year", "dayofyear", "yday"),
    "hour": ("hour", "hr", "time"),
    "minute": ("minute",),
}
WITHIN_YEAR = ("month", "quarter", "week", "day")
TIME_OF_DAY = r"(?i)^(\d\d?)(?:[:.](\d\d)(?:[:.](\d\d(?:\.\d+)?))?)?\s?(?:([ap])\.?m\.?)?$"
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


def time_columns(fields: pd.DataFrame, taken: Sequence[str], date_format: str | None) -> list[str]:
    """Dates and perhaps their hours; else a year and its parts; else a column named like a time, or that counts."""
    free = {str(name): column.dropna() for name, column in fields.items() if name not in taken and column.count()}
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
    if fields.shape[1] == 1:
        return []
    if "year" in parts and (within := next((part for part in WITHIN_YEAR if part in parts), None)):
        finer = {"month": ("day", "hour", "minute"), "day": ("hour", "minute")}.get(within, ())
        return [parts[part] for part in ("year", within, *finer) if part in parts]
    if named := [name for name in free if name.lower() in TIME_NAMES]:
        return named[:1]
    if stamped := [name for name in free if re.search(TIME_WORD, name) and holds_stamps(free[name])]:
        return stamped[:1]
    if (first := fields.columns[0]) not in free:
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


def read_times(fields: pd.DataFrame, date_format: str | None) -> pd.Index:
    """One column of times; or dates, hours and minutes; or a year, its parts, an hour and a minute."""
    first, *rest = (column for _, column in fields.items())
    if not rest or not _mostly(first.dropna().astype(str), r"\d{4}(?:\.0)?"):
        times = pd.Index(first) if is_datetime64_any_dtype(first) else parse_times(_text(first), date_format)
    else:
        times, rest = _dates_in_years(_digits(_text(first)), rest)
    if len(rest) > 2 or (rest and not isinstance(times, pd.DatetimeIndex)):
        raise DataError(
            f"cannot make times of {listing(fields)}; give a date and an hour, or a year, month, day and hour"
        )
    if rest:
        seconds = _seconds(_text(rest[0])) + sum(60 * _digits(_text(minutes)) for minutes in rest[1:])
        times = pd.DatetimeIndex(times).normalize() + pd.to_timedelta(seconds.to_numpy(), unit="s")
    if times.hasnans:
        row = fields[times.isna()].iloc[0]
        raise DataError(f"{fields.index.name} {row.name}: cannot read {listing(row.fillna(''))} as a time")
    return times


def restates(column: pd.Series, times: pd.Index) -> bool:
    """Whether a column of numbers is these times again, as an epoch or without punctuation."""
    if not isinstance(times, pd.DatetimeIndex) or column.hasnans or not holds_stamps(column):
        return False
    ends = [0, len(times) // 2, -1]
    again = pd.DatetimeIndex(parse_times(_text(column.iloc[ends])))
    return bool(np.abs((again - times[ends].tz_localize(None)).days).max() <= 31)


def month_numbers(text: pd.Series) -> pd.Series:
    """From names or digits; NaN for anything else."""
    text = text.str.lower()
    return pd.to_numeric(text.str[:3].map(dict(zip(MONTHS, range(1, 13), strict=True))).fillna(_digits(text)))


def _dates_in_years(year: pd.Series, parts: list[pd.Series]) -> tuple[pd.Index, list[pd.Series]]:
    """From a month and perhaps its day, or a quarter, ISO week or day of the year. Also the parts that are left."""
    part, *rest = parts
    name, number = str(part.name).lower(), month_numbers(_text(part)).to_numpy()
    if name in PARTS["week"] + PARTS["day"]:
        text = year.map("{:.0f} ".format) + pd.Series(number, year.index).map("{:.0f}".format)
        text, layout = (text + " 1", "%G %V %u") if name in PARTS["week"] else (text, "%Y %j")
        return pd.Index(pd.to_datetime(text, format=layout, errors="coerce")), rest
    if name in PARTS["quarter"] or _mostly(part, "[qQ][1-4]"):
        number = 3 * number - 2
    day = _digits(_text(rest.pop(0))).to_numpy() if rest else 1
    dates = pd.DataFrame({"year": year.to_numpy(), "month": number, "day": day})
    return pd.Index(pd.to_datetime(dates, errors="coerce")), rest


def _seconds(text: pd.Series) -> pd.Series:
    """Since midnight, from 18, 18:30, 18.30.00 or 6:30 pm."""
    hour, minute, second, half = (part for _, part in text.str.extract(TIME_OF_DAY).items())
    hours = pd.to_numeric(hour)
    hours = hours.where(half.isna(), hours % 12 + 12 * (half.str.lower() == "p")).where(hours <= 24)
    return 3600 * hours + 60 * pd.to_numeric(minute).fillna(0) + pd.to_numeric(second).fillna(0)


def _text(column: pd.Series) -> pd.Series:
    return column.astype(str).where(column.notna(), "")


def _digits(text: pd.Series) -> pd.Series:
    return pd.to_numeric(text.str.extract(r"^[qmw]?(\d{1,4})(?:\.0)?$", expand=False))


def _mostly(column: pd.Series, pattern: str) -> bool:
    return column.dtype.kind == "O" and column.iloc[:50].str.fullmatch(pattern).mean() > 0.5
