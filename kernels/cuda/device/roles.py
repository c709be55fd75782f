"""A thread's role in a persistent kernel: which units it owns, and where it finds things in shared memory."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from ..plan.geometry import BLOCK_BYTES, ROWS, SIDE, Geometry
from . import exchange, ptx
from .compiler import Jitted, each, fold, int32, jit, uint32
from .exchange import Line, Message
from .lanes import join, zeros
from .product import further, operand_offset, own_sums, sum_offset

add = operator.add


class Role(NamedTuple):
    """What never changes for a thread."""

    line: Line
    owner: bool
    first_row: int  # of its group's first tile
    row: int  # the sequence that it owns in that tile
    unit: int  # the first of its units
    room: int  # how many units its head has from that one on; none if it is no owner
    operand_in: int  # places in messages: where it writes, as an owner
    sums_in: int  # where it writes the product
    sums_out: int  # where it reads, as an owner
    inputs_in: int  # where it writes the input product


class Roles(NamedTuple):
    take: Callable[..., Role]  # (arguments)
    following: Callable[..., Message]  # (turn): the next tile at this step, or the first at the next
    gather: Callable[..., Jitted]  # (m, role, message): the product for the units that lie `m` beyond ours
    gather_input: Callable[..., Jitted]
    park: Callable[..., None]  # (role, tile, state)
    resume: Callable[..., Jitted]  # (role, tile, state)


@functools.cache
def roles(g: Geometry) -> Roles:
    backward, hidden, size, blocks = g.backward, g.hidden, g.size, g.blocks
    units, lanes, parts, heads = g.units, g.lanes, g.parts, g.work.heads
    threads, owners, run, band_units, mail_bytes = g.threads, g.owners, g.run, g.band_units, g.mail_bytes
    alone, all_own, row_threads = g.tier == "block", owners == threads, run // lanes

    # An owner's partial sums lie `spacing` apart: one from each warp of a band and, backward, of each block.
    # Forward, a band's input product follows them.
    spacing, input_spacing = (units // SIDE if backward else g.tiles) * BLOCK_BYTES, g.input_tiles * BLOCK_BYTES
    partials = tuple(spacing * i for i in range(parts * blocks if backward else parts))
    band_bytes = parts * (spacing + input_spacing)
    # A warp may own the units of two bands. Odd bands then swap the halves of each tile, to keep off the same banks.
    swap = 8 if band_units < run else 0

    @jit
    def take(a: Jitted) -> Role:
        group, rank = int32(uint32(ptx.block_x()) // uint32(blocks)), int32(uint32(ptx.block_x()) % uint32(blocks))
        tiles = int32(1) if alone else a.tiles
        head = ptx.block_z() if heads > 1 else 0
        line = exchange.connect(a, (group * a.directions + ptx.block_y()) * heads + head, rank, tiles, mail_bytes)

        i, band, part = ptx.thread(), (ptx.thread() >> 5) // parts, (ptx.thread() >> 5) % parts
        owner = all_own or i < owners
        row, unit = i // row_threads % ROWS, i // (ROWS * row_threads) * run + i % row_threads * lanes
        if backward:
            operand_in, sums_out = operand_offset(row, unit * size), sum_offset(row, unit)
            sums_in = inputs_in = (rank * parts + part) * spacing + own_sums()
        else:
            operand_in, maker = operand_offset(row, (rank * units + unit) * size), unit // band_units
            sums_out = maker * band_bytes + further(sum_offset(row, unit % band_units), (maker & 1) * swap)
            own = band * band_bytes + further(own_sums(), (band & 1) * swap)
            sums_in, inputs_in = own + part * spacing, own + parts * spacing + part * input_spacing
        base, first_row = ptx.shared_base(), int32(group * tiles * ROWS)
        unit = int32(rank * units + unit if owner else hidden)
        return Role(
            line,
            owner,
            first_row,
            int32(first_row + row),
            int32(head * hidden + unit),
            int32(hidden - unit),
            ptx.pinned(base + operand_in),
            ptx.pinned(base + sums_in),
            ptx.pinned(base + sums_out),
            ptx.pinned(base + inputs_in) if input_spacing else int32(0),
        )

    @jit
    def following(turn: Message) -> Message:
        tile = int32(turn.tile + 1)
        last = alone or tile == turn.line.tiles
        return Message(int32(turn.number + last), int32(0 if last else tile), turn.line)

    pairs, load_pair = tuple(range(0, lanes, 2)), ptx.shared_loader("float32", min(lanes, 2))
    nothing = zeros("float32", lanes)

    def gatherer(start: int, offsets: tuple[int, ...]) -> Jitted:
        # Up to four running sums, so that the additions of many partial ones do not wait for each other.
        chains = next(count for count in (4, 2, 1) if len(offsets) % count == 0)
        firsts, steps = offsets[:chains], offsets[::chains]

        @jit
        def add_partial(total: Jitted, offset: int, address: int) -> Jitted:
            return total + load_pair(address + offset) if offset else total

        @jit
        def chain(first: int, address: int) -> Jitted:
            return fold(add_partial, load_pair(address + first), steps, int32(address + first))

        @jit
        def gather_pair(m: int, me: Role, message: int) -> Jitted:
            sums = each(chain, firsts, int32(further(me.sums_out, m) + message + start))
            if chains == 4:
                return (sums[0] + sums[1]) + (sums[-2] + sums[-1])
            return sums[0] + sums[-1] if chains == 2 else sums[0]

        @jit
        def gather(m: int, me: Role, message: int) -> Jitted:
            return join(each(gather_pair, each(add, pairs, m), me, message)) if me.owner else nothing()

        return gather

    tile_start, tile_bytes, load_parked = g.tile_start, g.tile_bytes, ptx.shared_loader("float32", lanes)
    carried = tuple(range(g.work.carried))

    @jit
    def parking(which: int, me: Role, tile: int) -> int:
        return me.line.base + tile_start + tile * tile_bytes + (which * threads + ptx.thread()) * lanes * 4

    @jit
    def park(me: Role, tile: int, state: Jitted) -> None:
        if me.line.tiles > 1:
            each(ptx.store_shared, each(parking, carried, me, tile), state)

    @jit
    def resume(me: Role, tile: int, state: Jitted) -> Jitted:
        """The state that `tile` was parked with. A group's only tile never leaves the registers."""
        return each(load_parked, each(parking, carried, me, tile)) if me.line.tiles > 1 else state

    return Roles(take, following, gatherer(0, partials), gatherer(parts * spacing, (0,)), park, resume)
