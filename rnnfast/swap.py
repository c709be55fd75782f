"""Swaps the recurrent layers of a model between torch's or Keras's classes and ours, by changing each in place."""

import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from rnnfast import classes, zoo
from rnnfast.cells import GRUCell, LSTMCell, RNNCell
from rnnfast.layers import GRU, LSTM, RNN
from rnnfast.module import Fused

Model = TypeVar("Model", bound=nn.Module)


class Library(NamedTuple):
    """The recurrent layers of torch, or of Keras."""

    ours: dict[type, type]  # for each of its classes
    recurrent: tuple[type, ...]  # the bases of all its recurrent layers
    method: str  # the one that we replace
    keep_saving: Callable[[type, type], None]  # lets a class that we made for a user's subclass be saved


def _pickle_by_original(made: Any, original: type) -> None:
    made.__reduce_ex__ = lambda self, protocol: (_new_accelerated, (original,), self.__getstate__())


_TORCH = Library(
    {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN, nn.LSTMCell: LSTMCell, nn.GRUCell: GRUCell, nn.RNNCell: RNNCell},
    (nn.RNNBase, nn.RNNCellBase),
    "forward",
    _pickle_by_original,
)


def accelerate(model: Model) -> Model:
    """Puts every LSTM, GRU, RNN and cell in a torch or Keras model on our kernels, and returns the model.

    The modules stay the same objects, so parameters, hooks, mode and a live optimiser carry on. A subclass keeps its
    own `forward`, and reaches our kernels where that calls `super().forward`. Warns of each recurrent layer that will
    stay as slow as it was, and of a model that has none.

        >>> model = rnnfast.accelerate(torch.nn.LSTM(32, 128))
    """
    layers, skipped = dict(recurrent_layers(model)), dict[str, list[str]]()
    for module, name in layers.items():
        reason = obstacle(module)
        if reason is None and not is_ours(module):
            _drop_rebinding(module)
            module.__class__ = classes.rebased(type(module), _accelerated)
            if isinstance(module, Fused):
                module._set_options()
            if isinstance(module, nn.RNN):
                module.mode = module.mode  # torch goes by this, and we by the `nonlinearity` that it sets
            reason = _bypass(type(module))
        if reason:
            skipped.setdefault(reason, []).append(_where(name))
    for reason, places in skipped.items():
        warnings.warn(f"rnnfast.accelerate cannot speed up {', '.join(places)}: {reason}.", stacklevel=2)
    if not layers and not any(isinstance(module, zoo.Layer) for module in names(model)):
        warnings.warn(
            f"rnnfast.accelerate changed nothing: this {type(model).__name__} holds no LSTM, GRU, RNN or cell of "
            "torch's or Keras's as a submodule. For a cell of your own, see rnnfast.scan.",
            stacklevel=2,
        )
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, for tools that check exact types, and returns the model. Our own layers are converted too.

    Raises ValueError, having changed nothing, if a layer has an option that torch cannot express.
    """
    changes = [(module, _their_class(name, module)) for module, name in recurrent_layers(model) if is_ours(module)]
    for module, cls in changes:
        _drop_rebinding(module)
        if isinstance(module, Fused):
            module._forget_options()
        module.__class__ = cls
    return model


def names(model: Any) -> dict[Any, str]:
    """Each module of a model, with its dotted name. Torch does not see all the layers that a Keras layer holds."""
    found: dict[Any, str] = {}

    def visit(module: Any, name: str) -> None:
        if module not in found:
            found[module] = name
            children = [(layer.name, layer) for layer in module._layers] if _is_keras(type(module)) else []
            for part, child in (*children, *(module.named_children() if isinstance(module, nn.Module) else ())):
                visit(child, f"{name}.{part}" if name else part)

    visit(model, "")
    return found


def recurrent_layers(model: Any) -> Iterator[tuple[Any, str]]:
    """Those that are or could have been ours, with their names."""
    if not isinstance(model, nn.Module) and not _is_keras(type(model)):
        raise TypeError(f"model should be a torch module or a Keras model, but is a {type(model).__name__}")
    scripted = {cls.__name__ for cls in _TORCH.ours}
    for module, name in names(model).items():
        if isinstance(module, _library(type(module)).recurrent) or (
            isinstance(module, torch.jit.ScriptModule) and module.original_name in scripted
        ):
            yield module, name


def is_ours(module: Any) -> bool:
    return isinstance(module, tuple(_library(type(module)).ours.values()))


def obstacle(module: Any) -> str | None:
    """Why a recurrent layer cannot be converted, if it cannot."""
    library = _library(type(module))
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript has compiled it"
    if not isinstance(module, nn.Module):
        return "Keras is not running on its torch backend"
    if not isinstance(module, tuple(library.ours)):
        return f"{type(module).__name__} is not one of {', '.join(cls.__name__ for cls in library.ours)}"
    if _is_patched(module) and not is_ours(module):
        return f"its {library.method} was patched, which has to come after accelerate"
    return None


def _is_keras(cls: type) -> bool:
    return "keras.layers" in sys.modules and issubclass(cls, sys.modules["keras.layers"].Layer)


def _library(cls: type) -> Library:
    return importlib.import_module("rnnfast.keras").LIBRARY if _is_keras(cls) else _TORCH


def _where(name: str) -> str:
    return f"layer {name!r}" if name else "this layer"


def _is_patched(module: Any) -> bool:
    """Whether the instance hides its class's method. Undoing a patch often leaves that very method in its place."""
    name = _library(type(module)).method
    return name in vars(module) and getattr(vars(module)[name], "__func__", None) is not getattr(type(module), name)


def _drop_rebinding(module: Any) -> None:
    vars(module).pop(_library(type(module)).method, None)


def _bypass(cls: type) -> str | None:
    """Why the methods of a subclass cannot lead to ours, if their code shows that they cannot."""
    library = _library(cls)
    own = cls.__mro__[: min(k for k, base in enumerate(cls.__mro__) if base in library.ours.values())]
    for base in (base for base in own if library.method in vars(base)):
        functions = [inspect.unwrap(member) for member in vars(base).values() if inspect.isfunction(member)]
        if not any({"super", library.method} <= {*function.__code__.co_names} for function in functions):
            return f"{base.__name__}.{library.method} never calls super().{library.method}"
    return None


@functools.cache
def _accelerated(cls: type) -> type:
    """Our class for one of theirs. For a subclass, a class that puts ours between the subclass and theirs."""
    library = _library(cls)
    if cls in library.ours:
        return library.ours[cls]
    ours = next(library.ours[base] for base in cls.__mro__ if base in library.ours)
    made = type(cls)(cls.__name__, (cls, ours), {"__module__": cls.__module__, "_original": cls})
    library.keep_saving(made, cls)
    return made


def _new_accelerated(cls: type) -> Any:
    """Pickles of accelerated subclasses call this by name."""
    return object.__new__(_accelerated(cls))


def _their_class(name: str, module: Any) -> type:
    where = _where(name)
    if _is_patched(module):
        method = _library(type(module)).method
        raise ValueError(f"the {method} of {where} was patched, and may hold on to ours: undo that first")
    return module._torch_class(where) if isinstance(module, Fused) else classes.original(type(module), where)
