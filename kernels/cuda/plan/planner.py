"""Chooses a tier, and how to cut the work up in it. A pure function of the problem and the device's limits."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...cell.graph import leaves
from ...problem import Problem
from . import costs, places
from .arguments import SIZES
from .backward import backward
from .forward import Variant, forward
from .geometry import FRAGMENT, ROWS, SIDE, Geometry, Limits, Work, ceil
from .phases import has_norm

MAX_CLUSTER = 8  # the largest that every device with clusters can launch
MAX_WARPS = 16
MAX_UNITS = 256
NARROW = 64  # the widest input that a kernel may project itself
SHORT = 192
RUNNERS_UP = 2
TIERS = ("block", "cluster", "grid")


class Plan(NamedTuple):
    """The kernels for one layer."""

    variant: Variant
    forward: Geometry | None = None  # None where no weights stay on chip
    backward: Geometry | None = None

    @property
    def tier(self) -> str:
        """Of the two passes, the one that reaches furthest."""
        default = "step" if any(feed.weighted for feed in forward(self.variant).feeds) else "scan"
        return max((g.tier for g in (self.forward, self.backward) if g), key=TIERS.index, default=default)


def plans(problem: Problem, limits: Limits, tf32: bool) -> tuple[Plan, ...]:
    """The best plan for a layer, then others worth timing. `tf32` says that products in float32 may use TF32."""
    variant = Variant.of(problem)
    tensor_cores = limits.capability >= (8, 0) and (tf32 if problem.dtype == "float32" else problem.dtype != "float64")
    # A single step would load the weights on chip only to use them once.
    if not tensor_cores or not can_persist(variant) or problem.steps == 1:
        return (Plan(variant),)
    # T counts only as short or long, so that a new length seldom costs a search, let alone a kernel.
    return _plans(problem._replace(steps=64 if problem.steps <= SHORT else 512, initial=False), limits)


def can_persist(variant: Variant) -> bool:
    """Whether the step is one round of products with the same heads, and has no norm but its inputs'."""
    cell = variant.cell
    recurrent = [link for link in cell.links if not link.is_input]
    plain = all(link.weight and not link.projects and link.heads == recurrent[0].heads for link in recurrent)
    return plain and len(cell.rounds) == 2 and not has_norm(variant)


@functools.lru_cache(maxsize=4096)
def _plans(problem: Problem, limits: Limits) -> tuple[Plan, ...]:
    stepwise = Plan(Variant.of(problem))
    options = [ranked(problem, limits, backwards) for backwards in (False, True)[: 1 + problem.training]]
    if not all(options):
        return (stepwise,)
    # After the first few comes the best of each tier, with the input product and without.
    kinds = [{(g.tier, g.inputs): g for g in reversed(found)}.values() for found in options]
    short = [
        list(dict.fromkeys([*found[: 1 + RUNNERS_UP], *sorted(best, key=found.index)]))
        for found, best in zip(options, kinds, strict=True)
    ]
    pairs = ([found[n if n < len(found) else 0] for found in short] for n in range(max(map(len, short))))
    persistent = [Plan(stepwise.variant, *pair) for pair in pairs]
    slower = sum(cycles(found[0], problem, limits) - costs.stepwise(problem, limits) for found in options) > 0
    return (stepwise, *persistent) if slower else (*persistent, stepwise)


def ranked(problem: Problem, limits: Limits, backwards: bool) -> list[Geometry]:
    """The geometries that can run one pass of `problem`, the most promising first."""
    variant = Variant.of(problem)
    projects = not backwards and _can_project(variant) and problem.inputs[0] <= NARROW
    found = candidates(variant, problem.hidden, problem.inputs[0] if projects else 0, backwards, limits)
    times = {g: cycles(g, problem, limits) for g in found}
    return sorted((g for g in found if times[g] < math.inf), key=times.__getitem__)


def _can_project(variant: Variant) -> bool:
    """Whether there is one input product, which has the shape of the recurrent one and can arrive with it."""
    link, work = variant.cell.links[0], _work(variant, False)
    alike = variant.cell.sequences == work.operands == 1 and link.gates == work.gates and link.weight and not link.gain
    return bool(alike) and not places.read((feed.operand for feed in forward(variant).feeds), "record")


def _work(variant: Variant, backwards: bool) -> Work:
    links, feeds = variant.cell.links, forward(variant).feeds
    gates = max(sum(links[k].gates for k in feed.links) for feed in feeds)
    carried = len(places.written(backward(variant).main, "partial")) if backwards else variant.cell.states
    return Work(gates, len(feeds), links[-1].heads, carried)


