"""`rnnfast.scan`: a loop over any step written in torch, on the fused kernels."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from rnnfast import backends, engine, internals, reference
from rnnfast.engine import inputs, masks, plan, route
from rnnfast.engine.plan import Lengths, Plan
from rnnfast.tracing.lower import Lowered, lower
from rnnfast.tracing.record import Recording, Unfusable, python_state
from rnnfast.tracing.trace import Trace
from rnnfast_kernels.cell.step import Cell
from rnnfast_kernels.problem import SKIP, Problem

RECORDED_STEPS = 2
_MOST_TRACES = 512
_traces: dict[Hashable, list[Lowered]] = {}


class UnfusedWarning(UserWarning):
    """A step runs as a Python loop."""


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

    if torch.compiler.is_dynamo_compiling() and internals.may_break_graph():
        internals.break_graph()  # this function then runs outside the graph, which beats compiling T copies of the step
    if torch.compiler.is_dynamo_compiling() or route.watcher() or route.session.reference_only:
        results, states = reference.run(flat_step, sequences, states, outputs, flags=flags)
        engine.note("the loop in torch, because a tracer or a transform is active")
    else:
        results, states = _run(step, flat_step, sequences, states, outputs, flags)
    results = [result.flip(0) for result in results] if reverse else results
    return [result.transpose(0, 1) for result in results] if batch_first else results, _like(state, iter(states))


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


def _run(
    step: Any, flat_step: Any, sequences: list[Tensor], states: Sequence[Tensor], outputs: int, flags: Tensor | None
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Records the loop's first steps. Then the kernels take the whole sequence, or else the loop goes on."""
    recorded: list[tuple[Recording, list[int]]] = []
    done, last = None, states

    def recording_step(rows: Sequence[Tensor], before: Sequence[Tensor]) -> Sequence[Tensor]:
        recording = Recording([*rows, *before])
        # A checkpoint keeps tensors in only one of its two runs, and that must not look like the step's own doing.
        hooks = saved_tensors_hooks(Tensor.detach, Tensor.detach) if internals.saving_hooks() else nullcontext()
        with route.recording(), hooks, recording:
            after = flat_step(recording.tensors[: len(rows)], recording.tensors[len(rows) :])
        recording.results = tuple(map(recording.encode, after))
        del after
        recorded.append((recording, recording.holders()))
        return [recording.tensors[slot.index] for slot in recording.results]

    def loop(run_step: Any, part: slice) -> tuple[list[Tensor], Sequence[Tensor]]:
        return reference.run(
            run_step, [s[part] for s in sequences], last, outputs, flags=None if flags is None else flags[part]
        )

    if len(sequences[0]) <= RECORDED_STEPS or not states[0].numel():
        engine.note("the loop in torch, because there is too little to fuse")
        return loop(flat_step, slice(None))
    try:
        if any(
            tensor.dim() != 2 or (tensor.shape, tensor.dtype) != (states[0].shape, states[0].dtype) for tensor in states
        ):
            raise Unfusable("states that are not all (B, H) of one dtype")
        python, random = python_state(step), _random_state(states[0].device)
        done, last = loop(recording_step, slice(RECORDED_STEPS))
        lowered = _lowered(recorded[0][0], len(sequences), len(states))
        if not torch.equal(random, _random_state(states[0].device)):
            raise Unfusable("random numbers, which it draws at every step")
        if python != python_state(step):
            raise Unfusable("Python state that it changes, such as a counter or a list")
        _check_repeats(recorded, lowered, states, last)
        results = _fused(lowered, recorded[0][0], sequences, states, outputs, flags)
        results = [result.to(like.dtype) for result, like in zip(results, (*done, *last), strict=True)]
        return results[:outputs], results[outputs:]
    except Unfusable as obstacle:
        engine.note(f"the loop in torch, because of {obstacle}")
        _warn_once(
            f"rnnfast.scan runs {getattr(step, '__name__', type(step).__name__)} as a Python loop, because of {obstacle}"
        )
    rest, last = loop(flat_step, slice(RECORDED_STEPS if done else 0, None))
    return [torch.cat(parts) for parts in zip(done, rest, strict=True)] if done else rest, last


def _random_state(device: torch.device) -> Tensor:
    state = torch.get_rng_state()
    return (
        torch.cat([state, torch.cuda.get_rng_state(device)])
        if device.type == "cuda" and not route.capturing(device)
        else state
    )


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, UnfusedWarning, stacklevel=5)


