"""Numbers written as text, with currency signs, grouped thousands and either decimal mark."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from rnnfast.forecast.data.dates import DATE
from rnnfast.forecast.errors import DataError

MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?", ":", "\u2013", "\u2014", "\u2026"}
MISSING |= {sign * count for sign in ".-*" for count in range(1, 8)}
SAMPLE = 1000  # the fields, spread over a column, that decide whether it holds numbers
SUFFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "bn": 1e9}
SUFFIX = "|".join(SUFFIXES)
PLAIN = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
UNIT = r"[A-Z]{0,2}\$|[€£¥₹₩₽₺%]|USD|EUR|GBP|JPY|CHF|CAD|AUD|INR|CNY|kr\.?|zł"
GAP = "[ '\u2019\u00a0\u2009\u202f]"  # may group thousands, whatever the decimal mark is
OTHER = {".": ",", ",": "."}


def _pattern(decimal: str) -> str:
    group = f"(?:[{OTHER[decimal]}]|{GAP})"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"  # the last is 12,34,567
    return rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"


PATTERNS = {decimal: _pattern(decimal) for decimal in OTHER}


class Bare(NamedTuple):
    digits: pd.Series  # without units or suffixes, and with a leading hyphen for every way of writing a negative
    factors: np.ndarray  # what the suffixes stood for


def present(column: pd.Series, markers: Collection[str]) -> pd.Series:
    """Which fields are not empty, and hold none of the lower-case `markers`."""
    return column.notna() if is_numeric_dtype(column) else column.notna() & ~column.str.lower().isin(markers)


def looks_like_number(text: pd.Series) -> pd.Series:
    """Generous, so that "1,2,3" among numbers raises an error and does not make its column text."""
    usual = rf"[^\w:]*(?:{UNIT})?[^\w:]*\d[^a-zA-Z:/]*(?:[eE][+-]?\d+)?\s?(?:{UNIT})?\)?"
    return text.str.fullmatch(rf"{usual}|[^\w:]*\d[\d.,]*(?:{SUFFIX})")


def holds_numbers(column: pd.Series, markers: Collection[str]) -> bool:
    there = column[present(column, markers)] if column.dtype.kind in "Obiuf" else column[:0]
    if there.empty or is_numeric_dtype(there):
        return not there.empty
    sample = there.iloc[:: 1 + len(there) // SAMPLE]
    if sample.str.fullmatch(PLAIN).mean() > 0.5:  # the usual case, and much the quicker pattern
        return True
    if sample.str.fullmatch(rf"\d+(?:{SUFFIX})").mean() > 0.5 and sample.nunique() <= min(20, len(sample) / 2):
        return False  # a few names, such as the terms 1M, 3M and 6M
    return (looks_like_number(sample) & ~sample.str.fullmatch(DATE)).mean() > 0.5


def parse_numbers(
    columns: Mapping[str, pd.Series],
    markers: Collection[str],
    decimal: str | None,
    separator: str | None,
    notes: list[str],
) -> dict[str, np.ndarray]:
    """Finite float64, or NaN where a field is missing. Adds to `notes` what it did not read as it stands.

    Unless `decimal` gives the mark, a column's own values show it, or else those of the other columns of a text file.
    """
    there = {name: present(column, markers).to_numpy() for name, column in columns.items()}
    fields = {name: column if there[name].all() else column[there[name]] for name, column in columns.items()}
    bare = {name: _undressed(text) for name, text in fields.items() if not is_numeric_dtype(text)}
    shown = {name: _mark_shown(own.digits) for name, own in bare.items()}
    in_file = set(shown.values()) - {None} if separator else set()
    numeric_markers = pd.to_numeric(pd.Series(list(markers)).str.replace(",", "."), errors="coerce").dropna()

    parsed = {}
    for name, given in fields.items():
        values = given
        if name in bare:
            digits, factors = bare[name]
            mark = decimal or shown[name] or _unshown_mark(digits, given, in_file, separator, notes)
            values = _floats(digits, mark)
            if (changed := factors != 1).any():
                values *= factors
                notes.append(f"Read {_place(given[changed])} as {values[changed].iloc[0]:,.15g}, and others like it")
        values = values.astype("float64")
        if (bad := ~np.isfinite(values.to_numpy())).any():
            raise DataError(
                f"{_place(given[bad])} is not a finite number; correct it, name it with --missing, "
                "or choose other series with --columns"
            )
        parsed[name] = np.full(len(there[name]), np.nan)
        parsed[name][there[name]] = values.mask(values.isin(numeric_markers)) if len(numeric_markers) else values
    return parsed


def suspected_marker(values: pd.Series) -> float | None:
    """A repeated extreme such as -999 that stands well apart from every other value."""
    for extreme, rest in (values.min(), values[values > values.min()]), (values.max(), values[values < values.max()]):
        usual = extreme <= -99 and extreme % 100 in (0, 1) or extreme in (999, 9999, 99999)  # noqa: RUF021
        if usual and len(values) - len(rest) > 2 and (rest - extreme).abs().min() > abs(extreme) / 2:
            return float(extreme)
    return None


def _undressed(text: pd.Series) -> Bare:
    if text.str.fullmatch(r"[-+\d.,eE]*\d").all():
        return Bare(text, np.ones(1))
    priced = text[text.str.contains(UNIT)]
    units = priced.str.replace(rf"^.*?({UNIT}).*$", r"\1", regex=True)
    if len(units) and (other := units != units.iloc[0]).any():
        raise DataError(f"{_place(priced[other])} is in another unit than {priced.iloc[0]!r}")
    text = text.str.replace(f"{GAP}*(?:{UNIT}){GAP}*|^'", "", regex=True).str.replace("\u2212", "-")
    text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True).str.replace(r"^(.*\d)-$", r"-\1", regex=True)
    factors = np.where(text.str.match(r"< ?[\d.,]"), 0.5, 1)  # below what could be measured: half of that is usual
    for suffix, factor in SUFFIXES.items():
        factors[text.str.endswith(suffix)] *= factor
    return Bare(text.str.replace(rf"^(?:< ?)?(.*\d)(?:{SUFFIX})?$", r"\1", regex=True), factors)


def _mark_shown(text: pd.Series) -> str | None:
    """The decimal mark that reads more of the values, if one does."""
    point, comma = (text.str.fullmatch(pattern).sum() for pattern in PATTERNS.values())
    return None if point == comma else "." if point > comma else ","


def _unshown_mark(
    text: pd.Series, fields: pd.Series, in_file: Collection[str | None], separator: str | None, notes: list[str]
) -> str:
    """For a column that either mark reads: the one that the other columns show, or that goes with the separator."""
    known = len(in_file) == 1
    mark = str(next(iter(in_file))) if known else "," if separator == ";" else "."
    hundreds = text[text.str.fullmatch(r"-?\d{3}")]
    grouped = text.str.contains(OTHER[mark], regex=False) & text.str.fullmatch(PATTERNS[mark])
    if grouped.any() and not (known or len(hundreds) or (mark == "." and fields.str.contains("[$£]").any())):
        raise _ambiguous(fields[grouped], mark)

    # 987, 996, 1.004 has crossed a thousand. A 999 among decimals is more likely a mark for a missing value.
    sizes, marked = hundreds[hundreds.str.lstrip("-") != "999"].astype(int).abs(), text.str.contains(mark, regex=False)
    if len(sizes) and not grouped.any() and sizes.median() > 10 * _floats(text[marked], mark).abs().min():
        if known or sizes.nunique() < 3:
            raise _ambiguous(fields[marked], OTHER[mark])
        notes.append(f"Read the mark on {_place(fields[marked])} as grouping thousands; --decimal '{mark}' if not")
        return OTHER[mark]
    return mark


def _ambiguous(fields: pd.Series, likelier: str) -> DataError:
    return DataError(
        f"{_place(fields)} could have decimals or thousands; give the decimal mark, as in --decimal '{likelier}' "
        "(decimal in read_series)"
    )


def _floats(text: pd.Series, mark: str) -> pd.Series:
    """NaN where a value does not fit."""
    if mark == "," or not text.str.fullmatch(PLAIN).all():
        text = text.where(text.str.fullmatch(PATTERNS[mark]))
        text = text.str.replace(f"[{OTHER[mark]}]|{GAP}", "", regex=True).str.replace(mark, ".")
    return text.astype("float64")


def _place(fields: pd.Series) -> str:
    return f"{fields.index.name} {fields.index[0]}: {str(fields.iloc[0])!r} in column {fields.name!r}"
