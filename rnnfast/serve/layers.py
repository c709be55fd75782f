"""Frozen layers. Each keeps its class as a base, so a subclass's `forward`, hooks and attributes carry on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from rnnfast import engine, internals, swap, zoo
from rnnfast.backends import BACKENDS, cpu_failure, cpu_starts
from rnnfast.cells import FusedCell
from rnnfast.engine import frozen, gate, inputs
from rnnfast.engine.autograd import specs
from rnnfast.engine.inputs import Extras, Settings
from rnnfast.layers import Recurrent
from rnnfast.module import DEFAULTS, Fused
from rnnfast.serve.stream import Stream, members
from rnnfast.tracing.loop import cell_and_parameters
from rnnfast.tracing.record import Unfusable
from rnnfast_kernels.cell.builtin import builtin
from rnnfast_kernels.problem import Problem

FREEZABLE = (Recurrent, FusedCell, zoo.Layer)
# The attributes that a packed layer no longer reads, though the original would.
_FIXED = {"batch_first", "bidirectional", *(name for name in DEFAULTS if not name.endswith("dropout"))}


class Frozen(nn.Module):
    """What `rnnfast.freeze` makes of a layer or a cell. Off the CPU it has no block, and runs as the original does."""

    weights: str
    input_size: int
    _block: Tensor | None = None
    _frozen: Settings  # of the calls that read the block

    def stream(self, batch: int = 1) -> Stream:
        """A function of frames that keeps the state of `batch` sequences, starting from zeros."""
        if getattr(self, "bidirectional", False):
            raise ValueError("a bidirectional layer cannot stream: each of its outputs depends on later frames")
        if not type(self).forward.__module__.startswith("rnnfast."):
            raise ValueError(f"a stream would leave out the forward method of {type(self).__bases__[0].__name__}")
        if any(internals.forward_hooks(self)):
            raise ValueError("a stream would leave out this layer's forward hooks")
        return Stream(self, batch)

    @internals.whole_or_eager
    def _call(self, ordinary: Callable[[], Any], input: Any, hx: Any, *steering: Any) -> Any:
        if isinstance(input, Proxy):
            return ordinary()  # which records one node for torch.fx
        if self._block is None:
            given = input.data if isinstance(input, PackedSequence) else input, *members(hx)
            if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in given):
                raise RuntimeError(frozen.NO_GRADIENTS)
            return ordinary()
        if torch.compiler.is_dynamo_compiling():
            internals.break_graph()
        return engine.call(self._frozen, (self._block,), input, hx, *steering, prepare=frozen.prepare)  # type: ignore[misc]

    def _read(self) -> tuple[Settings, Problem, list[list[Tensor]]]:
        """The settings and the problem of one step of one row, and the parameters of each layer and direction."""
        raise NotImplementedError

    def _shed(self) -> None:
        """Drops the parameters that the block replaces."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> Any:
        return super().train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            raise RuntimeError("a frozen layer has no gradients: train the layer that it was made from")
        return self

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"weights={self.weights!r}"]))

    def __setattr__(self, name: str, value: Any) -> None:
        fixed = self._block is not None and (name in self._parameters or name in _FIXED)
        if fixed and value is not getattr(self, name, value):
            raise AttributeError(f"{name} of a frozen layer cannot change: change the original, and freeze that")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast changes the dtype of the calls, and the weights stay as they are."""
        if self._block is not None:
            stack: Any = self._frozen.equations
            probe = fn(torch.empty(0, dtype=stack.dtype, device="cpu"))
            if not probe.is_cpu:
                raise RuntimeError(f"these weights are packed for the CPU: move the original to {probe.device} first")
            if probe.dtype is not stack.dtype:
                self._frozen = self._frozen._replace(equations=dataclasses.replace(stack, dtype=probe.dtype))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("a frozen layer has no state dict: store the original's, and freeze after loading it")

    _load_from_state_dict = _save_to_state_dict

    def __getstate__(self) -> dict[str, Any]:
        """The block's layout is this processor's, so the state has its arrays in the order of the original's."""
        state = super().__getstate__()
        if self._block is not None:
            state["_block"] = _backend().unpack(self._frozen.equations.problem, self._block)  # type: ignore[attr-defined]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_block": None})
        if arrays := state.get("_block"):
            self._block = _backend().pack(self._frozen.equations.problem, arrays)  # type: ignore[attr-defined]


class _Builtin(Frozen, Fused):
    def _names(self) -> list[list[str]]:
        names = self._settings(self._has_bias()).equations.parameters
        return [[name + suffix for name in names] for suffix in self._suffixes()]

    def _has_bias(self) -> bool:
        return self.bias

    def _read(self) -> tuple[Settings, Problem, list[list[Tensor]]]:
        settings, entries = self._settings(self._has_bias()), []
        for names in self._names():
            found = [getattr(self, name) for name in names]  # a cell may have lost one of its biases
            entries.append([found[0].new_zeros(len(found[0])) if tensor is None else tensor for tensor in found])
        x = entries[0][0].new_zeros(1, self.input_size)
        problem, _ = inputs.read(settings, Extras(), 0, [x, *(tensor for entry in entries for tensor in entry)])
        return settings, problem._replace(cell=builtin(*settings.equations)), entries

    def _shed(self) -> None:
        for names in self._names():
            for name in names:
                setattr(self, name, None)
        if isinstance(self, nn.RNNBase):
            self._init_flat_weights()


