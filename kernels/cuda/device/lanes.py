"""Lanes: the few numbers that one thread holds side by side, with their arithmetic.

A thread's lanes are consecutive hidden units of one sequence, so a cell's graph runs on them unchanged.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from ... import noise
from ...cell.operations import Arithmetic
from .compiler import Jitted, define_operator, models, primitive, register_model, types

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
    """The LLVM scalars in a scalar, in lanes, or in tuples of either."""
    if not isinstance(value.type, ir.Aggregate):
        return [value]
    return [x for i in range(len(value.type)) for x in unpack(builder, builder.extract_value(value, i))]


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


for _operands in ((Lanes, Lanes), (Lanes, types.Float), (types.Float, Lanes)):
    _define(operator.add, ir.IRBuilder.fadd, *_operands)
    _define(operator.sub, ir.IRBuilder.fsub, *_operands)
    _define(operator.mul, ir.IRBuilder.fmul, *_operands)
    _define(operator.truediv, _divide, *_operands)


rsqrt = primitive(_widest, None)(lambda builder, x: _lanewise(builder, functools.partial(_library, "rsqrt"), x))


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


@primitive(lambda seeds, *rest: Lanes(rest[-1].name, seeds.count), None, types.int32, types.int32, types.boolean, None)
def by_draw(builder: Any, seeds: Any, t: Any, threshold: Any, draws: Any, chance: Any) -> Any:
    """1 in the lanes whose zoneout draw at step t is below `threshold`, and 0 in the others. Or else the `chance`."""

    def emit(builder: Any, seed: Any) -> Any:
        drawn = builder.icmp_signed("<", noise.emit_draw(builder, seed, t), threshold)
        return builder.select(draws, builder.select(drawn, chance.type(1), chance.type(0)), chance)

    return _lanewise(builder, emit, seeds)


@functools.cache
def zeros(dtype: str, count: int) -> Jitted:
    """A device function that returns lanes of zeros."""
    return primitive(Lanes(dtype, count))(lambda builder: pack(builder, [SCALARS[dtype](0)] * count))


def arithmetic(builder: Any, dtype: str, coarse: bool) -> Arithmetic:
    """A cell's operations, as code to be emitted. A `coarse` tanh is good to 11 bits, like a tensor core."""
    number, single = SCALARS[dtype], dtype == "float32"

    # Both saturate exactly and pass NaN on. A forget gate's error compounds over the steps, so sigmoid never
    # goes through tanh.approx.
    def sigmoid(builder: Any, x: Any) -> Any:
        if single:
            power = _instruction("ex2.approx.ftz.f32", builder, builder.fmul(x, number(-math.log2(math.e))))
            return _instruction("rcp.approx.ftz.f32", builder, builder.fadd(number(1), power))
        return builder.fdiv(number(1), builder.fadd(number(1), _library("exp", builder, negative(builder, x))))

    def negative(builder: Any, x: Any) -> Any:
        return builder.fsub(number(-0.0), x)

    def selection(test: str) -> Callable[..., Any]:
        return lambda builder, x, y, a, b: builder.select(builder.fcmp_ordered(test, x, y), a, b)

    emitters: dict[str, Callable[..., Any]] = {
        **{name: functools.partial(_library, name) for name in ("tanh", "exp", "expm1", "log", "log1p", "sqrt", "erf")},
        **{name: selection(test) for name, test in (("below", "<"), ("at_most", "<="), ("equal", "=="))},
        "add": ir.IRBuilder.fadd,
        "subtract": ir.IRBuilder.fsub,
        "multiply": ir.IRBuilder.fmul,
        "divide": _divide,
        "negative": negative,
        "abs": functools.partial(_library, "fabs"),
        "sigmoid": sigmoid,
        "where": ir.IRBuilder.select,
    }
    if single:  # within an ulp, and like div.full it has no subroutine
        emitters["sqrt"] = functools.partial(_instruction, "sqrt.approx.f32")
    if coarse:
        emitters["tanh"] = functools.partial(_instruction, "tanh.approx.f32")
    found = {name: functools.partial(_lanewise, builder, emit) for name, emit in emitters.items()}
    return {**found, "constant": number}
