"""Happens-before, by vector clocks that are exact for each thread.

An access is stamped (agent, time). An agent is a thread, or a stand-in for an mbarrier's events. A clock has one
column per agent: the time up to which that agent's accesses are ordered before whoever holds the clock. Threads that
synchronised together hold the same clock, so clocks are rows of one table and a thread keeps only a row number.
"""

import numpy as np

from .errors import UnknownInstruction
from .grid import partition

WEAK, BLOCK, CLUSTER, DEVICE = range(4)  # the scope of an access
PENDING = 1 << 30  # added to the time of a cp.async until its thread has waited for it
SPARE_AGENTS = 32  # per block


class Clocks:
    def __init__(self, grid, spans_grid):
        # Unless the kernel can synchronise across clusters, a clock needs columns for one cluster only.
        self.grid, self.span = grid, grid.size if spans_grid else grid.cluster_size
        self.width = self.span + self.span // grid.block_size * SPARE_AGENTS
        domain, self.column = np.divmod(np.arange(grid.size), self.span)
        self.base = domain * self.width
        self.agent = self.base + self.column
        self.spares_used = {}
        self.table, self.free = np.zeros((1, self.width), np.int32), []
        self.row = np.zeros(grid.size, np.intp)
        self.lines = [0]  # the PTX line at each time; time 0 is before the launch
        # What each thread's last fence published, for a later relaxed write to carry.
        self.fence_row, self.fence_time, self.fence_scope = np.zeros((3, grid.size), np.intp)
        self.observed = {}  # for a later fence to acquire: (id of a signal, scope) -> (signal, mask of its readers)

    @property
    def now(self):
        return len(self.lines) - 1

    def tick(self, line):
        self.lines.append(line)

    def new_agent(self, thread):
        """Return the (agent, column) of a new stand-in, in the clocks of `thread`."""
        base = int(self.base[thread])
        column = self.spares_used[base] = self.spares_used.get(base, self.span - 1) + 1
        if column == self.width:
            raise UnknownInstruction("more mbarriers than the emulator has room for; raise SPARE_AGENTS")
        return base + column, column

    def thread_of(self, agents):
        """The thread behind each agent, or -1 for a stand-in."""
        domain, column = np.divmod(agents, self.width)
        return np.where(column < self.span, domain * self.span + column, -1)

    def ordered(self, agents, times, threads):
        """Whether each access (agent, time) happens before what `threads` do now."""
        column = agents - self.base[threads]
        inside = column.view(np.uint64) < self.width
        known = self.table.take(self.row[threads] * self.width + column, mode="clip")
        return inside & (known >= times) | (agents == self.agent[threads]) & (times < PENDING) | (times == 0)

    def within(self, scopes, threads, others):
        """Whether each pair of threads shares its scope."""
        grid = self.grid
        needed = DEVICE - (grid.cluster[threads] == grid.cluster[others]) - (grid.block[threads] == grid.block[others])
        return scopes >= needed

    def snapshot(self, threads):
        """The clock that covers all that `threads` have done or been ordered after."""
        return self._merge(threads, self.row[threads], self.now)

    def learn(self, threads, clock):
        for row, index in partition(self.row[threads]):
            self.row[threads[index]] = self._store(np.maximum(self.table[row], clock))

    def event(self, column):
        """The clock that covers only a stand-in's events, up to now."""
        clock = np.zeros(self.width, np.int32)
        clock[column] = self.now
        return clock

    def adopt(self, threads, clock):
        """A quicker `learn`, for a clock that covers the threads' own."""
        self.row[threads] = self._store(clock)

    # A signal is what the writes to one flag or barrier have released: {(scope, which block or cluster): clock}.
    # It is never changed in place, so that a reader can keep the one that it saw.

    def release(self, signal, threads, scope, releasing=True):
        """Return `signal` after a strong write by `threads`. A relaxed write carries only what a fence published."""
        signal = dict(signal)
        for level in range(BLOCK, scope + 1):
            senders = threads if releasing else threads[self.fence_scope[threads] >= level]
            for key, members in self._audiences(senders, level):
                if releasing:
                    clock = self.snapshot(members)
                else:
                    clock = self._merge(members, self.fence_row[members], self.fence_time[members])
                signal[key] = np.maximum(signal[key], clock) if key in signal else clock
        return signal

    def acquire(self, signal, threads, scope, acquiring=True):
        """`threads` read a location that holds `signal`. A relaxed read takes effect at the next fence."""
        if signal and not acquiring:
            self.observed.setdefault((id(signal), scope), (signal, np.zeros(self.grid.size, bool)))[1][threads] = True
        elif signal:
            for block, members in self._audiences(threads, BLOCK):
                keys = [block, (CLUSTER, block[1] // self.grid.cluster_blocks), (DEVICE, 0)][:scope]
                if clocks := [signal[key] for key in keys if key in signal]:
                    self.learn(members, np.maximum.reduce(clocks))

    def fence(self, threads, scope, acquiring, releasing):
        for key, (signal, mask) in list(self.observed.items()) if acquiring else ():
            self.acquire(signal, threads[mask[threads]], min(scope, key[1]))
            mask[threads] &= scope < key[1]
            if not mask.any():
                del self.observed[key]
        if releasing:
            self.fence_row[threads], self.fence_time[threads] = self.row[threads], self.now
            self.fence_scope[threads] = scope

    def fence_barrier_inits(self, threads):
        """A release fence at cluster scope that publishes the initialisation of mbarriers, and nothing else."""
        for row, index in partition(self.row[threads]):
            clock = self.table[row].copy()
            clock[: self.span] = 0
            self.fence_row[threads[index]] = self._store(clock)
        self.fence_time[threads], self.fence_scope[threads] = 0, CLUSTER

    def _audiences(self, threads, scope):
        if len(threads):
            size = {BLOCK: self.grid.block_size, CLUSTER: self.grid.cluster_size, DEVICE: self.grid.size}[scope]
            for which, index in partition(threads // size):
                yield (scope, which), threads[index]

    def _merge(self, threads, rows, times):
        clock = self.table[list(set(rows.tolist()))].max(axis=0)
        columns = self.column[threads]
        clock[columns] = np.maximum(clock[columns], times)
        return clock

    def _store(self, clock):
        if not self.free:
            used = np.zeros(len(self.table), bool)
            used[self.row] = used[self.fence_row] = True
            self.free = np.flatnonzero(~used).tolist()
            if len(self.free) <= len(used) // 2:
                self.free += range(len(used), 2 * len(used))
                self.table = np.concatenate([self.table, np.zeros_like(self.table)])
        row = self.free.pop()
        self.table[row] = clock
        return row
