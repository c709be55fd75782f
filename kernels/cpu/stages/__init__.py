"""Stage kernels that work on whole rows. They are the same for every cell; `codegen.pointwise` makes the others.

Inside the kernels a row of G gates over H units is laid out as [block][gate][lane], a block being one vector of
units, so that a member of a team owns one stretch of it. The last block is padded. Padding may hold anything, and
a kernel that sums along a row must keep it out. In a product with heads, each head's units start a new block.
"""

from ..codegen.frame import Share
from ..codegen.vector import inline


@inline
def portion(count: int, part: int, parts: int) -> tuple[int, int]:
    """One of `parts` nearly equal ranges of `count` items."""
    if parts == 1:
        return 0, count
    return count * part // parts, count * (part + 1) // parts


@inline
def blocks(share: Share, units: int, lanes: int, head: int, heads: int) -> tuple[int, int, int]:
    """The block at which a head of `units` starts, and the range of its blocks that belongs to this member."""
    each = (units + lanes - 1) // lanes
    first, last = portion(each * heads, share.member, share.team)
    return head * each, max(first, head * each), min(last, (head + 1) * each)