def _lowered(recording: Recording, sequences: int, states: int) -> Lowered:
    """A float is compiled in, until it is seen to change: from then on it is a parameter."""
    modes = torch.is_grad_enabled(), internals.any_autocast()
    key = (
        *recording.calls,
        recording.results,
        modes,
        sequences,
        *[(t.shape, t.dtype, t.device) for t in recording.tensors],
    )
    known = _traces.get(key, [])
    for lowered in known:
        if all(repr(recording.numbers[k]) == repr(number) for k, number in lowered.fixed.items()):
            return lowered
    steady = {k for k, number in known[0].fixed.items() if number == recording.numbers[k]} if known else None
    variable = set() if steady is None else set(range(len(recording.numbers))) - steady
    if any(recording.tensors[slot.index].shape != recording.tensors[sequences].shape for slot in recording.results):
        raise Unfusable("a state that changes its shape")
    lowered = lower(recording, Trace(recording, sequences, states, modes), states, variable)
    if len(_traces) >= _MOST_TRACES:
        _traces.clear()
    _traces[key] = [lowered, *known[:7]]
    return lowered


def _check_repeats(
    recorded: Sequence[tuple[Recording, list[int]]], lowered: Lowered, first: Sequence[Tensor], last: Sequence[Tensor]
) -> None:
    (recording, holders), (again, _) = recorded
    if not recording.same_as(again):
        raise Unfusable("a second step that does not repeat the first, or code that torch cannot watch")
    if not internals.any_autocast() and last[0].dtype != first[0].dtype:
        raise Unfusable("a state that changes its dtype")
    identities = [*map(id, recording.tensors)]
    if any(holders[k] > _UNHELD and holders[k] - identities.count(identities[k]) >= _UNHELD for k in lowered.varying):
        raise Unfusable("a tensor that it keeps after the step")


(_UNHELD,) = Recording([torch.empty(0, device="cpu")]).holders()


def _fused(
    lowered: Lowered,
    recording: Recording,
    x: list[Tensor],
    states: Sequence[Tensor],
    outputs: int,
    flags: Tensor | None,
) -> Sequence[Tensor]:
    if flags is not None and lowered.in_torch:  # a NaN in a skipped step must not reach torch's gradients
        x = [reference.zeroed((flags & SKIP).bool(), tensor) for tensor in x]
    sequences, parameters = lowered.gather(recording, x, states[0])
    tensors, seen = (
        [*sequences, *(state[None] for state in states), *parameters, *([] if flags is None else [flags[None]])],
        set(),
    )
    for k, tensor in enumerate(tensors):  # a tensor that is given twice is slow to recognise
        tensors[k] = tensor[...] if id(tensor) in seen else tensor
        seen.add(id(tensor))
    results = plan.find(_prepare, (lowered.cell, outputs, flags is not None), tensors, True)(tensors)
    return [*results[:outputs], *(state.squeeze_(0) for state in results[outputs:])]  # not views, like the loop's


def _prepare(cell: Cell, outputs: int, flags: bool, tensors: list[Tensor], around: route.Surroundings) -> Plan:
    count = cell.sequences
    state, dtypes = tensors[count], {tensor.dtype for tensor in tensors[: len(tensors) - flags]}
    if detour := route.obstacle([state, *tensors], around):
        raise Unfusable(f"its tensors: {detour.reason}")
    computed = around.autocast or state.dtype
    computed = (
        torch.float32 if computed in inputs.HALVES and not backends.BACKENDS[state.device.type].halves else computed
    )
    problem = Problem(
        cell,
        backends.DTYPES[computed],
        len(tensors[0]),
        state.shape[1],
        tuple(sequence.shape[-1] for sequence in tensors[:count]),
        state.shape[2],
        training=around.grad and any(tensor.requires_grad for tensor in tensors),
        initial=True,
        outputs=outputs,
        flags=flags,
    )
    try:
        (run, description, _), _ = next(route.on_kernels(problem, "TB", state.device, around))
    except backends.Unsupported as unsupported:
        unsupported.report()
        raise Unfusable(f"this device: {unsupported}") from unsupported
    if dtypes != {computed} or around.autocast:
        run = functools.partial(plan.in_dtype, computed, computed, around.autocast is not None, run)
    return Plan(run, (description,))
