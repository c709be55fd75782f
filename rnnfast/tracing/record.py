"""Watches a step run on real tensors, and notes each torch call that it makes.

The step really runs, so a loop that turns out not to be fusable simply goes on from there: nothing has to be undone.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnfast import internals
from rnnfast.reference import Equations, Weights


class Unfusable(Exception):
    """The message names what is in the way."""


class Slot:
    """Stands for the n-th tensor that a step met."""

    def __init__(self, index: int) -> None:
        self.index = index


class Number(Slot):
    """Stands for its n-th Python float, so that a changed value leaves the trace the same."""


class Span(NamedTuple):
    """A slice that can be hashed."""

    start: Any
    stop: Any
    step: Any


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: Any  # a slot, a tuple of them, or None for anything else
    modes: tuple[bool, bool]  # grad and autocast


_slot, _number = functools.cache(Slot), functools.cache(Number)
_PROPERTIES = "shape dtype device ndim layout requires_grad is_cpu is_cuda is_nested is_meta".split()  # noqa: SIM905
_METHODS = "size dim ndimension numel stride is_contiguous is_floating_point is_complex __len__".split()  # noqa: SIM905
# These say nothing about a tensor's values.
_METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {getattr(Tensor, name) for name in _METHODS}
_METADATA |= {torch.numel, torch.is_floating_point}
_ALONE = sys.getrefcount((_list := [object()])[0])  # what an object that only a list holds gives
_TORCH_CELLS = {
    torch.lstm_cell: Equations("lstm"),
    torch.gru_cell: Equations("gru"),
    torch.rnn_tanh_cell: Equations("rnn"),
    torch.rnn_relu_cell: Equations("rnn", activation="relu"),
}


class Recording(TorchFunctionMode):
    """One step. Its first tensors are the inputs, then the states."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self.calls: list[tuple[Any, ...]] = []  # the fields of `Call`
        self.outside: list[Tensor] = []  # the tensors that it closes over
        self.results: tuple[Slot, ...] = ()
        self.kept: set[int] = set()  # the tensors that Python code holds on to
        self._slots: dict[int, Slot] = {}
        for tensor in given:
            self._add(tensor[...])  # a new object, since the step may close over the same tensor

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA:
            return function(*args, **kwargs or {})
        if function in _TORCH_CELLS and not kwargs:
            return self._cell(_TORCH_CELLS[function], *args)
        known, encode = self._slots.get, self.encode
        operands = tuple([known(id(arg)) or encode(arg) for arg in args])
        keywords = tuple([(name, encode(value)) for name, value in kwargs.items()]) if kwargs else ()
        result = function(*args, **kwargs) if kwargs else function(*args)
        if isinstance(result, Tensor):
            slots: Any = self._add(result)
        else:
            many = isinstance(result, tuple | list) and result and all(isinstance(part, Tensor) for part in result)
            slots = tuple(map(self._add, result)) if many else None
        self.calls.append((function, operands, keywords, slots, (torch.is_grad_enabled(), internals.any_autocast())))
        return result

    def _cell(self, equations: Equations, x: Tensor, state: Any, *weights: Tensor | None) -> Any:
        with self:
            states = state if equations.states == 2 else [state]
            new = equations._replace(parameters=Weights._fields[: len(weights)]).step([x], states, weights, None)  # type: ignore[arg-type]
        return new if equations.states == 2 else new[0]

    def encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if slot := self._slots.get(id(value)):
                return slot
            self.outside.append(value)
            return self._add(value)
        if isinstance(value, float | np.floating):
            self.numbers.append(float(value))
            return _number(len(self.numbers) - 1)
        if isinstance(value, tuple | list):
            return (tuple if isinstance(value, tuple) else Listed)(map(self.encode, value))
        if isinstance(value, slice):
            return Span(*map(self.encode, (value.start, value.stop, value.step)))
        return value if value.__hash__ else object()  # such as an array, which may have changed by the next step

    def _add(self, tensor: Tensor) -> Slot:
        slot = self._slots[id(tensor)] = _slot(len(self.tensors))
        self.tensors.append(tensor)
        return slot

    def same_as(self, other: "Recording") -> bool:
        same = (self.calls, self.numbers, self.results) == (other.calls, other.numbers, other.results)
        return same and [*map(id, self.outside)] == [*map(id, other.outside)]

    def find_kept(self) -> None:
        """Call this once the step has returned, while nothing of ours but this recording holds its tensors."""
        for k in range(len(self.tensors)):
            others = sys.getrefcount(self.tensors[k]) - _ALONE
            others = others and others - internals.held_by_torch(self.tensors[k])
            if others > 0 and others >= [*map(id, self.tensors)].count(id(self.tensors[k])):
                self.kept.add(k)


class Listed(tuple[Any, ...]):
    """A list that can be hashed. As an index it means something other than a tuple."""


def decode(value: Any, look_up: Callable[[Slot], Any]) -> Any:
    """Undoes `Recording.encode`."""
    if isinstance(value, Slot):
        return look_up(value)
    if isinstance(value, tuple):
        parts = [decode(part, look_up) for part in value]
        return slice(*parts) if isinstance(value, Span) else parts if isinstance(value, Listed) else tuple(parts)
    return value


def tensor_slots(value: Any) -> Iterator[Slot]:
    if isinstance(value, tuple):
        for part in value:
            yield from tensor_slots(part)
    elif type(value) is Slot:
        yield value
