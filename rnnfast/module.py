"""What the layers and the cells share, as subclasses of torch's that torch's own tools must still understand."""

import functools
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rnnfast import classes
from rnnfast.engine import inputs
from rnnfast.engine.inputs import Settings
from rnnfast.engine.operator import name as operator_name

DEFAULTS = {
    "activation": "tanh",
    "gate_activation": "sigmoid",
    "nonlinearity": "tanh",
    "reset_after": True,
    "input_dropout": 0.0,
    "recurrent_dropout": 0.0,
    "weight_dropout": 0.0,
    "zoneout": 0.0,
    "layer_norm": False,
}
_LACKS = {
    "lstm": ("nonlinearity", "reset_after"),
    "gru": ("nonlinearity",),
    "rnn": ("activation", "gate_activation", "reset_after"),
}
OPTIONS = {kind: tuple(name for name in DEFAULTS if name not in lacks) for kind, lacks in _LACKS.items()}
NORM_START = {"gain_ih": 1.0, "gain_hh": 1.0, "gain_c": 1.0, "bias_c": 0.0}
_NOT_QUANTISED = (
    "torch's quantisation leaves rnnfast's layers in floating point. To quantise them, use "
    'rnnfast.freeze(model, weights="int8"), or call rnnfast.restore(model) first.'
)


def _parse(bias: bool, names: tuple[str, ...], *values: Any) -> Settings:
    given = dict(zip(names, values, strict=True))
    kind, norm = given.pop("_kind"), given.pop("layer_norm", False)
    if not isinstance(norm, bool):
        raise TypeError(f"layer_norm should be True or False, but got {norm!r}")
    one_step, projected = "proj_size" not in given, given.pop("proj_size", 0)
    return inputs.settings(kind, inputs.parameters(kind, bias, projected, norm), one_step=one_step, **given)


_parse_once = functools.lru_cache(maxsize=1024, typed=True)(_parse)


@functools.cache
def _reader(torchs: tuple[str, ...], ours: tuple[str, ...]) -> tuple[tuple[str, ...], Callable[[Any], Any]]:
    return torchs + ours, operator.attrgetter(*torchs, *ours)


class Fused(nn.Module):
    """Each option is an attribute that is read at every call, like torch's `dropout`."""

    _kind: ClassVar[str]
    _setting_names: ClassVar[tuple[str, ...]]  # the attributes besides our options that decide what a call computes
    _option_names: tuple[str, ...] = ()
    bias: bool
    hidden_size: int

    def _suffixes(self) -> list[str]:
        """What follows a parameter's name, for each layer and direction."""
        raise NotImplementedError

    def _set_options(self, **chosen: Any) -> None:
        """Gives the layer every option. One not chosen yields to a subclass that has another use for its name."""
        if unknown := [name for name in chosen if name not in OPTIONS[self._kind]]:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}")
        users = [cls for cls in type(self).__mro__ if cls.__module__.partition(".")[0] not in ("torch", "rnnfast")]
        members = [getattr(member, "fget", member) for cls in users for member in vars(cls).values()]
        used = {name for member in members if hasattr(member, "__code__") for name in member.__code__.co_names}
        free = {name: DEFAULTS[name] for name in OPTIONS[self._kind] if name not in used and not hasattr(self, name)}
        self.__dict__.update(free | chosen, _option_names=tuple(dict.fromkeys((*self._option_names, *chosen, *free))))

    def _add_norms(self) -> None:
        like = self.get_parameter("weight_ih" + self._suffixes()[0])
        for suffix in self._suffixes():
            for name in filter(NORM_START.__contains__, self._settings(self.bias).equations.parameters):
                start = like.new_full((self.hidden_size if name.endswith("_c") else len(like),), NORM_START[name])
                self.register_parameter(name + suffix, nn.Parameter(start))

    def _settings(self, bias: bool) -> Settings:
        if torch.compiler.is_dynamo_compiling():
            names = self._setting_names + self._option_names
            return _parse(bias, names, *[getattr(self, name) for name in names])
        names, read = _reader(self._setting_names, self._option_names)
        return _parse_once(bias, names, *read(self))

    def _with_norms(self, settings: Settings, weights: list[Tensor]) -> list[Tensor]:
        """Puts layer norm's parameters after each direction's others."""
        names, suffixes = [name for name in settings.equations.parameters if name in NORM_START], self._suffixes()
        size = len(weights) // len(suffixes)
        return [
            tensor
            for k, suffix in enumerate(suffixes)
            for tensor in (*weights[k * size : (k + 1) * size], *[getattr(self, name + suffix) for name in names])
        ]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._option_names and isinstance(value, nn.Module | nn.Parameter):  # the caller's own, then
            self._option_names = tuple(other for other in self._option_names if other != name)
        elif name == "layer_norm" and name in self._option_names and value != self.layer_norm:
            raise AttributeError("layer_norm adds parameters, so it can only be chosen when a layer is made")
        elif name == "mode" and value in ("RNN_TANH", "RNN_RELU"):  # which is what torch's RNN goes by
            self.__dict__["nonlinearity"] = value.removeprefix("RNN_").lower()
        elif name == "qconfig":  # torch's quantisation gives every module one, then converts only its exact classes
            warnings.warn(_NOT_QUANTISED, stacklevel=2)
        elif name == "dropout" and isinstance(value, bool | Tensor):  # which torch's operators take as a number
            value = float(value)
        super().__setattr__(name, value)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        # Opacus asks for these before it looks a layer up, and may have been imported after the layer was made.
        if not recurse and not torch.compiler.is_dynamo_compiling() and "opacus.validators" in sys.modules:
            classes.register_with_opacus(type(self))
        return super().parameters(recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_options()  # a pickle has only the options that there were

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if "layer_norm" in self._option_names:
            for name, start in NORM_START.items():
                for suffix in self._suffixes():
                    if (parameter := self._parameters.get(name + suffix)) is not None:
                        nn.init.constant_(parameter, start)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        changed = [name for name in self._option_names if getattr(self, name) != DEFAULTS[name] and name not in text]
        return ", ".join([text, *(f"{name}={getattr(self, name)!r}" for name in changed)])

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript compiles torch's layer, on the same parameters."""
        return self._torch_twin()

    def _torch_twin(self) -> nn.Module:
        """A layer of torch's class that shares this one's parameters."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin._forget_options()
        twin.__class__ = self._torch_class("this layer")
        return twin

    def _torch_class(self, where: str) -> type:
        """Raises ValueError, which names the layer as `where`, if torch's class would compute something else."""
        settings = self._settings(self.bias)
        rates = settings.input_dropout, settings.recurrent_dropout, settings.weight_dropout, settings.zoneout
        if operator_name(settings.equations) is None or any(rates):
            raise ValueError(f"torch cannot express the options of {where}: {type(self).__name__}({self.extra_repr()})")
        return classes.original(type(self), where)

    def _forget_options(self) -> None:
        for name in (*self._option_names, "_option_names"):
            if name != "nonlinearity":
                self.__dict__.pop(name, None)
        if isinstance(self, nn.RNN):
            self.mode: str = f"RNN_{self.nonlinearity.upper()}"

    def _as_leaf(self, input: Any, hx: Any, **keywords: Any) -> Any:
        """Records this call as one node for torch.fx, which does that unasked only for classes in torch.nn."""
        keywords = {name: value for name, value in keywords.items() if value is not None and value is not False}
        return input.tracer.create_proxy("call_module", input.tracer.path_of_module(self), (input, hx), keywords)
