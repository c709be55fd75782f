"""A file as series: which columns are times, names, values and covariates."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rnnfast.forecast.data.frames import clock_went_back
from rnnfast.forecast.errors import DataError, check_choice, listing
from rnnfast.forecast.files.across import turn
from rnnfast.forecast.files.clock import count_step, read_times, restates, time_columns
from rnnfast.forecast.files.numbers import MISSING, holds_numbers, parse_numbers, present, suspected_marker
from rnnfast.forecast.files.periods import Periods
from rnnfast.forecast.files.tables import read_table

Names = str | Sequence[str]


def read_series(
    path: str | PathLike[str],
    columns: Names | None = None,
    *,
    time: Names = (),
    id: str | None = None,
    covariates: Names = (),
    missing: str | float | Sequence[str | float] = (),
    date_format: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    resample: str | int | None = None,
    how: str | None = None,
    absent: str | None = None,
) -> pd.DataFrame:
    """Reads a CSV, Excel or Parquet file into a DataFrame that `Forecaster.fit` accepts, oldest row first.

    The result is long (`unique_id, ds, y`) if a column names each row's series, and otherwise wide. Its
    `attrs["notes"]` say how the file was understood, and `attrs["skipped"]` lists the columns left out unasked.

    Args:
        columns: The columns to forecast; by default, all that hold numbers. In a long file, also the series to keep.
            An empty list reads only the covariates, for `future` in `predict`.
        time: The column of times, or several: a date and an hour, or a year, month, day and hour.
        id: The column that names each row's series.
        covariates: Columns to keep beside the series. They may be text.
        missing: More values that mean "missing", such as -999.
        date_format: A `strptime` format, for dates that could be read in two ways.
        decimal: "." or ",", for numbers that could be read in two ways.
        sheet: A workbook's sheet; by default, the fullest.
        encoding: Of a text file; by default UTF-8, UTF-16 or Windows-1252, whichever fits.
        resample: Combines the rows of each period, such as "15min", "1h", "1d", "1w" or "1month".
        how: "sum", "mean" or "last", for `resample`.
        absent: What a step without a row is: "zero" or "missing".
    """
    check_choice("decimal", decimal, (None, ".", ","))
    periods = Periods.asked(resample, how, absent)
    markers = MISSING | {str(marker).strip().lower() for marker in np.atleast_1d(np.array(missing, object))}
    fields, separator, notes = read_table(Path(path), markers, sheet, encoding)
    wanted, time, covariates = _names(columns or ()), _names(time), _names(covariates)
    id = id or {name.lower(): name for name in fields.columns}.get("unique_id")
    _check_known("column", [*time, *covariates, *filter(None, [id])], list(fields.columns))

    if not time and (turned := turn(fields, markers, id, covariates, wanted, notes)):
        fields, time, id = turned
    time = time or time_columns(fields, [*wanted, *covariates, id or ""], date_format)
    if time or id:
        fields = fields.dropna(how="all")  # otherwise an empty line is a missing step
    times = read_times(fields[time], date_format) if time else pd.RangeIndex(len(fields))
    others = [name for name in fields.columns if name not in (*time, *covariates, id)]
    numeric = [name for name in (*others, *covariates) if holds_numbers(fields[name], markers)]
    if id is None and times.has_duplicates:
        id = _id_column(fields[[name for name in others if name not in numeric]], times)
        others = [name for name in others if name != id]

    names, ids = [name for name in wanted if name in others], pd.Series("", fields.index)
    if id is None:
        _check_known("series", wanted, others)
    else:
        ids = _series_names(fields[id], notes)
        times = times if time else pd.Index(ids.groupby(ids).cumcount())
        if kept := [name for name in wanted if name not in others]:
            _check_known("series", kept, list(ids.unique()))
            fields, times, ids = fields[ids.isin(kept)], times[ids.isin(kept)], ids[ids.isin(kept)]
    if not names and (columns is None or wanted):
        values = [name for name in others if name in numeric and not restates(fields[name], times)]
        names = _series_columns(fields, values, others, id is not None)

    skipped = [] if set(wanted) & set(names) else [name for name in others if name not in names]
    roles = {"time": time, "series names": [id] if id else [], "values": names, "covariates": covariates}
    used = "; ".join(f"{role} in {listing(found)}" for role, found in roles.items() if found)
    notes.append(f"Columns: {used}{'' if time else '; no times, so rows count from the top'}")
    notes += [f"Skipped columns: {listing(skipped)}"] * bool(skipped)

    read = [*names, *(name for name in covariates if name in numeric)]
    parsed: dict[str, Any] = parse_numbers({name: fields[name] for name in read}, markers, decimal, separator, notes)
    if suspects := {marker for name in read if (marker := suspected_marker(pd.Series(parsed[name]).dropna()))}:
        marks = " ".join(f"{marker:g}" for marker in sorted(suspects))
        notes.insert(0, f"Warning: {marks} looks like a mark for missing values. If it is, pass --missing {marks}")
    for name in set(covariates) - set(numeric):
        parsed[name] = fields[name].where(present(fields[name], markers)).array
    rows = pd.MultiIndex.from_arrays([ids, times], names=[None, None])
    frame = pd.DataFrame({name: parsed[name] for name in (*names, *covariates)}, rows)
    frame = periods.apply(frame, fields[names].isna().set_axis(rows), notes)

    if id is None:
        frame = frame.droplevel(0).rename_axis(time[0] if time else None).sort_index(kind="stable")
    else:
        frame = _long(frame, names, notes)
    frame.attrs = {"notes": notes, "skipped": skipped, "time": time, "id": id}
    return frame


def _names(given: Names) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def _id_column(text: pd.DataFrame, times: pd.Index) -> str | None:
    """The first column of text that tells apart the rows of each time.

    Where few times repeat, chance could do that, so one of its names must also have nearly every time.
    """
    distinct = times.nunique()
    if clock_went_back(times[times.duplicated()], times):
        return None
    for name, column in text.items():
        if column.isna().any() or len(counts := column.value_counts()) > len(column) / 2:
            continue
        clashes = pd.MultiIndex.from_arrays([times, column]).duplicated().mean()
        if clashes < 0.01 if distinct <= 0.75 * len(times) else not clashes and counts.max() >= 0.8 * distinct:
            return str(name)
    return None


def _series_names(column: pd.Series, notes: list[str]) -> pd.Series:
    if column.hasnans:
        raise DataError(f"{column.index.name} {column.isna().idxmax()}: {column.name} is empty")
    names = column.astype(str).str.normalize("NFC")  # an accent can be stored in two ways that look the same
    distinct = names.drop_duplicates()
    if (alike := distinct.str.normalize("NFKC").str.casefold().str.rstrip(".").duplicated(keep=False)).any():
        notes.append(f"Warning: {listing(distinct[alike], 4)} are spelt almost alike, but count as separate series")
    return names


def _series_columns(fields: pd.DataFrame, numeric: list[str], others: list[str], long: bool) -> list[str]:
    if long and (named := [name for name in numeric if name.lower() == "y"]):
        return named[:1]
    if not numeric:
        raise DataError("found no column of numbers" + (f" among {listing(others)}" if others else ""))
    numbers_rows = len(numeric) > 1 and numeric[0] == fields.columns[0] and count_step(fields[numeric[0]].dropna()) == 1
    return numeric[numbers_rows:]


def _long(frame: pd.DataFrame, names: list[str], notes: list[str]) -> pd.DataFrame:
    """Sorted by series, in order of appearance, and by time. Several columns of values are a series each per name."""
    ids, times = frame.index.get_level_values(0), frame.index.get_level_values(1)
    order = np.lexsort((times.argsort().argsort(), ids.factorize()[0]))
    frame, ids, times = frame.iloc[order].reset_index(drop=True), ids[order], times[order]
    covariates = frame.drop(columns=names)
    if clash := {"unique_id", "ds", "y"} & set(covariates.columns):
        raise DataError(f"a covariate of a long table cannot be named {listing(clash)}")
    parts = [{"unique_id": ids + f" {name}" * (len(names) > 1), "ds": times, "y": frame[name]} for name in names]
    tables = (pd.DataFrame(part).join(covariates) for part in parts or [{"unique_id": ids, "ds": times}])
    table = pd.concat(tables, ignore_index=True)
    if names and (empty := table.groupby("unique_id")["y"].transform("count") == 0).any():
        notes.append(f"Skipped series that have no values: {listing(table['unique_id'][empty].unique())}")
        return table[~empty].reset_index(drop=True)
    return table


def _check_known(what: str, wanted: Sequence[str], names: Sequence[str]) -> None:
    if unknown := [name for name in wanted if name not in names]:
        raise DataError(f"no {what} named {listing(unknown)}; the file has {listing(names)}")
