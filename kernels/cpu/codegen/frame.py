"""How a stage is called: `void entry(Share *, Argument *)`. Every field is one 64-bit word.

The time loop binds a stage's arguments once per block of rows, and at each step only moves the counters in the share.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from .scalar import WORD
from .vector import I64

ENTRY = "entry"


class Share(NamedTuple):
    """What a stage is told about its part of the work."""

    rows: int
    member: int
    team: int
    group: int  # within the direction
    groups: int
    fresh: int  # this is the group's first chunk, so its accumulators hold nothing yet
    # The counters.
    t: int  # the position in the input sequence
    packed_row: int  # where that position starts in packed data
    chunk_row: int  # the live rows of the chunk's earlier steps
    record: int  # this step's on the tape
    next_record: int


class Argument(NamedTuple):
    """A number, which is `base`, or rows at `base + counter * scale + member * apart`."""

    base: int
    stride: int
    counter: int  # the offset of a field of the share
    scale: int
    apart: int


def share_offset(field: str) -> int:
    return WORD * Share._fields.index(field)


class Frame:
    """Starts a module's entry, and reads what the entry is given."""

    def __init__(self, module: Any) -> None:
        entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64, I64]), ENTRY)
        self.builder = ir.IRBuilder(entry.append_basic_block())
        self._share, self._arguments = entry.args
        self.share = Share(*(self._word(self._share, I64(share_offset(field))) for field in Share._fields))

    def number(self, index: int) -> Any:
        return self._argument(index).base

    def rows(self, index: int) -> tuple[Any, Any]:
        """The address and the stride."""
        b, argument = self.builder, self._argument(index)
        moved = b.mul(self._word(self._share, argument.counter), argument.scale)
        return b.add(b.add(argument.base, moved), b.mul(self.share.member, argument.apart)), argument.stride

    def _argument(self, index: int) -> Argument:
        size = len(Argument._fields)
        return Argument(*(self._word(self._arguments, I64(WORD * (index * size + field))) for field in range(size)))

    def _word(self, address: Any, offset: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(self.builder.add(address, offset), I64.as_pointer()))
