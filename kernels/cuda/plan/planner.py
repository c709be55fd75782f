"""Chooses a tier, and how to cut the work up in it. A pure function of the problem and the device's limits."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...problem import Cell, Problem
from . import costs
from .arguments import SIZES
from .geometry import FRAGMENT, ROWS, SIDE, Geometry, Limits, ceil

MAX_CLUSTER = 8  # the largest that every device with clusters can launch
MAX_WARPS = 16
MAX_UNITS = 256
NARROW = 64  # the widest input that a kernel may project itself
SHORT = 192
STEP_THREADS = 256
TIERS = ("block", "cluster", "grid")


class Variant(NamedTuple):
    """What kernels are compiled for. Every other field of a `Problem` is an argument."""

    cell: Cell
    dtype: str
    training: bool
    flags: bool
    feed_scale: bool
    zoneout: bool
    cells: bool
    forward: Geometry | None = None  # None on the step tier
    backward: Geometry | None = None

    @property
    def tier(self) -> str:
        """Of the two passes, the one that reaches furthest."""
        return max((g.tier for g in (self.forward, self.backward) if g), key=TIERS.index, default="step")


def stepwise(problem: Problem) -> Variant:
    return Variant(**{name: getattr(problem, name) for name in Variant._fields if name in Problem._fields})


def choose(problem: Problem, limits: Limits, tf32: bool) -> Variant:
    """The kernels for `problem`. `tf32` says that products in float32 may use TF32."""
    cell = problem.cell
    tensor_cores = limits.capability >= (8, 0) and (tf32 if problem.dtype == "float32" else problem.dtype != "float64")
    # A single step would load the weights on chip only to use them once.
    if not tensor_cores or cell.layer_norm or cell.two_phase or problem.steps == 1:
        return stepwise(problem)
    # T counts only as short or long, so that a new length seldom costs a search, let alone a kernel.
    return _choose(problem._replace(steps=64 if problem.steps <= SHORT else 512), limits)


@functools.lru_cache(maxsize=4096)
def _choose(problem: Problem, limits: Limits) -> Variant:
    options = [ranked(problem, limits, backward) for backward in (False, True)[: 1 + problem.training]]
    if not all(options):
        return stepwise(problem)
    best = [found[0] for found in options]
    if sum(cycles(g, problem, limits) for g in best) > len(best) * costs.stepwise(problem, limits):
        return stepwise(problem)
    return stepwise(problem)._replace(forward=best[0], backward=best[1] if problem.training else None)


def ranked(problem: Problem, limits: Limits, backward: bool) -> list[Geometry]:
    """The geometries that can run one pass of `problem`, the most promising first."""
    inputs = problem.inputs if problem.inputs <= NARROW and not backward else 0
    found = candidates(stepwise(problem), problem.hidden, inputs, backward, limits)
    times = {g: cycles(g, problem, limits) for g in found}
    return sorted((g for g in found if times[g] < math.inf), key=times.__getitem__)


def cycles(g: Geometry, problem: Problem, limits: Limits) -> float:
    """An estimate for one step of the whole batch. Infinite if the batch cannot be run."""
    # Clusters do not straddle the chip's partitions, which leaves some multiprocessors over.
    resident = (limits.multiprocessors * 11 // 12 if g.tier == "cluster" else limits.multiprocessors) // g.blocks
    tiles = tiles_per_group(g, problem, limits, resident)
    count = problem.directions * groups(problem.batch, tiles)
    if not resident or (g.tier == "grid" and count > resident):  # a block that had to queue would hang the rest
        return math.inf
    return costs.persistent(g, problem, limits, tiles, min(count, resident)) * ceil(count, resident)


def tiles_per_group(geometry: Geometry, problem: Problem, limits: Limits, resident: int) -> int:
    """How many tiles each group takes in turn, so that `resident` groups cover the batch in as few waves as shared
    memory allows. One tile's exchange then hides behind the next one's product."""
    wanted = ceil(ceil(problem.batch, ROWS), max(1, resident // problem.directions))
    return ceil(wanted, ceil(wanted, geometry.room(limits.shared)))


def groups(batch: int, tiles: int) -> int:
    """How many groups one direction needs."""
    return ceil(batch, ROWS * tiles)


@functools.cache
def candidates(variant: Variant, hidden: int, inputs: int, backward: bool, limits: Limits) -> tuple[Geometry, ...]:
    """Every geometry that fits the device's registers and shared memory, with the input product and without."""
    fitting = []
    for cut, projected in itertools.product(_cuts(variant, hidden, backward, limits), dict.fromkeys((0, inputs))):
        g = cut._replace(inputs=projected)
        # Each quarter of a multiprocessor has 16,384 registers for its share of the warps, given out in eights.
        registers = min(255, 16384 // (32 * ceil(g.warps, 4)) // 8 * 8)
        g = g._replace(resident=min(g.chunks, (registers - _working_registers(g, variant)) // (FRAGMENT * g.tiles)))
        if g.resident > 0 and g.room(limits.shared):
            fitting.append(g)
    return tuple(fitting)


def _cuts(variant: Variant, hidden: int, backward: bool, limits: Limits) -> Iterator[Geometry]:
    """The ways to give units to blocks and threads."""
    size = SIZES[variant.dtype]
    for units, lanes, crew, parts in itertools.product(
        range(SIDE, MAX_UNITS + 1, SIDE), (1, 2, 4), (1, 2, 4), (1, 2, 4, 8)
    ):
        blocks, warps = ceil(hidden, units), crew * ROWS * units // (32 * lanes)
        if warps > (MAX_WARPS if crew == 1 else 8) or warps % parts or units > ceil(hidden, blocks) + 2 * SIDE:
            continue
        shapes = [("block", 1)] if blocks == 1 else [("grid", blocks + spare) for spare in range(8)]
        # st.async moves whole words.
        if 1 < blocks <= MAX_CLUSTER and limits.capability >= (9, 0) and (backward or lanes * size >= 4):
            shapes.append(("cluster", blocks))
        dealt: dict[str, Geometry] = {}  # the fewest blocks that divide evenly; the spare ones hold zeros
        for tier, count in shapes:
            g = _deal(Geometry(tier, backward, hidden, size, count, units, lanes, warps, parts), variant.cell.gates)
            if g and count <= limits.multiprocessors:
                dealt.setdefault(tier, g)
        yield from dealt.values()


def _deal(g: Geometry, gates: int) -> Geometry | None:
    """Deals whole fragments evenly to the warps, if that can be done."""
    if g.backward:
        tiles, left = divmod(g.blocks * g.units // SIDE, g.warps // g.parts)
        columns = gates * g.units
    else:
        tiles, left = ceil(gates * g.band_units, SIDE), g.band_units < 8 or g.band_units % g.lanes
        columns = g.blocks * g.units
    chunks, over = divmod(columns, g.depth * g.parts)
    return None if left or over else g._replace(tiles=tiles, chunks=chunks)


def _working_registers(g: Geometry, variant: Variant) -> int:
    """A bound on the registers that a thread needs besides weight_hh, fitted to the assembler's reports."""
    per_lane = 3 * variant.cell.gates + (6 if g.backward else 4)
    per_lane += 2 * variant.feed_scale + 4 * variant.zoneout + variant.cells
    if g.backward and g.tier == "block":  # it holds the next turn's record beside this one's
        per_lane += variant.cell.saved + 2
    options = variant.flags + variant.feed_scale + variant.zoneout + variant.cells
    exchange = {"block": 2, "cluster": 2 * g.blocks, "grid": 12}[g.tier]
    projection = g.input_chunks * (FRAGMENT * g.input_tiles + 8) + 4 * g.input_tiles
    return 40 + 4 * options + exchange + projection + 4 * max(g.tiles, 4) + g.lanes * per_lane
