"""State spaces: from the addresses that threads hold to regions and offsets, checking bounds and alignment."""

import ctypes
import re
from dataclasses import dataclass

import numpy as np

from .devices import round_up
from .errors import Misaligned, OutOfBounds
from .grid import partition
from .region import Region

WINDOWS = {"global": 0, "const": 0, "shared": 1 << 56, "local": 2 << 56}  # where generic addresses see each space
RANK_SHIFT = 24  # above this, a shared address holds 0 for the thread's own block, or 1 + a block's rank
GAP = 128  # unaddressable bytes around each variable; a multiple of the 32 banks, so that it moves no conflict


@dataclass(frozen=True)
class Allocation:
    """Host memory that kernels may address. `owner` keeps it alive; `poison` is as in Region."""

    start: int
    size: int
    poison: int
    owner: object


class Frame:
    """The variables of one block (shared) or one thread (local), and a region that holds a copy for each owner."""

    def __init__(self, space, variables, dynamic, owners, clocks):
        self.space, self.addresses, spans, end = space, {}, [], 0
        static = [([variable], variable.size, variable.align) for variable in variables if variable.size]
        aliases = [variable for variable in variables if not variable.size]  # all name the start of dynamic memory
        for names, size, align in [*static, (aliases, dynamic, max([16] + [each.align for each in aliases]))]:
            start = round_up(end + GAP, align)
            self.addresses.update(dict.fromkeys(names, start))
            end = start + size
            spans.append(slice(start, end))
        self.stride = (end // GAP + 1) * GAP
        self.valid = np.zeros(self.stride, bool)
        for span in spans:
            self.valid[span] = True
        self.region = Region(f"{space} memory", np.zeros(self.stride * owners, np.uint8), clocks, period=self.stride)

    def offsets(self, threads, owners, addresses, size):
        inside = self.valid.take(addresses, mode="clip") & self.valid.take(addresses + (size - 1), mode="clip")
        if not inside.all():
            address = addresses[~inside][0]
            variables = ", ".join(str(start) for start in sorted(set(self.addresses.values()))) or "none"
            reason = f"{size} bytes at {self.space} address {address} are outside every variable (starts: {variables})"
            raise OutOfBounds(reason, threads[~inside])
        return owners * self.stride + addresses


class Memory:
    def __init__(self, machine, kernel, dynamic, allocations):
        self.machine, grid, clocks = machine, machine.grid, machine.clocks
        variables = {space: [each for each in kernel.variables if each.space == space] for space in WINDOWS}
        self.shared = Frame("shared", variables["shared"], dynamic, grid.blocks, clocks)
        self.local = Frame("local", variables["local"], 0, grid.size if variables["local"] else 0, clocks)
        self.addresses = self.shared.addresses | self.local.addresses
        allocations = list(allocations)
        for variable in variables["global"] + variables["const"]:
            allocations.append(_initialised(variable))
            self.addresses[variable] = allocations[-1].start
        self.allocations = sorted([Allocation(0, 0, 4, None), *allocations], key=lambda each: each.start)
        self.starts = np.array([each.start for each in self.allocations])
        self.ends = np.array([each.start + each.size for each in self.allocations])
        self.regions = {}

    def locate(self, space, threads, addresses, size):
        """Yield (region, index into `threads`, offsets) for the accesses that fall in each region."""
        require_aligned(threads, addresses, size)
        if space is None:
            for window, index in partition(addresses >> 56):
                space = {1: "shared::cluster", 2: "local"}.get(window, "global")
                inner = addresses[index] - WINDOWS[space.partition(":")[0]]
                for region, part, offsets in self.locate(space, threads[index], inner, size):
                    yield region, np.arange(len(threads))[index][part], offsets
        elif space == "local":
            yield self.local.region, slice(None), self.local.offsets(threads, threads, addresses, size)
        elif space.startswith("shared"):
            yield self.shared.region, slice(None), self._shared(space, threads, addresses & 0xFFFFFFFF, size)
        else:
            yield from self._global(threads, addresses, size)

    def _shared(self, space, threads, addresses, size):
        grid = self.machine.grid
        blocks = grid.block[threads]
        if (mapped := addresses >> RANK_SHIFT).any():
            own = grid.rank[threads]
            ranks = np.where(mapped > 0, mapped - 1, own)
            remote = ranks != own
            if (bad := ranks >= grid.cluster_blocks if space == "shared::cluster" else remote).any():
                raise OutOfBounds(f"address {addresses[bad][0]:#x} is outside the {space} window", threads[bad])
            blocks, addresses = blocks - own + ranks, addresses & ((1 << RANK_SHIFT) - 1)
            self.machine.barriers.visit(threads[remote], blocks[remote])
        return self.shared.offsets(threads, blocks, addresses, size)

    def _global(self, threads, addresses, size):
        for number, index in partition(np.maximum(np.searchsorted(self.starts, addresses, "right") - 1, 0)):
            allocation, inner = self.allocations[number], addresses[index]
            if (bad := (inner < 0) | (inner + size > self.ends[number])).any():
                address = int(inner[bad][0])
                near = min(self.allocations, key=lambda each: abs(address - each.start - each.size / 2) - each.size / 2)
                where = f"byte {address - near.start} of the nearest, which has {near.size}"
                raise OutOfBounds(f"{size} bytes at {address:#x} are in no live tensor: {where}", threads[index][bad])
            # The region is widened to whole sectors, so that an aligned address is an aligned offset.
            base = allocation.start & -32
            if number not in self.regions:
                length = (int(self.ends[number]) + 31 & -32) - base
                data = np.frombuffer((ctypes.c_uint8 * length).from_address(base), np.uint8)
                name = f"the tensor of {allocation.size} bytes at {base:#x}"
                self.regions[number] = Region(name, data, self.machine.clocks, poison=allocation.poison)
            yield self.regions[number], index, inner - base


def require_aligned(threads, addresses, size):
    if (odd := addresses & (size - 1) > 0).any():
        raise Misaligned(f"address {addresses[odd][0]:#x} is not a multiple of {size}", threads[odd])


def _initialised(variable):
    buffer = np.zeros(variable.size + variable.align, np.uint8)
    data = buffer[-buffer.ctypes.data % variable.align :][: variable.size]
    for place, text in enumerate(variable.values.split(",") if variable.values else []):
        data.view(f"u{variable.item}")[place] = int(re.sub(r"^\s*0[fd]", "0x", text), 0) % 256**variable.item
    return Allocation(data.ctypes.data, variable.size, 4, buffer)
