"""Runs a problem's programs on raw addresses."""

import functools
import struct
import threading
from collections.abc import Sequence

import numpy as np

from ...problem import Problem
from ..codegen import compiler
from ..codegen.host import CORES, LINE_BYTES, VECTOR_BYTES
from ..runtime import loop
from ..runtime.operands import STRIDE_WORDS, launch_format
from ..runtime.threads import Pool
from .partition import Partition, partition, patience
from .program import Program
from .schedule import Backward, Forward, Wanted

Strides = Sequence[int] | None

KEPT_SCRATCH_BYTES = 64 << 20
_STRIDES = struct.Struct(f"{STRIDE_WORDS}q")
BARRIER_BYTES = max(CORES, 16) * 2 * LINE_BYTES
_kept = threading.local()


class Launcher:
    """What a problem keeps from call to call. `operands` gives the order of the addresses."""

    def __init__(self, problem: Problem, threads: int, pool: Pool) -> None:
        self.partition = division = partition(problem, min(threads, CORES))
        self._problem, self._any_length = problem, problem._replace(steps=0)
        self._steps, self._patience = problem.steps, patience(problem, division)
        self._groups = problem.directions * division.groups
        self._workers = self._groups * division.team
        program, record_bytes = _forward_program(self._any_length, division)
        self.forward = [program]
        # Unused loads may run over. The last term makes the shape differ between any two layouts of the tape.
        block_bytes = (problem.steps + 1) * record_bytes + 4 * VECTOR_BYTES + division.team
        self.tape_shape = problem.directions * division.blocks, block_bytes

        self._itemsize = np.dtype(problem.dtype).itemsize
        self._dense = self.strides(None, None, None, problem.steps * problem.batch)
        self._pool, self._loop = pool, compiler.entry(loop.work)
        self._grain = 1 if division.threaded else self._workers

    @property
    def threads(self) -> int:
        return self._workers if self.partition.threaded else 1

    def strides(self, x: Strides, y: Strides, cells: Strides, rows: int) -> bytes:
        """Encodes the strides, in elements, of the (T, B, ...) or packed operands, which have `rows` rows in all.

        None is dense, as dx and the flags always are.
        """
        problem, size = self._problem, self._itemsize
        _, _, steps, batch, inputs, hidden, directions = problem[:7]
        width = problem.projection or hidden
        x = x or (batch * inputs, inputs, 1)
        y = y or (batch * directions * width, directions * width, 1)
        cells = cells or (batch * directions * hidden, directions * hidden, 1)
        return _STRIDES.pack(
            *(0, x[0] * size, x[-2] * size),
            *(width * size, y[0] * size, y[-2] * size),
            *(hidden * size, cells[0] * size, cells[-2] * size),
            *(rows * inputs * size, batch * inputs * size, inputs * size),
            *(steps * batch, batch, 1),
        )

    def backward(self, wanted: Wanted) -> list[Program]:
        return _backward_programs(self._any_length, self.partition, wanted)

    def run(self, programs: Sequence[Program], strides: bytes | None, zoneout: float, addresses: Sequence[int]) -> None:
        """Runs the programs of a pass, `forward` or `backward(...)`, one after another on the same scratch memory."""
        _alive, scratch, barriers = _scratch(self._groups * programs[0].group_bytes)
        pack, strides = launch_format(len(addresses)).pack, strides or self._dense
        for program in programs:
            launch = pack(program.address, self._steps, scratch, barriers, self._patience, strides, zoneout, *addresses)
            self._pool.run(self._loop, self._workers, self._grain, launch)


@functools.lru_cache(maxsize=1024)
def _forward_program(problem: Problem, division: Partition) -> tuple[Program, int]:
    draft = Forward(problem, division)
    return draft.build(), draft.layout.record_bytes


@functools.lru_cache(maxsize=1024)
def _backward_programs(problem: Problem, division: Partition, wanted: Wanted) -> list[Program]:
    return Backward(problem, division, wanted).build()


def _scratch(size: int) -> tuple[np.ndarray, int, int]:
    """Memory, and the addresses in it of `size` bytes and of the barriers, which a launch leaves ready for reuse.

    Each Python thread keeps a moderate amount, because fresh pages are slow to touch.
    """
    kept = getattr(_kept, "memory", None)
    if kept is None or size > _kept.size:
        if size <= KEPT_SCRATCH_BYTES:
            kept = _kept.memory = None  # or the old and the new would both count toward the peak
        memory = np.empty(LINE_BYTES + BARRIER_BYTES + size, np.uint8)
        memory[: LINE_BYTES + BARRIER_BYTES] = 0
        barriers = memory.ctypes.data + -memory.ctypes.data % LINE_BYTES
        kept = memory, barriers + BARRIER_BYTES, barriers
        if size <= KEPT_SCRATCH_BYTES:
            _kept.memory, _kept.size = kept, size
    return kept
