"""The records that Python writes and native code reads. Every field is one 64-bit word; sizes are in bytes.

A `Launch` is one call. It lists passes, each of which runs a `Program` on a table of operands. A program is made of
sections, a section of stages, and a stage's arguments are views.
"""

from typing import NamedTuple

# Where a View points.
CONSTANT = 0  # nowhere: `offset` is the value
SCRATCH = 1  # the group's scratch memory
CHUNK = 2  # the same, in a buffer that lists the live rows of each step of the chunk in turn
TAPE = 3  # the record of this step; `slot` 1 means the next step's
OPERAND = 4  # this direction's operand number `slot`
GIVEN = 5  # the value is the launch's word number `slot`, and the stride is the word after it

# Which rows a Stage covers.
LIVE = 0  # the block's, up to the last that is not skipped at this step
ALL = 1  # the block's
WHOLE_CHUNK = 2  # the live rows of all the chunk's steps
ONE = 3


class View(NamedTuple):
    """An argument of a stage."""

    space: int
    offset: int
    stride: int = 0
    slot: int = 0
    apart: int = 0  # from one member's part of the rows to the next's


class Stage(NamedTuple):
    """A call of a stage kernel. A null function is the team's barrier."""

    function: int
    scope: int
    views: int  # the number of its first


class Section(NamedTuple):
    """Stages that run once, or at each step of a chunk, followed in memory by those stages."""

    per_step: int
    stages: int


class Program(NamedTuple):
    """Takes one layer through a sequence of any length, in either direction."""

    batch: int
    groups: int  # per direction; groups share no memory
    team: int  # threads in a group
    blocks: int  # blocks of batch rows per direction; a group takes its blocks through the sequence one by one
    interleave: int  # deal rows to blocks like cards, which balances a batch sorted by length
    chunk_steps: int
    backward: int
    taped: int  # every step keeps its record; otherwise two records take turns
    record_bytes: int
    group_bytes: int
    view_count: int
    views: int  # the first two are the flags, and the packed row at which each step starts
    # Lists of sections, which a null section ends.
    per_group: int
    block_start: int
    per_chunk: int
    block_end: int


class Operand(NamedTuple):
    """One direction's part of a tensor. It is absent if its word is null."""

    word: int = 0  # of the launch, which holds the tensor's address
    offset: int = 0
    row: int = 0  # from one batch row to the next
    step: int = 0  # from one step to the next
    packed: int = 0  # a step starts at its packed row instead


class Pass(NamedTuple):
    """One run of a program, by the function `work`. A null one ends a list."""

    work: int
    program: int
    workers: int
    threaded: int  # otherwise the calling thread does every worker's part
    steps: int
    patience: int
    scratch: int  # where its part of the launch's starts
    tape: int  # likewise
    operands: int  # the address of the first direction's table
    table_bytes: int


class Launch(NamedTuple):
    """One call, followed in memory by the addresses of its tensors."""

    null: int
    passes: int
    parallel_for: int  # the thread pool, or null
    scratch: int
    barriers: int  # a cache line per group
    tape: int
