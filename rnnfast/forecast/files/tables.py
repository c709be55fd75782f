"""A CSV, Excel or Parquet file as one table of named columns, without the titles, notes and totals around it."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from rnnfast.forecast.data.dates import DATE
from rnnfast.forecast.errors import DataError, listing
from rnnfast.forecast.files.numbers import looks_like_number
from rnnfast.forecast.limits import check_size

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
SEPARATORS = "\t;|,"  # the comma comes last, since decimal commas can split every row of another file evenly too
QUOTED = rf'(?<![^{SEPARATORS}\n ])(?:"[^"]*")+'
SAMPLE = 200  # the rows that decide the separator, and where the table begins
TOTAL = r"(?i)(?:grand )?(?:totals?|sum|average|mean)\b.*"
TOO_LARGE = "keep fewer columns, or the latest rows"


class Table(NamedTuple):
    cells: pd.DataFrame  # stripped text, NaN where empty, indexed by line. Parquet's numbers and dates keep their types
    separator: str | None
    notes: list[str]


def read_table(path: Path, markers: Collection[str], sheet: str | None) -> Table:
    """`markers` are the lower-case texts that stand for a missing value."""
    check_size("bytes in a file", path.stat().st_size, TOO_LARGE)
    suffix = path.suffix.lower()
    if sheet is not None and suffix not in WORKBOOKS:
        raise DataError(f"{path.name} is not a workbook, so it has no sheet {sheet!r}")
    if suffix in PARQUET:
        table = Table(_parquet(path), None, [])
    else:
        grid, separator, notes = _workbook(path, sheet) if suffix in WORKBOOKS else _text(path)
        grid = grid.loc[:, grid.notna().any()]
        table = Table(grid if grid.empty else _framed(grid, markers, notes), separator, notes)
    if table.cells.columns.has_duplicates:
        raise DataError(f"two columns are named {listing(table.cells.columns[table.cells.columns.duplicated()][:1])}")
    if not table.cells.notna().any(axis=None):
        raise DataError(f"{path.name} has no rows of data")
    return table


def _text(path: Path) -> Table:
    data = path.read_bytes()
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")
    try:
        separator, width = _separator(list(islice(lines, SAMPLE)))
        rows = max(data.count(b"\n"), data.count(b"\r"))
        check_size("cells in a file", rows * width, TOO_LARGE)
        check_size("series", width - 1, TOO_LARGE)
        lines.seek(0)
        # In pieces, since each cell is a Python object until its piece is done.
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
        return Table(_numbered(pd.concat(map(_stripped, pieces)), "line"), separator, [])
    except UnicodeDecodeError as error:
        raise DataError(f"{path.name} is not UTF-8 text; save it as CSV UTF-8") from error
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise DataError(f"{path.name} is not a table: {str(error).rpartition('C error: ')[2].strip()}") from error


def _separator(lines: list[str]) -> tuple[str, int]:
    """The mark that cuts most lines into one number of cells, and the most cells that it gives."""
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
        check_size("cells in a file", metadata.num_rows * metadata.num_columns, TOO_LARGE)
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


def _stripped(cells: pd.DataFrame) -> pd.DataFrame:
    text = {name: column.astype(str).str.strip() for name, column in cells.items()}
    return pd.DataFrame({name: column.mask(column == "") for name, column in text.items()})


def _numbered(cells: pd.DataFrame, unit: str) -> pd.DataFrame:
    return cells.set_axis(pd.RangeIndex(1, len(cells) + 1, name=unit))


def _framed(grid: pd.DataFrame, markers: Collection[str], notes: list[str]) -> pd.DataFrame:
    """The rows from the column names to the last row of data, under those names. Adds to `notes` what it leaves out."""
    filled = grid.index[grid.notna().any(axis=1)]
    head = grid.loc[filled[:SAMPLE]]
    dates, numbers, words = _kinds(head, markers)
    lower = slice(len(head) // 2, None)  # past any title
    dated = (dates.sum() > numbers.sum()) & (2 * dates.sum() > words.sum())
    valued = dated | (numbers[lower].sum() > words[lower].sum())
    timed = dates[dated.idxmax()] if dated.any() else True
    is_data = timed & numbers.any(axis=1) & ~words.loc[:, valued].any(axis=1)
    if not dated.any() and list(head.iloc[0].dropna()) == list(map(str, range(head.iloc[0].count()))):
        is_data.iloc[0] = False  # pandas names an array's columns 0, 1, ...

    above = head.index[: is_data.argmax() if is_data.any() else 1]
    above = above[~dates.loc[above, dated].any(axis=1)]
    names: Any = pd.Series("", grid.columns)
    first = filled[0]
    if len(above):
        header = _header(head.loc[above], words.loc[above], valued if valued.any() else ~valued)
        names = head.loc[header].fillna("").agg(" ".join).str.strip()
        # Rows of units, or of an index's name, follow the names and hold no value.
        later = (dates | numbers).any(axis=1) & (head.index > header[-1])
        first = head.index[later][0] if later.any() else header[-1] + 1
        if titles := list(filled[filled < header[0]]):
            notes.append(_left_out(grid, titles, "above"))

    last, tail = filled[-1], grid.loc[filled[filled >= first][-SAMPLE:]]
    if grid.shape[1] > 1 and len(tail):
        dates, numbers, words = _kinds(tail, markers)
        undated = ~dates.loc[:, dated].any(axis=1)
        # Without dates, "Total" in a column of names may be a series like the others.
        total = undated & tail.iloc[:, 0].str.fullmatch(TOTAL) & (dated.any() or valued.iloc[0])
        remark = undated & words.any(axis=1) & ~numbers.any(axis=1)
        if not (total | remark).all():
            last = tail.index[~(total | remark)][-1]
        if remarks := list(filled[filled > last]):
            notes.append(_left_out(grid, remarks, "below"))
    beyond = grid.loc[first:last, (names != "")[::-1].cumsum()[::-1] == 0].dropna(how="all")
    if len(above) and len(beyond) and looks_like_number(beyond.iloc[0].dropna()).any():  # such as 1,200 without quotes
        raise DataError(f"{grid.index.name} {beyond.index[0]} has more values than there are column names")
    columns = [" ".join(name.split()) or f"column {place + 1}" for place, name in names.to_dict().items()]
    return grid.loc[first:last].set_axis(columns, axis=1)


def _kinds(rows: pd.DataFrame, markers: Collection[str]) -> tuple[pd.DataFrame, ...]:
    """Which cells are dates, numbers and words."""
    text = pd.Series(rows.to_numpy(object).ravel(), dtype=str)
    there = text.notna() & ~text.str.lower().isin(markers)
    dates = there & text.str.fullmatch(DATE)
    numbers = there & ~dates & looks_like_number(text)
    kinds = dates, numbers, there & ~dates & ~numbers
    return tuple(pd.DataFrame(kind.to_numpy(bool).reshape(rows.shape), rows.index, rows.columns) for kind in kinds)


def _header(rows: pd.DataFrame, words: pd.DataFrame, valued: pd.Series) -> list[int]:
    """The lines with the column names, among the rows above the data. There are several if each is a level."""
    named, width = rows.loc[:, valued].count(axis=1), rows.count(axis=1)
    # An index column may have no name, so the row that is one short can still be the right one.
    full = rows.index[named >= max(named.max() - 1, min(named.max(), 2))]
    wordy = full[words.loc[full, valued].sum(axis=1) == named[full]]
    lines = [int((wordy if len(wordy) else full)[-1])]
    while (line := lines[0] - 1) in wordy and width[line] >= max(3, width[lines[0]]):
        lines.insert(0, line)
    return lines


def _left_out(grid: pd.DataFrame, lines: list[int], where: str) -> str:
    unit = str(grid.index.name)
    span = f"{unit} {lines[0]}" if len(lines) == 1 else f"{unit}s {lines[0]} to {lines[-1]}"
    return f"Skipped {span}, {where} the table: {listing(grid.loc[lines[:1]].iloc[0].dropna().str[:60], 3)}"
