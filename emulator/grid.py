"""The threads of a launch. They are numbered cluster by cluster, block by block, each block padded to whole warps."""

from functools import cached_property
from math import prod

import numpy as np

from .devices import round_up


def triple(sizes):
    """An int, or up to three of them -> (x, y, z)."""
    return (*map(int, np.atleast_1d(sizes)), 1, 1)[:3]


class Grid:
    def __init__(self, grid, block, cluster):
        self.shape, self.block_shape, self.cluster_shape = triple(grid), triple(block), triple(cluster)
        self.blocks, self.cluster_blocks = prod(self.shape), prod(self.cluster_shape)
        self.block_size = round_up(prod(self.block_shape), 32)
        self.cluster_size = self.block_size * self.cluster_blocks
        self.size = self.blocks * self.block_size
        self.block, self.in_block = np.divmod(np.arange(self.size), self.block_size)
        self.cluster, self.rank = np.divmod(self.block, self.cluster_blocks)
        self.exists = self.in_block < prod(self.block_shape)

    @cached_property
    def special(self):
        """The special registers, by name: an int, or one per thread."""
        clusters = [total // part for total, part in zip(self.shape, self.cluster_shape, strict=True)]
        values = {
            "%laneid": self.in_block % 32,
            "%warpid": self.in_block // 32,
            "%cluster_ctarank": self.rank,
            "%cluster_nctarank": self.cluster_blocks,
        }
        for name, total, index, shape in [
            ("tid", "ntid", self.in_block, self.block_shape),
            ("clusterid", "nclusterid", self.cluster, clusters),
            ("cluster_ctaid", "cluster_nctaid", self.rank, self.cluster_shape),
        ]:
            for axis, size in zip("xyz", shape, strict=True):
                index, values[f"%{name}.{axis}"] = np.divmod(index, size)
                values[f"%{total}.{axis}"] = size
        for axis, total, part in zip("xyz", self.shape, self.cluster_shape, strict=True):
            values[f"%ctaid.{axis}"] = values[f"%clusterid.{axis}"] * part + values[f"%cluster_ctaid.{axis}"]
            values[f"%nctaid.{axis}"] = total
        return values

    def describe(self, threads):
        """Name the first of `threads`, and count the rest."""
        first, others = threads[0], len(set(threads)) - 1
        block = tuple(int(self.special[f"%ctaid.{axis}"][first]) for axis in "xyz")
        return f"thread {self.in_block[first]} of block {block}" + (f" and {others} more" if others else "")


class Group:
    """Threads that execute an instruction together, in ascending order."""

    def __init__(self, threads):
        self.threads = threads
        first, last = int(threads[0]), int(threads[-1])
        self.index = slice(first, last + 1) if last - first + 1 == len(threads) else threads  # slices need no gather

    @cached_property
    def warps(self):
        return 1 + int(np.count_nonzero(np.diff(self.threads >> 5)))

    def where(self, mask):
        """The threads for which `mask` holds, or None if there are none."""
        count = np.count_nonzero(mask)
        return self if count == len(mask) else Group(self.threads[mask]) if count else None


def partition(keys):
    """Yield (key, index of the entries that have it) for each distinct key."""
    if (keys == keys[0]).all():
        yield int(keys[0]), slice(None)
        return
    order = np.argsort(keys, kind="stable")
    for index in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield int(keys[index[0]]), index
