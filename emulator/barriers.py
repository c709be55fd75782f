"""Block barriers, cluster barriers and fences, and the lifetime of a block as its peers see it."""

from dataclasses import dataclass, field

import numpy as np

from .clocks import CLUSTER
from .decode import instruction
from .errors import BadBarrier, PeerNotRunning
from .grid import partition
from .transfers import take_order


@dataclass
class Meeting:
    """One block barrier, between its first arrival and its last."""

    expected: int  # 0 for every live thread of the block
    line: int | None  # the one instruction at which all must arrive, for a barrier of the whole block that is aligned
    threads: list = field(default_factory=list)
    clock: object = 0


class Barriers:
    def __init__(self, machine):
        self.machine, grid = machine, machine.grid
        self.meetings = {}  # (block, barrier number) -> Meeting
        self.held = np.zeros(grid.size, bool)  # waiting at a block barrier
        self.votes, self.ayes, self.voters = np.zeros((3, grid.size), int)  # for bar.red
        # Cluster barriers come in rounds, counted per thread.
        self.arrivals, self.waits = np.zeros((2, grid.size), int)
        self.signals = {}  # cluster << 32 | round -> signal
        # For each block, the round that it must wait for before it exits, and the access that makes it so.
        self.owed_round, self.visitor, self.visit_line = np.zeros((3, grid.blocks), int)
        self.exited = np.zeros(grid.blocks, bool)

    def arrive(self, threads, numbers, counts, waiting, aligned):
        machine = self.machine
        self.held[threads] = waiting
        for key, index in partition(machine.grid.block[threads] << 32 | numbers):
            number, expected, members = key & 0xFFFFFFFF, int(counts[index][0]), threads[index]
            line = machine.line if aligned and not expected else None
            meeting = self.meetings.setdefault((key >> 32, number), Meeting(expected, line))
            if number > 15 or expected % 32 or expected != meeting.expected:
                raise BadBarrier(f"barrier {number} for {expected} threads: a bad number or count", members)
            if line and meeting.line and line != meeting.line:
                raise BadBarrier(f"other threads of the block wait for this barrier at line {meeting.line}", members)
            meeting.threads.append(members)
            meeting.clock = np.maximum(meeting.clock, machine.clocks.snapshot(members))
            self._try_to_open(key >> 32, number)

    def _try_to_open(self, block, number):
        machine, meeting = self.machine, self.meetings[block, number]
        threads, alive = np.concatenate(meeting.threads), machine.alive.reshape(machine.grid.blocks, -1)[block]
        if meeting.expected:  # counted in whole warps, each once all its live lanes are here
            missing = alive.copy()
            missing[machine.grid.in_block[threads]] = False
            warps = np.unique(machine.grid.in_block[threads] >> 5)
            arrived = 32 * np.count_nonzero(~missing.reshape(-1, 32)[warps].any(axis=1))
            if arrived > meeting.expected:
                raise BadBarrier(f"{arrived} threads arrive at a barrier for {meeting.expected}", threads)
            complete = arrived == meeting.expected
        else:
            complete = len(threads) >= np.count_nonzero(alive)
        if complete:
            del self.meetings[block, number]
            if len(waiters := threads[self.held[threads]]):
                machine.clocks.adopt(waiters, meeting.clock)
            self.ayes[waiters], self.voters[waiters] = self.votes[threads].sum(), len(threads)
            self.held[waiters] = False

    def visit(self, threads, blocks):
        """`threads` use the shared memory of other `blocks`. That takes a cluster barrier before, and one after."""
        if (early := self.waits[threads] == 0).any():
            raise PeerNotRunning("the peer may not have started: no cluster barrier came before this", threads[early])
        if (late := self.exited[blocks]).any():
            raise PeerNotRunning("the peer has exited: it needs a cluster barrier before its exit", threads[late])
        rounds = self.arrivals[threads] + 1
        np.maximum.at(self.owed_round, blocks, rounds)
        last = rounds == self.owed_round[blocks]
        self.visitor[blocks[last]], self.visit_line[blocks[last]] = threads[last], self.machine.line

    def leave(self, threads):
        """`threads` have exited. Barriers no longer wait for them."""
        grid = self.machine.grid
        for block, number in list(self.meetings):
            self._try_to_open(block, number)
        if grid.cluster_blocks > 1:
            self.exited = ~self.machine.alive.reshape(grid.blocks, -1).any(axis=1)
            waited = self.waits.reshape(grid.blocks, -1).max(axis=1)
            for block in np.flatnonzero(self.exited & (waited < self.owed_round)):
                access = f"at PTX line {self.visit_line[block]} by {grid.describe([self.visitor[block]])}"
                reason = f"the block exits with no cluster barrier after the use of its shared memory {access}"
                raise PeerNotRunning(reason, threads[grid.block[threads] == block])


