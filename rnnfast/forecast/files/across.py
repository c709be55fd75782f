"""Tables with time across the columns, turned so that each value has a row."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype

from rnnfast.forecast.data.dates import DATE, MONTH, holds_stamps
from rnnfast.forecast.errors import DataError, listing
from rnnfast.forecast.files.clock import TIME_NAMES, count_step, month_numbers
from rnnfast.forecast.files.numbers import holds_numbers

YEAR = r"(?:18|19|20|21)\d\d"
STEP_WORD = r"(?:wk|week|day|month|period|step|year)[ _.-]?"
# What a heading may be. The group is its time.
HEADINGS = {
    "date": f"({DATE.removeprefix('(?i)')})",
    "year": rf"(?:fy|yr?|x|year)?[ _]?({YEAR})(?:\.0| \[yr\d{{4}}\])?",
    "month": f"({MONTH})",
    "quarter": r"(?:q|qtr|quarter) ?([1-4])",
    "hour": r"(\d\d?:\d\d(?::\d\d)?)",
    "step": r"(?:[a-z]+[ _.-]?)?(\d+)",
}
# A row's own time that a heading completes, as in a grid of years by months.
GRIDS = {"month": ["year"], "quarter": ["year"], "year": ["month", "quarter"], "hour": ["date"]}
FEWEST, FEWEST_UNNAMED = 3, 12  # headings; the second where nothing says that V1, V2, ... count time


class Turned(NamedTuple):
    fields: pd.DataFrame  # still indexed by line
    time: list[str]
    id: str | None


def time_headings(names: pd.Series) -> pd.Series | None:
    """The times among a row of names, if it has a run of them. The result is named for their kind."""
    for kind, pattern in HEADINGS.items():
        times = names.str.extract(f"(?i)^{pattern}$", expand=False).dropna()
        if len(times) < FEWEST or not times.is_unique or (kind == "quarter" and len(names) > 2 * len(times) + 1):
            continue
        if kind not in ("year", "step") or count_step(times) == 1 or (kind == "year" and count_step(times)):
            return times.rename(kind)
    return None


def turn(
    fields: pd.DataFrame,
    markers: Collection[str],
    id: str | None,
    covariates: Sequence[str],
    wanted: Sequence[str],
    notes: list[str],
) -> Turned | None:
    """None if time runs down the rows, or if `wanted` names a heading as a series."""
    names = fields.columns.to_series()
    if not holds_numbers(fields.iloc[:, 0], markers):
        names = names.iloc[1:]  # which may be called V1, above V2, V3, ...
    times = time_headings(names.drop([id, *covariates], errors="ignore"))
    if times is None or times.index.isin(wanted).any():
        return None
    fields, kind = fields.dropna(how="all"), str(times.name)
    rest = [name for name in fields.columns if name not in times.index and name not in covariates]
    timed = {name: found for name in rest if name != id and (found := _time_in(fields[name]))}
    own = [name for name in timed if timed[name] in GRIDS.get(kind, ())][:1]
    text = [name for name in rest if fields[name].count() and not holds_numbers(fields[name], markers)]
    if not own:
        if kind == "hour" or (timed and (kind != "date" or fields.columns[0] in timed)):
            return None
        unnamed = kind == "step" and not re.match(f"(?i){STEP_WORD}", times.index[0])
        if (unnamed or kind == "quarter") and not id and not (text and len(times) >= FEWEST_UNNAMED):
            return None
    if kind == "month" and own and np.ptp(np.sign(np.diff(month_numbers(times)))):
        raise DataError(
            f"the months run from {times.iloc[0]} to {times.iloc[-1]}, so the year of each is unclear; head the "
            f"columns with dates, or forecast each column over the years with --time {own[0]!r}"
        )
    if kind == "month" and not own:
        times = pd.Series(np.arange(1, len(times) + 1).astype(str), times.index, dtype=str)

    labels = [id] if id else _labels(fields, [name for name in rest if name not in own], text, own)
    kept = fields[[*own, *covariates]].copy()
    if labels:
        id = " ".join(labels)
        kept[id] = fields[labels[0]].astype(str).str.cat(fields[labels[1:]].astype(str), " ", "").str.strip()
    elif not own and len(fields) > 1:
        kept[id := str(fields.index.name)] = fields.index.astype(str)
    turned = kept.iloc[np.tile(np.arange(len(kept)), len(times))].copy()
    turned[kind] = times.repeat(len(kept)).array
    turned["value"] = pd.concat([fields[name] for name in times.index]).array
    unused = [name for name in rest if name not in (*own, *labels)]
    notes.append(f"Time runs across the columns, from {times.index[0]!r} to {times.index[-1]!r}")
    notes += [f"Skipped columns: {listing(unused)}"] * bool(unused)
    return Turned(turned, [kind, *own] if kind == "year" else [*own, kind], id)


def _time_in(column: pd.Series) -> str | None:
    """The kind of time that a column holds, if it holds one."""
    name, column = str(column.name).lower(), column.dropna()
    if column.empty:
        return None
    if is_datetime64_any_dtype(column):
        return "date"
    sample = column.iloc[:50].astype(str)
    for kind, pattern in {**HEADINGS, "year": rf"{YEAR}(?:\.0)?", "step": rf"{STEP_WORD}\d+"}.items():
        # Numbers such as 2001, 2002 may as well be items, unless their column says otherwise.
        unsure = kind == "year" and not re.search(r"year|yr|^column \d+$|date|time", name)
        if sample.str.fullmatch(f"(?i){pattern}").mean() > 0.5 and not unsure:
            return kind
    named = name in TIME_NAMES - {"index"} or (re.search("date|time", name) and holds_stamps(column))
    return name if named and name in ("month", "year") else "step" if named else None


def _labels(fields: pd.DataFrame, rest: list[str], text: list[str], own: list[str]) -> list[str]:
    """The columns that tell apart the rows of one time: the first, or one of text, or all that come first."""
    if own and not fields.duplicated(own).any():
        return []
    leading = [name for name in fields.columns[: len(rest) + len(own)] if name in rest]
    named = [name for name in rest[:1] if name != "column 1"]
    for labels in [*([name] for name in (*named, *text)), [name for name in text if name in rest], leading]:
        if labels and fields[labels].notna().any(axis=1).all() and not fields.duplicated([*own, *labels]).any():
            return labels
    return []