def cycles(g: Geometry, problem: Problem, limits: Limits) -> float:
    """An estimate for one step of the whole batch. Infinite if the batch cannot be run."""
    # Clusters do not straddle the chip's partitions, which leaves some multiprocessors over.
    resident = (limits.multiprocessors * 11 // 12 if g.tier == "cluster" else limits.multiprocessors) // g.blocks
    tiles = tiles_per_group(g, problem, limits, resident)
    count = problem.directions * g.work.heads * groups(problem.batch, tiles)
    if not resident or (g.tier == "grid" and count > resident):  # a block that had to queue would hang the rest
        return math.inf
    return costs.persistent(g, problem, limits, tiles, min(count, resident)) * ceil(count, resident)


def tiles_per_group(geometry: Geometry, problem: Problem, limits: Limits, resident: int) -> int:
    """How many tiles each group takes in turn, so that `resident` groups cover the batch in as few waves as shared
    memory allows. One tile's exchange then hides behind the next one's product."""
    wanted = ceil(ceil(problem.batch, ROWS), max(1, resident // (problem.directions * geometry.work.heads)))
    return ceil(wanted, ceil(wanted, geometry.room(limits.shared)))


def groups(batch: int, tiles: int) -> int:
    """How many groups one head of one direction needs."""
    return ceil(batch, ROWS * tiles)


@functools.cache
def candidates(variant: Variant, hidden: int, inputs: int, backwards: bool, limits: Limits) -> tuple[Geometry, ...]:
    """Every geometry that fits the device's registers and shared memory, with the input product and without."""
    fitting = []
    for cut, projected in itertools.product(_cuts(variant, hidden, backwards, limits), dict.fromkeys((0, inputs))):
        g = cut._replace(inputs=projected)
        # Each quarter of a multiprocessor has 16,384 registers for its share of the warps, given out in eights.
        registers = min(255, 16384 // (32 * ceil(g.warps, 4)) // 8 * 8)
        chunk, free = FRAGMENT * g.tiles * g.work.operands, registers - _working_registers(g, variant)
        # Where the weights leave no registers for a second record, their product is long enough to hide a load.
        eager = backwards and g.tier == "block" and free - chunk * g.chunks >= 4 * g.lanes
        g = g._replace(resident=min(g.chunks, free // chunk), eager=eager)
        if g.resident > 0 and g.room(limits.shared):
            fitting.append(g)
    return tuple(fitting)


def _cuts(variant: Variant, hidden: int, backwards: bool, limits: Limits) -> Iterator[Geometry]:
    """The ways to give units to blocks and threads."""
    size, work = SIZES[variant.dtype], _work(variant, backwards)
    hidden //= work.heads
    for units, lanes, crew, parts in itertools.product(
        range(SIDE, MAX_UNITS + 1, SIDE), (1, 2, 4), (1, 2, 4), (1, 2, 4, 8)
    ):
        blocks, warps = ceil(hidden, units), crew * ROWS * units // (32 * lanes)
        if warps > (MAX_WARPS if crew == 1 else 8) or warps % parts or units > ceil(hidden, blocks) + 2 * SIDE:
            continue
        shapes = [("block", 1)] if blocks == 1 else [("grid", blocks + spare) for spare in range(8)]
        # st.async moves whole words.
        if 1 < blocks <= MAX_CLUSTER and limits.capability >= (9, 0) and (backwards or lanes * size >= 4):
            shapes.append(("cluster", blocks))
        dealt: dict[str, Geometry] = {}  # the fewest blocks that divide evenly; the spare ones hold zeros
        for tier, count in shapes:
            g = _deal(Geometry(tier, backwards, hidden, size, count, units, lanes, warps, parts, work))
            if g and count <= limits.multiprocessors:
                dealt.setdefault(tier, g)
        yield from dealt.values()


def _deal(g: Geometry) -> Geometry | None:
    """Deals whole fragments evenly to the warps, if that can be done."""
    if g.backward:
        tiles, left = divmod(g.blocks * g.units // SIDE, g.warps // g.parts)
        columns = g.work.gates * g.units
    else:
        tiles, left = ceil(g.work.gates * g.band_units, SIDE), g.band_units < 8 or g.band_units % g.lanes
        columns = g.blocks * g.units
    chunks, over = divmod(columns, g.depth * g.parts)
    return None if left or over else g._replace(tiles=tiles, chunks=chunks)


def _working_registers(g: Geometry, variant: Variant) -> int:
    """A bound on the registers that a thread needs besides the weights, fitted to the assembler's reports."""
    options = variant.flags + variant.recurrent_dropout + variant.zoneout + (variant.outputs > 1)
    exchange = {"block": 2, "cluster": 2 * g.blocks, "grid": 12}[g.tier]
    projection = g.input_chunks * (FRAGMENT * g.input_tiles + 8) + 4 * g.input_tiles
    per_lane = _values(variant, g.backward) + 3 * variant.zoneout
    return 40 + 4 * options + exchange + projection + 4 * max(g.work.operands * g.tiles, 4) + g.lanes * per_lane


@functools.cache
def _values(variant: Variant, backwards: bool) -> int:
    """How many values per unit a turn fetches or holds."""
    ahead, work = forward(variant), _work(variant, backwards)
    if backwards:
        back = backward(variant)
        stages, sums = [list(back.main.values()), list(back.returning.values())], back.total_planes
    else:
        stages = [list(ahead.update.values()), [feed.operand for feed in ahead.feeds]]
        sums = work.gates * work.operands  # the biases
    fetched = sum(len(places.read(values, "record", "given", "output", "mask", "kept")) for values in stages)
    vectors = sum(leaf.detail[0] in variant.cell.vectors for leaf in leaves(itertools.chain(*stages), "parameter"))
    return fetched + sums + vectors + work.gates * work.operands + work.carried + (1 if backwards else 2)
