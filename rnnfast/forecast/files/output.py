"""Writing files, so that a crash leaves the earlier file whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import BinaryIO, TextIO

import pandas as pd


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[BinaryIO]:
    """A new file beside `path`, which takes its place once it is complete and on the disk."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device must stay what it is
        with Path(path).open("wb") as file:
            yield file
        return
    target = Path(path).resolve()
    draft = target.with_name(f".rnnfast-{secrets.token_hex(6)}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_table(table: pd.DataFrame, out: str | PathLike[str] | TextIO) -> None:
    """Writes a forecast as CSV. A name that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.assign(unique_id=table["unique_id"].astype(str).str.replace(r"^(\s*[=+@-])", r"'\1", regex=True))
    if isinstance(out, str | PathLike):
        with replacing(out) as file:
            table.to_csv(file, index=False, lineterminator="\n")
    else:
        table.to_csv(out, index=False, lineterminator="\n")
