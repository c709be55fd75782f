"""Stage kernels: the pieces of work that the time loop calls.

Inside the kernels a row of G gates over H units is laid out as [block][gate][lane], a block being one vector of
units, so that a member of a team owns one stretch of it. The last block is padded. Padding may hold anything, and
a kernel that sums along a row must keep it out.
"""

from ..codegen.scalar import read_byte
from ..codegen.vector import Rows, inline
from ..runtime.records import Share


@inline
def portion(share: Share, count: int) -> tuple[int, int]:
    """The range of `count` items that belongs to this member."""
    if share.team == 1:
        return 0, count
    return count * share.member // share.team, count * (share.member + 1) // share.team


@inline
def blocks(share: Share, width: int, lanes: int) -> tuple[int, int]:
    """The range of blocks, out of `width` units, that belongs to this member."""
    return portion(share, (width + lanes - 1) // lanes)


@inline
def flagged(flags: Rows, r: int, bit: int) -> bool:
    return bool(flags) and read_byte(flags.address + r * flags.stride) & bit != 0
