"""The kernel for a step that has no recurrent link: each thread takes one unit of one sequence through all its steps.

The grid is (blocks of the B * H units, D). Nothing hides a load's latency but other loads, so a thread fetches the
inputs of its next few steps while it works on the present few.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...cell.graph import ZERO, substitute
from ..plan import places
from ..plan.backward import backward
from ..plan.forward import Variant, forward
from ..plan.phases import THREADS
from . import ptx, stages
from .compiler import Jitted, each, fold, int32, jit
from .sites import locate, sites

AHEAD = 4


class Thread(NamedTuple):
    row: int
    unit: int
    parameters: Jitted


def kernel(variant: Variant, backwards: bool) -> Callable[..., None]:
    stage = forward(variant).update
    if backwards:  # no products come between the two halves
        main, returning = backward(variant).main, backward(variant).returning
        partial = places.written(main, "partial")
        stage = places.written(main, "gradient", "total")
        stage |= {place: substitute(value, partial) for place, value in returning.items()}
    states, totals = list(places.written(stage, "carried")), list(places.written(stage, "total"))
    carried, parameters = states + totals, places.read(stage.values(), "parameter")
    stored = {place: value for place, value in stage.items() if place not in carried}

    here = sites(variant, backwards)
    fetch, compute, store = stages.code(here, stored, [[stage[place] for place in carried]], carried + parameters)
    begin = stages.loader(here, [places.entering(k) for k in range(len(states))] + [ZERO] * len(totals))
    end = stages.storer(here, [places.leaving(k) for k in range(len(states))] + totals)
    load_parameters, window = stages.loader(here, parameters), tuple(range(AHEAD))

    @jit
    def visit(a: Jitted, me: Thread, turn: int) -> Jitted:
        return locate(a, a.span - 1 - turn if backwards else turn, me.row, me.unit, 1)

    @jit
    def fetch_turn(offset: int, start: int, a: Jitted, me: Thread) -> Jitted:
        return fetch(a, visit(a, me, start + offset))

    @jit
    def take_turn(held: Jitted, offset: int, raw: Jitted, start: int, a: Jitted, me: Thread) -> Jitted:
        if start + offset < a.span:
            site = visit(a, me, start + offset)
            held, results = compute(a, site, raw, (held, me.parameters))
            store(results, a, site)
        return held

    def scan(a: Jitted) -> None:
        number = ptx.block_x() * THREADS + ptx.thread()
        row, unit = int32(number // a.hidden), int32(number % a.hidden)
        site = locate(a, 0, row, unit, 1)
        me, held = Thread(row, unit, load_parameters(a, site)), begin(a, site)
        coming = each(fetch_turn, window, 0, a, me)
        for start in range(0, a.span, AHEAD):
            present, coming = coming, each(fetch_turn, window, start + AHEAD, a, me)
            held = fold(take_turn, held, window, present, start, a, me)
        end(held, a, site)

    return scan
