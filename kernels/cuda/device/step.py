"""The step tier's kernels: between two of cuBLAS's products, everything else that a step does, in both directions.

A thread takes one unit. The grid is (B, D, blocks of units), except that under layer norm one block takes a whole
row, in stages with barriers between them. A GRU whose reset gate comes first has a product in the middle of its
step, so its passes each have two kernels: an opening one, and the main one.
"""

import functools
from collections.abc import Callable

import numpy as np

from ...cells import NORM_EPSILON
from ...problem import RESET
from ..plan import arguments
from ..plan.planner import STEP_THREADS, Variant
from . import memory, ptx
from .compiler import Jitted, each, int32, jit
from .lanes import rsqrt, zeros
from .unit import pitch, step_functions

WARPS = STEP_THREADS // 32


@functools.cache
def _norm(dtype: str) -> tuple[Jitted, Jitted]:
    """Layer norm of n values and its gradient, by a whole block. Each waits for the stages before and after it."""
    computed = arguments.computed(dtype)
    load, store, load_shared = memory.loader(dtype, 1, 1), memory.storer(dtype, 1), ptx.shared_loader(computed, 1)
    real, nothing = np.dtype(computed).type, zeros(computed, 1)
    epsilon = real(NORM_EPSILON)

    @jit
    def mean(value: Jitted, n: int) -> Jitted:
        """Adds every thread's value in a fixed order."""
        for level in range(5):
            value = value + ptx.butterfly(value, 1 << level)
        if ptx.thread() & 31 == 0:
            ptx.store_shared(ptx.shared_base() + 8 * (ptx.thread() >> 5), value)
        ptx.sync_block()
        total = nothing()
        for warp in range(WARPS):
            total = total + load_shared(ptx.shared_base() + 8 * warp)
        ptx.sync_block()
        return total / real(n)

    @jit
    def normalise(values: int, n: int, statistic: int, live: int) -> None:
        """In place. Stores the reciprocal deviation at `statistic`. Values that are not `live` count as zeros."""
        ptx.sync_block()
        total = squares = nothing()
        for i in range(ptx.thread(), n, STEP_THREADS):
            total = total + load(values, i, live)
        centre = mean(total, n)
        for i in range(ptx.thread(), n, STEP_THREADS):
            deviation = load(values, i, live) - centre
            squares = squares + deviation * deviation
        scale = rsqrt(mean(squares, n) + epsilon)
        for i in range(ptx.thread(), n, STEP_THREADS):
            store(values, i, 1, (load(values, i, live) - centre) * scale)
        store(statistic, 0, ptx.thread() == 0, scale)
        ptx.sync_block()

    @jit
    def normalise_gradient(result: int, gradients: int, gains: int, normalised: int, n: int, statistic: int) -> None:
        """`gradients` are those of the normalised values times their gains."""
        ptx.sync_block()
        total = along = nothing()
        for i in range(ptx.thread(), n, STEP_THREADS):
            d = load(gradients, i, 1) * load(gains, i, 1)
            total, along = total + d, along + d * load(normalised, i, 1)
        total, along, scale = mean(total, n), mean(along, n), load(statistic, 0, 1)
        for i in range(ptx.thread(), n, STEP_THREADS):
            d = load(gradients, i, 1) * load(gains, i, 1)
            store(result, i, 1, scale * (d - total - along * load(normalised, i, 1)))
        ptx.sync_block()

    return normalise, normalise_gradient


