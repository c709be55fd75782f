"""The time loop. It is the same for every cell and for both passes: a program supplies the stages of each level.

Each group of threads takes blocks of batch rows through the whole sequence without meeting any other group. Time
is cut into chunks, so that what is not recurrent (the input product, the weight gradients) runs as large products
on data that is still in cache.
"""

from typing import NamedTuple

from ...problem import SKIP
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
from .operands import STARTS, TAPE
from .records import Launch, Program, Section, Share, Stage, View
from .threads import meet

read_launch, read_program, read_section, read_stage, read_view = map(reader, (Launch, Program, Section, Stage, View))
LAUNCH_BYTES, SECTION_BYTES, STAGE_BYTES, VIEW_BYTES, SHARE_BYTES = (
    WORD * len(record._fields) for record in (Launch, Section, Stage, View, Share)
)
FRAME_WORDS = len(Share._fields) + 2 * records.MOST_ARGUMENTS


class Block(NamedTuple):
    """The batch rows that a group is working on, and its memory."""

    operands: int
    scratch: int
    tape: int
    direction: int
    first: int
    spacing: int
    rows: int


@inline
def locate(view: View, program: Program, block: Block, step: int, t: int, chunk_row: int) -> tuple[int, int]:
    """The address and row stride that a view has at one step."""
    space, offset, stride, slot, _ = view
    if space == records.TAPE:
        record = step + slot if program.taped else (step + slot) & 1
        return block.tape + record * program.record_bytes + offset, stride
    if space == records.SCRATCH:
        return block.scratch + offset, stride
    if space == records.CHUNK:
        return block.scratch + offset + chunk_row * stride, stride
    if space == records.CONSTANT:
        return offset, stride
    entry = block.operands + slot * WORD
    if space == records.PARAMETER:
        return read_word(entry + block.direction * records.PARAMETERS * WORD) + offset, stride
    address = read_word(entry)
    if address == 0 or space == records.OPERAND:
        return address, 0
    if space == records.STATE:
        offset += block.direction * program.batch * stride
    else:
        strides, starts = block.operands + stride * WORD, read_word(block.operands + STARTS * WORD)
        stride = read_word(strides + 2 * WORD)
        packed = starts != 0 and space == records.SEQUENCE
        offset += read_word(starts + t * WORD) * stride if packed else t * read_word(strides + WORD)
        offset += block.direction * read_word(strides)
    return address + offset + block.first * stride, stride * block.spacing


@inline
def live_rows(program: Program, block: Block, t: int) -> int:
    """The block's rows up to the last one that is not skipped at position t."""
    rows = block.rows
    if program.flags:
        flags, stride = locate(read_view(program.flags), program, block, 0, t, 0)
        while rows and read_byte(flags + (rows - 1) * stride) & SKIP:
            rows -= 1
    return rows


def _run(
    cursor: int, address: int, block: Block, group: int, first: int, count: int, fresh: int, shares: int, patience: int
) -> tuple[int, int]:
    """Runs the sections at `cursor` over `count` steps from step `first`. Returns what `meet` has left."""
    launch = read_launch(address)
    program = read_program(launch.program)
    barrier = launch.barriers + (block.direction * program.groups + group) * LINE_BYTES
    frame = stack_words(FRAME_WORDS)

    whole_chunk = 0
    for step in range(first, first + count):
        whole_chunk += live_rows(program, block, launch.steps - 1 - step if block.direction else step)

    while shares and read_section(cursor).stages:
        section, chunk_row, stages = read_section(cursor), 0, cursor + SECTION_BYTES
        for turn in range(count if section.per_step else 1):
            step = first + count - 1 - turn if program.backward and section.per_step else first + turn
            t = launch.steps - 1 - step if block.direction else step
            live = live_rows(program, block, t) if section.per_step else block.rows
            cursor = stages
            for _ in range(section.stages):
                function, scope, arguments = read_stage(cursor)
                cursor += STAGE_BYTES
                if function == 0:
                    shares, patience = meet(barrier, program.team, shares, patience)
                    if shares == 0:
                        return 0, 0
                    continue
                rows = live if scope == records.LIVE else block.rows if scope == records.ALL else whole_chunk
                for member in range(program.team):
                    if shares >> member & 1:
                        write_words(frame, (rows, member, program.team, t, fresh, group))
                        for argument in range(arguments):
                            view = read_view(cursor + argument * VIEW_BYTES)
                            start, stride = locate(view, program, block, step, t, chunk_row)
                            write_words(
                                frame + SHARE_BYTES + 2 * WORD * argument, (start + member * view.apart, stride)
                            )
                        call(function, frame)
                cursor += arguments * VIEW_BYTES
            chunk_row += live
    return shares, patience


run = inline(_run, forceinline=False)


def work(begin: int, end: int, address: int) -> None:
    """The entry point: does the work of threads [begin, end) for the launch at `address`."""
    launch = read_launch(address)
    program = read_program(launch.program)
    steps, chunk_steps, operands = launch.steps, program.chunk_steps, address + LAUNCH_BYTES
    # Gradients decay through denormals on long sequences, and many x86 cores take a hundred times longer on those.
    mode = swap_float_mode(-1, FLUSH_TO_ZERO)

    for worker in range(begin, end):
        index, member = divmod(worker, program.team)
        direction, group = divmod(index, program.groups)
        scratch = launch.scratch + index * program.group_bytes
        block = Block(operands, scratch, scratch, direction, 0, 1, 1)  # set-up works on single rows
        shares, patience = run(program.per_group, address, block, group, 0, 0, 1, 1 << member, launch.patience)

        for turn in range(program.blocks // program.groups):
            number = turn * program.groups + group
            rows, extra = divmod(program.batch, program.blocks)
            first, spacing = (number, program.blocks) if program.interleave else (number * rows + min(number, extra), 1)
            before = (direction * program.blocks + number) * (steps + 1) * program.record_bytes
            tape = read_word(operands + TAPE * WORD) + before if program.taped else scratch
            block = Block(operands, scratch, tape, direction, first, spacing, rows + (number < extra))

            shares, patience = run(program.block_start, address, block, group, 0, 0, 0, shares, patience)
            for chunk in range((steps + chunk_steps - 1) // chunk_steps):
                count = min(chunk_steps, steps - chunk * chunk_steps)
                step = steps - chunk * chunk_steps - count if program.backward else chunk * chunk_steps
                fresh = 0 if turn or chunk else 1
                shares, patience = run(program.per_chunk, address, block, group, step, count, fresh, shares, patience)
            shares, patience = run(program.block_end, address, block, group, steps, 0, 0, shares, patience)

    swap_float_mode(0, mode)
