"""One step of one thread's units: the cell's equations with the options around them. All tiers share it.

The options come down to three mechanisms. A flag byte skips or resets a row. A scale multiplies what feeds the
recurrent product. Zoneout blends the new state with the old. `variant` is a compile-time constant, so the code for
an option that is off is never emitted.
"""

import functools
import math
import operator
from typing import NamedTuple

from ... import cells
from ...problem import RESET, SKIP
from ..plan import arguments
from ..plan.planner import Variant
from . import memory
from .compiler import Jitted, each, int32, jit, namespace, uint32
from .lanes import arithmetic, by_draw, where, zeros

pitch = jit(arguments.pitch)
add = operator.add


class Site(NamedTuple):
    """Where a thread is working. Indices count elements."""

    t: int  # position in the sequence
    live: int  # how many of its lanes are real units, of a real sequence and step
    state: int  # index in a (D, B, H) tensor
    flag: int  # index in the flags
    record: int  # number of the row in a (D, span, B, pitch) buffer
    row: int
    unit: int
    column: int  # index along the D*H axis of y


class Controls(NamedTuple):
    """The options' inputs for one step, as loaded. Nothing looks at them until the step, so the loads can be early."""

    flag: int
    raw_scale: Jitted
    h_seeds: Jitted
    c_seeds: Jitted


