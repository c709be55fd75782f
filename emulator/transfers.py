"""Instructions that move data between registers and memory."""

import operator
from dataclasses import dataclass

import numpy as np

from .arithmetic import compute
from .clocks import BLOCK, CLUSTER, DEVICE, WEAK
from .decode import elements, instruction
from .errors import OutOfBounds, UnknownInstruction
from .formats import DTYPES
from .grid import partition
from .memory import RANK_SHIFT, WINDOWS, require_aligned

SPACES = ("global", "const", "local", "shared", "shared::cta", "shared::cluster")
SCOPES = {"cta": BLOCK, "cluster": CLUSTER, "gpu": DEVICE, "sys": DEVICE}
HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::evict_{when}" for level in ("L1", "L2") for when in ("normal", "unchanged", "first", "last")),
)


@dataclass(frozen=True)
class Order:
    """An access's place in the memory model."""

    scope: int = WEAK
    acquires: bool = False
    releases: bool = False


PLAIN = Order()


def take_order(d, semantics="weak", scope="gpu"):
    """Take the modifiers for semantics and scope; the arguments are the instruction's defaults."""
    semantics = d.take("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc") or semantics
    if semantics == "weak":
        return PLAIN
    both = semantics in ("acq_rel", "sc")
    order = Order(SCOPES[d.take(*SCOPES) or scope], both or semantics == "acquire", both or semantics == "release")
    d.program.spans_grid |= order.scope == DEVICE
    return order


def take_hints(d):
    while d.take(*HINTS):
        pass


def take_vector(d):
    """Return the element type, and the bytes that one thread moves."""
    count, kind = int((d.take("v2", "v4") or "v1")[1]), d.need(*DTYPES)
    return kind, count * DTYPES[kind].itemsize


def gather_bytes(d, text, kind):
    """Return `(machine, group) -> bytes [n, size]` for a scalar or vector source."""
    reads = [d.read_each(each, kind) for each in elements(text)]
    return lambda machine, group: np.stack([read(machine, group) for read in reads], axis=1).view(np.uint8)


def scatter_bytes(d, text, kind):
    """Return `(machine, group, bytes [n, size])` for a scalar or vector destination."""
    writes = [d.write(each, kind) for each in elements(text)]

    def scatter(machine, group, values):
        for write, column in zip(writes, values.view(DTYPES[kind]).T, strict=True):
            write(machine, group, column)

    return scatter


def accesses(machine, space, threads, addresses, size, counted=True):
    """Start an access, and yield (region, index into `threads`, offsets) for each region that it touches."""
    machine.tick()
    memory = machine.memory
    for region, index, offsets in memory.locate(space, threads, addresses, size):
        if counted and region is memory.shared.region:
            machine.counters.count_shared(threads[index], offsets, size)
        elif counted and region is not memory.local.region:
            machine.counters.count_global(threads[index], offsets, size)
        yield region, index, offsets


def load(machine, space, threads, addresses, size, order=PLAIN, constant=False):
    values = np.empty((len(threads), size), np.uint8)
    for region, index, offsets in accesses(machine, space, threads, addresses, size):
        values[index] = region.load(threads[index], offsets, size, order.scope, constant)
        if order.scope:
            _observe(machine, region, threads[index], offsets, order)
    return values


def store(machine, space, threads, addresses, values, order=PLAIN):
    for region, index, offsets in accesses(machine, space, threads, addresses, values.shape[1]):
        region.store(threads[index], offsets, values[index], order.scope)
        if order.scope:
            _publish(machine, region, threads[index], offsets, order, continuing=False)
            machine.changes += 1


def _observe(machine, region, threads, offsets, order):
    for offset, index in partition(offsets) if region.signals else ():
        machine.clocks.acquire(region.signals.get(offset), threads[index], order.scope, order.acquires)


def _publish(machine, region, threads, offsets, order, continuing):
    """An atomic adds to what was released at its address; a store starts afresh."""
    for offset, index in partition(offsets):
        signal = region.signals.get(offset, {}) if continuing else {}
        region.signals[offset] = machine.clocks.release(signal, threads[index], order.scope, order.releases)


def polling(address):
    """A step to put before a strong read. It parks a thread that keeps looking at a place where nothing changes."""

    def poll(machine, group):
        if poll not in machine.polls:
            machine.polls[poll] = np.full((3, machine.grid.size), -1)
        places, changes, looks = machine.polls[poll]
        threads, addresses = group.threads, address(machine, group)
        again = (places[threads] == addresses) & (changes[threads] == machine.changes)
        places[threads], changes[threads], looks[threads] = addresses, machine.changes, again * (looks[threads] + 1)
        return threads[looks[threads] > 3]

    return poll


@instruction("ld", "ldu")
def load_registers(d):
    if d.take("param", "param::entry"):
        return load_parameter(d)
    order, space, constant = take_order(d), d.take(*SPACES), bool(d.take("nc"))
    take_hints(d)
    kind, size = take_vector(d)
    write, address = scatter_bytes(d, d.operands[0], kind), d.address(d.operands[1])

    def step(machine, group):
        write(machine, group, load(machine, space, group.threads, address(machine, group), size, order, constant))

    return [polling(address), step] if order.scope else step


def load_parameter(d):
    kind, size = take_vector(d)
    write, address = scatter_bytes(d, d.operands[0], kind), d.address(d.operands[1])

    def step(machine, group):
        write(machine, group, machine.parameters[address(machine, group)[:, None] + np.arange(size)])

    return step


