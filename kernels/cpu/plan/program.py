"""Writes programs for the time loop: lays out their memory, compiles their stages and encodes the records."""

import array
from typing import Any, NamedTuple

from ...problem import Problem
from ..codegen import compiler
from ..codegen.host import LINE_BYTES, VECTOR_BYTES
from ..codegen.scalar import WORD
from ..runtime import operands, records
from ..runtime.records import Section, Stage, View
from .partition import Partition

ABSENT = View(records.CONSTANT, 0)


class Arena:
    """Hands out rows of whole vectors from one stretch of memory."""

    def __init__(self, space: int, size: int = 0) -> None:
        self.space, self.size = space, size

    def rows(self, count: int, blocks: int, gates: int = 1, owners: int = 1) -> View:
        """With several `owners`, each member of the team has its blocks of every row together, and reaches no others.

        Side by side, each core's prefetcher would keep pulling in the lines that its neighbour is writing.
        """
        stride = -(-blocks // owners) * gates * VECTOR_BYTES
        if stride % (8 * LINE_BYTES) == 0:
            stride += LINE_BYTES  # or a column of the rows would fall into a few cache sets
        apart = count * stride if owners > 1 else 0
        return self._take(owners * apart + blocks * gates * VECTOR_BYTES if apart else count * stride, stride, apart)

    def narrow_rows(self, count: int, unit_bytes: int, gates: int = 1) -> View:
        """Rows whose gates are each shorter than a vector, and not padded to one.

        A whole vector stored there spills over what follows, so it must be stored in ascending order or under a mask.
        """
        return self._take((count * gates - 1) * unit_bytes + VECTOR_BYTES, gates * unit_bytes)

    def _take(self, size: int, stride: int, apart: int = 0) -> View:
        view = View(self.space, self.size, stride, apart=apart)
        self.size += -(-size // LINE_BYTES) * LINE_BYTES
        return view


class Stages:
    """One section of a program. `scope` says which rows its stages cover by default."""

    def __init__(self, dtype: str, team: int, *, per_step: bool, scope: int) -> None:
        self.dtype, self.team, self.per_step, self.scope = dtype, team, per_step, scope
        self.stages: list[list[int]] = []

    def run(self, kernel: Any, *arguments: View | int, all_rows: bool = False) -> None:
        """Adds a call. `kernel` is a stage kernel, or a tuple of its builder and that builder's settings."""
        function, *settings = kernel if isinstance(kernel, tuple) else (kernel,)
        address = compiler.stage(function, self.dtype, *settings)
        words = list(Stage(address, records.ALL if all_rows else self.scope, len(arguments)))
        for argument in arguments:
            words += argument if isinstance(argument, View) else View(records.CONSTANT, argument)
        self.stages.append(words)

    def meet(self) -> None:
        """Adds a barrier, for before a stage that reads what other members wrote or overwrites what they read."""
        barrier = list(Stage(0, 0, 0))
        if self.team > 1 and self.stages[-1:] != [barrier]:
            self.stages.append(barrier)

    def words(self) -> list[int]:
        header = Section(self.per_step, len(self.stages))
        return [word for record in (header, *self.stages) for word in record] if self.stages else []


class Program(NamedTuple):
    """An encoded program, and the scratch memory that each group needs to run it."""

    words: array.array
    address: int
    group_bytes: int


class Draft:
    """The sections of a program, in the order in which the time loop nests them."""

    def __init__(self, problem: Problem, partition: Partition) -> None:
        def section(scope: int, per_step: bool = False) -> Stages:
            return Stages(problem.dtype, partition.team, per_step=per_step, scope=scope)

        self.problem, self.partition = problem, partition
        self.setup = section(records.ALL)
        self.block_start = section(records.ALL)
        self.gather = section(records.LIVE, per_step=True)
        self.chunk_start = section(records.WHOLE_CHUNK)
        self.step = section(records.LIVE, per_step=True)
        self.chunk_end = section(records.WHOLE_CHUNK)
        self.scatter = section(records.LIVE, per_step=True)
        self.block_end = section(records.ALL)

    def encode(self, *, backward: bool, record_bytes: int, group_bytes: int) -> Program:
        problem, partition = self.problem, self.partition
        per_chunk = (self.gather, self.chunk_start, self.step, self.chunk_end, self.scatter)
        lists = [
            [*(word for section in sections for word in section.words()), *Section(0, 0)]
            for sections in ((self.setup,), (self.block_start,), per_chunk, (self.block_end,))
        ]
        header = len(records.Program._fields)
        words = array.array("q", [0] * header + [*operands.FLAGS] + [word for part in lists for word in part])
        address = words.buffer_info()[0]
        starts = [address + WORD * (header + len(View._fields) + sum(map(len, lists[:index]))) for index in range(4)]
        words[:header] = array.array(
            "q",
            records.Program(
                problem.batch,
                partition.groups,
                partition.team,
                partition.blocks if self.step.stages else 0,
                problem.packed,
                partition.chunk_steps,
                backward,
                problem.training,
                record_bytes,
                group_bytes,
                address + WORD * header if problem.flags else 0,
                *starts,
            ),
        )
        return Program(words, address, group_bytes)
