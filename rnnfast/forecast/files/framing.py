"""Where a table lies among the titles, notes and totals of a file, and what its columns are named."""

from collections.abc import Collection
from typing import Any, NamedTuple

import pandas as pd

from rnnfast.forecast.data.dates import DATE
from rnnfast.forecast.errors import DataError, listing
from rnnfast.forecast.files.across import time_headings
from rnnfast.forecast.files.numbers import looks_like_number

SAMPLE = 200  # the rows that decide where the table begins
TOTAL = r"(?i)(?:grand )?(?:totals?|sum|average|mean)\b.*"


class Kinds(NamedTuple):
    """Which fields are of each kind."""

    dates: pd.DataFrame
    numbers: pd.DataFrame
    words: pd.DataFrame


def framed(grid: pd.DataFrame, markers: Collection[str], notes: list[str]) -> pd.DataFrame:
    """The rows from the column names to the last row of data, under those names. Adds to `notes` what it leaves out."""
    counts = grid.count(axis=1)
    if grid.shape[1] > 1 and (comments := (counts == 1) & grid.iloc[:, 0].str.match(r"#(?:\W|$)")).any():
        grid, counts = grid[~comments], counts[~comments]
    filled = grid.index[counts > 0]
    head = grid.loc[filled[:SAMPLE]]
    dates, numbers, words = _kinds(head, markers)
    if (line := _times_across(head, words)) is not None:  # years and dates are names there, not data
        dates.loc[:line], numbers.loc[:line], words.loc[line] = False, False, head.loc[line].notna()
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
            notes.append(_left_out(grid, titles, "above the table"))
        grid = _first_table(grid, head.loc[header].iloc[-1], first, markers, notes)
        filled = filled[filled.isin(grid.index)]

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
            notes.append(_left_out(grid, remarks, "below the table"))
    beyond = grid.loc[first:last, (names != "")[::-1].cumsum()[::-1] == 0].dropna(how="all")
    if len(above) and len(beyond) and looks_like_number(beyond.iloc[0].dropna()).any():  # such as 1,200 without quotes
        raise DataError(f"{grid.index.name} {beyond.index[0]} has more values than there are column names")
    columns = [" ".join(name.split()) or f"column {place + 1}" for place, name in names.to_dict().items()]
    table = grid.loc[first:last].set_axis(columns, axis=1)
    return table.loc[:, (names != "").to_numpy() | table.notna().any().to_numpy()]


def _times_across(head: pd.DataFrame, words: pd.DataFrame) -> int | None:
    """The first line that is about as wide as the table, if it holds a run of times beside some names."""
    line = head.index[head.count(axis=1) >= 0.8 * head.count(axis=1).max()][0]
    row = head.loc[line].dropna()
    times = time_headings(row)
    if times is None or not words.loc[line, row.index.difference(times.index)].all():
        return None
    return int(line) if times.name == "date" or len(times) < head.shape[1] else None


def _first_table(
    grid: pd.DataFrame, header: pd.Series, first: int, markers: Collection[str], notes: list[str]
) -> pd.DataFrame:
    """Without repeats of the header, and up to where an empty line is followed by other names and more data."""
    if len(named := header.dropna()[~looks_like_number(header.dropna())]):
        like = grid[(grid.index >= first) & (grid[named.index[0]] == named.iloc[0])]
        grid = grid.drop(like.index[(like[named.index] == named).all(axis=1)]) if len(like) else grid
    counts = grid.loc[first:].count(axis=1)
    blocks = (counts == 0).cumsum()[counts > 1]
    starts = blocks.index[(blocks.diff() > 0) & (blocks == blocks.shift(-1))][:SAMPLE]
    if len(starts):
        names, values = (_kinds(grid.reindex(starts + down), markers) for down in (0, 1))
        new = (names.words.sum(axis=1) == counts[starts]).to_numpy() & values.numbers.any(axis=1).to_numpy()
        if new.any():
            notes.append(_left_out(grid, [starts[new][0], grid.index[-1]], "where another table begins"))
            return grid.loc[: starts[new][0] - 1]
    return grid


def _kinds(rows: pd.DataFrame, markers: Collection[str]) -> Kinds:
    text = pd.Series(rows.to_numpy(object).ravel(), dtype=str)
    there = text.notna() & ~text.str.lower().isin(markers)
    dates = there & text.str.fullmatch(DATE)
    numbers = there & ~dates & looks_like_number(text)
    kinds = dates, numbers, there & ~dates & ~numbers
    return Kinds(*(pd.DataFrame(kind.to_numpy(bool).reshape(rows.shape), rows.index, rows.columns) for kind in kinds))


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
    return f"Skipped {span}, {where}: {listing(grid.loc[lines[:1]].iloc[0].dropna().str[:60], 3)}"
