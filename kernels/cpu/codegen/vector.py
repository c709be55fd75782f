"""Explicit SIMD for Numba: a vector type, and rows of memory that load and store it.

`Vector` supports + - * /, and broadcasts scalars. `Rows` is an address and a row stride::

    rows[r, column]          # the vector that starts at an element; assignable
    rows[r, column, count]   # the same, touching only the first `count` lanes; the others read as zero
    if rows: ...             # false for a null address, which stands for an absent operand

Multiplies and adds may fuse. No other fast-math flag is set, so NaN and Inf behave.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, make_attribute_wrapper, models, register_model

from .host import VECTOR_BYTES

Vector = Any
Rows = Any
I32, I64 = ir.IntType(32), ir.IntType(64)
FUSE = ("contract",)

inline = functools.partial(
    numba.jit, forceinline=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


class VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.itemsize = dtype, dtype.bitwidth // 8
        self.lanes = VECTOR_BYTES // self.itemsize
        self.ir = ir.VectorType(ir.FloatType() if self.itemsize == 4 else ir.DoubleType(), self.lanes)
        super().__init__(f"Vector({dtype})")


class RowsType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.vector = VectorType(dtype)
        super().__init__(f"Rows({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.ir)


@register_model(RowsType)
class _RowsModel(models.StructModel):
    def __init__(self, manager: Any, rows: RowsType) -> None:
        super().__init__(manager, rows, [("address", types.int64), ("stride", types.int64)])  # both in bytes


make_attribute_wrapper(RowsType, "address", "address")
make_attribute_wrapper(RowsType, "stride", "stride")


class Emitter:
    """LLVM IR for vectors of one type, each some `registers` long. It forwards what it lacks to llvmlite's builder."""

    def __init__(self, builder: Any, vector: VectorType, registers: int = 1) -> None:
        self.builder, self.lanes, self.itemsize = builder, vector.lanes * registers, vector.itemsize
        self.type = ir.VectorType(vector.ir.element, self.lanes)
        self.zero = self.type(0.0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def intrinsic(self, name: str, result: Any, *args: Any, suffix: str = "") -> Any:
        """Calls the overload of an LLVM intrinsic for the vector that it returns, or else for this type."""
        element = (result if isinstance(result, ir.VectorType) else self.type).element
        name = f"llvm.{name}.v{self.lanes}{element.intrinsic_name}{suffix}"
        function_type = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, function_type, name), args)

    def splat(self, scalar: Any) -> Any:
        first = self.insert_element(ir.VectorType(scalar.type, self.lanes)(ir.Undefined), scalar, I32(0))
        return self.shuffle(first, first, [0] * self.lanes)

    def shuffle(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))

    def first_lanes(self, count: Any) -> Any:
        """A mask of the lanes below `count`."""
        index = ir.VectorType(I32, self.lanes)(list(range(self.lanes)))
        return self.icmp_signed("<", index, self.splat(self.trunc(count, I32)))

    def pointer(self, rows: Any, r: Any, column: Any) -> Any:
        address, stride = (self.extract_value(rows, field) for field in range(2))
        start = self.inttoptr(address, cgutils.voidptr_t)
        return self.gep(start, [self.add(self.mul(r, stride), self.mul(column, I64(self.itemsize)))])

    def read(self, pointer: Any, mask: Any = None, of: Any = None) -> Any:
        """Loads a vector, or a value of type `of`. Users' tensors can start at any byte."""
        of = self.type if of is None else of
        pointer = self.bitcast(pointer, of.as_pointer())
        if mask is None:
            return self.load(pointer, align=1)
        return self.intrinsic("masked.load", of, pointer, I32(1), mask, of(None), suffix=".p0")

    def write(self, pointer: Any, value: Any, mask: Any = None) -> None:
        pointer = self.bitcast(pointer, value.type.as_pointer())
        if mask is None:
            self.store(value, pointer, align=1)
        else:
            self.intrinsic("masked.store", ir.VoidType(), value, pointer, I32(1), mask, suffix=".p0")

    def whole_or_part(self, count: Any, emit: Callable[[Any], Any]) -> Any:
        """Emits `emit(None)` for a whole vector and `emit(mask)` for the rest: masks are slow outside AVX-512."""
        results = []
        with self.if_else(self.icmp_signed(">=", count, I64(self.lanes)), likely=True) as branches:
            for branch, whole in zip(branches, (True, False), strict=True):
                with branch:
                    results.append((emit(None if whole else self.first_lanes(count)), self.block))
        if results[0][0] is None:
            return None
        merged = self.phi(self.type)
        for result in results:
            merged.add_incoming(*result)
        return merged


