"""The time loop. It is the same for every cell and for both passes: a program supplies the stages of each level.

Each group of threads takes blocks of batch rows through the whole sequence without meeting any other group. Time
is cut into chunks, so that what is not recurrent (the input product, the weight gradients) runs as large products
on data that is still in cache.
"""

from typing import NamedTuple

from ...problem import SKIP
from ..codegen.frame import Argument, Share, share_offset
from ..codegen.host import LINE_BYTES
from ..codegen.scalar import (
    FLUSH_TO_ZERO,
    WORD,
    call,
    read_byte,
    read_word,
    reader,
    stack_words,
    swap_float_mode,
    write_words,
)
from ..codegen.vector import inline
from . import records
from .records import Launch, Operand, Pass, Program, Section, Stage, View
from .threads import meet

read_launch, read_pass, read_operand, read_program = map(reader, (Launch, Pass, Operand, Program))
read_section, read_stage, read_view, read_argument = map(reader, (Section, Stage, View, Argument))
PASS_BYTES, OPERAND_BYTES, SECTION_BYTES, STAGE_BYTES, VIEW_BYTES, ARGUMENT_BYTES, SHARE_BYTES = (
    WORD * len(record._fields) for record in (Pass, Operand, Section, Stage, View, Argument, Share)
)
TEAM, T, PACKED_ROW, CHUNK_ROW, RECORD = map(share_offset, ("team", "t", "packed_row", "chunk_row", "record"))


class Block(NamedTuple):
    """The batch rows that a group is working on, and its memory."""

    launch: int
    operands: int
    scratch: int
    tape: int
    first: int
    spacing: int


class Worker(NamedTuple):
    """What a thread needs to run sections. `share` is followed in memory by the program's bound arguments."""

    program: int
    share: int
    barrier: int
    direction: int
    group: int
    steps: int


@inline
def bind(view: View, block: Block, record_bytes: int) -> tuple[int, int, int, int, int]:
    """The `Argument` that a view stands for in one block of rows."""
    space, offset, stride, slot, apart = view
    if space == records.CONSTANT:
        return offset, stride, T, 0, 0
    if space == records.TAPE:
        return block.tape + offset, stride, RECORD + slot * WORD, record_bytes, apart
    if space == records.GIVEN:
        return read_word(block.launch + slot * WORD), read_word(block.launch + (slot + 1) * WORD), T, 0, 0
    if space != records.OPERAND:
        return block.scratch + offset, stride, CHUNK_ROW, stride if space == records.CHUNK else 0, apart
    operand = read_operand(block.operands + slot * OPERAND_BYTES)
    address = read_word(block.launch + operand.word * WORD)
    if address == 0:
        return 0, 0, T, 0, 0
    base, stride = address + operand.offset + offset + block.first * operand.row, stride + block.spacing * operand.row
    return (base, stride, PACKED_ROW, operand.row, 0) if operand.packed else (base, stride, T, operand.step, 0)


@inline
def live_rows(flags: Argument, rows: int, t: int) -> int:
    """The block's rows up to the last one that is not skipped at position t."""
    while flags.base and rows and read_byte(flags.base + t * flags.scale + (rows - 1) * flags.stride) & SKIP:
        rows -= 1
    return rows


