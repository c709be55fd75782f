"""mbarrier objects, and st.async, which completes on one."""

import numpy as np

from .barriers import count_passing
from .clocks import CLUSTER
from .decode import instruction
from .errors import BadBarrier, PeerNotRunning, Race
from .grid import partition
from .transfers import accesses, gather_bytes, polling, take_order, take_vector

SPACES = ("shared", "shared::cta", "shared::cluster")
LIMIT = 2**20 - 1  # of the arrival counts, and of the transaction count on either side of zero


class MBarrier:
    """Two stand-in agents speak for it: one initialises it and ends its phases, the other writes st.async's data."""

    def __init__(self, machine, thread, offset, count):
        if not 1 <= count <= LIMIT:
            raise BadBarrier(f"an mbarrier's count must be from 1 to {LIMIT}, not {count}", [thread])
        clocks = machine.clocks
        self.machine, self.offset, self.block = machine, offset, machine.grid.block[thread]
        self.expected = self.pending = count
        self.phase = self.bytes = 0
        self.agent, self.column = clocks.new_agent(thread)
        self.data_agent, self.data_column = clocks.new_agent(thread)
        self.created = self.phase_began = clocks.now
        self.signal, self.completed = {}, {}  # what was released so far, and up to the end of the last phase
        self.began = clocks.event(self.column)
        clocks.learn(np.array([thread]), self.began)

    def __str__(self):
        address = self.offset % self.machine.memory.shared.stride
        return f"mbarrier at {address}: phase {self.phase} lacks {self.pending} arrivals and {self.bytes} bytes"

    def update(self, threads, arrivals=0, expected=0, delivered=0):
        """Apply expect-tx, then complete-tx, then arrive-on."""
        clocks = self.machine.clocks
        if not (known := clocks.ordered(self.agent, self.phase_began, threads)).all():
            reason = f"not ordered after the end of phase {self.phase - 1}, so it could count toward either ({self})"
            raise BadBarrier(reason, threads[~known])
        if arrivals > self.pending or (not self.pending and 0 < self.bytes < delivered):
            raise BadBarrier(f"{arrivals} arrivals and {delivered} bytes overrun the phase ({self})", threads)
        self.bytes += expected - delivered
        self.pending -= arrivals
        if abs(self.bytes) > LIMIT:
            raise BadBarrier(f"the transaction count is beyond {LIMIT} ({self})", threads)
        if self.pending == self.bytes == 0:
            self.phase, self.pending, self.phase_began = self.phase + 1, self.expected, clocks.now
            self.completed, self.began = self.signal, clocks.event(self.column)
            self.machine.changes += 1


def locate(machine, space, threads, addresses):
    """The offsets of mbarriers in shared memory."""
    [(region, _, offsets), *others] = accesses(machine, space, threads, addresses, 8, counted=False)
    if others or region is not machine.memory.shared.region:
        raise BadBarrier("an mbarrier must be in shared memory", threads)
    return offsets


def find(machine, threads, offsets):
    """Yield (mbarrier, index of the threads that name it), having checked that they may use it."""
    shared = machine.memory.shared
    for offset, index in partition(offsets):
        barrier, users = machine.mbarriers.get(offset), threads[index]
        known = machine.clocks.ordered(barrier.agent, barrier.created, users) if barrier else np.zeros(len(users), bool)
        if not known.all():
            remote = machine.grid.block[users[~known][0]] != offset // shared.stride
            reason = f"use of the mbarrier at {offset % shared.stride} is not ordered after its initialisation"
            raise (PeerNotRunning if remote else Race)(reason, users[~known])
        cells = shared.region.cells(np.array([offset]), 8)
        if (shared.region.time[cells] != barrier.created).any():
            raise BadBarrier(f"a store has overwritten the {barrier}", users)
        yield barrier, index


def take_barrier(d, text):
    """Return `(machine, group) -> offsets` for the operand that names an mbarrier."""
    space, address, _ = d.take(*SPACES), d.address(text), d.need("b64")
    return lambda machine, group: locate(machine, space, group.threads, address(machine, group))


@instruction("mbarrier.init")
def initialise(d):
    place, count = take_barrier(d, d.operands[0]), d.read_each(d.operands[1], "u32")

    def step(machine, group):
        offsets, counts = place(machine, group), count(machine, group)
        # Each thread stores its own number, so that two that initialise one mbarrier race.
        machine.memory.shared.region.store(group.threads, offsets, group.threads[:, None].view(np.uint8))
        for thread, offset, arrivals in zip(group.threads.tolist(), offsets.tolist(), counts.tolist(), strict=True):
            machine.mbarriers[offset] = MBarrier(machine, thread, offset, arrivals)

    return step


