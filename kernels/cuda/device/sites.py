"""Where a thread is working, and how it reaches each of the `places` in global memory. All tiers share this."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..plan import arguments
from ..plan.backward import backward
from ..plan.forward import Variant, forward, projected_state
from . import memory, ptx
from .compiler import Jitted, int32, jit, pick, uint32
from .lanes import by_draw

pitch = jit(arguments.pitch)


class Site(NamedTuple):
    step: int  # counted in the direction's own order
    t: int  # position in the sequence
    live: int  # how many of its lanes are real units, of a real sequence and step
    room: int  # the same, whatever the sequence and step
    record: int  # number of the row in a (D, span, B, pitch) buffer
    row: int
    unit: int


class Access(NamedTuple):
    """How to reach one kind of place. Each function takes the place's indices first."""

    fetch: Jitted = None  # (a, site) -> raw lanes. Nothing looks at them yet, so the load can be early
    finish: Jitted = None  # (raw, a, site) -> numbers
    store: Jitted = None  # (numbers, a, site)


class Sites(NamedTuple):
    """What threads of `lanes` units need to run the stages of one pass."""

    real: str  # the type that they compute in
    lanes: int
    coarse: bool  # whether tanh may be as rough as a tensor core
    flag: Callable[..., int]  # (a, site)
    kinds: dict[str, Access]
    address: dict[str, Callable[..., int]]  # of the kinds whose planes follow one another: (*indices, a, site)


@jit
def parameter_address(a: Jitted, number: int) -> int:
    return pick(a.second_parameters, number) if ptx.block_y() else pick(a.first_parameters, number)


@jit
def locate(a: Jitted, step: int, row: int, unit: int, room: int) -> Site:
    """The grid's second axis is the direction."""
    d = ptx.block_y()
    position = int32(a.span - 1 - step if d else step)
    t = int32(position + (a.steps - a.first - a.span if d else a.first))
    live = int32(room if (row < a.batch) & (uint32(step) < uint32(a.span)) else 0)
    record = int32((d * a.span + position) * a.batch + row)
    return Site(int32(step), t, live, int32(room), record, int32(row), int32(unit))