def primitive(
    returns: Any, *, as_operator: Any = None, on: type = VectorType
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(emitter, *values)` callable from Numba code.

    The first `Vector` or `Rows` argument sets the emitter's type, and floats arrive as vectors of that type.
    `returns` is a Numba type, `VectorType` or `RowsType`. With `as_operator`, it extends an operator to `on`.
    """

    def vector_of(args: tuple[Any, ...]) -> VectorType:
        first = next(arg for arg in args if isinstance(arg, VectorType | RowsType))
        return first.vector if isinstance(first, RowsType) else first

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        class Template(AbstractTemplate):
            key = as_operator or emit

            def generic(self, args: tuple[Any, ...], _: Any) -> Any:
                if as_operator and not any(isinstance(arg, on) for arg in args[:2]):
                    return None
                result = returns(vector_of(args).dtype) if returns in (VectorType, RowsType) else returns
                return signature(result, *map(types.unliteral, args))

        def lower(context: Any, builder: Any, sig: Any, values: Any) -> Any:
            vector = vector_of(sig.args)
            emitter = Emitter(builder, vector)
            arguments = (
                emitter.splat(context.cast(builder, value, kind, vector.dtype))
                if isinstance(kind, types.Float)
                else value
                for value, kind in zip(values, sig.args, strict=True)
            )
            result = emit(emitter, *arguments)
            return context.get_dummy_value() if result is None else result

        infer_global(Template.key, types.Function(Template))
        anything = types.VarArg(types.Any)
        for pattern in [(on, anything), (types.Float, on)] if as_operator else [(anything,)]:
            lower_builtin(Template.key, *pattern)(lower)
        return emit

    return register


for _name, _operators in {
    "fadd": (operator.add, operator.iadd),
    "fsub": (operator.sub,),
    "fmul": (operator.mul,),
    "fdiv": (operator.truediv, operator.itruediv),
}.items():
    for _operator in _operators:
        primitive(VectorType, as_operator=_operator)(lambda e, a, b, name=_name: getattr(e, name)(a, b, flags=FUSE))


@primitive(types.boolean, as_operator=bool, on=RowsType)
def _present(e: Emitter, rows: Any) -> Any:
    return e.icmp_signed("!=", e.extract_value(rows, 0), I64(0))


@primitive(VectorType, as_operator=operator.getitem, on=RowsType)
def _load(e: Emitter, rows: Any, index: Any) -> Any:
    r, column, *count = cgutils.unpack_tuple(e.builder, index)
    load = functools.partial(e.read, e.pointer(rows, r, column))
    return e.whole_or_part(count[0], load) if count else load()


@primitive(types.none, as_operator=operator.setitem, on=RowsType)
def _store(e: Emitter, rows: Any, index: Any, value: Any) -> Any:
    r, column, *count = cgutils.unpack_tuple(e.builder, index)
    store = functools.partial(e.write, e.pointer(rows, r, column), value)
    return e.whole_or_part(count[0], store) if count else store()


@primitive(VectorType)
def element(e: Emitter, rows: Any, r: Any, column: Any) -> Any:
    """One element, in every lane."""
    return e.splat(e.read(e.pointer(rows, r, column), of=e.type.element))


@primitive(types.none)
def set_element(e: Emitter, rows: Any, r: Any, column: Any, x: Any) -> None:
    """Stores the first lane."""
    e.write(e.pointer(rows, r, column), e.extract_element(x, I32(0)))


@primitive(types.none)
def prefetch(e: Emitter, rows: Any, r: Any, column: Any) -> None:
    """Asks for a cache line to be brought into the second-level cache."""
    arguments = e.pointer(rows, r, column), I32(0), I32(2), I32(1)
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    e.call(cgutils.get_or_insert_function(e.module, function_type, "llvm.prefetch.p0"), arguments)


@primitive(types.int64)
def lanes_of(e: Emitter, rows: Any) -> Any:
    """The elements in a vector, as a compile-time constant."""
    return I64(e.lanes)


@primitive(VectorType)
def zero_of(e: Emitter, rows: Any) -> Any:
    return e.zero


@primitive(RowsType)
def shifted(e: Emitter, rows: Any, r: Any, column: Any) -> Any:
    """The rows that start at [r, column]. Null stays null."""
    moved = e.ptrtoint(e.pointer(rows, r, column), I64)
    return e.insert_value(rows, e.select(_present(e, rows), moved, I64(0)), 0)


@primitive(RowsType)
def absent(e: Emitter, rows: Any) -> Any:
    """Null rows of the same type."""
    return rows.type(None)


@primitive(RowsType)
def reshaped(e: Emitter, rows: Any, width: Any) -> Any:
    """The same memory as dense rows of `width` elements."""
    return e.insert_value(rows, e.mul(width, I64(e.itemsize)), 1)


@primitive(VectorType)
def at_most(e: Emitter, x: Any, limit: Any, a: Any, b: Any) -> Any:
    """Per lane, `a if x <= limit else b`."""
    return e.select(e.fcmp_ordered("<=", x, limit), a, b)


@primitive(VectorType)
def head(e: Emitter, x: Any, count: Any) -> Any:
    """x with the lanes from `count` on set to zero."""
    return e.select(e.first_lanes(count), x, e.zero)


@primitive(VectorType)
def total(e: Emitter, x: Any) -> Any:
    """The sum of the lanes, in every lane."""
    for bit in range(e.lanes.bit_length() - 1):
        x = e.fadd(x, e.shuffle(x, x, [lane ^ (1 << bit) for lane in range(e.lanes)]))
    return x


@primitive(VectorType)
def sqrt(e: Emitter, x: Any) -> Any:
    return e.intrinsic("sqrt", e.type, x)
