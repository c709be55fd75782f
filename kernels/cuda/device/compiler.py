"""All contact with numba-cuda and the linker: how device code is declared, and how it becomes a cubin."""

import contextlib
import gc
import inspect
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from llvmlite import ir

from ..plan.arguments import computed

Jitted = Any  # a function or value that exists only inside a kernel

# Numba widens all integer arithmetic to 64 bits, at twice the instructions. A cast of the result undoes that.
int32: Jitted = np.int32
uint32: Jitted = np.uint32


@contextlib.contextmanager
def _lend(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the length of a block."""
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Numba makes millions of objects that it keeps, and visiting them takes an eighth of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


# numba-cuda 0.30 refers to np.row_stack, which NumPy 2.5 removed, while this module of its own loads.
with _lend(np, "row_stack", getattr(np, "row_stack", lambda arrays: np.vstack(arrays))):
    import numba.cuda.np.arrayobj  # noqa: F401
    from numba import cuda
    from numba.cuda import dispatcher, types
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.extending import intrinsic, lower_builtin, models, register_model, type_callable

__all__ = ["models", "register_model", "types"]  # passed on to the modules that extend Numba


def jit(function: Callable[..., Any]) -> Jitted:
    """Declares a device function, always inlined."""
    return cuda.jit(function, device=True, forceinline=True)


def _as_tuples(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return context.make_tuple(builder, kind, [_as_tuples(context, builder, *x) for x in zip(kind, value, strict=True)])


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Jitted]:
    """Declares a device function from `emit(builder, *values)`, which writes its LLVM IR.

    Arguments are converted to the types in `parameters`; None accepts any. `result` is a type, or a function from
    the argument types to one. `emit` returns a tuple as a list.
    """

    def declare(emit: Callable[..., Any]) -> Jitted:
        def typer(_: Any, *given: Any) -> Any:
            taken = [types.unliteral(g) if p is None else p for p, g in zip(parameters, given, strict=True)]

            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                value = emit(builder, *values)
                if signature.return_type == types.void:
                    return context.get_dummy_value()
                return _as_tuples(context, builder, signature.return_type, value)

            return (result if isinstance(result, types.Type) else result(*taken))(*taken), generate

        typer.__name__, typer.__signature__ = emit.__name__, inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(typer)

    return declare


def define_operator(python: Any, operands: tuple[Any, ...], result: Any, emit: Callable[..., Any]) -> None:
    """Gives a Python operator a meaning for operands of the type classes in `operands`."""

    def typer(*given: Any) -> Any:
        return result(*given) if all(map(isinstance, given, operands)) else None

    type_callable(python)(lambda _: (lambda a: typer(a)) if len(operands) == 1 else (lambda a, b: typer(a, b)))
    lower_builtin(python, *operands)(lambda context, builder, signature, values: emit(builder, *values))


def _unrolled(typing: Any, function: Any, given: Any, carries: bool) -> Any:
    """Types and emits one call of `function` per item of the plain tuples among `given`."""
    given = [types.unliteral(kind) for kind in given]
    mapped = [type(kind) is types.UniTuple and i >= carries for i, kind in enumerate(given)]
    (count,) = {len(kind) for kind, is_mapped in zip(given, mapped, strict=True) if is_mapped}
    items = tuple(kind.dtype if is_mapped else kind for kind, is_mapped in zip(given, mapped, strict=True))
    inner = typing.resolve_function_type(function, items, {})

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        call, results = context.get_function(function, inner), []
        whole = [builder.extract_value(values[1], i) for i in range(len(given))]
        for n in range(count):
            row = [builder.extract_value(v, n) if is_mapped else v for v, is_mapped in zip(whole, mapped, strict=True)]
            results.append(call(builder, [context.cast(builder, *c) for c in zip(row, items, inner.args, strict=True)]))
            if carries:
                whole[0] = results[-1]
        return whole[0] if carries else context.make_tuple(builder, signature.return_type, results)

    result = inner.return_type if carries else types.UniTuple(inner.return_type, count)
    return result(function, types.StarArgTuple.from_types(given)), generate


# Registers cannot be indexed at run time, and the optimiser unrolls a loop only when it sees fit. These two always
# do. Tuples among the arguments are taken item by item; other arguments, named tuples included, go to every call.
@intrinsic
def each(typing: Any, function: Any, *given: Any) -> Any:
    """`each(f, (a, b), x)` is `(f(a, x), f(b, x))`."""
    return _unrolled(typing, function, given, carries=False)


@intrinsic
def fold(typing: Any, function: Any, *given: Any) -> Any:
    """`fold(f, start, (a, b), x)` is `f(f(start, a, x), b, x)`."""
    return _unrolled(typing, function, given, carries=True)


def table(rows: Sequence[tuple[Any, ...]], zipped: bool = False) -> Jitted:
    """Calls that differ in their function and its first arguments, which are integers. There may be none.

    `table([(f, 1), (g,)])(x)` is `(f(1, x), g(x))`. If `zipped`, it takes `((a, b), x)` to `(f(1, a, x), g(b, x))`.
    """

    def typer(typing: Any, *given: Any) -> Any:
        given = tuple(map(types.unliteral, given))

        def arguments(number: int, constant: Any, whole: Any, item: Any) -> list[Any]:
            own = [item(whole[0], number)] if zipped else []
            return [*map(constant, rows[number][1:]), *own, *whole[zipped:]]

        functions = [typing.resolve_value_type(row[0]) for row in rows]
        kinds = [arguments(n, lambda _: types.int64, given, operator.getitem) for n in range(len(rows))]
        inner = [typing.resolve_function_type(f, tuple(kind), {}) for f, kind in zip(functions, kinds, strict=True)]

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            whole, results = [builder.extract_value(values[0], i) for i in range(len(given))], []
            for n, (function, call) in enumerate(zip(functions, inner, strict=True)):
                row = arguments(n, ir.IntType(64), whole, builder.extract_value)
                row = [context.cast(builder, *cast) for cast in zip(row, kinds[n], call.args, strict=True)]
                results.append(context.get_function(function, call)(builder, row))
            return context.make_tuple(builder, signature.return_type, results)

        result = types.BaseTuple.from_types([call.return_type for call in inner])
        return result(types.StarArgTuple.from_types(given)), generate

    return intrinsic(typer)


@primitive(lambda items, index: items.dtype, None, types.int64)
def pick(builder: Any, items: Any, index: Any) -> Any:
    """`items[index]`, by selection, which leaves nothing where the index is a constant."""
    found = builder.extract_value(items, 0)
    for i in range(1, items.type.count):
        found = builder.select(builder.icmp_signed("==", index, index.type(i)), builder.extract_value(items, i), found)
    return found


def _type_of(value: Any, hint: Any, dtype: str) -> Any:
    """The Numba type of an argument, or of a record of them whose tuples have the lengths that they have in `value`."""
    if hasattr(value, "_fields"):
        hints = get_type_hints(type(value), include_extras=True)
        return types.BaseTuple.from_types([_type_of(getattr(value, n), hints[n], dtype) for n in hints], type(value))
    if get_origin(hint) is tuple:
        return types.BaseTuple.from_types([_type_of(item, get_args(hint)[0], dtype) for item in value])
    (name,) = hint.__metadata__
    return getattr(types, computed(dtype) if name == "real" else name)


def to_ptx(
    kernel: Callable[..., None], name: str, arguments: Any, dtype: str, threads: int, capability: tuple[int, int]
) -> str:
    """Compiles `kernel` for a record like `arguments`, and blocks of up to `threads`. No GPU is needed."""
    signature = (_type_of(arguments, None, dtype),)
    # For a device function numba-cuda asks the current device, whatever `cc` says.
    target = SimpleNamespace(compute_capability=capability)
    with global_compiler_lock, _no_collections(), _lend(dispatcher, "get_current_device", lambda: target):
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=capability, launch_bounds=(threads, 1))
    (mangled,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return ptx.replace(mangled, name)


def assemble(ptx: str, capability: tuple[int, int]) -> tuple[bytes, str]:
    """The cubin for `ptx`, and the assembler's report on it."""
    options = LinkerOptions(arch="sm_{}{}".format(*capability), verbose=True, ptxas_options="-v", no_cache=True)
    try:
        linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
        return bytes(linker.link("cubin").code), linker.get_info_log()
    except Exception as error:  # each release of cuda.core has its own type for it
        # Torch loads its own nvJitLink, which may be older than NVVM. Our instructions are older than both.
        known = re.search(r"Unsupported \.version .*current version is '([\d.]+)'", str(error))
        if known is None:
            raise
    return assemble(re.sub(r"\.version [\d.]+", f".version {known[1]}", ptx), capability)
