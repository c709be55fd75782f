"""A stretch of memory, with the record of accesses that finds races and reads of unwritten bytes."""

from dataclasses import dataclass

import numpy as np

from .clocks import DEVICE, PENDING, WEAK
from .errors import AsyncNotAwaited, Race, UnwrittenRead

# Fills what torch.empty returns. Repeated, it is a NaN in every float format, so it also survives torch's own copies.
POISON = 0xFFF5


@dataclass
class Reads:
    """The cells that one instruction read, and that no ordered write has replaced since."""

    cells: np.ndarray
    threads: np.ndarray
    time: int
    scope: int


class Region:
    """`data` is the bytes. The record is kept in cells as wide as the narrowest access so far.

    `poison` is None for memory that starts unwritten. Otherwise the host wrote it all, except for the items of that
    many bytes that hold POISON.
    """

    def __init__(self, name, data, clocks, poison=None, period=None):
        self.name, self.data, self.clocks, self.poison = name, data, clocks, poison
        self.period = period or len(data)  # each block or thread has a copy of this many bytes
        self.grain = 4
        count = len(data) // self.grain
        self.writer, self.time = np.zeros(count, np.int64), np.zeros(count, np.int32)  # the last write
        self.scope = np.zeros(count, np.int8)
        self.weakest_read = np.zeros(count, np.int8)  # DEVICE + 1 - the least scope in `reads`; 0 if there is none
        self.reads = {}
        self.signals = {}  # offset -> what has been released there

    def load(self, threads, offsets, size, scope=WEAK, constant=False):
        """Return bytes [n, size]. `constant` is for loads that bypass coherence."""
        cells, who = self.cells(offsets, size), threads[:, None]
        values = self._items(size).take(offsets // size).view(np.uint8).reshape(-1, size)
        times = self.time.take(cells)
        if times.any():
            if constant:
                raise Race(f"non-coherent read of {self.name}, which this launch writes", threads[times.any(axis=1)])
            self._check("read", cells, who, scope, self.writer.take(cells), times, self.scope.take(cells))
        if not times.all():
            self._check_written(threads, offsets, values, times == 0)
        weakness = DEVICE + 1 - scope
        self.weakest_read[cells] = weakness if scope == WEAK else np.maximum(self.weakest_read[cells], weakness)
        # A later read by the same threads of the same cells stands for the earlier one: loops don't grow the record.
        key = hash((offsets.tobytes(), threads.tobytes(), size, scope))
        self.reads[key] = Reads(cells.ravel(), np.repeat(threads, cells.shape[1]), self.clocks.now, scope)
        return values

    def store(self, threads, offsets, values, scope=WEAK, agents=None, pending=False):
        """Write bytes [n, size], on behalf of `agents` if they are not the threads themselves."""
        clocks, size = self.clocks, values.shape[1]
        cells, who = self.cells(offsets, size), threads[:, None]
        items, index = self._items(size), offsets // size
        values = np.ascontiguousarray(values).view(items.dtype)[:, 0]
        times = self.time.take(cells)
        if times.any():
            # Threads may write one value to one place from one instruction: compilers do, for replicated data.
            lines = np.array(clocks.lines)
            repeat = (items.take(index) == values)[:, None] & (lines[times % PENDING] == lines[-1])
            self._check("write", cells, who, scope, self.writer.take(cells), times * ~repeat, self.scope.take(cells))
        if self.weakest_read.take(cells).max() > (scope == DEVICE):
            self._check_reads(cells, who, scope)
        items[index] = values
        if scope == WEAK and (lost := items.take(index) != values).any():
            place = self._place(offsets[lost][0])
            raise Race(f"threads write different values to {place} at once", threads[offsets == offsets[lost][0]])
        self.writer[cells] = (clocks.agent[threads] if agents is None else agents)[:, None]
        self.time[cells], self.scope[cells] = clocks.now + PENDING * pending, scope

    def cells(self, offsets, size):
        """The cells [n, k] of each access."""
        if size < self.grain:
            parts, self.grain = self.grain // size, size
            for name in ("writer", "time", "scope", "weakest_read"):
                setattr(self, name, np.repeat(getattr(self, name), parts))
            for reads in self.reads.values():
                reads.cells = (reads.cells[:, None] * parts + np.arange(parts)).ravel()
                reads.threads = np.repeat(reads.threads, parts)
        return (offsets // self.grain)[:, None] + np.arange(size // self.grain)

    def _items(self, size):
        return self.data.view(f"u{size}" if size <= 8 else f"V{size}")

    def _place(self, offset):
        return f"byte {offset % self.period} of {self.name}"

    def _check_written(self, threads, offsets, values, untouched):
        if self.poison is not None:
            unit = self.poison
            if values.shape[1] < unit:
                values = self._items(unit).take(offsets // unit)[:, None]
            poisoned = values.view(f"u{unit}") == (POISON if unit == 2 else POISON * 0x10001)
            if not poisoned.any():
                return
            untouched = untouched & poisoned.any(axis=1, keepdims=True)
        if (bad := untouched.any(axis=1)).any():
            raise UnwrittenRead(f"read of {self._place(offsets[bad][0])}, which nothing wrote", threads[bad])

    def _check_reads(self, cells, who, scope):
        writers = np.zeros(len(self.time), np.int32)
        writers[cells] = who + 1
        self.weakest_read[cells] *= scope != WEAK
        for key, reads in list(self.reads.items()):
            found = writers.take(reads.cells)
            if (hit := found > 0).any():
                agents = self.clocks.agent[reads.threads[hit]]
                self._check("write", reads.cells[hit], found[hit] - 1, scope, agents, reads.time, reads.scope, "read")
                if scope == WEAK:  # whatever is ordered after this write is ordered after those reads
                    reads.cells, reads.threads = reads.cells[~hit], reads.threads[~hit]
                    if hit.all():
                        del self.reads[key]

    def _check(self, action, cells, threads, scope, agents, times, scopes, earlier="write"):
        """Raise unless each earlier access is ordered before this one, or both are strong in a scope they share."""
        clocks = self.clocks
        fine = clocks.ordered(agents, times, threads)
        if fine.all():
            return
        others = clocks.thread_of(agents)
        bad = ~(fine | clocks.within(np.minimum(scope, scopes), threads, others))
        if not bad.any():
            return
        cell, other, time = (int(np.broadcast_to(each, bad.shape)[bad][0]) for each in (cells, others, times))
        threads = np.broadcast_to(threads, bad.shape)[bad]
        what = f"{action} of {self._place(cell * self.grain)} is not ordered after"
        line = f"PTX line {clocks.lines[time % PENDING]}"
        if other < 0:
            raise AsyncNotAwaited(f"{what} a wait with .acquire.cluster for the st.async at {line}", threads)
        if time >= PENDING:
            raise AsyncNotAwaited(f"{what} a wait for the cp.async at {line}", threads)
        raise Race(f"{what} the {earlier} at {line} by {clocks.grid.describe([other])}", threads)
