"""One launch: its registers and memories, and the scheduler that advances its threads."""

from collections import Counter
from functools import lru_cache

import numpy as np

from . import arithmetic, mbarrier, transfers, warp  # noqa: F401  (they fill the table of instructions)
from .barriers import Barriers
from .clocks import Clocks
from .counters import Counters
from .decode import Program
from .errors import Deadlock, KernelError, Trap
from .flow import priorities
from .grid import Group, partition
from .memory import Memory
from .ptx import Variable

TEAMS = 3  # under a seed, warps are dealt into this many sets, which advance independently
PATIENCE = 32  # how often parked threads are let go again while no flag or mbarrier changes
MAX_STEPS = 2_000_000  # far beyond any test; ends an endless loop


@lru_cache(maxsize=64)
def prepare(kernel):
    """Return the decoded kernel, and the priority of each of its steps."""
    program = Program(kernel)
    ranks, rank, order = priorities(program), 0, []
    for pc in range(len(program.steps)):
        rank = ranks.get(pc, rank)
        order.append((rank, pc))
    return program, order, frozenset(ranks)


class Team:
    """Warps that advance in lockstep wherever they are at the same step."""

    def __init__(self):
        self.groups = {}  # pc -> Group
        self.awake = set()  # the pcs whose threads may be able to advance

    def put(self, pc, group, awake=True):
        if pc in self.groups:
            group = Group(np.sort(np.concatenate([self.groups[pc].threads, group.threads]), kind="stable"))
        self.groups[pc] = group
        if awake:
            self.awake.add(pc)


