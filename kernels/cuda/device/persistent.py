"""The time loops of the persistent tiers: one launch takes a layer through all its steps, in both directions.

A thread plays two roles in each step. With its warp it multiplies weights that stay on chip. As the owner of a few
units of one sequence it adds up their partial sums, in a fixed order, and runs the cell. The two passes mirror each
other::

    forward     operands from all blocks -> products -> sums, within the block -> cell -> operands to all blocks
    backward    sums from all blocks -> cell -> gate gradients, within the block -> products -> sums to their owners

The grid is (blocks * groups, D, heads). A group with several tiles takes them in turn at each step. Every turn receives
a message and sends one, also the first and the last, so that from one wait to the next there is no branch and the
assembler can work out addresses while the cell waits for its activations.
"""

import operator
from collections.abc import Callable

from ...cell.graph import ZERO
from ..plan import places
from ..plan.backward import backward
from ..plan.forward import Variant, forward
from ..plan.geometry import BLOCK_BYTES, ROWS, SIDE, Geometry
from . import exchange, memory, ptx, stages, weights
from .compiler import Jitted, each, int32, jit, table, uint32
from .exchange import Message
from .lanes import first, zeros
from .product import later_run
from .roles import Role, roles
from .sites import Site, Sites, locate, sites

add = operator.add
_UNUSED: Jitted = (None,) * 3  # Numba needs a value even for a name that only a dead branch reads


def kernel(variant: Variant, g: Geometry) -> Callable[..., None]:
    """The forward or the backward kernel, whichever `g` is for."""
    here = sites(variant, g.backward, g.lanes, g.hidden * g.work.heads, g.work.heads)
    matrices = tuple(tuple(variant.cell.links[k] for k in feed.links) for feed in forward(variant).feeds)
    return (_backward if g.backward else _forward)(variant, g, here, weights.recurrent(matrices, variant.dtype, g))


@jit
def visit(a: Jitted, me: Role, step: int, tile: int) -> Site:
    return locate(a, int32(step), int32(me.row + tile * ROWS), me.unit, me.room)


def _within_block(g: Geometry) -> tuple[Jitted, Jitted]:
    """How to send and to receive the messages that stay in a block."""
    found = exchange.within(ptx.sync_warp if g.within_warp else ptx.sync_block, g.local_start, g.local_spacing)
    return found.send, found.receive


def _as_operand(variant: Variant, g: Geometry) -> Jitted:
    """`as_operand(lanes, site)`. Padding meets zero weights, but must be zero itself: an infinity would make NaN."""
    narrow, padded = memory.narrower(variant.dtype), g.padded
    return jit(lambda value, site: narrow(first(value, site.room) if padded else value))


