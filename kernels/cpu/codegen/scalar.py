"""Scalar machine operations for Numba code: raw 64-bit words, atomics, calls by address and the floating-point mode."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from .host import X86
from .vector import I32, I64

WORD = 8
FLUSH_TO_ZERO = 0x8000  # in x86's MXCSR


def _at(builder: Any, address: Any, of: Any = I64) -> Any:
    return builder.inttoptr(address, of.as_pointer())


def _call(builder: Any, name: str, *args: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _operation(returns: Any, emit: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = emit(builder, *values)
        return context.get_dummy_value() if returns is types.none else result

    return returns(*[types.int64] * len(args)), lower


def reader(record: Any) -> Callable[[int], Any]:
    """A function that loads `record`, a NamedTuple of integers, from consecutive words."""
    size = len(record._fields)

    def read(_: Any, address: Any) -> Any:
        kind = types.NamedUniTuple(types.int64, size, record)
        return _operation(kind, lambda b, at: b.load(_at(b, at, ir.ArrayType(I64, size))), address)

    return intrinsic(read)


@intrinsic
def read_word(_: Any, address: Any) -> Any:
    return _operation(types.int64, lambda b, at: b.load(_at(b, at)), address)


@intrinsic
def read_byte(_: Any, address: Any) -> Any:
    return _operation(types.int64, lambda b, at: b.zext(b.load(_at(b, at, ir.IntType(8))), I64), address)


@intrinsic
def write_words(_: Any, address: Any, words: Any) -> Any:
    """Stores a tuple of integers."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store(values[1], _at(builder, values[0], values[1].type))
        return context.get_dummy_value()

    return types.none(types.int64, types.UniTuple(types.int64, len(words))), lower


@intrinsic
def stack_words(_: Any, count: Any) -> Any:
    """The address of room for some words, valid until the caller returns."""
    return _operation(types.int64, lambda b, size: b.ptrtoint(b.alloca(I64, size), I64), count)


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of integers."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        builder.call(_at(builder, values[0], kind), cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.none(types.int64, types.UniTuple(types.int64, len(arguments))), lower


@intrinsic
def load_acquire(_: Any, address: Any) -> Any:
    return _operation(types.int64, lambda b, at: b.load_atomic(_at(b, at), "acquire", WORD), address)


@intrinsic
def store_release(_: Any, address: Any, value: Any) -> Any:
    return _operation(types.none, lambda b, at, new: b.store_atomic(new, _at(b, at), "release", WORD), address, value)


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    return _operation(types.int64, lambda b, at, n: b.atomic_rmw("add", _at(b, at), n, "acq_rel"), address, amount)


@intrinsic
def compare_and_swap(_: Any, address: Any, expected: Any, new: Any) -> Any:
    def emit(builder: Any, at: Any, *values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_at(builder, at), *values, "acq_rel", "acquire"), 1)

    return _operation(types.boolean, emit, address, expected, new)


@intrinsic
def pause(_: Any) -> Any:
    """Idles for some tens of cycles inside a spin loop."""
    hint = ("llvm.x86.sse2.pause",) if X86 else ("llvm.aarch64.isb", I32(15))
    return _operation(types.none, lambda b: _call(b, *hint))


@intrinsic
def swap_float_mode(_: Any, keep: Any, add: Any) -> Any:
    """Sets x86's MXCSR to `mode & keep | add` and returns the old mode. Elsewhere it does nothing."""

    def emit(builder: Any, keep: Any, add: Any) -> Any:
        if not X86:
            return I64(0)
        slot = cgutils.alloca_once(builder, I32)
        _call(builder, "llvm.x86.sse.stmxcsr", slot)
        old = builder.zext(builder.load(slot), I64)
        builder.store(builder.trunc(builder.or_(builder.and_(old, keep), add), I32), slot)
        _call(builder, "llvm.x86.sse.ldmxcsr", slot)
        return old

    return _operation(types.int64, emit, keep, add)
