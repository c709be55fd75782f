"""Work in which a block's threads share values: layer norm, its gradient, and the sums over rows of a backward pass."""

import functools
from collections.abc import Callable

import numpy as np

from ..plan.arguments import SUM_THREADS, computed
from ..plan.phases import THREADS
from . import memory, ptx
from .compiler import Jitted, jit, pick
from .lanes import rsqrt, zeros


@functools.cache
def norm(dtype: str) -> tuple[Jitted, Jitted]:
    """Layer norm of n values and its gradient, by a whole block. Each waits for the stages before and after it."""
    load, store = memory.loader(dtype, 1, 1), memory.storer(dtype, 1)
    real, nothing, load_shared = (
        np.dtype(computed(dtype)).type,
        zeros(computed(dtype), 1),
        ptx.shared_loader(computed(dtype), 1),
    )

    @jit
    def mean(value: Jitted, n: int) -> Jitted:
        """Adds every thread's value in a fixed order."""
        for level in range(5):
            value = value + ptx.butterfly(value, 1 << level)
        if ptx.thread() & 31 == 0:
            ptx.store_shared(ptx.shared_base() + 8 * (ptx.thread() >> 5), value)
        ptx.sync_block()
        total = nothing()
        for warp in range(THREADS // 32):
            total = total + load_shared(ptx.shared_base() + 8 * warp)
        ptx.sync_block()
        return total / real(n)

    @jit
    def normalise(values: int, result: int, n: int, epsilon: float, statistic: int, live: int) -> None:
        """Stores the reciprocal deviation at `statistic`, if anywhere. Values that are not `live` count as zeros."""
        ptx.sync_block()
        total = squares = nothing()
        for i in range(ptx.thread(), n, THREADS):
            total = total + load(values, i, live)
        centre = mean(total, n)
        for i in range(ptx.thread(), n, THREADS):
            deviation = load(values, i, live) - centre
            squares = squares + deviation * deviation
        scale = rsqrt(mean(squares, n) + epsilon)
        for i in range(ptx.thread(), n, THREADS):
            store(result, i, 1, (load(values, i, live) - centre) * scale)
        store(statistic, 0, statistic != 0 and ptx.thread() == 0, scale)
        ptx.sync_block()

    @jit
    def normalise_gradient(normalised: int, gradients: int, n: int, statistic: int) -> None:
        """In place, from the gradients of the normalised values to those of the norm's input."""
        ptx.sync_block()
        total = along = nothing()
        for i in range(ptx.thread(), n, THREADS):
            d = load(gradients, i, 1)
            total, along = total + d, along + d * load(normalised, i, 1)
        total, along, scale = mean(total, n), mean(along, n), load(statistic, 0, 1)
        for i in range(ptx.thread(), n, THREADS):
            store(gradients, i, 1, scale * (load(gradients, i, 1) - total - along * load(normalised, i, 1)))
        ptx.sync_block()

    return normalise, normalise_gradient


def summation(dtype: str) -> Callable[..., None]:
    """The kernel for `Sums`. The grid is (blocks of 32 units, sums), and each warp takes every few rows."""
    load, load_shared = memory.loader(computed(dtype), 1, 1), ptx.shared_loader(computed(dtype), 1)
    store, nothing, warps = memory.storer(dtype, 1), zeros(computed(dtype), 1), SUM_THREADS // 32
    size = np.dtype(computed(dtype)).itemsize

    def add_rows(a: Jitted) -> None:
        lane, source = ptx.thread() & 31, pick(a.sources, ptx.block_y())
        unit, total = 32 * ptx.block_x() + lane, nothing()
        for row in range(ptx.thread() >> 5, a.rows, warps):
            total = total + load(source, row * a.pitch + unit, unit < a.hidden)
        ptx.store_shared(ptx.shared_base() + size * ptx.thread(), total)
        ptx.sync_block()
        if ptx.thread() < 32:
            for warp in range(1, warps):
                total = total + load_shared(ptx.shared_base() + size * (32 * warp + lane))
            store(pick(a.targets, ptx.block_y()), unit, unit < a.hidden, total)

    return add_rows
