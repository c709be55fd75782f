"""Kernels as registered operators, so that `torch.compile` sees one node however long the sequence.

What the forward kernel saves has a size and layout that only its program knows, at run time. So the operator returns
a one-byte ticket, and hangs the program and the saved tensors on the ticket's storage, which lives exactly as long as
autograd needs it. A ticket that was copied (offloaded, say) comes back bare, and the forward pass is run again.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfast import backends, internals
from rnnfast.backends import interpreter
from rnnfast.engine import gate, session
from rnnfast.engine.autograd import Fused, Grads, Recorded, in_torch, interpreted_gradients, specs
from rnnfast_kernels.cell.builtin import builtin
from rnnfast_kernels.problem import Problem

# An operator takes only plain values: the problem's numbers, which may be symbolic, and its words.
_NUMBERS = {name: kind for name, kind in Problem.__annotations__.items() if kind in (int, bool)}
_ARGUMENTS = "Tensor[] tensors, SymInt[] numbers, float zoneout, str words"
_TAGS = (torch.Tag.cudagraph_unsafe,)  # a replay would not refresh what the ticket holds


def run(problem: Problem, form: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """For a problem whose cell is still its equations."""
    equations: Any = problem.cell
    numbers = [getattr(problem, name) + 0 for name in _NUMBERS] + [problem.inputs[0], equations.reset_after + 0]
    words = problem.dtype, form, equations.kind, equations.activation, equations.gate_activation, *equations.parameters
    return torch.ops.rnnfast.layer(list(tensors), numbers, problem.zoneout, ",".join(words))


def _problem(numbers: Sequence[int], zoneout: float, words: str) -> tuple[Problem, str]:
    dtype, form, kind, activation, gate_activation, *parameters = words.split(",")
    cell = builtin(kind, tuple(parameters), activation, gate_activation, bool(numbers[-1]))
    fields: dict[str, Any] = {n: bool(v) if _NUMBERS[n] is bool else v for n, v in zip(_NUMBERS, numbers, strict=False)}
    return Problem(cell, dtype, inputs=(numbers[-2],), zoneout=zoneout, **fields), form


@functools.lru_cache(maxsize=1024)
def _kernels(arguments: tuple[Any, ...], device: torch.device, conditions: Any) -> Fused:
    problem, form = _problem(*arguments)
    return Fused(problem, form, device, next(backends.load(device.type).programs(problem, device, conditions)))


def _fused(device: torch.device, numbers: list[int], zoneout: float, words: str) -> Fused | None:
    one_step = words.split(",")[1] in ("B", "")
    conditions = backends.load(device.type).conditions(not one_step and internals.cudnn_enabled())
    arguments = (tuple(numbers), zoneout, words), device, conditions
    try:
        return _kernels(*arguments)
    except backends.Unsupported as unsupported:  # never kept, since it may hold only during a graph's capture
        unsupported.report()
        return None


class _Opaque:
    """`Passes` that a tracer records as one operator each."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        ticket, *outputs = _forward(list(tensors), *self._arguments)
        return outputs, [ticket]

    def backward(
        self, tensors: Sequence[Tensor], saved: Sequence[Tensor], grads: Grads, needed: Sequence[bool]
    ) -> Grads:
        found = iter(_backward(saved[0], list(grads), list(needed), list(tensors), *self._arguments))
        return [next(found) if need else None for need in needed]


torch.library.define("rnnfast::layer", f"({_ARGUMENTS}) -> Tensor[]", tags=_TAGS)


@torch.library.impl("rnnfast::layer", "CompositeImplicitAutograd")
def _layer(tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    return list(Recorded.apply(_Opaque(*arguments), *tensors))


@torch.library.custom_op("rnnfast::layer_forward", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]", tags=_TAGS)
def _forward(tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    """The ticket, then the outputs."""
    ticket = tensors[0].new_zeros(1, dtype=torch.uint8)
    if fused := _fused(ticket.device, *arguments):
        session.note(fused.description)
        outputs, saved = fused.forward(tensors)
        ticket.untyped_storage().rnnfast = fused, saved  # type: ignore[attr-defined]
        return [ticket, *outputs]
    problem, form = _problem(*arguments)
    return [ticket, *in_torch(functools.partial(interpreter.run, problem), problem, form, tensors)]


@_forward.register_fake
def _forward_shapes(tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    inputs, outputs = specs(*_problem(*arguments))
    gate.check(inputs, tensors, tensors[0].device)
    return [tensors[0].new_empty(1, dtype=torch.uint8), *(_empty(spec, tensors[0]) for spec in outputs)]


@torch.library.custom_op(
    "rnnfast::layer_backward",
    mutates_args=(),
    schema=f"(Tensor ticket, Tensor?[] grads, bool[] needed, {_ARGUMENTS}) -> Tensor[]",
    tags=_TAGS,
)
def _backward(ticket: Tensor, grads: Grads, needed: list[bool], tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    """The gradients of the inputs marked in `needed`."""
    fused, saved = getattr(ticket.untyped_storage(), "rnnfast", (None, ()))
    if fused is None and (fused := _fused(ticket.device, *arguments)):
        saved = fused.forward(tensors)[1]
    if fused:
        found = fused.backward(tensors, saved, grads, tuple(needed))
        return [gradient for gradient, need in zip(found, needed, strict=True) if need]
    found = interpreted_gradients(*_problem(*arguments), tensors, grads, needed)
    empty = iter(_backward_shapes(ticket, grads, needed, tensors, *arguments))
    return [next(empty).copy_(gradient) for gradient in found if gradient is not None]


@_backward.register_fake
def _backward_shapes(ticket: Tensor, _: Grads, needed: list[bool], __: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [_empty(spec, ticket) for spec, need in zip(specs(*_problem(*arguments))[0], needed, strict=True) if need]


def _empty(spec: gate.Spec, like: Tensor) -> Tensor:
    shape, strides, dtype = spec.dense()
    return like.new_empty_strided(shape, strides, dtype=dtype)
