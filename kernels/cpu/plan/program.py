"""Writes programs for the time loop: lays out their memory, compiles their stages and encodes the records."""

import array
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ..codegen import compiler
from ..codegen.host import LINE_BYTES, VECTOR_BYTES
from ..runtime import records
from ..runtime.records import Section, Stage, View
from .partition import Partition

ABSENT = View(records.CONSTANT, 0)


class Words:
    """Records in memory. This object keeps them alive, and what they `refer` to."""

    def __init__(self, items: Iterable[Sequence[int]], refer: object = None) -> None:
        self._refer = refer
        self._words = array.array("q", itertools.chain.from_iterable(items))
        self.address = self._words.buffer_info()[0]


def real(number: float) -> View:
    """A floating-point argument."""
    return View(records.CONSTANT, array.array("q", array.array("d", [number]).tobytes())[0])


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

    def __init__(self, draft: "Draft", scope: int, per_step: bool = False) -> None:
        self._draft, self.scope, self.per_step = draft, scope, per_step
        self.stages: list[Stage] = []

    def run(self, kernel: compiler.Kernel | int, *arguments: View | int, scope: int | None = None) -> None:
        """Adds a call of a stage kernel, or of the compiled stage at an address."""
        address = kernel if isinstance(kernel, int) else compiler.stage(kernel, self._draft.dtype)
        self.stages.append(Stage(address, self.scope if scope is None else scope, len(self._draft.views)))
        self._draft.views += [item if isinstance(item, View) else View(records.CONSTANT, item) for item in arguments]

    def meet(self) -> None:
        """Adds a barrier, for before a stage that reads what other members wrote or overwrites what they read."""
        if self._draft.partition.team > 1 and (not self.stages or self.stages[-1].function):
            self.stages.append(Stage(0, 0, 0))

    @property
    def meets(self) -> bool:
        return not all(stage.function for stage in self.stages)

    def records(self) -> list[Sequence[int]]:
        return [Section(self.per_step, len(self.stages)), *self.stages] if self.stages else []


class Program(NamedTuple):
    """An encoded program."""

    words: Words
    operands: tuple[Hashable, ...]  # what each row of its table must stand for
    group_bytes: int  # of scratch memory


class Draft:
    """The sections of a program, in the order in which the time loop nests them."""

    def __init__(self, dtype: str, partition: Partition) -> None:
        self.dtype, self.partition = dtype, partition
        self.flags = self.starts = ABSENT
        self.views = [ABSENT, ABSENT]  # room for those two
        self.operands: dict[Hashable, int] = {}

        self.setup = Stages(self, records.ONE)
        self.block_start = Stages(self, records.ALL)
        self.gather = Stages(self, records.LIVE, per_step=True)
        self.chunk_start = Stages(self, records.WHOLE_CHUNK)
        self.step = Stages(self, records.LIVE, per_step=True)
        self.chunk_end = Stages(self, records.WHOLE_CHUNK)
        self.scatter = Stages(self, records.LIVE, per_step=True)
        self.block_end = Stages(self, records.ALL)

    def operand(self, key: Hashable, offset: int = 0, stride: int = 0) -> View:
        """A view of a tensor that each pass names in its table."""
        return View(records.OPERAND, offset, stride, self.operands.setdefault(key, len(self.operands)))

    def encode(
        self,
        batch: int,
        *,
        interleave: bool = False,
        backward: bool = False,
        taped: bool = False,
        record_bytes: int = 0,
        group_bytes: int = 0,
    ) -> Program:
        division, views = self.partition, Words([self.flags, self.starts, *self.views[2:]])
        per_chunk = (self.gather, self.chunk_start, self.step, self.chunk_end, self.scatter)
        lists = [
            Words([*(record for section in sections for record in section.records()), Section(0, 0)])
            for sections in ((self.setup,), (self.block_start,), per_chunk, (self.block_end,))
        ]
        header = records.Program(
            *(batch, division.groups, division.team, division.blocks, interleave, division.chunk_steps),
            *(backward, taped, record_bytes, group_bytes, len(self.views), views.address),
            *(words.address for words in lists),
        )
        return Program(Words([header], (views, lists)), tuple(self.operands), group_bytes)
