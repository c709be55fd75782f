"""Runs a list of passes in one native call."""

import ctypes
import functools
import inspect
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..codegen import compiler, host
from ..codegen.host import CORES, LINE_BYTES
from ..codegen.scalar import WORD
from ..runtime import loop, records
from ..runtime.records import Operand, View
from ..runtime.threads import Pool
from .partition import Partition
from .program import Draft, Program, Words

KEPT_SCRATCH_BYTES = 64 << 20
BARRIER_BYTES = max(CORES, 16) * 2 * LINE_BYTES
# Words of a launch.
SCRATCH, TAPE, TENSORS = (*map(records.Launch._fields.index, ("scratch", "tape")), len(records.Launch._fields))

# Takes the tape's address, then the launch's other words.
Launcher = Callable[..., None]


class Pass(NamedTuple):
    """One run of a program. See `records.Pass`."""

    program: Program
    partition: Partition
    tables: Sequence[Sequence[Operand]] = ((),)  # one per direction
    steps: int = 0
    patience: int = 0
    scratch: int = 0
    tape: int = 0

    @property
    def groups(self) -> int:
        return len(self.tables) * self.partition.groups


class _Scratch(NamedTuple):
    size: int
    address: int
    barriers: int  # which a launch leaves ready for the next
    memory: object


class _Kept(threading.local):
    scratch = _Scratch(-1, 0, 0, None)


_kept = _Kept()


def start() -> None:
    """Builds the code that every launch needs, and so raises on a machine where no kernel can run."""
    host.check()
    compiler.function(loop.work)
    _driver()


def usable(threads: int) -> int:
    """More threads than cores would only wait for each other, and would have no barriers."""
    return min(threads, CORES)


def launcher(passes: Sequence[Pass], pool: Pool, words: str) -> Launcher:
    """`words` is the `struct` format of what a call passes after the tape."""
    work, tables = compiler.function(loop.work), [Words(row for table in p.tables for row in table) for p in passes]
    encoded = [
        records.Pass(
            *(work, p.program.words.address, p.groups * p.partition.team, p.partition.threaded, p.steps, p.patience),
            *(p.scratch, p.tape, table.address, len(p.tables[0]) * len(Operand._fields) * WORD),
        )
        for p, table in zip(passes, tables, strict=True)
    ]
    listed = Words([*encoded, [0] * len(records.Pass._fields)], (passes, tables))
    size = max(p.scratch + p.groups * p.program.group_bytes for p in passes)
    pool.used |= any(p.partition.threaded for p in passes)
    drive, pack = _driver(), struct.Struct(f"{TENSORS}q{words}").pack

    def launch(*given: float) -> None:
        scratch = _kept.scratch
        if scratch.size < size:
            del scratch
            scratch = _more_scratch(size)
        drive(pack(0, listed.address, pool.address, scratch.address, scratch.barriers, *given))

    return launch


@functools.cache
def _driver() -> Callable[[bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(compiler.function(loop.drive))


def _more_scratch(size: int) -> _Scratch:
    """Each Python thread keeps a moderate amount, because fresh pages are slow to touch."""
    if size <= KEPT_SCRATCH_BYTES:
        _kept.scratch = _Kept.scratch  # or the old and the new would both count toward the peak
    memory = np.empty(LINE_BYTES + BARRIER_BYTES + size, np.uint8)
    memory[: LINE_BYTES + BARRIER_BYTES] = 0
    barriers = memory.ctypes.data + -memory.ctypes.data % LINE_BYTES
    scratch = _Scratch(size, barriers + BARRIER_BYTES, barriers, memory)
    if size <= KEPT_SCRATCH_BYTES:
        _kept.scratch = scratch
    return scratch


@functools.cache
def alone(kernel: compiler.Kernel, dtype: str, groups: int, pool: Pool) -> Launcher:
    """A launcher of one stage on `groups` threads. After a null tape, it takes two words for each of its `Rows`."""
    formats = {int: "q", float: "d"}
    words = [formats.get(p.annotation, "qq") for p in list(inspect.signature(kernel).parameters.values())[1:]]
    draft = Draft(dtype, division := Partition(groups, 1, groups, 1, False, groups > 1))
    slots = [TENSORS + len("".join(words[:index])) for index in range(len(words))]
    draft.setup.run(kernel, *(View(records.GIVEN, 0, slot=slot) for slot in slots))
    return launcher([Pass(draft.encode(groups), division)], pool, "".join(words) + f"{WORD}x")
