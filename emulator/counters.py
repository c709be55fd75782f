"""What a launch cost, in events that do not depend on timing."""

from collections import Counter
from dataclasses import dataclass, field, fields

import numpy as np


@dataclass
class Counters:
    instructions: Counter = field(default_factory=Counter)  # issued by warps, by opcode
    barriers: int = 0  # warps that passed a block barrier, a cluster barrier or an mbarrier wait
    shared_wavefronts: int = 0
    bank_conflicts: int = 0  # wavefronts beyond those that the widths of the accesses need
    global_sectors: int = 0  # 32-byte sectors, summed over warp instructions
    minimum_sectors: int = 0  # the sectors that the same bytes would fill if they were contiguous

    def __sub__(self, other):
        return Counters(*(getattr(self, each.name) - getattr(other, each.name) for each in fields(self)))

    def count_shared(self, threads, offsets, size):
        """A wavefront serves 128 bytes, one word per bank: a whole warp, or half or a quarter of it if wider."""
        width = max(size, 4)
        lanes = 128 // width
        requests = _distinct(threads // lanes << 32 | offsets // width)
        depth = np.bincount((requests >> 32) * lanes + requests % lanes, minlength=(threads[-1] // lanes + 1) * lanes)
        wavefronts = depth.reshape(-1, lanes).max(axis=1)
        self.shared_wavefronts += int(wavefronts.sum())
        self.bank_conflicts += int(wavefronts.sum() - np.count_nonzero(wavefronts))

    def count_global(self, threads, offsets, size):
        requests = _distinct(threads >> 5 << 40 | offsets)
        self.global_sectors += 1 + int(np.count_nonzero(np.diff(requests >> 5)))
        self.minimum_sectors += int(((np.bincount(requests >> 40) * size + 31) // 32).sum())


def _distinct(keys):
    keys = np.sort(keys)  # several times quicker than np.unique
    return keys[np.append(True, keys[1:] != keys[:-1])]
