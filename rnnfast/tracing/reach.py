"""The Python objects that a step can reach. They change if it counts its calls or keeps things."""

import functools
import pickle
import random
import types
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnnfast import internals
from rnnfast.tracing.record import Unfusable

_DEPTH = 4
_LONG = 32  # of a longer container only the length counts
_VALUES = {int, bool, str, type(None), torch.dtype, torch.device}
_ENDS = (Tensor, types.ModuleType, types.BuiltinFunctionType)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_LIBRARIES = {"builtins", "abc", "typing", "torch", "rnnfast"}  # their classes keep nothing of a step's
_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training"}


class Reach(NamedTuple):
    found: list[Any]  # values, lengths and identities
    whole: bool  # nothing was met that can change unseen, such as an iterator


def reach(step: Any) -> Reach:
    """Follows attributes, containers, classes, closures and the globals of the step's own code.

    Raises `Unfusable` on meeting a module with hooks, which expect a call at every step.
    """
    found: list[Any] = [type(step)]
    seen, hidden = {id(step)}, []

    def visit(value: Any, depth: int) -> None:
        parts: Any = ()
        if isinstance(value, nn.Module):
            if internals.has_hooks(value):
                raise Unfusable(f"a hook on {type(value).__name__}")
            own, depth = vars(value), depth + 1
            parts = [own[name] for name in own.keys() - _MODULE_FIELDS]
            parts += *own["_buffers"].values(), *own["_modules"].values(), type(value)
        elif isinstance(value, type):
            classes = [cls for cls in value.__mro__ if cls.__module__.partition(".")[0] not in _LIBRARIES]
            members = [member for cls in classes for member in vars(cls).items()]
            parts, depth = [member for name, member in members if name[:2] != "__" or name == "__call__"], depth + 1
        elif isinstance(value, _GENERATORS):
            found.append(pickle.dumps(value))
        elif isinstance(value, staticmethod | classmethod | property):
            parts, depth = [value.fget if isinstance(value, property) else value.__func__], depth + 1
        elif isinstance(value, types.FunctionType):
            found.append(value.__code__)
            scope = value.__globals__ if depth >= _DEPTH else {}
            parts = [scope[name] for name in value.__code__.co_names if name in scope]
            parts += *map(_contents, value.__closure__ or ()), *(value.__defaults__ or ())
        elif isinstance(value, types.MethodType):
            parts, depth = (value.__self__, value.__func__), depth + 1
        elif isinstance(value, functools.partial):
            parts, depth = (value.func, *value.args, *value.keywords.values()), depth + 1
        elif isinstance(value, list | tuple | dict | set) and len(value) <= _LONG:
            found.append(len(value))
            parts = value.values() if isinstance(value, dict) else value
        elif hasattr(value, "__dict__") and not isinstance(value, dict):
            parts = *vars(value).values(), type(value)
        else:
            found.append(len(value) if isinstance(value, list | dict | set) else None)
            hidden.append(id(value))
        for part in parts:
            if type(part) in _VALUES or type(part) is float:
                found.append(repr(part) if type(part) is float else part)
                continue
            found.append(id(part))
            if not isinstance(part, _ENDS) and id(part) not in seen:
                seen.add(id(part))
                visit(part, depth - 1) if depth > 1 else hidden.append(id(part))

    visit(step, _DEPTH)
    return Reach(found, not hidden)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return None