class Machine:
    """`arguments` holds each parameter's bytes. At most `resident` clusters run at once; the rest queue."""

    def __init__(self, kernel, grid, shared, arguments, allocations, seed=0, resident=None):
        self.program, self.order, self.block_starts = prepare(kernel)
        self.grid, self.counters, self.alive = grid, Counters(), grid.exists.copy()
        self.clocks = Clocks(grid, self.program.spans_grid)
        self.memory = Memory(self, kernel, shared, allocations)
        self.barriers, self.mbarriers = Barriers(self), {}
        self.copies, self.commits = [], np.zeros(grid.size, int)  # cp.async in flight, and groups committed
        self.polls, self.changes = {}, 0  # see transfers.polling
        self.line = self.executed = 0
        self.issued = Counter()

        self.parameters = np.frombuffer(b"".join(arguments), np.uint8)
        starts = np.cumsum([0, *map(len, arguments)])
        constants = dict(zip(kernel.parameters, starts[:-1], strict=True)) | self.memory.addresses
        constants |= grid.special | {"%dynamic_smem_size": shared}
        slots = {}
        self.views = [self._view(key, dtype, slots, constants) for key, dtype in self.program.views]

        self.random = np.random.default_rng(seed) if seed else None
        self.teams = [Team() for _ in range(TEAMS if seed else 1)]
        self.team_of = self._deal()
        self.queue = self.shuffled(grid.size // grid.cluster_size).tolist()
        self.running, self.resident = [], resident or len(self.queue)

    def _view(self, key, dtype, slots, constants):
        if isinstance(key, str | Variable):
            return np.broadcast_to(np.asarray(constants[key]).astype(dtype), self.grid.size)
        size = key[0] or 1
        if key not in slots:
            slots[key] = np.zeros(self.grid.size * size, np.uint8)
        return slots[key].view(dtype)[:: size // dtype.itemsize]  # a narrower type sees the low bytes

    def _deal(self):
        """Each thread's team. Some blocks stay whole, to run far ahead of their peers; others split by warp."""
        if self.random is None:
            return np.zeros(self.grid.size, int)
        teams = self.random.integers(TEAMS, size=(self.grid.blocks, self.grid.block_size // 32))
        whole = self.random.random((self.grid.blocks, 1)) < 0.5 * (self.grid.blocks > 1)
        return np.repeat(np.where(whole, teams[:, :1], teams), 32)

    def shuffled(self, count):
        return np.arange(count) if self.random is None else self.random.permutation(count)

    def tick(self):
        self.clocks.tick(self.line)

    def run(self):
        self._admit()
        with np.errstate(all="ignore"):
            stalls = Counter()  # rounds in which nothing advanced, by the value of `changes`
            while any(team.groups for team in self.teams):
                executed = self.executed
                for number in self.shuffled(len(self.teams)):
                    self._take_turn(self.teams[number])
                if self.executed == executed:
                    stalls[self.changes] += 1
                    if not self.polls or stalls[self.changes] > PATIENCE:
                        raise self._deadlock("no thread can advance")
                    self.polls.clear()  # a parked thread may be in a loop that ends by itself
                elif self.executed > MAX_STEPS:
                    raise self._deadlock(f"still running after {MAX_STEPS} steps")
        for pc, warps in self.issued.items():
            if (step := self.program.steps[pc]).counted:
                self.counters.instructions[step.source.opcode] += warps
        counters = self.counters
        vars(self).clear()  # its parts refer back to it, and would keep the tensors alive until the next collection
        return counters

    def _admit(self):
        """Start queued clusters in the places of those that have finished."""
        alive = self.alive.reshape(-1, self.grid.cluster_size).any(axis=1)
        self.running = [cluster for cluster in self.running if alive[cluster]]
        room = self.resident - len(self.running)
        if starting := self.queue[:room]:
            self.running, self.queue = self.running + starting, self.queue[room:]
            threads = np.flatnonzero(np.isin(self.grid.cluster, starting) & self.alive)
            for number, index in partition(self.team_of[threads]):
                self.teams[number].put(0, Group(threads[index]))

    def _take_turn(self, team):
        """Run a team until all its threads wait or, under a seed, for a random number of steps."""
        end = MAX_STEPS if self.random is None else self.executed + 2 ** self.random.integers(2, 14)
        team.awake = set(team.groups)
        while team.awake and self.executed <= end:
            pc = min(team.awake, key=self.order.__getitem__)
            team.awake.remove(pc)
            self._advance(team, pc, team.groups.pop(pc), end)

    def _advance(self, team, pc, group, end):
        """Run a group to the end of its basic block, or until it waits or catches up with another."""
        while True:
            step = self.program.steps[pc]
            self.line = step.source.line
            taken = step.guard(self, group) if step.guard else None
            active = group if taken is None else group.where(taken)
            try:
                if step.run is None:
                    waiting = self._jump(team, pc, active) if active else None
                else:
                    waiting = step.run(self, active) if active else None
            except KernelError as error:
                raise self._locate(error, step, group) from None
            if waiting is not None and len(waiting):
                team.put(pc, Group(waiting), awake=False)
                if len(waiting) == len(group.threads):
                    return
                group = group.where(~np.isin(group.threads, waiting))
            self.issued[pc] += group.warps
            self.executed += 1
            if step.run is None and (taken is None or (group := group.where(~taken)) is None):
                return
            pc += 1
            if pc in self.block_starts or pc in team.groups or self.executed > end:
                team.put(pc, group)
                return

    def _jump(self, team, pc, group):
        opcode = self.program.steps[pc].source.opcode
        if opcode == "bra":
            team.put(self.program.targets[pc], group)
        elif opcode == "trap":
            raise Trap("the kernel trapped", group.threads)
        else:
            self.alive[group.index] = False
            self.barriers.leave(group.threads)
            self._admit()

    def _locate(self, error, step, group):
        threads = error.threads if len(error.threads) else group.threads
        error.line = step.source.line
        error.place = f"in {self.program.kernel.name}, {self._describe(step, threads)}"
        return error

    def _describe(self, step, threads):
        return f"{self.grid.describe(threads)} at PTX line {step.source.line}: {step.source.text}"

    def _deadlock(self, reason):
        everyone = Team()
        for team in self.teams:
            for pc, group in team.groups.items():
                everyone.put(pc, group)
        stuck = [(self.program.steps[pc], group.threads) for pc, group in sorted(everyone.groups.items())]
        notes = [self._describe(*each) for each in stuck] + list(dict.fromkeys(map(str, self.mbarriers.values())))
        if self.queue:
            notes.append(f"{len(self.queue)} more blocks or clusters cannot start until others finish")
        error = Deadlock(reason, stuck[0][1])
        error.line, error.place = stuck[0][0].source.line, "\n".join([f"in {self.program.kernel.name},", *notes])
        return error