def count_passing(machine, group, passing):
    """Count the warps that pass a barrier, and return the threads that must still wait."""
    if passed := group.where(passing):
        machine.counters.barriers += passed.warps
    return group.threads[~passing]


@instruction("bar", "barrier")
def block_barrier(d):
    d.take("cta")
    action, aligned = d.need("sync", "arrive", "red"), bool(d.take("aligned")) or d.name == "bar"
    operands = list(d.operands)
    if action == "red":
        reduction = d.need("popc", "and", "or")
        write, vote = d.write(operands.pop(0), d.need("u32", "pred")), d.read(operands.pop(), "pred")
    number, count = d.read_each(operands[0], "u32"), d.read_each([*operands, "0"][1], "u32")

    def arrive(machine, group):
        if action == "red":
            machine.barriers.votes[group.index] = vote(machine, group)
        numbers, counts = number(machine, group), count(machine, group)
        machine.barriers.arrive(group.threads, numbers, counts, action != "arrive", aligned)

    def wait(machine, group):
        return count_passing(machine, group, ~machine.barriers.held[group.index])

    def reduce(machine, group):
        ayes, voters = machine.barriers.ayes[group.index], machine.barriers.voters[group.index]
        write(machine, group, {"popc": ayes, "and": ayes == voters, "or": ayes > 0}[reduction])

    return {"arrive": [arrive], "sync": [arrive, wait], "red": [arrive, wait, reduce]}[action]


@instruction("barrier.cluster.arrive")
def arrive_at_cluster(d):
    releasing = d.take("release", "relaxed") != "relaxed"
    d.take("aligned")

    def step(machine, group):
        barriers, threads = machine.barriers, group.threads
        if (twice := barriers.arrivals[threads] > barriers.waits[threads]).any():
            raise BadBarrier("a second arrival at the cluster barrier, with no wait between", threads[twice])
        for key, index in partition(machine.grid.cluster[threads] << 32 | barriers.arrivals[threads]):
            signal = barriers.signals.get(key, {})
            barriers.signals[key] = machine.clocks.release(signal, threads[index], CLUSTER, releasing)
        barriers.arrivals[threads] += 1

    return step


@instruction("barrier.cluster.wait")
def wait_for_cluster(d):
    d.take("acquire")
    d.take("aligned")

    def step(machine, group):
        barriers, grid = machine.barriers, machine.grid
        arrivals = np.where(machine.alive, barriers.arrivals, np.iinfo(int).max)
        complete = arrivals.reshape(-1, grid.cluster_size).min(axis=1)
        passing = complete[grid.cluster[group.index]] > barriers.waits[group.index]
        if len(threads := group.threads[passing]):
            for key, index in partition(grid.cluster[threads] << 32 | barriers.waits[threads]):
                machine.clocks.acquire(barriers.signals[key], threads[index], CLUSTER)
            barriers.waits[threads] += 1
        return count_passing(machine, group, passing)

    return step


@instruction("fence", "membar")
def fence(d):
    if d.take("mbarrier_init"):
        d.need("release")
        d.need("cluster")
        return lambda machine, group: machine.clocks.fence_barrier_inits(group.threads)
    d.take("gl")  # membar's name for .gpu
    order = take_order(d, "acq_rel")
    return lambda machine, group: machine.clocks.fence(group.threads, order.scope, order.acquires, order.releases)
