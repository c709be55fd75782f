"""A file as series: which columns are times, names, values and covariates."""

from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from rnnfast.forecast.data.dates import DATE
from rnnfast.forecast.errors import DataError, check_choice, listing
from rnnfast.forecast.files.clock import count_step, read_times, time_columns
from rnnfast.forecast.files.numbers import MISSING, PLAIN, looks_like_number, parse_numbers, present, suspected_marker
from rnnfast.forecast.files.tables import read_table

Names = str | Sequence[str]
SAMPLE = 1000  # the cells, spread over a column, that decide whether it holds numbers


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
    """
    check_choice("decimal", decimal, (None, ".", ","))
    markers = MISSING | {str(marker).strip().lower() for marker in np.atleast_1d(np.array(missing, object))}
    cells, separator, notes = read_table(Path(path), markers, sheet)
    wanted, time, covariates = _names(columns or ()), _names(time), _names(covariates)
    lowered = {name.lower(): name for name in cells.columns}
    id = id or lowered.get("unique_id")
    _check_known("column", [*time, *covariates, *filter(None, [id])], list(cells.columns))

    time = time or time_columns(cells, [*wanted, *covariates, id or ""], date_format)
    if time or id:
        cells = cells.dropna(how="all")  # otherwise an empty line is a missing step
    times = read_times(cells[time], date_format) if time else pd.RangeIndex(len(cells))
    others = [name for name in cells.columns if name not in (*time, *covariates, id)]
    numeric = [name for name in (*others, *covariates) if _holds_numbers(cells[name], markers)]
    if id is None and times.has_duplicates:
        id = _id_column(cells[[name for name in others if name not in numeric]], times)
        others = [name for name in others if name != id]

    names = [name for name in wanted if name in others]
    if id is None:
        _check_known("series", wanted, others)
    else:
        if (unnamed := cells[id].isna()).any():
            raise DataError(f"{cells.index.name} {unnamed.idxmax()}: {id} is empty")
        ids = cells[id].astype(str)
        times = times if time else pd.Index(ids.groupby(ids).cumcount())
        if kept := [name for name in wanted if name not in others]:
            _check_known("series", kept, list(ids.unique()))
            cells, times, ids = cells[ids.isin(kept)], times[ids.isin(kept)], ids[ids.isin(kept)]
    if not names and (columns is None or wanted):
        names = _series_columns(cells, [name for name in others if name in numeric], others, id is not None)

    read = [*names, *(name for name in covariates if name in numeric)]
    parsed = parse_numbers({name: cells[name] for name in read}, markers, decimal, separator)
    if suspects := {marker for name in read if (marker := suspected_marker(parsed[name]))}:
        marks = " ".join(f"{marker:g}" for marker in sorted(suspects))
        notes.append(f"Warning: {marks} looks like a mark for missing values. If it is, pass --missing {marks}")
    parsed |= {name: present(cells[name], markers) for name in covariates if name not in numeric}
    frame = pd.DataFrame({name: parsed[name] for name in (*names, *covariates)}, cells.index).set_axis(times)
    frame = frame.rename_axis(time[0] if time else None) if id is None else _long(frame, ids, names)

    skipped = [] if set(wanted) & set(names) else [name for name in others if name not in names]
    roles = {"time": time, "series names": [id] if id else [], "values": names, "covariates": covariates}
    used = "; ".join(f"{role} in {listing(found)}" for role, found in roles.items() if found)
    notes.append(f"Columns: {used}{'' if time else '; no times, so rows count from the top'}")
    notes += [f"Skipped columns: {listing(skipped)}"] * bool(skipped)
    frame = frame.sort_index(kind="stable")
    frame.attrs = {"notes": notes, "skipped": skipped, "time": time, "id": id}
    return frame


def _names(given: Names) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def _holds_numbers(column: pd.Series, markers: Collection[str]) -> bool:
    there = present(column, markers) if column.dtype.kind in "Obiuf" else column[:0]
    if there.empty or is_numeric_dtype(there):
        return not there.empty
    sample = there.iloc[:: 1 + len(there) // SAMPLE]
    plain = sample.str.fullmatch(PLAIN).mean() > 0.5  # the usual case, and much the quicker pattern
    return plain or (looks_like_number(sample) & ~sample.str.fullmatch(DATE)).mean() > 0.5


def _id_column(text: pd.DataFrame, times: pd.Index) -> str | None:
    """The first column of text that tells apart the rows of each time, when most times repeat."""
    for name, column in text.items() if times.nunique() <= 0.75 * len(times) else ():
        pairs = pd.MultiIndex.from_arrays([times, column])
        if column.notna().all() and column.nunique() <= len(column) / 2 and pairs.duplicated().mean() < 0.01:
            return str(name)
    return None


def _series_columns(cells: pd.DataFrame, numeric: list[str], others: list[str], long: bool) -> list[str]:
    if long and (named := [name for name in numeric if name.lower() == "y"]):
        return named[:1]
    if not numeric:
        raise DataError("found no column of numbers" + (f" among {listing(others)}" if others else ""))
    numbers_rows = len(numeric) > 1 and numeric[0] == cells.columns[0] and count_step(cells[numeric[0]].dropna()) == 1
    return numeric[numbers_rows:]


def _long(frame: pd.DataFrame, ids: pd.Series, names: list[str]) -> pd.DataFrame:
    """Sorted by series, in order of appearance, and by time. Several columns of values are a series each per name."""
    order = np.lexsort((frame.index.argsort().argsort(), ids.factorize()[0]))
    frame, ids = frame.iloc[order], ids.iloc[order].reset_index(drop=True)
    times, frame = frame.index, frame.reset_index(drop=True)
    covariates = frame.drop(columns=names)
    if clash := {"unique_id", "ds", "y"} & set(covariates.columns):
        raise DataError(f"a covariate of a long table cannot be named {listing(clash)}")
    parts = [{"unique_id": ids + f" {name}" * (len(names) > 1), "ds": times, "y": frame[name]} for name in names]
    tables = (pd.DataFrame(part).join(covariates) for part in parts or [{"unique_id": ids, "ds": times}])
    return pd.concat(tables, ignore_index=True)


def _check_known(what: str, wanted: Sequence[str], names: Sequence[str]) -> None:
    if unknown := [name for name in wanted if name not in names]:
        raise DataError(f"no {what} named {listing(unknown)}; the file has {listing(names)}")