@functools.cache
def step_functions(variant: Variant, lanes: int = 1, hidden: int = 0) -> Jitted:
    """The device functions below, by name, for threads of `lanes` units. H is `hidden`, or if that is 0 an argument."""
    cell, dtype, training = variant.cell, variant.dtype, variant.training
    has_flags, has_scale, has_zoneout, has_cells = variant.flags, variant.feed_scale, variant.zoneout, variant.cells
    real = arguments.computed(dtype)
    numbers = arithmetic(real, coarse=hidden > 0 or real != dtype)
    cell_forward, cell_backward = _equations(cell, numbers)
    zero, one, nothing = numbers.constant(0), numbers.constant(1), zeros(real, lanes)
    planes, has_c = arguments.planes(cell, training), cell.has_c
    gates, saved_values, reads_h = tuple(range(cell.gates)), tuple(range(cell.saved)), cell.kind == "gru"

    # What moves at every step is aligned, so its lanes go together. The caller's other tensors promise nothing.
    width, itemsize = math.gcd(hidden, lanes), arguments.SIZES[dtype]
    fetch, fetch_any = memory.fetcher(dtype, lanes, width), memory.fetcher(dtype, lanes, 1)
    widen, load, store = memory.widener(dtype), memory.loader(dtype, lanes, width), memory.storer(dtype, width)
    load_seeds = memory.loader("int32", lanes, 1)
    no_seeds = zeros("int32", lanes)

    @jit
    def hidden_size(a: Jitted) -> int:
        return hidden if hidden else a.hidden

    @jit
    def locate(a: Jitted, d: int, step: int, row: int, unit: int) -> Site:
        size = hidden_size(a)
        position = int32(a.span - 1 - step if d else step)
        t = int32(position + (a.steps - a.first - a.span if d else a.first))
        live = int32(size - unit if (row < a.batch) & (uint32(step) < uint32(a.span)) else 0)
        record = int32((d * a.span + position) * a.batch + row)
        flag = int32((d * a.steps + t) * a.batch + row)
        return Site(t, live, int32(d * a.batch + row) * size + unit, flag, record, row, unit, d * size + unit)

    @jit
    def planes_at(base: int, count: int, a: Jitted, site: Site) -> int:
        """The address of our units in the first plane of the buffer at `base`, whose rows have `count` planes."""
        size = hidden_size(a)
        return memory.row_address(base + itemsize * site.unit, site.record, itemsize * pitch(count * size))

    @jit
    def output_at(base: int, a: Jitted, site: Site) -> int:
        """The address of our units in a (T, B, D*H) tensor."""
        row_bytes = itemsize * a.directions * a.hidden
        return memory.row_address(base + itemsize * site.column, site.t * a.batch + site.row, row_bytes)

    @jit
    def fetch_plane(plane: int, a: Jitted, site: Site) -> Jitted:
        return fetch(planes_at(a.records, planes.records, a, site), plane * hidden_size(a), site.live)

    @jit
    def store_plane(plane: int, value: Jitted, base: int, count: int, a: Jitted, site: Site) -> None:
        store(planes_at(base, count, a, site), plane * hidden_size(a), site.live, value)

    @jit
    def load_optional(base: int, index: int, live: int) -> Jitted:
        return widen(fetch_any(base, index, live if base else 0))

    @jit
    def load_parameter(gate: int, base: int, size: int, unit: int) -> Jitted:
        return load_optional(base, gate * size + unit, size - unit)

    @jit
    def load_state(h: int, c: int, site: Site) -> Jitted:
        return load_optional(h, site.state, site.live), load_optional(c, site.state, site.live) if has_c else nothing()

    @jit
    def store_state(a: Jitted, site: Site, h: Jitted, c: Jitted) -> None:
        store(a.h_out, site.state, site.live, h)
        if has_c:
            store(a.c_out, site.state, site.live, c)

    @jit
    def load_controls(a: Jitted, site: Site) -> Controls:
        flag = memory.load_byte(a.flags + site.flag, site.live) if has_flags else int32(0)
        raw_scale = fetch_any(a.feed_scale, site.state, site.live) if has_scale else nothing()
        h_seeds = c_seeds = no_seeds()
        if has_zoneout:
            live = site.live if a.seeds else 0
            h_seeds = load_seeds(a.seeds, site.state, live)
            if has_c:
                c_seeds = load_seeds(a.seeds, a.directions * a.batch * a.hidden + site.state, live)
        return Controls(flag, raw_scale, h_seeds, c_seeds)

    @jit
    def scale(controls: Controls) -> Jitted:
        return widen(controls.raw_scale) if has_scale else nothing() + one

    @jit
    def after_reset(value: Jitted, flag: int) -> Jitted:
        """`value`, or zero in a row that this step resets. Whatever is linear in the state can go through here."""
        return where((flag & RESET) != 0, zero, value)

    @jit
    def keep(a: Jitted, site: Site, seeds: Jitted) -> Jitted:
        """The share of the old state that zoneout keeps: a draw of 0 or 1, or their expectation."""
        return where(a.seeds != 0, by_draw(seeds, site.t, a.threshold, nothing() + one, zero), a.zoneout)

    @jit
    def step_forward(
        a: Jitted, site: Site, controls: Controls, gx: Jitted, gh: Jitted, state: Jitted, mixed: Jitted
    ) -> Jitted:
        """The new (h, c), the saved values and the inner value. `state` and `gh` have been through `after_reset`."""
        h, c, saved, inner = cell_forward(gx, gh, state[0], state[1], mixed)
        if has_zoneout:
            keep_h, keep_c = keep(a, site, controls.h_seeds), keep(a, site, controls.c_seeds)
            h, c = keep_h * state[0] + (one - keep_h) * h, keep_c * state[1] + (one - keep_c) * c
        return each(where, (controls.flag & SKIP) != 0, state, (h, c)), saved, inner

    @jit
    def store_step(a: Jitted, site: Site, flag: int, before: Jitted, after: Jitted, saved: Jitted) -> None:
        """Writes a forward step's outputs and, in training, its record."""
        h, c = each(where, (flag & SKIP) != 0, zero, after)
        store(output_at(a.y, a, site), 0, site.live, h)
        if has_cells:
            store(output_at(a.cells, a, site), 0, site.live, c)
        if training:
            each(store_plane, each(add, saved_values, planes.saved), saved, a.records, planes.records, a, site)
            store_plane(planes.h, before[0], a.records, planes.records, a, site)
            if has_c:
                store_plane(planes.c, before[1], a.records, planes.records, a, site)

    @jit
    def fetch_record(a: Jitted, site: Site) -> Jitted:
        """What a backward step reads, raw: the saved values, the state that entered, and the outputs' gradients."""
        saved = each(fetch_plane, each(add, saved_values, planes.saved), a, site)
        dy = fetch(a.y, site.t * a.y_step + site.row * a.y_row + site.column, site.live if a.y else 0)
        # dy stands in for whatever this variant never looks at.
        h = fetch_plane(planes.h, a, site) if reads_h else dy
        c = fetch_plane(planes.c, a, site) if has_c else dy
        d_cells = fetch(output_at(a.cells, a, site), 0, site.live if a.cells else 0) if has_cells else dy
        return saved, (h, c, dy, d_cells)

    @jit
    def step_back(
        a: Jitted, site: Site, controls: Controls, record: Jitted, carried: Jitted, mixed: Jitted, d_inner: Jitted
    ) -> Jitted:
        """Takes `carried`, the gradient of (h, c), back through a step, leaving out the recurrent product.

        Returns the gradients of the two pre-activations, of the state that entered, and of `mixed`.
        """
        saved, (h, c, dy, d_cells) = each(widen, record[0]), each(widen, record[1])
        dh, dc = carried[0] + dy, carried[1] + d_cells if has_cells else carried[1]
        if has_zoneout:
            kept_h, kept_c = keep(a, site, controls.h_seeds) * dh, keep(a, site, controls.c_seeds) * dc
            dgx, dgh, dh_in, dc_in, d_mixed = cell_backward(saved, h, c, dh - kept_h, dc - kept_c, mixed, d_inner)
            entered = (kept_h + dh_in, kept_c + dc_in)
        else:
            dgx, dgh, dh_in, dc_in, d_mixed = cell_backward(saved, h, c, dh, dc, mixed, d_inner)
            entered = (where(True, dh_in, dh), dc_in)  # as lanes, even where the cell returns a bare zero
        skip = (controls.flag & SKIP) != 0
        entered = each(after_reset, each(where, skip, carried, entered), controls.flag)
        return each(where, skip, zero, dgx), each(where, skip, zero, dgh), entered, where(skip, zero, d_mixed)

    @jit
    def store_gradients(a: Jitted, site: Site, dgx: Jitted, dgh: Jitted) -> None:
        each(store_plane, gates, dgx, a.gradients, planes.gradients, a, site)
        if planes.d_recurrent:
            each(store_plane, each(add, gates, planes.d_recurrent), dgh, a.gradients, planes.gradients, a, site)

    return namespace(
        nothing=nothing,
        widen=widen,
        load=load,
        store=store,
        locate=locate,
        fetch_plane=fetch_plane,
        store_plane=store_plane,
        load_parameter=load_parameter,
        load_state=load_state,
        store_state=store_state,
        load_controls=load_controls,
        scale=scale,
        after_reset=after_reset,
        step_forward=step_forward,
        store_step=store_step,
        fetch_record=fetch_record,
        step_back=step_back,
        store_gradients=store_gradients,
    )


_equations = functools.cache(cells.equations)