@instruction("mbarrier.inval")
def invalidate(d):
    place = take_barrier(d, d.operands[0])

    def step(machine, group):
        for barrier, _ in find(machine, group.threads, place(machine, group)):
            del machine.mbarriers[barrier.offset]

    return step


@instruction("mbarrier.arrive")
def arrive(d):
    expects, order = d.take("expect_tx"), take_order(d, "release", "cta")
    write, place = d.write(d.operands[0], "b64"), take_barrier(d, d.operands[1])
    amount = d.read_each([*d.operands, "1"][2], "u32")

    def step(machine, group):
        amounts, phases = amount(machine, group), np.empty(len(group.threads), np.uint64)
        for barrier, index in find(machine, group.threads, place(machine, group)):
            threads, total, phases[index] = group.threads[index], int(amounts[index].sum()), barrier.phase
            barrier.signal = machine.clocks.release(barrier.signal, threads, order.scope, order.releases)
            barrier.update(threads, arrivals=len(threads) if expects else total, expected=total if expects else 0)
        write(machine, group, phases)

    return step


@instruction("mbarrier.expect_tx")
def expect_bytes(d):
    take_order(d, "relaxed", "cta")
    place, amount = take_barrier(d, d.operands[0]), d.read_each(d.operands[1], "u32")

    def step(machine, group):
        for barrier, index in find(machine, group.threads, place(machine, group)):
            barrier.update(group.threads[index], expected=int(amount(machine, group)[index].sum()))

    return step


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def wait(d):
    """try_wait suspends the thread with no time limit, so it always answers true. test_wait answers at once."""
    by_parity, order, blocking = d.take("parity"), take_order(d, "acquire", "cta"), d.name == "mbarrier.try_wait"
    write, place = d.write(d.operands[0], "pred"), take_barrier(d, d.operands[1])
    phase = d.read_each(d.operands[2], "u32" if by_parity else "b64")

    def step(machine, group):
        phases, done = phase(machine, group), np.empty(len(group.threads), bool)
        if by_parity and (bad := phases > 1).any():
            raise BadBarrier(f"a phase parity must be 0 or 1, not {phases[bad][0]}", group.threads[bad])
        for barrier, index in find(machine, group.threads, place(machine, group)):
            threads = group.threads[index]
            if (remote := machine.grid.block[threads] != barrier.block).any():
                raise BadBarrier("a thread can wait only on an mbarrier of its own block", threads[remote])
            done[index] = phases[index] % 2 != barrier.phase % 2
            if len(threads := threads[done[index]]):
                machine.clocks.learn(threads, barrier.began)
                machine.clocks.acquire(barrier.completed, threads, order.scope, order.acquires)
        write(machine, group, done)
        waiting = count_passing(machine, group, done)
        return waiting if blocking else None

    return step if blocking else [polling(d.address(d.operands[1])), step]


@instruction("st.async")
def store_async(d):
    """The bytes move at once, stamped by the mbarrier's data agent: only a wait for the phase is ordered after them."""
    d.take("weak")
    space, _ = d.take("shared::cluster"), d.need("mbarrier::complete_tx::bytes")
    kind, size = take_vector(d)
    address, values, place = d.address(d.operands[0]), gather_bytes(d, d.operands[1], kind), d.address(d.operands[2])

    def step(machine, group):
        threads, clocks, shared = group.threads, machine.clocks, machine.memory.shared
        if machine.grid.cluster_blocks == 1:
            raise BadBarrier("st.async is undefined outside a cluster of several blocks", threads)
        places = locate(machine, space, threads, place(machine, group))
        barriers, agents = list(find(machine, threads, places)), np.empty(len(threads), np.int64)
        for barrier, index in barriers:
            agents[index] = barrier.data_agent
        for region, index, offsets in accesses(machine, space, threads, address(machine, group), size):
            if region is not shared.region or (offsets // shared.stride != places[index] // shared.stride).any():
                raise BadBarrier("st.async's data and its mbarrier must be in the same block", threads[index])
            region.store(threads, offsets, values(machine, group), agents=agents)
        for barrier, index in barriers:  # complete-tx is a release at cluster scope
            signal = barrier.signal = clocks.release(barrier.signal, threads[index], CLUSTER)
            key = CLUSTER, barrier.block // machine.grid.cluster_blocks
            signal[key] = np.maximum(signal[key], clocks.event(barrier.data_column))
            barrier.update(threads[index], delivered=size * len(threads[index]))

    return step
