"""A model of the cycles that one step takes. It only has to rank plans, and `gpu_check --tune` shows how well it does.

The rates are published figures, all but the tensor cores' an H100's. Instruction counts are fitted to the machine code.
"""

from ...problem import Problem
from .arguments import SIZES
from .geometry import BLOCK_BYTES, ROWS, Geometry, Limits, ceil

# Cycles between two mma instructions on a quarter of a multiprocessor, at the peak rate with float32 sums. Any other
# device counts as a GeForce card. The workstation cards on the same chips are twice as fast.
MMA, GEFORCE_MMA = {(8, 0): 8, (9, 0): 4, (10, 0): 4, (10, 3): 4}, 32
MMA_SYNC = 6  # our instruction stops here: the peak of the largest chips is for newer ones, which cuBLAS uses
SHARED_RATE, LINK_RATE, L2_RATE = 128, 64, 3000  # bytes per cycle: in a multiprocessor, into it, and out of L2 in all
BARRIER, PEER_STORE, L2_LOAD, FLAG = 30, 300, 400, 1100  # latencies; a peer store's includes waking its receiver
PRODUCT_CALL = 20_000  # what a cuBLAS call for the input product delays the kernel by
LAUNCHES = 25_000  # a step of the step tier, in the driver and cuBLAS


def persistent(g: Geometry, problem: Problem, limits: Limits, tiles: int, groups: int) -> float:
    """For `groups` that run at once, each with `tiles` in turn."""
    per_quarter, mma = ceil(g.warps, 4), max(MMA.get(limits.capability, GEFORCE_MMA), MMA_SYNC)
    operands = g.work.operands
    issue = max(2, per_quarter)  # a quarter issues an instruction every cycle, but a warp's only every other

    def product(tiles: int, chunks: int, other_bytes: int) -> float:
        loads = g.warps * chunks * BLOCK_BYTES + other_bytes
        return max(per_quarter * tiles * chunks * 2 * mma, loads / SHARED_RATE)

    instructions = (60 if g.tier == "block" else 120) + g.lanes * operands * g.work.gates * (12 if g.backward else 8)
    turn = product(g.tiles, operands * g.chunks, g.local_start) + 2 * operands * g.sums_bytes / SHARED_RATE
    turn += issue * instructions + 100 + (0 if g.within_warp else BARRIER)
    projection = product(g.input_tiles, g.input_chunks, 0) + issue * 8 * g.input_chunks
    outside = 0 if g.backward or g.inputs else PRODUCT_CALL / problem.steps

    if g.tier == "block":
        return outside + turn + projection
    if g.tier == "cluster":
        exchange = PEER_STORE + 5 * g.blocks + g.group_bytes / LINK_RATE
        return outside + max(tiles * (turn + projection), turn + max(exchange, projection))
    # Backward, every byte that is read was also written. All but the first tile's copy overlap the turn before.
    transfer = (1 + g.backward) * g.group_bytes * max(1 / LINK_RATE, groups * g.blocks / L2_RATE)
    copy, turn = L2_LOAD + transfer, turn + BARRIER + g.group_bytes / SHARED_RATE
    return outside + FLAG + 4 * g.blocks + copy + turn + (tiles - 1) * max(turn + projection, copy)


def stepwise(problem: Problem, limits: Limits) -> float:
    """cuBLAS at the full rate of the tensor cores, and the cell at that of L2."""
    size, units = SIZES[problem.dtype], problem.directions * problem.batch * problem.hidden
    links = [link for link in problem.cell.links if not link.is_input]
    instructions = units * sum(link.gates * problem.hidden / link.heads for link in links) * size / (16 * ROWS * 32)
    products = instructions * MMA.get(limits.capability, GEFORCE_MMA) / (4 * limits.multiprocessors)
    return LAUNCHES + products + units * (3 * sum(link.gates for link in links) + 4) * size / L2_RATE