@functools.cache
def sites(variant: Variant, backwards: bool, lanes: int = 1, hidden: int = 0, heads: int = 1) -> Sites:
    """H is `hidden`, or if that is 0 an argument."""
    dtype, real, has_flags = variant.dtype, arguments.computed(variant.dtype), variant.flags
    size, narrow_state = arguments.SIZES[dtype], projected_state(variant.cell)
    record_planes, statistics = forward(variant).records, arguments.statistics(variant)
    scratch_planes = forward(variant).scratch
    gradient_planes, total_planes = (
        (backward(variant).gradients, backward(variant).total_planes) if backwards else (0, 0)
    )
    begins = jit(lambda a, site: site.step == (a.span - 1 if backwards else 0))

    # What moves at every step is aligned, so its lanes go together. The caller's other tensors promise nothing.
    width = math.gcd(hidden // heads, lanes)
    fetch, fetch_any = memory.fetcher(dtype, lanes, width), memory.fetcher(dtype, lanes, 1)
    widen, store = memory.widener(dtype), memory.storer(dtype, width)
    load_exact, store_exact = memory.loader(real, lanes, width), memory.storer(real, width)
    load_seeds = memory.loader("int32", lanes, 1)
    widened, unchanged = jit(lambda raw, a, site: widen(raw)), jit(lambda raw, a, site: raw)

    @jit
    def units(a: Jitted) -> int:
        return hidden if hidden else a.hidden

    @jit
    def state_units(k: int, a: Jitted) -> int:
        return a.projection if k == narrow_state else units(a)

    @jit
    def state_live(k: int, base: int, a: Jitted, site: Site) -> int:
        live = min(site.live, a.projection - site.unit) if k == narrow_state else site.live
        return live if base else 0

    @jit
    def state_row(a: Jitted, site: Site) -> int:
        return int32(ptx.block_y() * a.batch + site.row)

    @jit
    def state_index(k: int, a: Jitted, site: Site) -> int:
        return state_row(a, site) * state_units(k, a) + site.unit

    @jit
    def flag(a: Jitted, site: Site) -> int:
        if has_flags:
            return memory.load_flag(a.flags + int32((ptx.block_y() * a.steps + site.t) * a.batch + site.row), site.live)
        return int32(0 if site.live > 0 else 1)

    # The buffers.

    @jit
    def plane_at(plane: int, base: int, row: int, length: int, a: Jitted, site: Site) -> int:
        return memory.row_address(base + size * site.unit, row, size * pitch(length)) + size * plane * units(a)

    address = {
        "record": jit(lambda n, a, s: plane_at(n, a.records, s.record, record_planes * units(a) + statistics, a, s)),
        "gradient": jit(lambda n, a, s: plane_at(n, a.gradients, s.record, gradient_planes * units(a), a, s)),
        "scratch": jit(lambda n, a, s: plane_at(n, a.scratch, state_row(a, s), scratch_planes * units(a), a, s)),
    }

    def planes(at: Jitted) -> Access:
        return Access(
            jit(lambda plane, a, site: fetch(at(plane, a, site), 0, site.live)),
            widened,
            jit(lambda plane, value, a, site: store(at(plane, a, site), 0, site.live, value)),
        )

    scratch_at = address["scratch"]

    @jit
    def fetch_projected(plane: int, a: Jitted, site: Site) -> Jitted:
        return fetch(scratch_at(plane, a, site), 0, state_live(narrow_state, 1, a, site))

    @jit
    def total_index(plane: int, a: Jitted, site: Site) -> int:
        return ((site.row * a.directions + ptx.block_y()) * total_planes + plane) * units(a) + site.unit

    @jit
    def fetch_total(plane: int, a: Jitted, site: Site) -> Jitted:
        return load_exact(a.totals, total_index(plane, a, site), site.live if a.totals else 0)

    @jit
    def store_total(plane: int, value: Jitted, a: Jitted, site: Site) -> None:
        store_exact(a.totals, total_index(plane, a, site), site.live if a.totals else 0, value)

    # The call's tensors.

    @jit
    def given_at(k: int, gate: int, a: Jitted, site: Site) -> int:
        x = pick(a.sequences, k)
        return x.address + size * (site.t * x.step + site.row * x.row + gate * units(a) + site.unit)

    @jit
    def fetch_parameter(k: int, gate: int, a: Jitted, site: Site) -> Jitted:
        return fetch_any(parameter_address(a, k), gate * units(a) + site.unit, site.room)

    @jit
    def fetch_output(k: int, a: Jitted, site: Site) -> Jitted:
        y, column = pick(a.outputs, k), ptx.block_y() * state_units(k, a) + site.unit
        return fetch(y.address, site.t * y.step + site.row * y.row + column, state_live(k, y.address, a, site))

    @jit
    def store_output(k: int, value: Jitted, a: Jitted, site: Site) -> None:
        y, column = pick(a.outputs, k), ptx.block_y() * state_units(k, a) + site.unit
        at = memory.row_address(y.address + size * column, site.t * a.batch + site.row, size * y.row)
        store(at, 0, state_live(k, 1, a, site), value)

    @jit
    def fetch_entering(k: int, a: Jitted, site: Site) -> Jitted:
        base = pick(a.entering, k)
        return fetch_any(base, state_index(k, a, site), state_live(k, base, a, site))

    @jit
    def store_leaving(k: int, value: Jitted, a: Jitted, site: Site) -> None:
        base = pick(a.leaving, k)
        store(base, state_index(k, a, site), state_live(k, base, a, site), value)

    @jit
    def fetch_seeds(k: int, a: Jitted, site: Site) -> Jitted:
        index = k * a.seed_stride + state_row(a, site) * units(a) + site.unit
        return load_seeds(a.seeds, index, site.live if a.seeds else 0)

    # The step tier's carry is unrounded: in 16 bits, small updates to an LSTM's c would be lost.

    @jit
    def carry_index(plane: int, a: Jitted, site: Site) -> int:
        return (plane * a.directions * a.batch + state_row(a, site)) * units(a) + site.unit

    @jit
    def fetch_partial(plane: int, a: Jitted, site: Site) -> Jitted:
        return load_exact(a.carry, carry_index(plane, a, site), site.live)

    @jit
    def store_partial(plane: int, value: Jitted, a: Jitted, site: Site) -> None:
        store_exact(a.carry, carry_index(plane, a, site), site.live if a.carry else 0, value)

    @jit
    def fetch_carried(k: int, a: Jitted, site: Site) -> Jitted:
        return widen(fetch_entering(k, a, site)) if begins(a, site) else fetch_partial(k, a, site)

    @jit
    def store_carried(k: int, value: Jitted, a: Jitted, site: Site) -> None:
        store_partial(k, value, a, site)
        store_leaving(k, value, a, site)

    kinds = {name: planes(at) for name, at in address.items()} | {
        "projected": Access(fetch_projected, widened),
        "total": Access(fetch_total, unchanged, store_total),
        "given": Access(jit(lambda k, gate, a, site: fetch(given_at(k, gate, a, site), 0, site.live)), widened),
        "parameter": Access(fetch_parameter, widened),
        "output": Access(fetch_output, widened, store_output),
        "entering": Access(fetch_entering, widened),
        "leaving": Access(store=store_leaving),
        "mask": Access(jit(lambda a, s: fetch_any(a.mask, state_index(0, a, s), state_live(0, 1, a, s))), widened),
        "kept": Access(fetch_seeds, jit(lambda raw, a, s: by_draw(raw, s.t, a.threshold, a.seeds != 0, a.zoneout))),
        "partial": Access(fetch_partial, unchanged, store_partial),
        "carried": Access(fetch_carried, unchanged, store_carried),
    }
    return Sites(real, lanes, hidden > 0 or real != dtype, flag, kinds, address | {"given": given_at})