def _forward(variant: Variant, g: Geometry, here: Sites, product: weights.Product) -> Callable[..., None]:
    size, units, projects, idles = g.size, g.units, g.inputs > 0, g.tier != "block"
    take_role, following, gather, gather_input, park, resume = roles(g)
    load_weights, own_operand, multiply = product
    send, receive, open_exchange, post, close_exchange, everyone = exchange.between_blocks(g)
    (send_locally, receive_locally), as_operand = _within_block(g), _as_operand(variant, g)

    # The input product is either made here, from x, or read from the records, where cuBLAS left it.
    ahead, link = forward(variant), variant.cell.links[0]
    load_input_weights, fetch_x, project = weights.narrow_input(link, variant.dtype, g) if projects else _UNUSED
    inputs = ahead.results[0] * projects
    gather_inputs = table([(gather_input, gate * g.band_units) for gate in range(len(inputs))])

    @jit
    def gather_product(gate_start: int, operand_start: int, me: Role, message: int) -> Jitted:
        return gather(gate_start, me, int32(message + operand_start))

    products = {
        place: (gather_product, gate * g.band_units, number * g.sums_bytes)
        for number, feed in enumerate(ahead.feeds)
        for gate, place in enumerate(place for k in feed.links for place in ahead.results[k])
    }
    gather_products = table(list(products.values()))

    states, operands = places.written(ahead.update, "carried"), [feed.operand for feed in ahead.feeds]
    parameters = places.read([*ahead.update.values(), *operands], "parameter")
    stored, held = places.written(ahead.update, "output", "record"), [*states, *parameters]
    fetch_update, update, store = stages.code(here, stored, [list(states.values())], [*held, *products, *inputs])
    fetch_operands, make_operands, _ = stages.code(here, {}, [operands], held)
    load_parameters = stages.loader(here, parameters)
    load_state = stages.loader(here, [places.entering(k) for k in range(len(states))])
    store_state = stages.storer(here, [places.leaving(k) for k in range(len(states))])

    operand_starts, sums_starts = (
        tuple(n * step for n in range(len(operands))) for step in (g.operand_bytes, g.sums_bytes)
    )
    tile_offsets = tuple(tile * BLOCK_BYTES for tile in range(g.tiles))
    input_offsets = tile_offsets[: g.input_tiles]

    @jit
    def send_operand(start: int, value: Jitted, me: Role, site: Site, message: Message) -> None:
        each(send, everyone, int32(me.operand_in + start), as_operand(value, site), message)

    @jit
    def broadcast(me: Role, values: Jitted, site: Site, message: Message) -> None:
        if me.owner:
            each(send_operand, operand_starts, values, me, site, message)
        post(message)

    @jit
    def send_sums(start: int, sums: Jitted, me: Role, local: Message) -> None:
        each(send_locally, 0, each(add, tile_offsets, me.sums_in + start), sums, local)

    @jit
    def fetch(a: Jitted, me: Role, turn: Message) -> Jitted:
        site = visit(a, me, turn.number, turn.tile)
        if projects:
            x, row = a.sequences[0], int32(me.first_row + turn.tile * ROWS + (ptx.thread() >> 2 & 7))
            raw_x = fetch_x(
                x.address + size * (site.t * x.step + row * x.row), (row < a.batch) & (turn.number < a.span)
            )
            return site, fetch_update(a, site), raw_x
        return site, fetch_update(a, site), ()

    def run(a: Jitted) -> None:
        me = take_role(a)
        line, site = me.line, visit(a, me, 0, 0)
        open_exchange(line)
        fixed, state = load_parameters(a, site), load_state(a, site)
        for tile in range(line.tiles):
            site = visit(a, me, 0, tile)
            state = load_state(a, site)
            values = make_operands(a, site, fetch_operands(a, site), (state, fixed))[0]
            broadcast(me, values, site, Message(int32(0), int32(tile), line))
            park(me, tile, state)
        state, operand = resume(me, 0, state), ptx.pinned(line.base + own_operand())
        matrices = load_weights(a, line.rank * units)
        if projects:
            input_matrix = load_input_weights(a, line.rank * units)

        turn, turns = Message(int32(0), int32(0), line), int32(0)
        coming = fetch(a, me, turn)
        while turn.number < a.span:
            site, raw, raw_x = coming
            if projects and idles:  # while the operand is on its way from the other blocks
                projected = project(input_matrix, raw_x)
            message = receive(turn)
            if projects and not idles:
                projected = project(input_matrix, raw_x)
            # The next turn's inputs have all of this one to arrive in.
            next_turn, later = following(turn), visit(a, me, turn.number + 1, turn.tile)
            coming, raw_later = fetch(a, me, next_turn), fetch_operands(a, later)

            local = Message(turns, int32(0), line)
            each(send_sums, sums_starts, multiply(matrices, operand + message), me, local)
            if projects:
                each(send_locally, 0, each(add, input_offsets, me.inputs_in), projected, local)
            message = receive_locally(local)
            state, results = update(
                a, site, raw, (state, fixed, gather_products(me, message), gather_inputs(me, message))
            )
            values = make_operands(a, later, raw_later, (state, fixed))[0]
            broadcast(me, values, site, Message(int32(turn.number + 1), turn.tile, line))

            store(results, a, site)
            park(me, turn.tile, state)
            turn, turns, state = next_turn, int32(turns + 1), resume(me, next_turn.tile, state)

        for tile in range(line.tiles):
            receive(Message(a.span, int32(tile), line))  # unread, but it must have landed before we exit
            store_state(resume(me, tile, state), a, visit(a, me, 0, tile))
        close_exchange(line)

    return run


