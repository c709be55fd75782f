"""The step tier's kernels: between two rounds of cuBLAS's products, everything else that a step does.

A thread takes one unit, and the grid is (B, D, blocks of units). Where the cell has a norm, one block takes a whole
row instead, with barriers round each norm.
"""

from collections.abc import Callable

import numpy as np

from ...problem import SKIP
from ..plan import arguments
from ..plan.forward import Variant, forward
from ..plan.phases import THREADS, Norm, Work, has_norm, norms, phases
from ..plan.places import Stage
from . import ptx, rows, stages
from .compiler import Jitted, jit, table
from .sites import locate, sites


def kernel(variant: Variant, backwards: bool, number: int) -> Callable[..., None]:
    """That of one of the `phases`."""
    phase = phases(variant, backwards)[number]
    work, next_step = (_run(variant, backwards, part) for part in (phase.work, phase.next_step))

    def whole_pass(a: Jitted) -> None:
        for turn in range(a.span):
            work(a, a.span - 1 - turn if backwards else turn, ptx.block_x())

    # The host makes one more launch, at step -1, for the part that it has no neighbouring step to queue with.
    def one_step(a: Jitted) -> None:
        if backwards and a.step + 1 < a.span:
            next_step(a, a.step + 1, ptx.block_x())
        if a.step >= 0:
            work(a, a.step, ptx.block_x())
        if not backwards and a.step + 1 < a.span:
            next_step(a, a.step + 1, ptx.block_x())

    return one_step if phase.feeds else whole_pass


def input_norms(variant: Variant, backwards: bool) -> Callable[..., None]:
    """The kernel for the norms of the input links. The grid is (steps * B, D)."""
    work = _run(variant, backwards, norms(variant, backwards, 0))

    def all_steps(a: Jitted) -> None:
        work(a, ptx.block_x() // a.batch, ptx.block_x() % a.batch)

    return all_steps


def _run(variant: Variant, backwards: bool, work: Work) -> Jitted:
    """`run(a, step, row)`."""
    runs = (_norm(variant, backwards, x) if isinstance(x, Norm) else _stage(variant, backwards, x) for x in work)
    return table([(run,) for run in runs])


def _stage(variant: Variant, backwards: bool, stage: Stage) -> Jitted:
    fetch, compute, store = stages.code(sites(variant, backwards), stage)
    whole_row = has_norm(variant)

    @jit
    def run(a: Jitted, step: int, row: int) -> None:
        start = ptx.block_z() * THREADS + ptx.thread()
        for unit in range(start, a.hidden if whole_row else min(start + 1, a.hidden), THREADS):
            site = locate(a, step, row, unit, 1)
            store(compute(a, site, fetch(a, site), ())[0], a, site)

    return run


def _norm(variant: Variant, backwards: bool, norm: Norm) -> Jitted:
    here, (normalise, normalise_gradient) = sites(variant, backwards), rows.norm(variant.dtype)
    addresses = table([(here.address[place.operation], *place.detail) for place in (norm.values, norm.result)])
    record_at, load_flag, training = here.address["record"], here.flag, variant.training
    planes, offset = forward(variant).records, norm.number * arguments.SIZES[variant.dtype]
    gates, epsilon = norm.gates, np.dtype(here.real).type(norm.epsilon)

    @jit
    def run(a: Jitted, step: int, row: int) -> None:
        site = locate(a, step, row, 0, 1)
        values, result = addresses(a, site)
        statistic = record_at(planes, a, site) + offset if training else 0
        if backwards:
            normalise_gradient(values, result, gates * a.hidden, statistic)
        else:  # a skipped step's input may be NaN, which the norm's gradient would pass on
            normalise(values, result, gates * a.hidden, epsilon, statistic, load_flag(a, site) & SKIP == 0)

    return run