@instruction("st")
def store_registers(d):
    order, space = take_order(d), d.take(*SPACES)
    take_hints(d)
    address, values = d.address(d.operands[0]), gather_bytes(d, d.operands[1], take_vector(d)[0])
    return lambda machine, group: store(
        machine, space, group.threads, address(machine, group), values(machine, group), order
    )


ATOMICS = {
    "add": operator.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
}


@instruction("atom", "red")
def atomic(d):
    order, space, function = take_order(d, "relaxed"), d.take(*SPACES), ATOMICS[d.need(*ATOMICS)]
    kind = d.need("b32", "b64", "u32", "u64", "s32", "s64", "f32", "f64")
    returns, dtype = d.name == "atom", DTYPES[kind]
    target, place, *sources = d.operands if returns else ["_", *d.operands]
    write, address, reads = d.write(target, kind), d.address(place), [d.read_each(each, kind) for each in sources]

    def step(machine, group):
        addresses, operands = address(machine, group), [read(machine, group) for read in reads]
        old, left = np.empty(len(addresses), dtype), machine.shuffled(len(addresses))
        while len(left):  # threads that share an address take turns
            first = np.unique(addresses[left], return_index=True)[1]
            turn, left = np.sort(left[first]), np.delete(left, first)
            for region, index, offsets in accesses(
                machine, space, group.threads[turn], addresses[turn], dtype.itemsize
            ):
                who, threads = turn[index], group.threads[turn[index]]
                old[who] = region.load(threads, offsets, dtype.itemsize, order.scope).view(dtype)[:, 0]
                new = function(old[who], *[operand[who] for operand in operands])
                if returns:  # a reduction's read is no part of an acquire pattern
                    _observe(machine, region, threads, offsets, order)
                region.store(threads, offsets, new[:, None].view(np.uint8), order.scope)
                _publish(machine, region, threads, offsets, order, continuing=True)
                machine.changes += bool((new != old[who]).any())
        write(machine, group, old)

    return [polling(address), step] if returns else step


@instruction("cvta")
def convert_address(d):
    to, window, kind = d.take("to"), np.uint64(WINDOWS[d.need(*SPACES).partition(":")[0]]), d.need("u64")
    return compute(d, (lambda a: a - window) if to else (lambda a: a + window), kind, [kind])


@instruction("mapa")
def map_to_peer(d):
    d.take("shared::cluster")
    kind = d.need("u32", "u64")
    write, address, read = d.write(d.operands[0], kind), d.read(d.operands[1], kind), d.read_each(d.operands[2], "u32")
    keep = ~DTYPES[kind].type(0xFF << RANK_SHIFT)

    def step(machine, group):
        ranks = read(machine, group)
        if (bad := ranks >= machine.grid.cluster_blocks).any():
            raise OutOfBounds(f"the cluster has no block of rank {ranks[bad][0]}", group.threads[bad])
        write(machine, group, address(machine, group) & keep | ranks + 1 << RANK_SHIFT)

    return step


@instruction("prefetch", "nanosleep")
def no_effect(d):
    take_hints(d)
    d.take("global")
    d.take("L1", "L2", "u32")
    return lambda machine, group: None


@instruction("cp.async")
def copy_async(d):
    """The bytes move at once, but their time stays PENDING, which nothing is ordered after, until the wait."""
    take_hints(d)
    space, _ = d.need("shared", "shared::cta"), d.need("global")
    target, source, size = d.address(d.operands[0]), d.address(d.operands[1]), int(d.operands[2], 0)
    limit = d.operands[3] if len(d.operands) > 3 else str(size)
    if (register := d.register(limit)) and register.size == 0:
        raise UnknownInstruction("cp.async is known only with a source size, not with ignore-src")
    lengths = d.read_each(limit, "u32")

    def step(machine, group):
        threads, sources = group.threads, source(machine, group)
        values = np.zeros((len(threads), size), np.uint8)
        for length, index in partition(lengths(machine, group)):
            if length > size:
                raise OutOfBounds(f"a source size of {length} in a copy of {size} bytes", threads[index])
            if length:  # the source must be aligned for the whole copy, however little of it is read
                require_aligned(threads[index], sources[index], size)
            piece = length & -length
            for start in range(0, length, piece or 1):
                values[index, start : start + piece] = load(
                    machine, "global", threads[index], sources[index] + start, piece
                )
        for region, _, offsets in accesses(machine, space, threads, target(machine, group), size):
            region.store(threads, offsets, values, pending=True)
            machine.copies.append((threads, offsets, size, machine.commits[threads]))

    return step


@instruction("cp.async.commit_group")
def commit_copies(d):
    def step(machine, group):
        machine.commits[group.index] += 1

    return step


@instruction("cp.async.wait_group", "cp.async.wait_all")
def wait_for_copies(d):
    in_flight = int(d.operands[0], 0) if d.operands else 0

    def step(machine, group):
        machine.tick()
        region, limits, left = machine.memory.shared.region, np.zeros(machine.grid.size, int), []
        limits[group.index] = machine.commits[group.index] - in_flight
        for threads, offsets, size, commits in machine.copies:
            done = commits < limits[threads]
            cells = region.cells(offsets[done], size)
            region.time[cells] = machine.clocks.now
            if not done.all():
                left.append((threads[~done], offsets[~done], size, commits[~done]))
        machine.copies = left

    return step if d.operands else [commit_copies(d), step]
