"""Turns Numba functions into machine code in the disk cache, and loads that code."""

import functools
import inspect
import struct
import threading
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import cgutils, types

from ... import cache
from . import host
from .scalar import WORD
from .vector import I32, I64, RowsType, inline

Kernel = Callable[..., Any]
_ENTRY = "entry"
_lock = threading.Lock()
_engines: list[Any] = []  # they own the loaded code


@functools.cache
def entry(kernel: Kernel) -> int:
    """The address of a function of three integers, as a C function."""
    key = kernel.__module__, kernel.__name__
    return _load(key, lambda: _module(kernel, [types.int64] * 3, 3, lambda builder, arguments: arguments))


@functools.cache
def stage(kernel: Kernel, dtype: str, *settings: object) -> int:
    """The address of a stage kernel compiled for `dtype`. With `settings`, `kernel(*settings)` builds the kernel."""
    key = kernel.__module__, kernel.__name__, dtype, settings
    return _load(key, lambda: stage_module(kernel(*settings) if settings else kernel, dtype))


@functools.cache
def ranged(kernel: Kernel, dtype: str) -> tuple[int, struct.Struct]:
    """A kernel that takes the two ends of a range first, as a function for a `Pool`, and the format of its frame."""
    kinds, words = _kinds(kernel, dtype), {types.int64: "q", types.float64: "d"}
    frame = "".join(words.get(kind, "qq") for kind in kinds[2:])

    def arguments(builder: Any, given: Any) -> list[Any]:
        return [*given[:2], *_read_frame(builder, given[2], frame)]

    key = kernel.__module__, kernel.__name__, dtype
    return _load(key, lambda: _module(kernel, kinds, 3, arguments)), struct.Struct(frame)


def stage_module(kernel: Kernel, dtype: str) -> Any:
    """A stage takes a `Share` first. Its entry takes a frame that holds the share, then two words per argument."""
    kinds, words = _kinds(kernel, dtype), {types.int64: "q_", types.float64: "d_"}
    frame = "q" * len(kinds[0]) + "".join(words.get(kind, "qq") for kind in kinds[1:])
    return _module(kernel, kinds, 1, lambda builder, given: _read_frame(builder, given[0], frame))


def _kinds(kernel: Kernel, dtype: str) -> list[Any]:
    """The Numba types of parameters annotated as a record of integers, `int`, `float` or `Rows`."""

    def kind(annotation: Any) -> Any:
        if hasattr(annotation, "_fields"):
            return types.NamedUniTuple(types.int64, len(annotation._fields), annotation)
        return {int: types.int64, float: types.float64}.get(annotation) or RowsType(getattr(types, dtype))

    return [kind(parameter.annotation) for parameter in inspect.signature(kernel).parameters.values()]


def _read_frame(builder: Any, address: Any, frame: str) -> list[Any]:
    """Loads a word for each letter of `frame`: q is an integer, d a float, and _ is left out."""
    kinds = {"q": I64, "d": ir.DoubleType()}
    return [
        builder.load(builder.inttoptr(builder.add(address, I64(WORD * index)), kinds[letter].as_pointer()))
        for index, letter in enumerate(frame)
        if letter in kinds
    ]


def _module(kernel: Kernel, kinds: list[Any], arity: int, arguments: Callable[[Any, Any], Any]) -> Any:
    """The LLVM module of a kernel, with a C entry of `arity` integers. It refers to nothing in Numba's runtime.

    The entry is written here because `numba.cfunc` would optimise and compile the whole kernel again.
    """
    compiled = inline(types.void(*kinds))(kernel)
    (result,) = compiled.overloads.values()
    wrapper = ir.Module()
    entry = ir.Function(wrapper, ir.FunctionType(ir.VoidType(), [I64] * arity), _ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    # Numba's calling convention: room for the result and for an exception, then the arguments flattened.
    values = [*(builder.alloca(cgutils.voidptr_t) for _ in range(2)), *arguments(builder, entry.args)]
    builder.call(
        ir.Function(wrapper, ir.FunctionType(I32, [v.type for v in values]), result.fndesc.mangled_name), values
    )
    builder.ret_void()

    module = llvm.parse_assembly(compiled.inspect_llvm(compiled.signatures[0]))
    module.link_in(llvm.parse_assembly(str(wrapper)))
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != _ENTRY and not symbol.is_declaration:
            symbol.linkage = "internal"
    return module


def object_code(module: Any, machine: Any) -> bytes:
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _machine() -> Any:
    target = llvm.Target.from_triple(host.TRIPLE)
    return target.create_target_machine(host.NAME, host.FEATURES, opt=3, codemodel="jitdefault", jit=True)


def _load(key: object, module: Callable[[], Any]) -> int:
    key = (key, host.TRIPLE, host.NAME, host.FEATURES, numba.__version__, llvmlite.__version__)
    with _lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        code = cache.fetch("cpu", key, lambda: object_code(module(), _machine()))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(_ENTRY)
