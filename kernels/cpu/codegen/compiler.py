"""Turns Numba functions and LLVM modules into machine code in the disk cache, and loads that code."""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

import llvmlite
import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import cgutils, types

from ... import cache
from . import host
from .frame import ENTRY, Frame, Share
from .vector import I32, I64, RowsType, inline

Kernel = Callable[..., Any]
_lock = threading.Lock()
_loaded: dict[Hashable, Any] = {}  # the engines that own the code
if sys.platform != "win32":  # a child forked in the middle of another thread's compilation could never compile
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def stage(kernel: Kernel, dtype: str) -> int:
    """The address of a stage kernel compiled for `dtype`."""
    return load((kernel.__module__, kernel.__name__, dtype), lambda: stage_module(kernel, dtype))


@functools.cache
def function(kernel: Kernel) -> int:
    """The address of a function of integers, as a C function."""

    def module() -> Any:
        count = len(inspect.signature(kernel).parameters)
        entry = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64] * count), ENTRY)
        return _link(kernel, [types.int64] * count, ir.IRBuilder(entry.append_basic_block()), list(entry.args))

    return load((kernel.__module__, kernel.__name__), module)


def stage_module(kernel: Kernel, dtype: str) -> Any:
    """A stage kernel takes a `Share`, then parameters annotated as `int`, `float` or `Rows`."""
    frame = Frame(ir.Module())
    kinds, values = [types.NamedUniTuple(types.int64, len(Share._fields), Share)], list(frame.share)
    for index, parameter in enumerate(list(inspect.signature(kernel).parameters.values())[1:]):
        if parameter.annotation is int:
            kinds.append(types.int64)
            values.append(frame.number(index))
        elif parameter.annotation is float:
            kinds.append(types.float64)
            values.append(frame.builder.bitcast(frame.number(index), ir.DoubleType()))
        else:
            kinds.append(RowsType(getattr(types, dtype)))
            values.extend(frame.rows(index))
    return _link(kernel, kinds, frame.builder, values)


def _link(kernel: Kernel, kinds: list[Any], builder: Any, values: list[Any]) -> Any:
    """Ends an entry with a call of the kernel, and returns a module of both that needs nothing of Numba's runtime.

    The entry is written here because `numba.cfunc` would optimise and compile the whole kernel again.
    """
    compiled = inline(types.void(*kinds))(kernel)
    (result,) = compiled.overloads.values()
    # Numba's calling convention: room for the result and for an exception, then the arguments flattened.
    values = [*(builder.alloca(cgutils.voidptr_t) for _ in range(2)), *values]
    kind = ir.FunctionType(I32, [value.type for value in values])
    builder.call(ir.Function(builder.module, kind, result.fndesc.mangled_name), values)
    builder.ret_void()

    module = llvm.parse_assembly(compiled.inspect_llvm(compiled.signatures[0]))
    module.link_in(llvm.parse_assembly(str(builder.module)))
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != ENTRY and not symbol.is_declaration:
            symbol.linkage = "internal"
    return module


def object_code(module: Any, target: Any) -> bytes:
    """Numba has optimised its kernels already, and what is emitted directly needs little more than tidying."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return target.emit_object(module)


def machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(host.TRIPLE)
    return target.create_target_machine(host.NAME, host.FEATURES, opt=3, codemodel="jitdefault", jit=True)


def load(key: Hashable, module: Callable[[], Any]) -> int:
    """The address of the entry of `module()`, which `key` must name."""
    key = (key, host.TRIPLE, host.NAME, host.FEATURES, numba.__version__, llvmlite.__version__)
    with _lock:
        if key in _loaded:
            return _loaded[key].get_function_address(ENTRY)
        code = cache.fetch("cpu", key, lambda: object_code(module(), machine()))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _loaded[key] = engine
        return engine.get_function_address(ENTRY)
