"""Swaps the recurrent layers of a model between torch's classes and ours, by changing the class of each in place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from rnnfast.cells import GRUCell, LSTMCell, RNNCell
from rnnfast.engine import operator
from rnnfast.layers import GRU, LSTM, RNN
from rnnfast.module import Fused

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNN: RNN,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
    nn.RNNCell: RNNCell,
}
_TORCHS = {ours: theirs for theirs, ours in _OURS.items()}


def accelerate(model: Model) -> Model:
    """Puts every LSTM, GRU, RNN and cell in `model` on our kernels, and returns the model.

    The modules stay the same objects, so parameters, hooks, mode and a live optimiser carry on. A subclass keeps its
    own `forward`, and reaches our kernels where that calls `super().forward`.

        >>> model = rnnfast.accelerate(torch.nn.LSTM(32, 128))
    """
    for module in model.modules():
        if isinstance(module, tuple(_OURS)) and not isinstance(module, Fused):
            module.__class__ = _converted(module, _accelerated)
            module._set_options()  # type: ignore[operator]
            if isinstance(module, nn.RNN):
                module.mode = module.mode  # torch goes by this, and we by the `nonlinearity` that it sets
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, for tools that check exact types, and returns the model. Our own layers become torch's too.

    Raises ValueError, having changed nothing, if a layer has an option that torch cannot express.
    """
    changes = [
        (module, _torch_class(name, module)) for name, module in model.named_modules() if isinstance(module, Fused)
    ]
    for module, cls in changes:
        _forget_options(module)
        module.__class__ = cls
    return model


def torch_twin(module: Fused) -> nn.Module:
    """A layer of torch's class that shares the parameters of `module`."""
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    return restore(twin)


def _converted(module: nn.Module, convert: Callable[[type], type]) -> type:
    cls = type(module)
    if not parametrize.is_parametrized(module):
        return convert(cls)
    # Torch made this class for the one module, and removes a parametrisation by editing it and going to its base.
    return type(cls.__name__, (convert(cls.__bases__[0]),), dict(vars(cls)))


@functools.cache
def _accelerated(cls: type) -> type:
    """Our class for one of torch's. For a subclass, a class that puts ours between the subclass and torch's."""
    if cls in _OURS:
        return _OURS[cls]

    def reduce(self: Any, protocol: int) -> Any:
        return _new_accelerated, (cls,), self.__getstate__()

    ours = next(_OURS[base] for base in cls.__mro__ if base in _OURS)
    return type(cls)(
        cls.__name__, (cls, ours), {"__module__": cls.__module__, "__reduce_ex__": reduce, "_original": cls}
    )


def _new_accelerated(cls: type) -> Any:
    """Pickles of accelerated subclasses call this by name."""
    return object.__new__(_accelerated(cls))


def _torch_class(name: str, module: Fused) -> type:
    settings, where = module._settings(module.bias), f"layer {name!r}" if name else "this layer"
    rates = settings.input_dropout, settings.recurrent_dropout, settings.weight_dropout, settings.zoneout
    if operator.name(settings.equations) is None or any(rates):
        raise ValueError(f"torch cannot express the options of {where}: {type(module).__name__}({module.extra_repr()})")

    def original(cls: type) -> type:
        found = _TORCHS.get(cls) or vars(cls).get("_original")
        if found is None:
            raise ValueError(f"{where} has no class in torch to return to: {cls.__name__} is a subclass of rnnfast's")
        return found

    return _converted(module, original)


def _forget_options(module: Fused) -> None:
    for name in (*module._option_names, "_option_names"):
        if name != "nonlinearity":
            module.__dict__.pop(name, None)
    if isinstance(module, nn.RNN):
        module.mode = f"RNN_{module.nonlinearity.upper()}"
