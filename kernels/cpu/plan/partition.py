"""How a layer's work is divided among threads: a pure function of its sizes and the host's."""

import functools
from typing import NamedTuple

import numpy as np

from ...problem import Problem
from ..codegen.host import L2_BYTES, NAME, VECTOR_BYTES
from ..runtime.threads import LARGEST_TEAM

# The model's constants, in cycles. A core does two vector multiply-adds in one.
POINTWISE = 30  # per vector of units, whatever the cell
L2_VECTOR = 1.0  # to stream one vector of weights
L3_VECTOR = 2.5 if NAME.startswith("znver") else 5.0  # a core of a mesh or ring gets about half of what a Zen core does
PACK_VECTOR = 4
BARRIER = 2500
SHARED_VECTOR = 100  # to pass one vector of h or x to another core; from 16 to 300, by how far apart they sit
FORK = 15_000
SPIN = 50

BLOCK_ROWS = 96  # enough to reuse each weight, few enough that a step's rows stay in cache
CHUNK_ROWS = 192
UNPACKED_ROWS = 3
FROZEN_GROUP_ROWS = 3  # a tile of fewer rows sums in another order, and the result would depend on the threads
COPY_BYTES = 4 * L2_BYTES  # of weights per thread. Each group packs its own, and many copies would stream from memory.


class Partition(NamedTuple):
    """Per direction, `groups` of `team` threads take `blocks` of batch rows. A team splits the hidden units."""

    groups: int
    team: int
    blocks: int
    chunk_steps: int
    unpacked: bool  # the weights are used where they are; only for one block and one chunk
    threaded: bool  # otherwise the calling thread does everything


def partition(problem: Problem, threads: int) -> Partition:
    """The cheapest division by `cycles`."""
    each = max(1, threads // problem.directions)
    work = _work(problem)
    weight_bytes = max(1, VECTOR_BYTES * work.blocks * (work.recurrent + work.inputs))
    largest = min(each, -(-(problem.projection or problem.hidden) // _lanes(problem)), largest_team(problem))
    most_groups = min(problem.batch, max(2, each * COPY_BYTES // weight_bytes))
    if problem.frozen:  # groups share its weights
        most_groups = max(1, problem.batch // FROZEN_GROUP_ROWS)
    divisions = [(1, 1)] + [(min(each // size, most_groups), size) for size in range(1, largest + 1)]
    groups, size = min(divisions, key=lambda division: cycles(problem, *division) + FORK * (division != (1, 1)))
    threaded = groups * size > 1 or (min(threads, problem.directions) > 1 and cycles(problem, 1, 1) > FORK)
    blocks = groups * -(-problem.batch // (groups * BLOCK_ROWS))
    rows = -(-problem.batch // blocks)
    unpacked = blocks == 1 and problem.steps * rows <= UNPACKED_ROWS
    # A power of two, so that sequences of many lengths share a few programs.
    chunk_steps = min(max(1, CHUNK_ROWS // rows), 1 << (problem.steps - 1).bit_length())
    return Partition(groups, size, blocks, chunk_steps, unpacked, threaded)


def cycles(problem: Problem, groups: int, size: int) -> float:
    """Estimates one direction's forward pass on `groups` teams of `size`. The backward pass scales alike."""
    rows = -(-problem.batch // groups)
    work = _work(problem)
    unit_blocks = -(-work.blocks // size)
    recurrent, inputs = unit_blocks * work.recurrent, unit_blocks * work.inputs
    # What else passes through the cache leaves about three quarters of it to the recurrent weights.
    missing = min(1.0, max(0.0, 2 * recurrent * VECTOR_BYTES / L2_BYTES - 1.5))
    streaming = recurrent * (L2_VECTOR + missing * (L3_VECTOR - L2_VECTOR))
    step = max(rows * recurrent / 2 + missing * streaming / 2, streaming) + rows * (
        inputs / 2 + unit_blocks * POINTWISE
    )
    if size > 1:
        step += work.meetings * (BARRIER + SHARED_VECTOR * rows * unit_blocks * (size - 1))
    packing = PACK_VECTOR * (recurrent + inputs) * (groups > 1 or problem.steps * rows > UNPACKED_ROWS)
    return problem.steps * step + packing * (not problem.frozen)


def patience(problem: Problem, division: Partition) -> int:
    """How many spins a thread may spend waiting for its team: a few times its own work, and time for a late start."""
    return 20_000 + int(4 * cycles(problem, division.groups, division.team)) // SPIN


def largest_team(problem: Problem) -> int:
    """Heads that share vectors would need further barriers, so they get no team."""
    lanes, links = _lanes(problem), [link for link in problem.cell.links if link.heads > 1]
    sizes = [size // link.heads for link in links for size in (problem.units(link), problem.width(link.source))]
    return 1 if any(size % lanes for size in sizes) else LARGEST_TEAM


class _Work(NamedTuple):
    blocks: int  # vectors of hidden units
    recurrent: int  # vectors of weights that a step reads for each of them
    inputs: int
    meetings: int  # of a team, in a step


@functools.lru_cache(maxsize=64)
def _work(problem: Problem) -> _Work:
    lanes, cell = _lanes(problem), problem.cell
    blocks, weights, meetings = -(-problem.hidden // lanes), [], 0
    for numbers in cell.rounds:
        links = [cell.links[k] for k in numbers]
        products = [link for link in links if link.weight]
        weights.append(
            sum(-(-problem.units(p) // p.heads // lanes) * p.gates * problem.width(p.source) for p in products)
        )
        if not links[0].is_input:
            meetings += bool(products) + 2 * any(link.gain for link in links)
    return _Work(blocks, sum(weights[1:]) // blocks, weights[0] // blocks, meetings)


def _lanes(problem: Problem) -> int:
    return VECTOR_BYTES // np.dtype(problem.dtype).itemsize