def _run(
    cursor: int, worker: Worker, rows: int, first: int, count: int, fresh: int, shares: int, patience: int
) -> tuple[int, int]:
    """Runs the sections at `cursor` over `count` steps from step `first`. Returns what `meet` has left."""
    program, share = read_program(worker.program), worker.share
    arguments = share + SHARE_BYTES
    flags, starts = read_argument(arguments), read_argument(arguments + ARGUMENT_BYTES).base
    write_words(share + TEAM, (program.team, worker.group, program.groups, fresh))

    whole_chunk = 0 if flags.base else count * rows
    for step in range(first, first + count if flags.base else first):
        whole_chunk += live_rows(flags, rows, worker.steps - 1 - step if worker.direction else step)

    while shares and read_section(cursor).stages:
        section, chunk_row, stages = read_section(cursor), 0, cursor + SECTION_BYTES
        cursor = stages + section.stages * STAGE_BYTES
        for turn in range(count if section.per_step else 1):
            step = first + count - 1 - turn if program.backward and section.per_step else first + turn
            t = worker.steps - 1 - step if worker.direction else step
            live = live_rows(flags, rows, t) if section.per_step else rows
            packed_row = read_word(starts + t * WORD) if starts and section.per_step else 0
            kept = -1 if program.taped else 1
            write_words(share + T, (t, packed_row, chunk_row, step & kept, (step + 1) & kept))
            chunk_row += live
            for index in range(section.stages):
                function, scope, views = read_stage(stages + index * STAGE_BYTES)
                if function == 0:
                    shares, patience = meet(worker.barrier, program.team, shares, patience)
                    if shares == 0:
                        return 0, 0
                    continue
                covered = live if scope == records.LIVE else rows if scope == records.ALL else whole_chunk
                member = 0
                while shares >> member:
                    if shares >> member & 1:
                        write_words(share, (1 if scope == records.ONE else covered, member))
                        call(function, (share, arguments + views * ARGUMENT_BYTES))
                    member += 1
    return shares, patience


run = inline(_run, forceinline=False)


def work(begin: int, end: int, job: int) -> None:
    """Does the part of workers [begin, end) in a pass. `job` holds the addresses of the launch and the pass."""
    address = read_word(job)
    launch, current = read_launch(address), read_pass(read_word(job + WORD))
    program, steps = read_program(current.program), current.steps
    share = stack_words((SHARE_BYTES + program.view_count * ARGUMENT_BYTES) // WORD)
    # Gradients decay through denormals on long sequences, and many x86 cores take a hundred times longer on those.
    mode = swap_float_mode(-1, FLUSH_TO_ZERO)

    for number in range(begin, end):
        index, member = divmod(number, program.team)
        direction, group = divmod(index, program.groups)
        worker = Worker(current.program, share, launch.barriers + index * LINE_BYTES, direction, group, steps)
        operands = current.operands + direction * current.table_bytes
        scratch = launch.scratch + current.scratch + index * program.group_bytes
        shares, patience = 1 << member, current.patience

        for part in range(group, program.blocks, program.groups):
            rows, extra = divmod(program.batch, program.blocks)
            first, spacing = (part, program.blocks) if program.interleave else (part * rows + min(part, extra), 1)
            before = (direction * program.blocks + part) * (steps + 1) * program.record_bytes
            tape = launch.tape + current.tape + before if program.taped else scratch
            block, rows = Block(address, operands, scratch, tape, first, spacing), rows + (part < extra)
            for view in range(program.view_count):
                argument = bind(read_view(program.views + view * VIEW_BYTES), block, program.record_bytes)
                write_words(share + SHARE_BYTES + view * ARGUMENT_BYTES, argument)

            fresh, done = int(part == group), 0
            if fresh:
                shares, patience = run(program.per_group, worker, rows, done, done, fresh, shares, patience)
            shares, patience = run(program.block_start, worker, rows, done, done, fresh, shares, patience)
            while done < steps:
                count = min(program.chunk_steps, steps - done)
                step = steps - done - count if program.backward else done
                shares, patience = run(program.per_chunk, worker, rows, step, count, fresh, shares, patience)
                fresh, done = 0, done + count
            shares, patience = run(program.block_end, worker, rows, steps, steps - done, fresh, shares, patience)

    swap_float_mode(0, mode)


def drive(address: int) -> None:
    """The entry point: runs the passes of the launch at `address`, each on the thread pool if it asks for that."""
    launch, job = read_launch(address), stack_words(2)
    cursor = launch.passes
    while read_pass(cursor).work:
        current = read_pass(cursor)
        write_words(job, (address, cursor))
        if current.threaded and launch.parallel_for:
            call(launch.parallel_for, (0, current.workers, 1, current.work, job))
        else:
            call(current.work, (0, current.workers, job))
        cursor += PASS_BYTES
