"""A CSV, Excel or Parquet file as one table of named columns, without the titles, notes and totals around it."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from bs4.dammit import UnicodeDammit
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from rnnfast.forecast.errors import DataError, listing
from rnnfast.forecast.files.framing import SAMPLE, framed
from rnnfast.forecast.limits import check_size

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
SEPARATORS = "\t;|,"  # the comma comes last, since decimal commas can split every row of another file evenly too
QUOTED = rf'(?<![^{SEPARATORS}\n ])(?:"[^"]*")+'
TOO_LARGE = "keep fewer columns, or the latest rows"


class Table(NamedTuple):
    fields: pd.DataFrame  # stripped text, NaN where empty, indexed by line. Parquet's numbers and dates stay such
    separator: str | None
    notes: list[str]


def read_table(path: Path, markers: Collection[str], sheet: str | None, encoding: str | None) -> Table:
    """`markers` are the lower-case texts that stand for a missing value."""
    check_size("bytes in a file", path.stat().st_size, TOO_LARGE)
    suffix = path.suffix.lower()
    if sheet is not None and suffix not in WORKBOOKS:
        raise DataError(f"{path.name} is not a workbook, so it has no sheet {sheet!r}")
    if suffix in PARQUET:
        table = Table(_parquet(path), None, [])
    else:
        grid, separator, notes = _workbook(path, sheet) if suffix in WORKBOOKS else _text(path, encoding)
        grid = grid.loc[:, grid.notna().any()]
        table = Table(grid if grid.empty else framed(grid, markers, notes), separator, notes)
    if table.fields.columns.has_duplicates:
        raise DataError(f"two columns are named {listing(table.fields.columns[table.fields.columns.duplicated()][:1])}")
    if not table.fields.notna().any(axis=None):
        raise DataError(f"{path.name} has no rows of data")
    return table


def _decoded(path: Path, encoding: str | None) -> tuple[bytes, str]:
    """The file in UTF-8, and the encoding that it has."""
    data = path.read_bytes()
    encoding = encoding or UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).original_encoding or "utf-8"
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
        if "\0" in text[:SAMPLE]:
            raise UnicodeError("it has null characters")
    except (UnicodeError, LookupError) as error:
        raise DataError(f"{path.name} is not text in {encoding} ({error}); name the right --encoding") from error
    return text.encode(), encoding


def _text(path: Path, encoding: str | None) -> Table:
    data, encoding = _decoded(path, encoding)
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8")
    try:
        sample = list(islice(lines, SAMPLE))
        separator, width = _separator(sample)
        rows = max(data.count(b"\n"), data.count(b"\r"))
        check_size("fields in a file", rows * width, TOO_LARGE)
        check_size("series", width - 1, TOO_LARGE)
        lines.seek(0)
        # In pieces, since each field is a Python object until its piece is done.
        pieces = pd.read_csv(
            lines,
            sep=separator,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            chunksize=2**22 // width,
        )
        grid = _numbered(pd.concat(map(_stripped, pieces)), "line")
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise DataError(f"{path.name} is not a table: {str(error).rpartition('C error: ')[2].strip()}") from error
    # R writes a quoted number before each row, and no name above those.
    if len(grid) > 1 and sample[1].startswith('"1"') and list(grid.iloc[0].isna()) == [False] * (width - 1) + [True]:
        grid.iloc[0] = grid.iloc[0].shift(int(grid.iloc[1:, -1].notna().any()))
    return Table(grid, separator, [f"Encoding: {encoding.upper()}"])


def _separator(lines: list[str]) -> tuple[str, int]:
    """The mark that cuts most lines into one number of fields, and the most fields that it gives."""
    unquoted = re.sub(QUOTED, "", "".join(lines)).split("\n")
    widths = {mark: [line.count(mark) + 1 for line in unquoted] for mark in SEPARATORS}
    agreeing = {mark: max(Counter(n for n in found if n > 1).values(), default=0) for mark, found in widths.items()}
    mark = max(SEPARATORS, key=agreeing.__getitem__)
    rest = pd.Series(lines[1:], dtype=str).str.strip()
    if not agreeing[mark]:
        mark = ","
    elif mark == "," and widths[mark][0] == 1 and rest.str.fullmatch(r"(?:-?[\d.]+(?:,\d+)?)?").all():
        mark = ";"  # one column, with decimal commas
    return mark, max(widths[mark])


def _workbook(path: Path, sheet: str | None) -> Table:
    """The named sheet, or else the fullest."""
    from python_calamine import CalamineError

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_size("bytes in a file", sum(part.file_size for part in archive.infolist()), TOO_LARGE)
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    except (CalamineError, zipfile.BadZipFile) as error:
        raise DataError(f"{path.name} is not a readable workbook: {error}") from error
    if sheet is not None and sheet not in sheets:
        raise DataError(f"no sheet named {sheet!r}; the file has {listing(sheets)}")
    name = sheet or max(sheets, key=lambda name: sheets[name].size)
    notes = [f"Read the sheet {name!r}, of {listing(sheets)}; --sheet chooses another"] * (
        len(sheets) > 1 and not sheet
    )
    return Table(_numbered(_stripped(sheets[name]), "row"), None, notes)


def _parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
        check_size("fields in a file", metadata.num_rows * metadata.num_columns, TOO_LARGE)
        frame = pd.read_parquet(path)
    except pyarrow.ArrowException as error:
        raise DataError(f"{path.name} is not a readable Parquet file: {error}") from error
    frame.columns = pd.Index([" ".join(map(str, n)).strip() if isinstance(n, tuple) else str(n) for n in frame.columns])
    counts_rows = frame.index.names == [None] and is_numeric_dtype(frame.index)
    frame = frame.reset_index(drop=counts_rows, allow_duplicates=True)
    for place, dtype in enumerate(frame.dtypes):
        if not is_numeric_dtype(dtype) and not is_datetime64_any_dtype(dtype):
            frame.isetitem(place, _stripped(frame.iloc[:, [place]]).iloc[:, 0].array)
    return _numbered(frame, "row")


def _stripped(fields: pd.DataFrame) -> pd.DataFrame:
    text = {name: column.astype(str).str.strip() for name, column in fields.items()}
    return pd.DataFrame({name: column.mask(column == "") for name, column in text.items()})


def _numbered(fields: pd.DataFrame, unit: str) -> pd.DataFrame:
    return fields.set_axis(pd.RangeIndex(1, len(fields) + 1, name=unit))
