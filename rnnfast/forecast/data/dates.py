"""Times written as text. Day and month are never guessed."""

import re
from contextlib import suppress

import pandas as pd

from rnnfast.forecast.errors import DataError

NUMERIC_DATE = r"^(\d{1,2})[/.-](\d{1,2})[/.-](\d{4}|\d{2})((?:,?[ T].*)?)$"
UTC_OFFSET = r"(?<=\d:\d\d)\s?(?:Z|[+-]\d\d:?\d\d)$"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? "
QUARTER = r"\d{4}[ /-]?Q[1-4]|(?:Q[1-4]|[1-4]Q)[ /-]?\d{4}"
# The shape of a date, which a plain number does not have.
DATE = (
    rf"(?i)(?:{WEEKDAY})?(?:\d{{4}}[/-]\d\d?(?:[/-]\d\d?)?|\d{{4}}\.\d\d?\.\d\d?|\d\d?[/-]\d{{4}}|{QUARTER}|\d{{4}}-?[MW]\d\d"
    rf"|\d\d?[/.-]\d\d?[/.-](?:\d{{4}}|\d\d)|(?:\d{{1,4}}(?:st|nd|rd|th|\.)?[ /-]?)?{MONTH}[ /-]?\d[\d ,/stndrh-]*"
    rf"|\d{{4}}[ -]{MONTH})(?:,?[ T]\d.*)?"
)
YYYYMM = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])"
COMPACT = {
    YYYYMM: "%Y%m",
    r"(?:19|20)\d\d[01]\d[0-3]\d": "%Y%m%d",
    rf"{YYYYMM}[0-3]\d[0-2]\d": "%Y%m%d%H",
    rf"{YYYYMM}[0-3]\d[0-2]\d[0-5]\d": "%Y%m%d%H%M",
    rf"{YYYYMM}[0-3]\d[0-2]\d[0-5]\d[0-5]\d": "%Y%m%d%H%M%S",
}
EPOCH = r"(?:[3-9]|1\d|2[01])\d{8}(?:\d{3}){0,3}(?:\.\d*)?"  # seconds to nanoseconds, from 1979 to 2039
MONTH_OR_QUARTER = r"0?[1-4][-/]\d{4}|\d{4}[-/]0?[1-4]"
LAYOUTS = ["ISO8601", "%m/%Y", "%m-%Y", "%YM%m", "%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %H:%M:%S %Z"]
SHORT_YEAR_LAYOUTS = ["%d-%b-%y", "%b-%y", "%d %b %y", "%b %y"]
TIME_WORD = r"(?i)date|time|year|month|week|day|hour|period|unix|epoch|^[dt]s$"
ADVICE = "give the format, such as --date-format %d/%m/%Y (date_format in read_series)"


def looks_like_date(text: str) -> bool:
    return bool(re.fullmatch(DATE, text.strip()))


