"""The time loops of the persistent tiers: one launch takes a layer through all its steps, in both directions.

A thread plays two roles in each step. With its warp it multiplies weights that stay on chip. As the owner of a few
units of one sequence it adds up their partial sums, in a fixed order, and runs the cell. The two passes mirror each
other::

    forward     h from all blocks -> product -> sums, within the block -> cell -> h to all blocks
    backward    sums from all blocks -> cell -> gate gradients, within the block -> product -> sums to their owners

The grid is (blocks * groups, D). A group with several tiles takes them in turn at each step. Every turn receives a
message and sends one, also the first and the last, so that from one wait to the next there is no branch and the
assembler can work out addresses while the cell waits for its activations.
"""

import operator
from collections.abc import Callable

from ..plan.geometry import BLOCK_BYTES, ROWS, SIDE, Geometry
from ..plan.planner import Variant
from . import exchange, memory, product, ptx
from .compiler import Jitted, each, int32, jit, uint32
from .exchange import Message
from .lanes import first, zeros
from .product import later_run
from .roles import Role, roles
from .unit import step_functions

add = operator.add


def kernel(variant: Variant, g: Geometry) -> Callable[..., None]:
    """The forward or the backward kernel, whichever `g` is for."""
    hidden, size, blocks, units, parts, tiles = g.hidden, g.size, g.blocks, g.units, g.parts, g.tiles
    gate_count = variant.cell.gates
    gates, tile_numbers = tuple(range(gate_count)), tuple(range(tiles))

    u, narrow = step_functions(variant, g.lanes, hidden), memory.narrower(variant.dtype)
    take_role, following, gather, gather_input, park, resume = roles(g)
    load_weights, own_operand, multiply = product.recurrent(g, variant.dtype, gate_count)
    send, receive, open_exchange, post, close_exchange, everyone = exchange.between_blocks(g)
    sync = ptx.sync_warp if g.within_warp else ptx.sync_block
    locally = exchange.within(sync, g.local_start, g.local_spacing)
    send_locally, receive_locally = locally.send, locally.receive

    @jit
    def visit(a: Jitted, me: Role, step: int, tile: int) -> Jitted:
        return u.locate(a, ptx.block_y(), int32(step), int32(me.row + tile * ROWS), me.unit)

    @jit
    def broadcast(me: Role, h: Jitted, site: Jitted, message: Message) -> None:
        # Padding meets zero weights, but must be zero itself: an infinity there would make NaN.
        if me.owner:
            each(send, everyone, me.operand_in, narrow(first(h, site.live)), message)
        post(message)

    gate_starts = tuple(gate * g.band_units for gate in gates)
    tile_offsets = tuple(tile * BLOCK_BYTES for tile in tile_numbers)
    input_offsets = tile_offsets[: g.input_tiles]

    # The input product is either made here, from x, or read from the records, where cuBLAS left it.
    projects, idles = g.inputs > 0, g.tier != "block"
    load_input_weights, fetch_x, project = product.narrow_input(g, variant.dtype, gate_count)

    @jit
    def fetch(a: Jitted, me: Role, site: Jitted, turn: Message) -> Jitted:
        if projects:
            row = int32(me.first_row + turn.tile * ROWS + (ptx.thread() >> 2 & 7))
            address = a.x + size * (site.t * a.x_step + row * a.x_row)
            return fetch_x(address, (row < a.batch) & (turn.number < a.span)), u.load_controls(a, site)
        return each(u.fetch_plane, gates, a, site), u.load_controls(a, site)

    def forward(a: Jitted, first_direction: Jitted, second_direction: Jitted) -> None:
        p, me = second_direction if ptx.block_y() else first_direction, take_role(a)
        line = me.line
        open_exchange(line)
        state = (u.nothing(), u.nothing())
        for tile in range(line.tiles):
            site = visit(a, me, 0, tile)
            state = u.load_state(a.h_in, a.c_in, site)
            broadcast(me, state[0] * u.scale(u.load_controls(a, site)), site, Message(int32(0), int32(tile), line))
            park(me, tile, state)
        state, operand = resume(me, 0, state), ptx.pinned(line.base + own_operand())
        weights = load_weights(p.weight_hh, line.rank * units)
        if projects:
            input_weights = load_input_weights(p.weight_ih, line.rank * units)

        # Only the last gate, a GRU's candidate, ever tells its two biases apart.
        bias_hh = each(u.load_parameter, gates, p.bias_hh, hidden, me.unit)
        bias = each(u.load_parameter, gates, p.bias_ih, hidden, me.unit)
        bias = each(add, bias, bias_hh[:-1] + (u.nothing(),))  # noqa: RUF005 (Numba cannot unpack here)

        turn, turns = Message(int32(0), int32(0), line), int32(0)
        ahead = visit(a, me, 0, 0)
        fetched = fetch(a, me, ahead, turn)
        while turn.number < a.span:
            if projects and idles:  # while h is on its way from the other blocks
                projected = project(input_weights, fetched[0])
            message = receive(turn)
            if not projects:
                gx = each(add, each(u.widen, fetched[0]), bias)
            elif not idles:
                projected = project(input_weights, fetched[0])
            # The next turn's inputs have all of this one to arrive in.
            site, controls, next_turn = ahead, fetched[1], following(turn)
            ahead = visit(a, me, next_turn.number, next_turn.tile)
            fetched = fetch(a, me, ahead, next_turn)

            local = Message(turns, int32(0), line)
            each(send_locally, 0, each(add, tile_offsets, me.sums_in), multiply(weights, operand + message), local)
            if projects:
                each(send_locally, 0, each(add, input_offsets, me.inputs_in), projected, local)
            message = receive_locally(local)
            if projects:
                gx = each(add, each(gather_input, gate_starts, me, message), bias)
            gh = each(u.after_reset, each(gather, gate_starts, me, message), controls.flag)
            gh = gh[:-1] + (gh[-1] + bias_hh[-1],)  # noqa: RUF005
            before = each(u.after_reset, state, controls.flag)
            state, saved, _ = u.step_forward(a, site, controls, gx, gh, before, u.nothing())
            broadcast(me, state[0] * u.scale(controls), site, Message(int32(turn.number + 1), turn.tile, line))

            u.store_step(a, site, controls.flag, before, state, saved)
            park(me, turn.tile, state)
            turn, turns, state = next_turn, int32(turns + 1), resume(me, next_turn.tile, state)

        for tile in range(line.tiles):
            receive(Message(a.span, int32(tile), line))  # unread, but it must have landed before we exit
            h, c = resume(me, tile, state)
            u.store_state(a, visit(a, me, 0, tile), h, c)
        close_exchange(line)

    @jit
    def post_gradient(gate: int, value: Jitted, me: Role, site: Jitted, flag: int, local: Message) -> None:
        value = narrow(first(u.after_reset(value, flag), site.live))
        if me.owner:
            send_locally(0, later_run(me.operand_in, gate * units * size // 32), value, local)

    block_tiles = units // SIDE

    @jit
    def send_sums(tile: int, sums: Jitted, me: Role, message: Message) -> None:
        """Sends one of this warp's tiles to the block that owns its 16 units."""
        number = uint32((ptx.thread() >> 5) // parts * tiles + tile)
        owner, within = int32(number // uint32(block_tiles)), int32(number % uint32(block_tiles))
        send(owner, int32(me.sums_in + within * BLOCK_BYTES), sums, message)

    @jit
    def collect(me: Role, carried: Jitted, controls: Jitted, message: Message) -> Jitted:
        """Adds the path through the recurrent product to the gradient of the state."""
        through = gather(0, me, receive(message))
        return carried[0] + u.scale(controls) * through, carried[1]

    @jit
    def store_bias(gate: int, value: Jitted, a: Jitted, me: Role, which: int) -> None:
        row = ptx.block_x() // blocks * ROWS + me.row % ROWS
        plane = ((row * a.directions + ptx.block_y()) * 2 + which) * gate_count + gate
        u.store(a.bias_sums, plane * hidden + me.unit, hidden - me.unit if a.bias_sums else 0, value)

    no_sums = zeros("float32", 4)

    @jit
    def cleared(_: int) -> Jitted:
        return u.nothing()

    @jit
    def fetch_back(a: Jitted, me: Role, turn: Message) -> Jitted:
        site = visit(a, me, a.span - 1 - turn.number, turn.tile)
        return site, u.fetch_record(a, site), u.load_controls(a, site)

    def backward(a: Jitted, first_direction: Jitted, second_direction: Jitted) -> None:
        p, me = second_direction if ptx.block_y() else first_direction, take_role(a)
        line = me.line
        open_exchange(line)
        carried = (u.nothing(), u.nothing())
        for tile in range(line.tiles):
            carried, message = u.load_state(a.h_in, a.c_in, visit(a, me, 0, tile)), Message(int32(0), int32(tile), line)
            each(send_sums, tile_numbers, no_sums(), me, message)
            post(message)
            park(me, tile, carried)
        carried, operand = resume(me, 0, carried), ptx.pinned(line.base + own_operand())
        weights = load_weights(p.weight_hh, line.rank * units)
        d_bias, d_last_bias = each(cleared, gates), u.nothing()

        turn, turns = Message(int32(0), int32(0), line), int32(0)  # numbered from the last step
        site, record, controls = fetch_back(a, me, turn)
        while turn.number < a.span:
            carried, next_turn = collect(me, carried, controls, turn), following(turn)
            if not idles:  # a lone block's turn is so short that L2 needs all of it
                coming = fetch_back(a, me, next_turn)
            dgx, dgh, carried, _ = u.step_back(a, site, controls, record, carried, u.nothing(), u.nothing())
            local = Message(turns, int32(0), line)
            each(post_gradient, gates, dgh, me, site, controls.flag, local)
            place = operand + receive_locally(local)

            u.store_gradients(a, site, dgx, dgh)
            d_bias, d_last_bias = each(add, d_bias, dgx), d_last_bias + dgh[-1]
            if idles:  # the product and the exchange are time enough, and the registers are free by now
                coming = fetch_back(a, me, next_turn)

            message = Message(int32(turn.number + 1), turn.tile, line)
            each(send_sums, tile_numbers, multiply(weights, place), me, message)
            post(message)
            park(me, turn.tile, carried)
            site, record, controls = coming
            turn, turns, carried = next_turn, int32(turns + 1), resume(me, next_turn.tile, carried)

        for tile in range(line.tiles):
            site, message = visit(a, me, 0, tile), Message(a.span, int32(tile), line)
            dh, dc = collect(me, resume(me, tile, carried), u.load_controls(a, site), message)
            u.store_state(a, site, dh, dc)
        each(store_bias, gates, d_bias, a, me, 0)
        each(store_bias, gates, d_bias[:-1] + (d_last_bias,), a, me, 1)  # noqa: RUF005
        close_exchange(line)

    return backward if g.backward else forward
