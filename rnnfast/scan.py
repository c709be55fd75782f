"""`rnnfast.scan`: a loop over any step written in torch, on the fused kernels."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfast import engine, internals
from rnnfast.engine import export, inputs, masks, route
from rnnfast.engine.plan import Lengths
from rnnfast.engine.session import session
from rnnfast.tracing.loop import Loop, UnfusedWarning, filled
from rnnfast.tracing.reach import reach
from rnnfast.tracing.record import Unfusable

__all__ = ["UnfusedWarning", "scan"]


def scan(
    step: Callable[[Any, Any], Any],
    x: Any,
    state: Any,
    *,
    batch_first: bool = False,
    reverse: bool = False,
    lengths: Lengths = None,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """For each `x[t]`, `state = step(x[t], state)`. Returns the state's first member at every step, and the last state.

    `x` is a (T, B, ...) tensor or a tuple of them, and `state` a (B, H) tensor or a tuple of them. The results and all
    gradients are those of that loop. A step that cannot be fused runs as the loop, with one warning that says why.

        >>> cell = torch.nn.Linear(8 + 32, 32)
        >>> step = lambda x, h: torch.lerp(h, cell(torch.cat([x, h], dim=-1)).tanh(), 0.1)
        >>> output, h = rnnfast.scan(step, torch.randn(100, 4, 8), torch.zeros(4, 32))
    """
    (output,), state = sequences_and_state(step, x, state, 1, batch_first, reverse, lengths, mask, reset)
    return output, state


@internals.whole_or_eager
def sequences_and_state(
    step: Callable[[Any, Any], Any],
    x: Any,
    state: Any,
    outputs: int,
    batch_first: bool,
    reverse: bool,
    lengths: Lengths,
    mask: Tensor | None,
    reset: Tensor | None,
) -> tuple[Sequence[Tensor], Any]:
    """`scan`, with this many of the states put out at every step."""
    sequences, states = _members("x", x), _members("state", state)
    leading = sequences[0].shape[:2]
    if any(tensor.dim() < 2 or tensor.shape[:2] != leading for tensor in sequences) or not leading[batch_first]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in sequences)
        raise ValueError(
            f"x should start with the same {'B and T' if batch_first else 'T and B'}, T > 0, but is {shapes}"
        )
    sequences = [tensor.transpose(0, 1) for tensor in sequences] if batch_first else sequences
    (steps, batch), flags = sequences[0].shape[:2], None
    states = [t.expand(batch, *t.shape[1:]) if t.shape[:1] == (1,) != (batch,) else t for t in states]
    if any(tensor.shape[:1] != (batch,) for tensor in states):
        raise ValueError(f"state should have {batch} rows, like x, but is {[tuple(tensor.shape) for tensor in states]}")
    if steering := inputs.steering(lengths, mask, reset):
        inputs.check_steering(steering, leading, batch)
        flags = masks.flags("BT" if batch_first else "TB", steps, 1 + reverse, sequences[0].device, **steering)[-1]
    if reverse:
        sequences, flags = [tensor.flip(0) for tensor in sequences], None if flags is None else flags.flip(0)

    def flat_step(rows: Sequence[Tensor], before: Sequence[Tensor]) -> Sequence[Tensor]:
        after = _members("the step's result", step(_like(x, iter(rows)), _like(state, iter(before))))
        if len(after) != len(before):
            raise ValueError(f"the step should return its {len(before)} state(s), but returned {len(after)} tensor(s)")
        return after

    results: Sequence[Tensor]
    if torch.compiler.is_dynamo_compiling() and internals.may_break_graph():
        internals.break_graph()  # this function then runs outside the graph, which beats compiling T copies of the step
    if (detour := route.watcher()) or torch.compiler.is_dynamo_compiling() or session.reference_only:
        with _unchanging(step) if detour and detour.exported else contextlib.nullcontext():
            results, last = route.loop("a scan")(flat_step, filled(sequences, flags), states, outputs, flags=flags)
        engine.note("the loop in torch, because a tracer, a FLOP counter or a transform is active")
    else:
        results, last = Loop(step, flat_step, sequences, states, outputs, flags).run()
    results = [result.flip(0) for result in results] if reverse else results
    return [result.transpose(0, 1) for result in results] if batch_first else results, _like(state, iter(last))


@contextlib.contextmanager
def _unchanging(step: Any) -> Iterator[None]:
    """An exported loop repeats what one call of the step did."""
    try:
        before = reach(step)
    except Unfusable as obstacle:
        raise export.ExportError(export.CHANGING) from obstacle
    yield
    if reach(step) != before:
        raise export.ExportError(export.CHANGING)


def _members(name: str, value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, tuple | list) or not value:
        raise TypeError(f"{name} should be a tensor or a tuple of them, but is a {type(value).__name__}")
    return [tensor for member in value for tensor in _members(name, member)]


def _like(value: Any, tensors: Any) -> Any:
    """Undoes `_members`."""
    if isinstance(value, Tensor):
        return next(tensors)
    return getattr(type(value), "_make", type(value))([_like(member, tensors) for member in value])
