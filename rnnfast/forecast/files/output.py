"""Writing results: to a file, which a crash leaves whole, or to a stream."""

import os
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import BinaryIO, TextIO

import pandas as pd

from rnnfast_kernels.atomic import replacing


def writing(path: str | PathLike[str]) -> AbstractContextManager[BinaryIO]:
    """A file is replaced atomically. A pipe, a device or an open descriptor must stay what it is."""
    link, descriptors = Path(path), Path("/dev/fd").resolve()
    while link.exists():
        if link.parent.resolve() == descriptors:  # such as /dev/stdout: go on where the shell's `>>` left it
            return os.fdopen(os.dup(int(link.name)), "wb")
        if not link.is_symlink():
            return replacing(path) if link.is_file() else link.open("wb")
        link = link.parent / link.readlink()
    return replacing(path)


def write_table(table: pd.DataFrame, out: str | PathLike[str] | TextIO) -> None:
    """Writes a forecast as CSV. A name that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.assign(unique_id=table["unique_id"].astype(str).str.replace(r"^(\s*[=+@-])", r"'\1", regex=True))
    if isinstance(out, str | PathLike):
        with writing(out) as file:
            table.to_csv(file, index=False, lineterminator="\n")
    else:
        table.to_csv(out, index=False, lineterminator="\n")