class _Layer(_Builtin, Recurrent):
    def _fused_forward(self, input: Any, hx: Any, *steering: Any) -> Any:
        return self._call(functools.partial(super()._fused_forward, input, hx, *steering), input, hx, *steering)


class _Cell(_Builtin, FusedCell):
    def _has_bias(self) -> bool:
        return self.bias_ih is not None or self.bias_hh is not None

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        return self._call(functools.partial(super().forward, input, hx), input, hx)


class _ZooLayer(Frozen, zoo.Layer):
    def forward(
        self,
        input: Any,
        hx: Any = None,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        return_cells: bool = False,
    ) -> Any:
        if return_cells and self.cell.states == 1:
            raise ValueError(f"return_cells needs a second state, which {type(self).__name__} lacks")
        arguments = input, hx, lengths, mask, reset, return_cells
        return self._call(functools.partial(super().forward, *arguments), *arguments)

    def _read(self) -> tuple[Settings, Problem, list[list[Tensor]]]:
        like, directions, hidden = next(self.cells.parameters()), 1 + self.bidirectional, self.hidden_size
        widths = [self.input_size if k < directions else directions * hidden for k in range(len(self.cells))]
        states = range(self.cell.states)
        try:
            traced = [
                cell_and_parameters(cell, like.new_zeros(2, width), [like.new_zeros(2, hidden) for _ in states])
                for cell, width in zip(self.cells, widths, strict=True)
            ]
        except Unfusable as obstacle:
            raise ValueError(f"its cell has {obstacle}") from None
        cell, *others = dict.fromkeys(cell for cell, _ in traced)
        if others:
            raise ValueError("its cells do not all compute the same function")
        problem = Problem(cell, "", 1, 1, (self.input_size,), hidden, directions, self.num_layers)
        kind: Any = None
        return Settings(kind, False, self.bidirectional, self.batch_first), problem, [entry for _, entry in traced]

    def _shed(self) -> None:
        self.cells = nn.ModuleList()


def freeze_in_place(layer: Any, weights: str) -> None:
    """For a layer in eval mode that nobody else holds. Raises ValueError if it cannot be done."""
    if isinstance(layer, Frozen):
        if layer.weights != weights:
            raise ValueError(f"it is frozen in {layer.weights} already")
        return
    like = next(layer.parameters())
    layer.__class__ = _frozen_class(layer.__class__)
    layer.weights = weights
    if not like.is_floating_point() or like.is_meta:
        raise ValueError(f"its weights are {like.dtype} on {like.device}")
    if like.device.type not in BACKENDS or not BACKENDS[like.device.type].freezes or not cpu_starts():
        _round(layer, weights, like.device)
        return

    settings, problem, entries = layer._read()
    problem = problem._replace(dtype="float32")
    _check_shapes(problem, entries)
    problem = problem._replace(frozen=weights)
    stack: Any = frozen.Stack(getattr(layer, "_kind", type(layer).__name__), problem.cell.states, problem, like.dtype)
    block = _backend().pack(problem, _backend().stored(problem, entries))
    layer._shed()
    layer._frozen, layer._block = settings._replace(equations=stack), block


def _check_shapes(problem: Problem, entries: Sequence[Sequence[Tensor]]) -> None:
    tensors = [tensor for entry in entries for tensor in entry]
    expected = [spec._replace(dtype=t.dtype) for spec, t in zip(specs(problem, "TB")[0][1:], tensors, strict=True)]
    gate.check(expected, tensors, frozen.CPU)


def _round(layer: nn.Module, weights: str, device: torch.device) -> None:
    """Gives the matrices of a layer that stays unpacked the values that they would have on a CPU."""
    if weights == "int8":
        reason = (device.type == "cpu" and cpu_failure()) or f"it is on {device}"
        raise ValueError(f"int8 weights run only on a CPU's kernels, but {reason}")
    for name, parameter in layer.named_parameters(recurse=isinstance(layer, zoo.Layer)):
        if parameter.dim() > 1 and weights != "float32":
            parameter.data = parameter.to(getattr(torch, weights)).to(parameter.dtype)
            if not parameter.isfinite().all():
                raise ValueError(f"{weights} cannot hold {name}")
    if isinstance(layer, nn.RNNBase):
        layer.flatten_parameters()


def _backend() -> Any:
    from rnnfast.backends import cpu_frozen  # which loads Numba

    return cpu_frozen


@functools.cache
def _frozen_class(cls: Any) -> type:
    """A class that puts ours between a layer's own and their common base."""

    def reduce(self: Any, protocol: int) -> Any:
        return _new_frozen, (vars(cls).get("_original", cls),), self.__getstate__()

    ours = next(own for own, base in zip((_Layer, _Cell, _ZooLayer), FREEZABLE, strict=True) if issubclass(cls, base))
    return type(cls)(f"Frozen{cls.__name__}", (cls, ours), {"__module__": cls.__module__, "__reduce_ex__": reduce})


def _new_frozen(cls: Any) -> Any:
    """Pickles call this by name, with a class of ours or with a subclass of torch's."""
    own: Any = cls if issubclass(cls, FREEZABLE) else type(swap._new_accelerated(cls))
    return object.__new__(_frozen_class(own))
