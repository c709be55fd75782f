"""Turn a parsed kernel into closures, once.

Each opcode has a function, registered with `@instruction`, that takes a Decoder and returns the closure
`step(machine, group)` that executes it, or a list of them to run in turn. A step may return the threads that must
wait and try it again. A modifier that the function did not `take` makes the instruction unknown.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .errors import UnknownInstruction
from .formats import DTYPES
from .ptx import Instruction, Register, Variable, mentions

TABLE = {}
JUMPS = ("bra", "ret", "exit", "trap")
SPECIAL = re.compile(
    r"%(n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)\.[xyz]|%(cluster_n?ctarank|laneid|warpid|dynamic_smem_size)"
)
TIMERS = ("%globaltimer", "%globaltimer_lo", "%clock", "%clock64")


def instruction(*names):
    """Register a decoding function for opcodes, each with any leading modifiers: "add", "cp.async.wait_group"."""

    def register(function):
        TABLE.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass(slots=True)
class Step:
    source: Instruction
    run: object  # None for a jump, which the scheduler executes
    guard: object
    counted: bool  # false for the later steps of an instruction


class Program:
    """A kernel's steps, and the register file that they need."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.slots = _share_slots(kernel.instructions)  # Register -> (size, number)
        self.views = {}  # (slot or special register or Variable, dtype) -> index in machine.views
        self.steps, starts = [], []
        self.spans_grid = False  # whether anything can order threads of different clusters
        for source in kernel.instructions:
            starts.append(len(self.steps))
            try:
                self.steps += Decoder(self, source).decode()
            except UnknownInstruction as error:
                error.line, error.place = source.line, f"in {kernel.name}, PTX line {source.line}: {source.text}"
                raise
        self.targets = {
            pc: starts[step.source.names[step.source.operands[0]]]
            for pc, step in enumerate(self.steps)
            if step.source.opcode == "bra"
        }


class Decoder:
    """One instruction's modifiers and operands, as its decoding function sees them."""

    def __init__(self, program, source):
        self.program, self.source = program, source
        self.name, self.modifiers, self.operands = source.opcode, list(source.modifiers), source.operands

    def decode(self):
        guard = self.source.guard and self.read(self.source.guard, "pred")
        if self.name in JUMPS:
            self.take("uni")
            runs = [None]
        else:
            for count in range(len(self.modifiers), -1, -1):
                if (name := ".".join([self.source.opcode, *self.modifiers[:count]])) in TABLE:
                    break
            else:
                raise UnknownInstruction(f"unknown instruction {self.name}")
            self.name, self.modifiers = name, self.modifiers[count:]
            runs = TABLE[name](self)
            runs = runs if isinstance(runs, list) else [runs]
        if self.modifiers:
            raise UnknownInstruction(f"unknown modifier .{self.modifiers[0]} of {self.name}")
        return [Step(self.source, run, guard, index == 0) for index, run in enumerate(runs)]

    def take(self, *choices):
        """Remove and return the first modifier that is one of `choices`, or None."""
        found = next((modifier for modifier in self.modifiers if modifier in choices), None)
        if found:
            self.modifiers.remove(found)
        return found

    def need(self, *choices):
        if found := self.take(*choices):
            return found
        raise UnknownInstruction(f"{self.name} is known only with one of: {', '.join(choices)}")

    def register(self, text):
        found = self.source.names.get(text)
        return found if isinstance(found, Register) else None

    def read(self, text, kind):
        """Return `(machine, group) -> values`, [n] or, for a constant, [1]. The array may be the register itself."""
        dtype = DTYPES[kind]
        if text.startswith("!"):
            plain = self.read(text[1:], kind)
            return lambda machine, group: ~plain(machine, group)
        if text in TIMERS:
            return lambda machine, group: np.array([machine.executed]).astype(dtype)
        if text[0] in "-0123456789" or text == "WARP_SZ":
            constant = _constant(text, dtype)
            return lambda machine, group: constant
        found = self.source.names.get(text)
        if not isinstance(found, Register | Variable) and not SPECIAL.fullmatch(text):
            raise UnknownInstruction(f"unknown operand {text}")
        index = self._view(self.program.slots.get(found, found or text), dtype)
        return lambda machine, group: machine.views[index][group.index]

    def read_each(self, text, kind):
        """Like `read`, but always one value per thread."""
        read = self.read(text, kind)
        return lambda machine, group: np.broadcast_to(read(machine, group), group.threads.shape)

    def write(self, text, kind):
        """Return `(machine, group, values)`. An integer is extended to the register's width by its type's sign."""
        if text == "_":
            return lambda machine, group, values: None
        register, dtype = self.register(text), DTYPES[kind]
        if register is None or (register.size > dtype.itemsize and dtype.kind == "f"):
            raise UnknownInstruction(f"unknown destination {text}")
        wide = np.dtype(f"{dtype.kind}{register.size}") if register.size else dtype
        index = self._view(self.program.slots[register], wide)

        def write(machine, group, values):
            machine.views[index][group.index] = values

        return write

    def address(self, text):
        """Return `(machine, group) -> int64 [n]` for an operand such as [%rd1+8]."""
        base, _, offset = text.strip("[]").partition("+")
        register, offset = self.register(base), int(offset or "0", 0)
        read = self.read_each(base, "u32" if register and register.size == 4 else "s64")
        return lambda machine, group: np.add(read(machine, group), offset, dtype=np.int64)

    def _view(self, key, dtype):
        return self.program.views.setdefault((key, dtype), len(self.program.views))


def elements(text):
    """The members of a vector operand; a scalar is its own only member."""
    return text.strip("{}").split(",")


def _constant(text, dtype):
    if text[:2].lower() in ("0f", "0d"):
        value = np.array([int(text[2:], 16)], "u4" if text[1] in "fF" else "u8")
        return value.view(f"f{value.itemsize}").astype(dtype) if dtype.kind == "f" else value.astype(dtype)
    if dtype.kind == "f":
        return np.array([float(text)], dtype)
    return np.array([32 if text == "WARP_SZ" else int(text.rstrip("U"), 0) % 2**64], np.uint64).astype(dtype)


def _share_slots(instructions):
    """Give each register a slot. PTX has thousands; those that live inside one basic block can take turns."""
    labels = {each.names[each.operands[0]] for each in instructions if each.opcode == "bra"}
    block, first, last, lasting = 0, {}, {}, set()
    for index, each in enumerate(instructions):
        block += index in labels
        for position, operand in reversed(list(enumerate([*each.operands, each.guard or ""]))):
            for register in map(each.names.get, mentions(operand)):
                if isinstance(register, Register):
                    defined = position == 0 and not each.guard and not operand.startswith("[")
                    if not defined and register not in first:
                        lasting.add(register)
                    if first.setdefault(register, (index, block))[1] != block:
                        lasting.add(register)
                    last[register] = index
        block += each.opcode in JUMPS
    slots, free, busy = {}, defaultdict(list), defaultdict(list)
    for register, (index, _) in first.items():
        for ended in [end for end in busy if end < index]:
            for slot in busy.pop(ended):
                free[slot[0]].append(slot)
        reuse = register not in lasting and free[register.size]
        slots[register] = reuse.pop() if reuse else (register.size, len(slots))
        if register not in lasting:
            busy[last[register]].append(slots[register])
    return slots
