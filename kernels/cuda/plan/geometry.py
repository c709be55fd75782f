"""The shape of a persistent kernel: how its work is cut up, and what lies where in its shared memory.

A group of blocks takes tiles of 8 sequences through all steps. Each block owns some hidden units, and keeps on chip
the rows of weight_hh that make their gates. The group is one block, a cluster, or a part of a cooperative grid.
"""

from typing import NamedTuple

ROWS = 8  # sequences in a tile: the N of a tensor-core product
SIDE = 16  # the M of a tensor-core product
BLOCK_BYTES = ROWS * SIDE * 4  # 8 sequences by 16 words: the unit in which shared memory is laid out
FRAGMENT = 8  # registers per thread that hold 16 rows by 16 words of weights
BARRIER_BYTES = 128  # a tile's two mbarriers, padded so that what follows starts in bank 0
SIGNAL_BYTES = 128  # a group's counter in global memory, on a cache line of its own
SECTOR = 32


class Limits(NamedTuple):
    """What a device offers."""

    capability: tuple[int, int]
    multiprocessors: int
    shared: int  # bytes per block, with the opt-in


def ceil(a: int, b: int) -> int:
    return -(-a // b)


class Work(NamedTuple):
    """What a cell asks of one pass."""

    gates: int  # of the operand that has the most. Any other is padded with zeros
    operands: int
    heads: int
    carried: int  # how many values per unit go from a tile's turn to its next


class Geometry(NamedTuple):
    """Forward, a block multiplies its (G * units, H) weights by all of h. Backward, it multiplies their transpose by
    its own gate gradients. Either way a warp holds `tiles` by `chunks` fragments, and a band of `parts` warps shares
    the same outputs and divides the sum over K. With several operands, all this happens once for each.
    """

    tier: str  # "block", "cluster" or "grid"
    backward: bool
    hidden: int  # of one head. Heads are independent, like directions
    size: int  # bytes per value
    blocks: int  # in a group
    units: int  # per block, a multiple of 16
    lanes: int  # units per owning thread
    warps: int  # those beyond the owners only hold weights and multiply
    parts: int
    work: Work
    tiles: int = 0
    chunks: int = 0
    resident: int = 0  # how many of the chunks are in registers; shared memory holds the rest
    inputs: int = 0  # I, if this forward kernel also makes the input product
    eager: bool = False  # whether this backward kernel fetches at the top of a turn, as every forward one does

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def owners(self) -> int:
        """How many threads run the cell."""
        return ROWS * self.units // self.lanes

    @property
    def padded(self) -> bool:
        """Whether the blocks have room for more units than there are."""
        return self.blocks * self.units > self.hidden

    @property
    def depth(self) -> int:
        """The K of a fragment: that of the two products which one 16-byte load feeds."""
        return 4 * SIDE // self.size

    @property
    def run(self) -> int:
        """A warp owns runs of this many units, so that its global accesses fill whole sectors."""
        return max(SECTOR // self.size, 4 * self.lanes)

    @property
    def band_units(self) -> int:
        """Forward, for how many units one band makes the gates."""
        return self.units * self.parts // self.warps

    @property
    def within_warp(self) -> bool:
        """Whether each warp owns the very units whose sums it makes, so that they need no block barrier."""
        return not self.backward and self.parts == 1 and self.band_units == self.run == 4 * self.lanes

    @property
    def input_tiles(self) -> int:
        """The input product is shallow, so the warps of a band divide its tiles, not its sum."""
        return ceil(self.tiles, self.parts) if self.inputs else 0

    @property
    def input_chunks(self) -> int:
        return ceil(self.inputs, self.depth)

    @property
    def operand_bytes(self) -> int:
        return self.chunks * self.parts * BLOCK_BYTES

    @property
    def sums_bytes(self) -> int:
        """A block receives as many partial sums as it makes."""
        return self.warps * (self.tiles + self.input_tiles) * BLOCK_BYTES

    @property
    def local_bytes(self) -> int:
        """The size of the message that stays within a block."""
        return self.work.operands * (self.operand_bytes if self.backward else self.sums_bytes)

    @property
    def group_bytes(self) -> int:
        """The size of the message that a block gets from its group."""
        return self.work.operands * (self.sums_bytes if self.backward else self.operand_bytes)

    @property
    def mail_bytes(self) -> int:
        """What the grid tier's messages take in global memory, per tile and buffer. Forward, all blocks read one."""
        return self.group_bytes * (self.blocks if self.backward else 1)

    # Shared memory holds the weights that overflow the registers, the local messages, then a region per tile: what it
    # carries while another tile has its turn and, in a cluster, its barriers and messages. The other tiers'
    # messages come last. A second buffer is needed only where no block barrier comes between two uses.

    @property
    def local_start(self) -> int:
        return self.work.operands * (self.chunks - self.resident) * self.tiles * FRAGMENT * 4 * self.threads

    @property
    def local_spacing(self) -> int:
        return self.local_bytes if self.tier == "cluster" else 0

    @property
    def tile_start(self) -> int:
        return self.local_start + self.local_spacing + self.local_bytes

    @property
    def parked_bytes(self) -> int:
        return 0 if self.tier == "block" else self.work.carried * self.threads * self.lanes * 4

    @property
    def tile_bytes(self) -> int:
        return self.parked_bytes + (BARRIER_BYTES + 2 * self.group_bytes if self.tier == "cluster" else 0)

    def shared(self, batch_tiles: int) -> int:
        buffers = {"block": 1 + self.within_warp, "cluster": 0, "grid": min(batch_tiles, 2)}[self.tier]
        return self.tile_start + batch_tiles * self.tile_bytes + buffers * self.group_bytes

    def room(self, shared: int) -> int:
        """How many tiles a group can take in turn with this much shared memory in each block."""
        if self.tier == "block" or self.shared(2) > shared:
            return int(self.shared(1) <= shared)
        return 2 + (shared - self.shared(2)) // self.tile_bytes
