"""Lanes: the few numbers that one thread holds side by side, with their arithmetic.

A thread's lanes are consecutive hidden units of one sequence, so the cell equations run on them unchanged.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from ... import noise
from ...activations import Arithmetic
from .compiler import Jitted, define_operator, jit, models, primitive, register_model, types

I16, I32, F32, F64 = ir.IntType(16), ir.IntType(32), ir.FloatType(), ir.DoubleType()
SCALARS = {"int16": I16, "int32": I32, "float32": F32, "float64": F64}


class Lanes(types.Type):
    def __init__(self, dtype: str, count: int) -> None:
        self.scalar, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.ArrayType(SCALARS[kind.scalar], kind.count))


def unpack(builder: Any, value: Any) -> list[Any]:
    """The LLVM scalars in a scalar, in lanes, or in a tuple of either."""
    if not isinstance(value.type, ir.ArrayType):
        return [value]
    return [x for i in range(value.type.count) for x in unpack(builder, builder.extract_value(value, i))]


def pack(builder: Any, scalars: list[Any]) -> Any:
    value = ir.ArrayType(scalars[0].type, len(scalars))(ir.Undefined)
    for i, scalar in enumerate(scalars):
        value = builder.insert_value(value, scalar, i)
    return value


def _widest(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Lanes)), kinds[-1])


def _lanewise(builder: Any, emit: Callable[..., Any], *values: Any) -> Any:
    """Applies `emit` to each lane, repeating the scalars among `values`."""
    columns = [unpack(builder, value) for value in values]
    results = [emit(builder, *(c[i % len(c)] for c in columns)) for i in range(max(map(len, columns)))]
    return pack(builder, results) if any(isinstance(v.type, ir.ArrayType) for v in values) else results[0]


def _instruction(name: str, builder: Any, *operands: Any) -> Any:
    """A float32 instruction with no side effect."""
    text = f"{name} " + ", ".join(f"${i}" for i in range(len(operands) + 1)) + ";"
    return builder.asm(ir.FunctionType(F32, [F32] * len(operands)), text, "=f" + ",f" * len(operands), operands, False)


def _library(name: str, builder: Any, x: Any) -> Any:
    """A function of libdevice."""
    name = f"__nv_{name}{'f' if x.type == F32 else ''}"
    function = builder.module.globals.get(name) or ir.Function(builder.module, ir.FunctionType(x.type, [x.type]), name)
    return builder.call(function, [x])


def _divide(builder: Any, a: Any, b: Any) -> Any:
    # div.full is within 2 ulp over the whole range, and unlike div.rn it never branches to a subroutine.
    return _instruction("div.full.f32", builder, a, b) if a.type == F32 else builder.fdiv(a, b)


def _define(python: Any, emit: Callable[..., Any], *operands: Any) -> None:
    define_operator(python, operands, _widest, lambda builder, *values: _lanewise(builder, emit, *values))


_define(abs, functools.partial(_library, "fabs"), Lanes)
for _operands in ((Lanes, Lanes), (Lanes, types.Float), (types.Float, Lanes)):
    _define(operator.add, ir.IRBuilder.fadd, *_operands)
    _define(operator.sub, ir.IRBuilder.fsub, *_operands)
    _define(operator.mul, ir.IRBuilder.fmul, *_operands)
    _define(operator.truediv, _divide, *_operands)


def _unary(emit: Callable[..., Any]) -> Jitted:
    return primitive(_widest, None)(lambda builder, x: _lanewise(builder, emit, x))


exp2 = _unary(functools.partial(_instruction, "ex2.approx.ftz.f32"))
reciprocal = _unary(functools.partial(_instruction, "rcp.approx.ftz.f32"))
quick_tanh = _unary(functools.partial(_instruction, "tanh.approx.f32"))
tanh = _unary(functools.partial(_library, "tanh"))
exp = _unary(functools.partial(_library, "exp"))
rsqrt = _unary(functools.partial(_library, "rsqrt"))


@primitive(_widest, types.boolean, None, None)
def where(builder: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a` if the thread's `condition` holds, else `b`. Nothing of the other, not even NaN, gets through."""
    return _lanewise(builder, ir.IRBuilder.select, condition, a, b)


@primitive(_widest, None, None, None, None)
def at_most(builder: Any, x: Any, limit: Any, a: Any, b: Any) -> Any:
    def emit(builder: Any, x: Any, limit: Any, a: Any, b: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", x, limit), a, b)

    return _lanewise(builder, emit, x, limit, a, b)


@primitive(_widest, None, types.int32)
def first(builder: Any, x: Any, count: Any) -> Any:
    """The first `count` lanes of x, then zeros."""
    lanes = enumerate(unpack(builder, x))
    return pack(builder, [builder.select(builder.icmp_signed(">", count, I32(i)), v, v.type(0)) for i, v in lanes])


@primitive(lambda x: types.UniTuple(getattr(types, x.scalar), x.count), None)
def split(builder: Any, x: Any) -> Any:
    """The lanes of x, as a tuple of numbers."""
    return x


def _joined(parts: Any) -> Lanes:
    part = parts.dtype
    return Lanes(part.scalar, len(parts) * part.count) if isinstance(part, Lanes) else Lanes(part.name, len(parts))


@primitive(_joined, None)
def join(builder: Any, parts: Any) -> Any:
    """A tuple of numbers, or of lanes, as one run of lanes."""
    return pack(builder, unpack(builder, parts))


@primitive(lambda seeds, t, threshold, a, b: _widest(a, b), None, types.int32, types.int32, None, None)
def by_draw(builder: Any, seeds: Any, t: Any, threshold: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes whose zoneout draw at step t is below `threshold`, `b` in the others."""

    def emit(builder: Any, seed: Any, a: Any, b: Any) -> Any:
        return builder.select(builder.icmp_signed("<", noise.emit_draw(builder, seed, t), threshold), a, b)

    return _lanewise(builder, emit, seeds, a, b)


@functools.cache
def zeros(dtype: str, count: int) -> Jitted:
    """A device function that returns lanes of zeros."""
    return primitive(Lanes(dtype, count))(lambda builder: pack(builder, [SCALARS[dtype](0)] * count))


@functools.cache
def arithmetic(dtype: str, coarse: bool) -> Arithmetic:
    """The numbers that the cell equations run on. A `coarse` tanh is good to 11 bits, like a tensor core."""
    constant = np.dtype(dtype).type
    zero, one, minus_log2_e = constant(0), constant(1), constant(-math.log2(math.e))

    # Both saturate exactly and pass NaN on. A forget gate's error compounds over the steps, so sigmoid never
    # goes through tanh.approx.
    def sigmoid32(x: Jitted) -> Jitted:
        return reciprocal(one + exp2(x * minus_log2_e))

    def sigmoid64(x: Jitted) -> Jitted:
        return one / (one + exp(zero - x))

    sigmoid = jit(sigmoid32 if dtype == "float32" else sigmoid64)
    return Arithmetic(jit, constant, quick_tanh if coarse else tanh, sigmoid, at_most)
