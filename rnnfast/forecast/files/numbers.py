"""Numbers written as text, with currency signs, grouped thousands and either decimal mark."""

from collections.abc import Collection, Hashable, Mapping

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from rnnfast.forecast.errors import DataError

MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", ".", "..", "-", "--", "\u2013", "\u2014", "?"}
PLAIN = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
UNIT = r"[A-Z]{0,2}\$|[€£¥₹₩₽₺%]|USD|EUR|GBP|JPY|CHF|CAD|AUD|INR|CNY|kr\.?|zł"
GAP = "[ '\u2019\u00a0\u2009\u202f]"  # may group thousands, whatever the decimal mark is
OTHER = {".": ",", ",": "."}


def _pattern(decimal: str) -> str:
    group = f"(?:[{OTHER[decimal]}]|{GAP})"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"  # the last is 12,34,567
    return rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"


PATTERNS = {decimal: _pattern(decimal) for decimal in OTHER}


def present(column: pd.Series, markers: Collection[str]) -> pd.Series:
    """Without empty cells, and without those that hold one of the lower-case `markers`."""
    column = column.dropna()
    return column if is_numeric_dtype(column) else column[~column.str.lower().isin(markers)]


def looks_like_number(text: pd.Series) -> pd.Series:
    """Generous, so that "1,2,3" among numbers raises an error and does not make its column text."""
    return text.str.fullmatch(rf"[^\w:]*(?:{UNIT})?[^\w:]*\d[^a-zA-Z:/]*(?:[eE][+-]?\d+)?\s?(?:{UNIT})?\)?")


def parse_numbers(
    columns: Mapping[Hashable, pd.Series], markers: Collection[str], decimal: str | None, separator: str | None
) -> dict[Hashable, pd.Series]:
    """Finite float64 for the cells that are not missing.

    Unless `decimal` gives the mark, a column's own values show it, or else those of the other columns of a text file.
    """
    cells = {name: present(column, markers) for name, column in columns.items()}
    bare = {name: _undressed(text) for name, text in cells.items() if not is_numeric_dtype(text)}
    shown = {name: _mark_shown(text) for name, text in bare.items()}
    in_file = set(shown.values()) - {None} if separator else set()
    numeric_markers = pd.to_numeric(pd.Series(list(markers)).str.replace(",", "."), errors="coerce").dropna()

    parsed = {}
    for name, values in cells.items():
        if name in bare:
            mark = decimal or shown[name] or (next(iter(in_file)) if len(in_file) == 1 else None)
            values = _floats(bare[name], mark or _usual_mark(bare[name], values, separator))
        values = values.astype("float64")
        if (bad := ~np.isfinite(values.to_numpy())).any():
            raise DataError(
                f"{_place(cells[name][bad])} is not a finite number; correct it, name it with --missing, "
                "or choose other series with --columns"
            )
        parsed[name] = values[~values.isin(numeric_markers)] if len(numeric_markers) else values
    return parsed


def suspected_marker(values: pd.Series) -> float | None:
    """A repeated extreme such as -999 that stands well apart from every other value."""
    for extreme, rest in (values.min(), values[values > values.min()]), (values.max(), values[values < values.max()]):
        usual = extreme <= -99 and extreme % 100 in (0, 1) or extreme in (999, 9999, 99999)  # noqa: RUF021
        if usual and len(values) - len(rest) > 2 and (rest - extreme).abs().min() > abs(extreme) / 2:
            return float(extreme)
    return None


def _undressed(text: pd.Series) -> pd.Series:
    """Without units, and with a leading hyphen for every way of writing a negative."""
    if text.str.fullmatch(r"[-+\d.,eE]*\d").all():
        return text
    units = text.str.replace(rf"^.*?({UNIT}).*$", r"\1", regex=True)[text.str.contains(UNIT)]
    if len(other := units[units != units.iloc[0]] if len(units) else units):
        raise DataError(f"{_place(text[other.index])} is in another unit than {text[units.index[0]]!r}")
    text = text.str.replace(f"{GAP}*(?:{UNIT}){GAP}*|^'", "", regex=True).str.replace("\u2212", "-")
    return text.str.replace(r"^\((.*)\)$", r"-\1", regex=True).str.replace(r"^(.*\d)-$", r"-\1", regex=True)


def _mark_shown(text: pd.Series) -> str | None:
    """The decimal mark that reads more of the values, if one does."""
    point, comma = (text.str.fullmatch(pattern).sum() for pattern in PATTERNS.values())
    return None if point == comma else "." if point > comma else ","


def _usual_mark(text: pd.Series, cells: pd.Series, separator: str | None) -> str:
    """The mark that goes with the separator. Reading 1,234 as thousands also takes a dollar sign, or a 987 nearby."""
    mark = "," if separator == ";" else "."
    grouped = text.str.contains(OTHER[mark], regex=False) & text.str.fullmatch(PATTERNS[mark])
    if grouped.any() and not (
        text.str.fullmatch(r"-?\d{3}").any() or (mark == "." and cells.str.contains("[$£]").any())
    ):
        raise DataError(
            f"{_place(cells[grouped])} could have decimals or thousands; give the decimal mark, as in "
            f"--decimal '{mark}' (decimal in read_series)"
        )
    return mark


def _floats(text: pd.Series, mark: str) -> pd.Series:
    """NaN where a value does not fit."""
    if mark == "," or not text.str.fullmatch(PLAIN).all():
        text = text.where(text.str.fullmatch(PATTERNS[mark]))
        text = text.str.replace(f"[{OTHER[mark]}]|{GAP}", "", regex=True).str.replace(mark, ".")
    return text.astype("float64")


def _place(cells: pd.Series) -> str:
    return f"{cells.index.name} {cells.index[0]}: {str(cells.iloc[0])!r} in column {cells.name!r}"