def holds_stamps(column: pd.Series) -> bool:
    """Whether its numbers have the shape of epoch times, or of dates without punctuation."""
    sample = column.iloc[:: 1 + len(column) // 100].astype(str)
    return any(sample.str.fullmatch(pattern).all() for pattern in (*COMPACT, EPOCH))


def parse_times(text: pd.Series, date_format: str | None = None) -> pd.Index:
    """Dates, or integers if that is all there is. Messages place a value by its index label, such as "line 7"."""
    distinct = text.drop_duplicates()
    times = _parse(distinct.str.strip(), date_format)
    if times.isna().any():
        bad = distinct[times.isna()]
        unit = text.index.name or "row"
        advice = "" if date_format else f"; correct or remove that {unit}, or {ADVICE}"
        raise DataError(f"{unit} {bad.index[0]}: cannot read {bad.iloc[0]!r} as a time like the others{advice}")
    if "date" in str(text.name).lower() and times.dtype == "int64" and times.between(20_000, 60_000).all():
        raise DataError(f"{text.name!r} holds a spreadsheet's day numbers, such as {times.iloc[0]}; save them as dates")
    return pd.Index(times).take(pd.Index(distinct).get_indexer(pd.Index(text)))


def _parse(text: pd.Series, date_format: str | None) -> pd.Series:
    name = str(text.name).lower()
    if date_format and "%q" in date_format:  # read as a month, and then moved
        return _quarters(_read(text, date_format.replace("%q", "%m")))
    if date_format:
        return _read(text, date_format)
    if "week" in name and text.str.fullmatch(r"(?:19|20)\d\d-?[0-5]\d").all():
        text = text.str[:4] + "W" + text.str[-2:]
    for pattern, layout in COMPACT.items():
        if text[:1].str.fullmatch(pattern).all() and text.str.fullmatch(pattern).all():
            return _read(text, layout)
    if text.str.fullmatch(EPOCH).all() and (re.search(TIME_WORD, name) or not _counts(text)):
        return _epochs(text)
    if text.str.fullmatch(MONTH_OR_QUARTER).all():
        return _months_or_quarters(text)
    if text.str.fullmatch(r"-?\d{1,18}(?:\.0*)?").mean() > 0.5:
        whole = text.str.extract(r"^(-?\d{1,18})(?:\.0*)?$", expand=False)
        return whole if whole.isna().any() else whole.astype("int64")
    text = text.where(text.str.fullmatch(DATE), "")  # or pandas would read the number 2020.5 as May
    text = text.str.replace(f"(?i)^{WEEKDAY}", "", regex=True)
    if text.str.match(NUMERIC_DATE).mean() > 0.5:
        return _day_or_month_first(text)
    if text.str.fullmatch(QUARTER).all():
        quarters = text.str.replace("[ /-]", "", regex=True).str.replace(r"^(?:Q(.)|(.)Q)(.*)", r"\3Q\1\2", regex=True)
        return pd.Series(pd.PeriodIndex(quarters, freq="Q").to_timestamp(), text.index)
    if text.str.fullmatch(r"\d{4}-?W\d\d").all():  # an ISO week is dated by its Monday
        return _read(text.str.replace("-", "") + "1", "%GW%V%u")
    if (named := text.str.contains(f"(?i){MONTH}")).mean() <= 0.5:
        return _best(text, LAYOUTS)
    if text.str.contains(r"\d{4}").mean() > 0.5:
        return _read(text.where(named & text.str.contains(r"\d{4}"), ""), "mixed")
    times = _best(text, SHORT_YEAR_LAYOUTS)
    return times.mask(times.dt.year > _latest_year(), times - pd.DateOffset(years=100))


def _counts(text: pd.Series) -> bool:
    return bool(text.astype(float).diff().abs().median() == 1)


def _epochs(text: pd.Series) -> pd.Series:
    """In UTC, without a zone."""
    per_second = 1000 ** ((len(text.iloc[0].partition(".")[0]) - 9) // 3)
    return pd.to_datetime((text.astype(float) * (10**6 / per_second)).round().astype("int64"), unit="us")


def _months_or_quarters(text: pd.Series) -> pd.Series:
    """Such as 1-2010 to 4-2021, where no number is above 4."""
    months = _best(text, LAYOUTS)
    if months.dt.year.nunique() < 2 or not months.dt.month.isin([2, 3]).any():
        return months
    if re.search("quart|qtr|trim", str(text.name).lower()):
        return _quarters(months)
    layout = re.sub(r"\d+", lambda digits: "%Y" if len(digits[0]) == 4 else "%q", text.iloc[0])
    raise DataError(
        f"times such as {text.iloc[0]!r} could be quarters or months; give --date-format {layout} for quarters, or "
        f"{layout.replace('%q', '%m')} (date_format in read_series)"
    )


def _quarters(months: pd.Series) -> pd.Series:
    """The first days of the quarters that were read as months."""
    parts = {"year": months.dt.year, "month": 3 * months.dt.month - 2, "day": 1}
    return pd.to_datetime(pd.DataFrame(parts), errors="coerce")


def _latest_year() -> int:
    """A two-digit year is the latest one that is not years ahead."""
    return pd.Timestamp.now().year + 5


def _best(text: pd.Series, layouts: list[str]) -> pd.Series:
    sample = text.iloc[:: 1 + len(text) // 100]
    return _read(text, max(layouts, key=lambda layout: _read(sample, layout).count()))


def _day_or_month_first(text: pd.Series) -> pd.Series:
    first, second, year, clock = (part for _, part in text.str.extract(NUMERIC_DATE).items())
    latest = _latest_year()
    year = year.map(lambda y: y if len(y) == 4 else str(latest - (latest - int(y)) % 100), na_action="ignore")

    def read(month: pd.Series, day: pd.Series) -> pd.Series:
        iso = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + clock.str.lstrip(",")
        return _read(iso.where(pd.to_numeric(month) <= 12, ""), "mixed")

    month_first, day_first = readings = read(first, second), read(second, first)
    if month_first.count() == day_first.count() == len(text) and (differ := month_first != day_first).any():
        # Two years of months or quarters settle it: read the other way, they are a few days of each January.
        for times in readings:
            months = (12 * times.dt.year + times.dt.month).sort_values()
            if months.diff().nunique() == 1 and months.diff().max() in (1, 3) and months.max() - months.min() >= 23:
                return times
        raise DataError(f"dates such as {text[differ].iloc[0]!r} could be day first or month first; {ADVICE}")
    return max(readings, key=pd.Series.count)


def _variety(times: pd.Series) -> tuple[int, int]:
    """How many times of day there are, and how many weekdays if some never come."""
    spans_week = times.max() - times.min() >= pd.Timedelta(days=7)
    return times.dt.round("min").dt.time.nunique(), times.dt.day_of_week.nunique() if spans_week else 7


def _read(text: pd.Series, layout: str) -> pd.Series:
    """NaT where a value does not fit. Offsets that change give UTC, or local times if those are the more regular."""
    if text.str.extract(f"({UTC_OFFSET})", expand=False).nunique() > 1:
        utc = pd.to_datetime(text, format=layout, errors="coerce", utc=True)
        with suppress(ValueError):
            local = pd.to_datetime(text.str.replace(UTC_OFFSET, "", regex=True), format=layout)
            if local.dt.time.nunique() == 1 or _variety(local) < _variety(utc):
                return local
        return utc
    try:
        return pd.to_datetime(text, format=layout, errors="coerce")
    except ValueError as error:
        raise DataError(f"cannot read the times: {error}") from error