def kernel(variant: Variant, backward: bool, opening: bool) -> Callable[..., None]:
    cell = variant.cell
    u = step_functions(variant)
    normalise, normalise_gradient = _norm(variant.dtype)

    planes = arguments.planes(cell, variant.training)
    gate_count, direct_count = cell.gates, cell.recurrent_gates
    gates, direct_gates = tuple(range(gate_count)), tuple(range(direct_count))
    normed, has_c, two_phase, has_scale = cell.layer_norm, cell.has_c, cell.two_phase, variant.feed_scale
    opens, closes = opening or cell.reset_after, not opening
    size = arguments.SIZES[variant.dtype]
    statistics = arguments.STATISTICS

    @jit
    def units(a: Jitted) -> range:
        start = ptx.block_z() * STEP_THREADS + ptx.thread()
        return range(start, a.hidden if normed else min(start + 1, a.hidden), STEP_THREADS)

    @jit
    def visit(a: Jitted, step: int, unit: int) -> Jitted:
        return u.locate(a, ptx.block_y(), step, ptx.block_x(), int32(unit))

    # The addresses of this row's planes.

    @jit
    def record(a: Jitted, plane: int) -> int:
        return a.records + size * (visit(a, a.step, 0).record * pitch(planes.records * a.hidden) + plane * a.hidden)

    @jit
    def gradient(a: Jitted, plane: int) -> int:
        return a.gradients + size * (visit(a, a.step, 0).record * pitch(planes.gradients * a.hidden) + plane * a.hidden)

    @jit
    def scratch(a: Jitted, plane: int) -> int:
        row = visit(a, a.step, 0).record if planes.keeps_scratch else ptx.block_y() * a.batch + ptx.block_x()
        return a.scratch + size * (row * pitch(planes.scratch * a.hidden + statistics) + plane * a.hidden)

    @jit
    def statistic(a: Jitted, which: int) -> int:
        return scratch(a, planes.scratch) + size * which

    @jit
    def affine(gate: int, value: Jitted, gain: int, bias: int, a: Jitted, unit: int) -> Jitted:
        if normed:
            value = value * u.load_parameter(gate, gain, a.hidden, unit)
        return value + u.load_parameter(gate, bias, a.hidden, unit)

    @jit
    def load_product(gate: int, a: Jitted, unit: int, live: int) -> Jitted:
        return u.load(scratch(a, gate), unit, live)

    @jit
    def load_mixed(a: Jitted, p: Jitted, unit: int) -> Jitted:
        value = load_product(planes.mixed, a, unit, 1)
        if has_c:
            return affine(0, value, p.gain_c, p.bias_c, a, unit)
        return affine(planes.mixed, value, p.gain_hh, p.bias_hh, a, unit)

    # Rounding a 16-bit layer's c at every step would lose small updates to it, so the state also goes on unrounded.
    rounds = variant.dtype in arguments.HALVES
    load_exact, store_exact = memory.loader("float32", 1, 1), memory.storer("float32", 1)

    @jit
    def c_index(a: Jitted, site: Jitted) -> int:
        return a.directions * a.batch * a.hidden + site.state

    @jit
    def load_carry(a: Jitted, site: Jitted) -> Jitted:
        if rounds:
            return load_exact(a.carry, site.state, 1), load_exact(a.carry, c_index(a, site), has_c)
        return u.load_state(a.h_out, a.c_out, site)

    @jit
    def store_carry(a: Jitted, site: Jitted, state: Jitted) -> None:
        u.store_state(a, site, state[0], state[1])
        if rounds:
            store_exact(a.carry, site.state, a.carry != 0, state[0])
            store_exact(a.carry, c_index(a, site), has_c and a.carry != 0, state[1])

    @jit
    def has_product(a: Jitted) -> bool:
        """False where h is zero: after a reset, and at the start, where the host then leaves the product out."""
        return u.load_controls(a, visit(a, a.step, 0)).flag & RESET == 0 and (a.step > 0 or a.h_in != 0)

    @jit
    def forward_cell(a: Jitted, p: Jitted, final: bool) -> None:
        live = has_product(a)
        for unit in units(a):
            site = visit(a, a.step, unit)
            controls, raw = u.load_controls(a, site), each(u.fetch_plane, gates, a, site)
            gx = each(affine, gates, each(u.widen, raw), p.gain_ih, p.bias_ih, a, unit)
            gh = each(load_product, direct_gates, a, unit, live)
            gh = each(affine, direct_gates, gh, p.gain_hh, p.bias_hh, a, unit)
            state = load_carry(a, site) if a.step > 0 else u.load_state(a.h_in, a.c_in, site)
            before = each(u.after_reset, state, controls.flag)
            mixed = load_mixed(a, p, unit) if two_phase and final else u.nothing()
            after, saved, inner = u.step_forward(a, site, controls, gx, gh, before, mixed)
            if final:
                u.store_step(a, site, controls.flag, before, after, saved)
                store_carry(a, site, after)
                if has_scale:
                    u.store(a.feed, site.state, 1, after[0] * u.scale(controls))
            else:
                u.store(scratch(a, planes.inner), unit, 1, inner if has_c else inner * u.scale(controls))

    def forward(a: Jitted, first_direction: Jitted, second_direction: Jitted) -> None:
        p = second_direction if ptx.block_y() else first_direction
        if opens:
            if normed:
                normalise(record(a, 0), gate_count * a.hidden, statistic(a, 0), 1)
                normalise(scratch(a, 0), direct_count * a.hidden, statistic(a, 1), has_product(a))
            if two_phase:
                forward_cell(a, p, False)
        if closes:
            if normed and two_phase:
                normalise(scratch(a, planes.mixed), a.hidden, statistic(a, 2), 1)
            forward_cell(a, p, True)

    @jit
    def load_carried(a: Jitted, unit: int) -> Jitted:
        """The gradient of the state that left this step, with the path through the next step's product."""
        if a.step == a.span - 1:
            return u.load_state(a.h_in, a.c_in, visit(a, a.step, unit))
        later = visit(a, a.step + 1, unit)
        controls, (dh, dc) = u.load_controls(a, later), load_carry(a, later)
        return dh + u.after_reset(u.scale(controls) * u.load(a.feed, later.state, 1), controls.flag), dc

    @jit
    def backward_cell(a: Jitted, p: Jitted, final: bool) -> None:
        for unit in units(a):
            site = visit(a, a.step, unit)
            controls = u.load_controls(a, site)
            mixed = load_mixed(a, p, unit) if has_c and two_phase else u.nothing()
            d_inner = u.load(a.d_inner, site.state, 1) if two_phase and final else u.nothing()
            d_inner = d_inner if has_c else d_inner * u.scale(controls)
            dgx, dgh, entered, d_mixed = u.step_back(
                a, site, controls, u.fetch_record(a, site), load_carried(a, unit), mixed, d_inner
            )
            if final:
                u.store_gradients(a, site, dgx, dgh)
                store_carry(a, site, entered)
            else:
                u.store_plane(planes.d_mixed, d_mixed, a.gradients, planes.gradients, a, site)

    def backward_(a: Jitted, first_direction: Jitted, second_direction: Jitted) -> None:
        p = second_direction if ptx.block_y() else first_direction
        if closes and a.step < 0:  # one more launch completes the gradient of the initial state
            for unit in units(a):
                dh, dc = load_carried(a, unit)
                u.store_state(a, visit(a, 0, unit), dh, dc)
            return
        if opens and two_phase:
            backward_cell(a, p, False)
            if normed:
                result, gains = a.d_inner + size * visit(a, 0, 0).state, p.gain_c
                if not has_c:
                    result = gradient(a, planes.d_recurrent_product + planes.mixed)
                    gains = p.gain_hh + size * planes.mixed * a.hidden
                normalise_gradient(
                    result, gradient(a, planes.d_mixed), gains, scratch(a, planes.mixed), a.hidden, statistic(a, 2)
                )
        if closes:
            backward_cell(a, p, True)
            if normed:
                result, n = gradient(a, planes.d_input_product), gate_count * a.hidden
                normalise_gradient(result, gradient(a, 0), p.gain_ih, record(a, 0), n, statistic(a, 0))
                result, n = gradient(a, planes.d_recurrent_product), direct_count * a.hidden
                normalise_gradient(
                    result, gradient(a, planes.d_recurrent), p.gain_hh, scratch(a, 0), n, statistic(a, 1)
                )

    return backward_ if backward else forward
