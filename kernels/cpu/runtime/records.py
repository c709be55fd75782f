"""The records that Python writes and the time loop reads. Every field is one 64-bit word; sizes are in bytes."""

from typing import NamedTuple

# Where a View points.
CONSTANT = 0  # nowhere: `offset` is the value
SCRATCH = 1  # the group's scratch memory
CHUNK = 2  # the same, in a buffer that lists the live rows of each step of the chunk in turn
TAPE = 3  # the record of this step; `slot` 1 means the next step's
SEQUENCE = 4  # a caller's (D, T, B, ...) tensor: its address is operand `slot`, its three strides start at `stride`
STATE = 5  # a caller's dense (D, B, ...) tensor, whose address is operand `slot`
PARAMETER = 6  # a caller's tensor for this direction, whose address is operand `slot + direction * PARAMETERS`
OPERAND = 7  # nowhere: operand `slot` is the value
PADDED = 8  # a SEQUENCE that has every row even when the others are packed

PARAMETERS = 9  # weight_ih, weight_hh, bias_ih, bias_hh, gain_ih, gain_hh, gain_c, bias_c, weight_hr
MOST_ARGUMENTS = 16

# Which rows a Stage covers.
LIVE = 0  # the block's, up to the last that is not skipped at this step
ALL = 1  # the block's
WHOLE_CHUNK = 2  # the live rows of all the chunk's steps


class View(NamedTuple):
    """An argument of a stage."""

    space: int
    offset: int
    stride: int = 0
    slot: int = 0
    apart: int = 0  # from one member's part of the rows to the next's


class Stage(NamedTuple):
    """A call of a stage kernel, followed in memory by its views. A null function is the team's barrier."""

    function: int
    scope: int
    arguments: int


class Section(NamedTuple):
    """Stages that run once, or at each step of a chunk, followed in memory by those stages."""

    per_step: int
    stages: int


class Program(NamedTuple):
    """A pass over one layer. The last four fields are addresses of lists of sections, which a null section ends."""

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
    flags: int  # address of the View of the flags
    per_group: int
    block_start: int
    per_chunk: int
    block_end: int


class Launch(NamedTuple):
    """One run of a program, followed in memory by its operands."""

    program: int
    steps: int
    scratch: int
    barriers: int  # a cache line per group
    patience: int


class Share(NamedTuple):
    """What a stage kernel is told about its part of the work."""

    rows: int
    member: int
    team: int
    t: int  # the position in the input sequence
    fresh: int  # this is the group's first chunk, so its accumulators hold nothing yet
    group: int  # within the direction