def _backward(variant: Variant, g: Geometry, here: Sites, product: weights.Product) -> Callable[..., None]:
    blocks, units, parts, tiles, eager = g.blocks, g.units, g.parts, g.tiles, g.eager
    take_role, following, gather, _, park, resume = roles(g)
    load_weights, own_operand, multiply = product
    send, receive, open_exchange, post, close_exchange, _ = exchange.between_blocks(g)
    (send_locally, receive_locally), as_operand = _within_block(g), _as_operand(variant, g)

    back, feeds = backward(variant), forward(variant).feeds
    partial, totals = places.written(back.main, "partial"), places.written(back.main, "total")
    states, sums = places.written(back.returning, "carried"), [places.scratch(feed.plane) for feed in feeds]
    parameters = places.read([*back.main.values(), *back.returning.values()], "parameter")
    gates = [[back.main[place] for k in feed.links for place in back.results[k]] for feed in feeds]
    posted = [value for values in gates for value in values + [ZERO] * (g.work.gates - len(values))]
    fetch_main, main, store = stages.code(
        here,
        places.written(back.main, "gradient"),
        [list(partial.values()), list(totals.values()), posted],
        [*states, *totals, *parameters],
    )
    fetch_returning, returning, store_late = stages.code(
        here,
        places.written(back.returning, "gradient"),
        [list(states.values()), [back.returning.get(place, place) for place in totals]],
        [*partial, *totals, *parameters, *sums],
    )
    load_parameters, no_totals = stages.loader(here, parameters), stages.loader(here, [ZERO] * len(totals))
    load_last = stages.loader(here, [places.entering(k) if k < len(states) else ZERO for k in range(len(partial))])
    store_first = stages.storer(here, [places.leaving(k) for k in range(len(states))])
    store_totals = stages.storer(here, list(totals))

    sums_starts, tile_numbers = tuple(n * g.sums_bytes for n in range(len(feeds))), tuple(range(tiles))
    runs = tuple(gate * units * g.size // 32 for gate in range(g.work.gates)) * len(feeds)
    operand_starts = tuple(n * g.operand_bytes for n in range(len(feeds)) for _ in range(g.work.gates))
    no_sums, block_tiles = zeros("float32", 4), units // SIDE

    @jit
    def post_gradient(run: int, start: int, value: Jitted, me: Role, site: Site, local: Message) -> None:
        value = as_operand(value, site)
        if me.owner:
            send_locally(0, later_run(me.operand_in, run) + start, value, local)

    @jit
    def send_tile(tile: int, sums: Jitted, start: int, me: Role, message: Message) -> None:
        """Sends one of this warp's tiles to the block that owns its 16 units."""
        number = uint32((ptx.thread() >> 5) // parts * tiles + tile)
        owner, within = int32(number // uint32(block_tiles)), int32(number % uint32(block_tiles))
        send(owner, int32(me.sums_in + start + within * BLOCK_BYTES), sums, message)

    @jit
    def send_sums(start: int, sums: Jitted, me: Role, message: Message) -> None:
        each(send_tile, tile_numbers, sums, start, me, message)

    @jit
    def collect(start: int, me: Role, message: int) -> Jitted:
        return gather(0, me, int32(message + start))

    @jit
    def fetch(a: Jitted, me: Role, turn: Message) -> Jitted:
        """For this turn's step, and for the one after it, whose products it receives."""
        site, later = visit(a, me, a.span - 1 - turn.number, turn.tile), visit(a, me, a.span - turn.number, turn.tile)
        return site, fetch_main(a, site), later, fetch_returning(a, later)

    def run(a: Jitted) -> None:
        me = take_role(a)
        line, site = me.line, visit(a, me, 0, 0)
        open_exchange(line)
        carried = load_last(a, site)
        for tile in range(line.tiles):
            carried, message = load_last(a, visit(a, me, 0, tile)), Message(int32(0), int32(tile), line)
            each(send_sums, sums_starts, no_sums(), me, message)
            post(message)
            park(me, tile, carried)
        carried, operand = resume(me, 0, carried), ptx.pinned(line.base + own_operand())
        matrices = load_weights(a, line.rank * units)
        fixed, totals = load_parameters(a, site), no_totals(a, site)

        turn, turns = Message(int32(0), int32(0), line), int32(0)  # numbered from the last step
        coming = fetch(a, me, turn)
        while turn.number < a.span:
            (site, raw, later, raw_later), next_turn = coming, following(turn)
            sums = each(collect, sums_starts, me, receive(turn))
            if eager:  # a lone block's turn is so short that L2 needs all of it
                coming = fetch(a, me, next_turn)
            state, totals, late = returning(a, later, raw_later, (carried, totals, fixed, sums))
            carried, totals, gradients, results = main(a, site, raw, (state, totals, fixed))
            local = Message(turns, int32(0), line)
            each(post_gradient, runs, operand_starts, gradients, me, site, local)
            place = operand + receive_locally(local)

            store_late(late, a, later)
            store(results, a, site)
            if not eager:  # the product and the exchange are time enough, and the registers are free by now
                coming = fetch(a, me, next_turn)

            message = Message(int32(turn.number + 1), turn.tile, line)
            each(send_sums, sums_starts, multiply(matrices, place), me, message)
            post(message)
            park(me, turn.tile, carried)
            turn, turns, carried = next_turn, int32(turns + 1), resume(me, next_turn.tile, carried)

        for tile in range(line.tiles):
            site, sums = (
                visit(a, me, 0, tile),
                each(collect, sums_starts, me, receive(Message(a.span, int32(tile), line))),
            )
            held = resume(me, tile, carried), totals, fixed, sums
            state, totals, late = returning(a, site, fetch_returning(a, site), held)
            store_late(late, a, site)
            store_first(state, a, site)
        store_totals(totals, a, locate(a, 0, ptx.block_x() // blocks * ROWS + me.row % ROWS, me.unit, me.room))
        close_exchange(line)

    return run
