"""Instructions that the lanes of a warp execute together: shuffles, votes and tensor-core fragments."""

import numpy as np

from .decode import elements, instruction
from .errors import BadBarrier
from .formats import narrow, widen
from .grid import partition
from .transfers import gather_bytes, load, store

FULL = "0xffffffff"


def lane_bits(machine, threads, values=True):
    """For each of `threads`, the 32-bit mask of the lanes of its warp that are among them with a true value."""
    flags = np.zeros(machine.grid.size, bool)
    flags[threads] = values
    return np.packbits(flags, bitorder="little").view(np.uint32)[threads >> 5]


def together(d, members, step):
    """Hold each thread until the live lanes of its member mask are here too; then `step(machine, group, masks)`."""
    read = d.read_each(members, "u32")

    def gathered(machine, group):
        threads, masks = group.threads, read(machine, group)
        if not (named := masks >> (threads & 31) & 1).all():
            raise BadBarrier("a thread is missing from its own member mask", threads[named == 0])
        alive = np.packbits(machine.alive, bitorder="little").view(np.uint32)[threads >> 5]
        ready = masks & alive & ~lane_bits(machine, threads) == 0
        if present := group.where(ready):
            step(machine, present, masks[ready])
        return threads[~ready]

    return gathered


def whole_warps(d, step):
    """For .sync.aligned instructions, which need all 32 lanes."""
    d.need("sync")
    d.need("aligned")

    def checked(machine, group, masks):
        if len(group.threads) != 32 * group.warps:
            partial = group.threads[lane_bits(machine, group.threads) != 0xFFFFFFFF]
            raise BadBarrier("some lanes of the warp have exited, or never existed", partial)
        step(machine, group)

    return together(d, FULL, checked)


@instruction("bar.warp.sync")
def synchronise_warp(d):
    def step(machine, group, masks):
        for _, index in partition(group.threads >> 5 << 32 | masks):
            machine.clocks.adopt(group.threads[index], machine.clocks.snapshot(group.threads[index]))

    return together(d, d.operands[0], step)


@instruction("activemask")
def active_mask(d):
    write = d.write(d.operands[0], d.need("b32"))
    return lambda machine, group: write(machine, group, lane_bits(machine, group.threads))


@instruction("shfl.sync")
def shuffle(d):
    mode, kind = d.need("up", "down", "bfly", "idx"), d.need("b32")
    target, _, flag = d.operands[0].partition("|")
    write, write_flag = d.write(target, kind), d.write(flag or "_", "pred")
    value, distance, control = d.read(d.operands[1], kind), d.read(d.operands[2], "s32"), d.read(d.operands[3], "s32")

    def step(machine, group, masks):
        lanes, b, c = group.threads & 31, distance(machine, group) & 31, control(machine, group)
        segment = c >> 8 & 31
        limit = lanes & segment | c & 31 & ~segment
        sources = {"up": lanes - b, "down": lanes + b, "bfly": lanes ^ b, "idx": lanes & segment | b & ~segment}[mode]
        inside = sources >= limit if mode == "up" else sources <= limit
        sources = np.where(inside, sources, lanes)
        if not (named := (masks & lane_bits(machine, group.threads)) >> sources & 1).all():
            raise BadBarrier("a shuffle reads a lane that takes no part in it", group.threads[named == 0])
        values = np.empty(machine.grid.size, np.uint32)
        values[group.index] = value(machine, group)
        write(machine, group, values[group.threads - lanes + sources])
        write_flag(machine, group, inside)

    return together(d, d.operands[4], step)


@instruction("vote.sync")
def vote(d):
    mode = d.need("all", "any", "uni", "ballot")
    write, read = d.write(d.operands[0], d.need("pred", "b32")), d.read(d.operands[1], "pred")

    def step(machine, group, masks):
        votes = read(machine, group)
        ayes, noes = (lane_bits(machine, group.threads, side) & masks for side in (votes, ~votes))
        results = {"ballot": ayes, "any": ayes != 0, "all": noes == 0, "uni": (ayes == 0) | (noes == 0)}
        write(machine, group, results[mode])

    return together(d, d.operands[2], step)


@instruction("mma")
def multiply_accumulate(d):
    """D [16, 8] = A [16, k] B [k, 8] + C.

    Each register of a fragment is a panel of 8 rows (of B: columns) in which lane l has row l // 4, and four lanes
    share a row's consecutive elements. A's registers go down before they go across. C has two columns in each lane.
    """
    d.need("row")
    d.need("col")
    d.need("f32")
    kind = d.need("tf32", "f16", "bf16")
    d.need(kind)
    d.need("f32")
    d.need(*(("m16n8k4", "m16n8k8") if kind == "tf32" else ("m16n8k8", "m16n8k16")))
    packed = kind if kind == "tf32" else f"{kind}x2"
    writes = [d.write(each, "f32") for each in elements(d.operands[0])]
    a, b, c = (
        [d.read_each(each, kind) for each in elements(text)]
        for text, kind in zip(d.operands[1:], ("b32", "b32", "f32"), strict=True)
    )

    def step(machine, group):
        def panels(reads):
            return np.concatenate(
                [widen(read(machine, group), packed).reshape(group.warps, 8, -1) for read in reads], 2
            )

        columns = panels(b).transpose(0, 2, 1)
        products = [(panels(a[half::2]) @ columns).reshape(-1, 2) for half in range(2)]
        sums = [products[place // 2][:, place % 2] + read(machine, group) for place, read in enumerate(c)]
        for write, total in zip(writes, sums, strict=True):
            write(machine, group, narrow(total, "f32"))

    return whole_warps(d, step)


def take_matrices(d):
    """Return the state space, the number of 8 x 8 matrices, and whether they are transposed."""
    d.need("m8n8")
    d.need("b16")
    return d.take("shared", "shared::cta"), int(d.need("x1", "x2", "x4")[1]), bool(d.take("trans"))


@instruction("ldmatrix")
def load_matrices(d):
    """Lane 8i + r names row r of matrix i. Lane l gets, of each matrix, the pair l % 4 of row l // 4."""
    space, count, transposed = take_matrices(d)
    writes, address = [d.write(each, "b32") for each in elements(d.operands[0])], d.address(d.operands[1])

    def step(machine, group):
        naming = group.threads & 31 < 8 * count
        rows = load(machine, space, group.threads[naming], address(machine, group)[naming], 16)
        matrices = rows.view(np.uint16).reshape(-1, count, 8, 8)
        matrices = matrices.swapaxes(2, 3) if transposed else matrices
        for place, write in enumerate(writes):
            write(machine, group, matrices[:, place].ravel().view(np.uint32))

    return whole_warps(d, step)


@instruction("stmatrix")
def store_matrices(d):
    space, count, transposed = take_matrices(d)
    address, values = d.address(d.operands[0]), gather_bytes(d, d.operands[1], "b32")

    def step(machine, group):
        naming = group.threads & 31 < 8 * count
        matrices = values(machine, group).view(np.uint16).reshape(-1, 32, count, 2).swapaxes(1, 2).reshape(-1, 8, 8)
        rows = (matrices.swapaxes(1, 2) if transposed else matrices).ravel().view(np.uint8).reshape(-1, 16)
        store(machine, space, group.threads[naming], address(machine, group)[naming], rows)

    return whole_warps(d, step)
