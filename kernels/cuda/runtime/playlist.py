"""A pass as a list of calls to C functions, made ahead of time and played by one native call.

Everything that the functions read lies in a frame of 64-bit words: their arguments, and the structures that those
point to. A call of the layer copies the frame, and gives only the addresses of its tensors.
"""

import array
import contextlib
import ctypes
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from llvmlite import binding as llvm
from llvmlite import ir

# Every call gets this many integers, the most that any takes. A C function ignores those that it has no use for.
ARGUMENTS = 23
WORD = 8

# An instruction is (code, a word of the frame, a number).
END = 0
REBASE = 1  # add the word of this number. If that is a null address, so is the result
ADD = 2
CALL = 3  # the function in the word, on the words after it. Unless it returns 0, stop with its status in that word
REPEAT = 4  # count the word down, and go this many instructions back unless it is used up


@dataclasses.dataclass(frozen=True, slots=True)
class Later:
    """A number that is worked out as the playlist plays."""

    slot: int | None  # of the address that it is an offset from
    offset: int = 0
    stride: int = 0  # what each repetition adds

    def __add__(self, offset: int) -> "Later":
        return Later(self.slot, self.offset + offset, self.stride)

    def moving(self, stride: int) -> "Later":
        return Later(self.slot, self.offset, stride)


class Function(NamedTuple):
    address: int
    fail: Callable[[int], NoReturn]  # raises the error for a status


FRAME, STREAM, HANDLE = Later(0), Later(1), Later(2)  # the handle is cuBLAS's, and bound to that stream


class Playlist:
    """Once written, any thread may play it."""

    def __init__(self) -> None:
        self.slots = 3
        self._calls: dict[int, Function] = {}  # by the word that holds the function's address
        self._words: list[int] = []
        self._bases: list[tuple[int, int]] = []
        self._instructions: list[tuple[int, int, int]] = []
        self._moving: list[tuple[int, int, int]] = []

    def slot(self) -> Later:
        """Stands for the next of the addresses that `play` is given."""
        self.slots += 1
        return Later(self.slots - 1)

    def uses(self, address: Later) -> bool:
        return any(slot == address.slot for _, slot in self._bases)

    def put(self, values: Iterable[Later | int]) -> Later:
        """Lays `values` out in the frame, one to a word, and returns their address."""
        start = len(self._words)
        for word, value in enumerate(values, start):
            if isinstance(value, Later):
                if value.slot is not None:
                    self._bases.append((word, value.slot))
                if value.stride:
                    self._moving.append((ADD, word, value.stride))
                value = value.offset
            self._words.append(value)
        return FRAME + WORD * start

    def put_with_pointers(self, values: Sequence[Later | int]) -> Later:
        """The same, and then the address of each value. Returns where those start."""
        first, start = self.put(values).offset, len(self._words)
        self._words += range(first, first + WORD * len(values), WORD)
        self._bases += ((word, 0) for word in range(start, len(self._words)))  # the frame's own slot
        return FRAME + WORD * start

    def call(self, function: Function, *arguments: Later | int) -> None:
        word = self.put((function.address, *arguments)).offset // WORD
        self._calls[word] = function
        self._instructions.append((CALL, word, 0))

    @contextlib.contextmanager
    def repeat(self, count: int) -> Iterator[None]:
        """The calls of this block are made `count` times, which is at least once."""
        start, self._moving = len(self._instructions), []
        yield
        self._instructions += self._moving
        self._instructions.append((REPEAT, self.put([count]).offset // WORD, len(self._instructions) - start))

    def finish(self) -> Callable[[int, int, Sequence[int]], None]:
        """`play(stream, handle, addresses)`, with an address for each slot."""
        words, calls, native = array.array("q", self._words + [0] * ARGUMENTS), self._calls, _player()
        first = len(words)  # the slots come last
        rebasing = [(REBASE, word, first + slot) for word, slot in self._bases]
        program = array.array("q", [n for step in (*rebasing, *self._instructions, (END, 0, 0)) for n in step])
        words.extend([0] * 3)

        def play(stream: int, handle: int, addresses: Sequence[int]) -> None:
            frame = words + array.array("q", addresses)
            frame[first], frame[first + 1], frame[first + 2] = (start := frame.buffer_info()[0]), stream, handle
            if (failed := native(program.buffer_info()[0], start)) >= 0:
                calls[failed].fail(frame[failed])

        return play


@functools.cache
def _player() -> Callable[[int, int], int]:
    """`play(program, frame)`, which returns the word of a call that failed, or -1.

    It is written in LLVM's IR, which compiles in milliseconds, so that a warm start does not have to import Numba.
    """
    word, status, module = ir.IntType(64), ir.IntType(32), ir.Module()
    function = ir.Function(module, ir.FunctionType(word, [word.as_pointer()] * 2), "play")
    program, frame = function.args
    entry, top, end, rebase, add, call, failure, repeat = (function.append_basic_block() for _ in range(8))
    b = ir.IRBuilder(entry)
    b.branch(top)

    b.position_at_end(top)
    position = b.phi(word)
    position.add_incoming(word(0), entry)
    code, index, number = (b.load(b.gep(program, [b.add(b.mul(position, word(3)), word(i))])) for i in range(3))
    target, following = b.gep(frame, [index]), b.add(position, word(1))
    value, switch = b.load(target), b.switch(code, end)

    @contextlib.contextmanager
    def case(code: int, block: Any) -> Iterator[None]:
        switch.add_case(word(code), block)
        b.position_at_end(block)
        yield
        position.add_incoming(following, block)
        if not block.is_terminated:
            b.branch(top)

    with case(REBASE, rebase):
        base = b.load(b.gep(frame, [number]))
        b.store(b.select(b.icmp_signed("==", base, word(0)), base, b.add(base, value)), target)
    with case(ADD, add):
        b.store(b.add(value, number), target)
    with case(CALL, call):
        callee = b.inttoptr(value, ir.FunctionType(status, [word] * ARGUMENTS).as_pointer())
        result = b.call(callee, [b.load(b.gep(target, [word(1 + i)])) for i in range(ARGUMENTS)])
        b.cbranch(b.icmp_signed("==", result, status(0)), top, failure)
    with case(REPEAT, repeat):
        b.store(b.sub(value, word(1)), target)
        following = b.select(b.icmp_signed(">", value, word(1)), b.sub(position, number), following)
    b.position_at_end(failure)
    b.store(b.sext(result, word), target)
    b.ret(index)
    b.position_at_end(end)
    b.ret(word(-1))

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    play: Any = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(engine.get_function_address("play"))
    play.engine = engine  # which owns the code
    return play
