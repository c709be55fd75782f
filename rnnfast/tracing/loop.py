"""Starts a loop under the recorder. Then the kernels take the whole sequence, or else the loop goes on."""

import contextlib
import functools
import pickle
import random
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from rnnfast import backends, internals, reference
from rnnfast.engine import inputs, plan, route, session
from rnnfast.tracing.lower import Lowered, lower
from rnnfast.tracing.reach import reach
from rnnfast.tracing.record import Recording, Unfusable
from rnnfast.tracing.trace import Trace
from rnnfast_kernels.cell.step import Cell
from rnnfast_kernels.problem import SKIP, Problem

RECORDED_STEPS = 2
_MOST_TRACES = 512
_MOST_PER_TRACE = 8
_traces: dict[Hashable, list[Lowered]] = {}


class UnfusedWarning(UserWarning):
    """A step runs as a Python loop."""


class Loop:
    """One call of `scan`, time-major and forward. `flat_step` is `step` on flat lists of tensors."""

    def __init__(
        self, step: Any, flat_step: Any, x: list[Tensor], states: Sequence[Tensor], outputs: int, flags: Tensor | None
    ) -> None:
        self._step, self._flat_step, self._x, self._outputs, self._flags = step, flat_step, x, outputs, flags
        self._first = self._states = states
        self._recordings: list[Recording] = []
        self._done: list[list[Tensor]] = []  # the outputs so far

    def run(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The outputs and the last states."""
        if self._x[0].shape[0] <= RECORDED_STEPS or not self._first[0].numel():
            session.note("the loop in torch, because there is too little to fuse")
        else:
            try:
                results = self._fused(self._record())
                return results[: self._outputs], results[self._outputs :]
            except Unfusable as obstacle:
                session.note(f"the loop in torch, because of {obstacle}")
                name = getattr(self._step, "__name__", type(self._step).__name__)
                if not isinstance(obstacle.__cause__, backends.KernelFailure):  # which has had its own warning
                    _warn_once(f"rnnfast.scan runs {name} as a Python loop, because of {obstacle}")
        self._advance(self._flat_step, None)
        return [torch.cat(parts) for parts in zip(*self._done, strict=True)], self._states

    def _advance(self, step: Any, end: int | None) -> None:
        part = slice(len(self._done), end)
        flags = None if self._flags is None else self._flags[part]
        x = filled(self._x, self._flags, part)
        outputs, self._states = reference.run(step, x, self._states, self._outputs, flags=flags)
        self._done.append(outputs)

    def _record(self) -> Lowered:
        """A second step must repeat the first, unless it did before and nothing in its reach has changed since."""
        like = self._first[0]
        if any(state.dim() != 2 or state.shape != like.shape or state.dtype != like.dtype for state in self._first):
            raise Unfusable("states that are not all (B, H) of one dtype")
        before = reach(self._step)
        self._advance(self._recorded_step, 1)
        (recording,) = self._recordings
        lowered = _lowered(recording, len(self._x), len(self._first))
        if before != reach(self._step):
            raise Unfusable("Python state that it changes, such as a counter or a list")
        if not (before.whole and lowered.repeated == [before.found, recording.numbers]):
            if route.capturing(like.device) and not lowered.repeated:
                raise Unfusable("a graph's capture, before which the same call must have run once")
            generators = _random_state(like.device)
            self._advance(self._recorded_step, RECORDED_STEPS)
            if generators != _random_state(like.device):
                raise Unfusable("random numbers, which it draws at every step")
            if not recording.same_as(self._recordings[1]) or before != reach(self._step):
                raise Unfusable("a second step that does not repeat the first, or code that torch cannot watch")
        if not recording.kept.isdisjoint(lowered.varying):
            raise Unfusable("a tensor that it keeps after the step")
        lowered.repeated[:] = before.found, recording.numbers
        return lowered

    def _recorded_step(self, rows: Sequence[Tensor], states: Sequence[Tensor]) -> Sequence[Tensor]:
        recording = Recording([*rows, *states])
        # A checkpoint keeps tensors in only one of its two runs, and that must not look like the step's own doing.
        hooks = (
            saved_tensors_hooks(Tensor.detach, Tensor.detach) if internals.saving_hooks() else contextlib.nullcontext()
        )
        with session.recording(), hooks, recording:
            results = self._flat_step(recording.tensors[: len(rows)], recording.tensors[len(rows) :])
        recording.results = tuple(map(recording.encode, results))
        del results
        recording.find_kept()
        self._recordings.append(recording)
        return [recording.tensors[slot.index] for slot in recording.results]

    def _fused(self, lowered: Lowered) -> list[Tensor]:
        x, flags, count = self._x, self._flags, self._outputs
        x = filled(x, flags) if lowered.in_torch else x
        sequences, parameters = lowered.gather(self._recordings[0], x, self._first[0])
        tensors = [*sequences, *[state[None] for state in self._first], *parameters]
        if len(set(map(id, tensors))) < len(tensors):  # a tensor that is given twice is slow to recognise
            tensors = [tensor[...] for tensor in tensors]
        tensors += [] if flags is None else [flags[None]]
        results = plan.find(_prepare, (lowered.cell, count, flags is not None), tensors, True)(tensors)
        results = [*results[:count], *[state.squeeze_(0) for state in results[count:]]]  # not views, like the loop's
        pairs = zip(results, (*self._done[0], *self._states), strict=True)
        return [result if result.dtype is like.dtype else result.to(like.dtype) for result, like in pairs]


def cell_and_parameters(step: Any, x: Tensor, states: Sequence[Tensor]) -> tuple[Cell, list[Tensor]]:
    """The graph of a step whose only sequence is x itself, and its parameters. Raises `Unfusable` for any other."""

    def flat_step(rows: Sequence[Tensor], before: Sequence[Tensor]) -> Sequence[Tensor]:
        return step(rows[0], tuple(before)) if len(before) > 1 else [step(rows[0], before[0])]

    loop = Loop(step, flat_step, [steps := x.expand(RECORDED_STEPS, -1, -1)], states, 1, None)
    lowered = loop._record()
    sequences, parameters = lowered.gather(loop._recordings[0], [steps], states[0])
    if len(sequences) > 1 or sequences[0] is not steps:
        raise Unfusable("work on its input besides one product")
    return lowered.cell, parameters


def filled(x: Sequence[Tensor], flags: Tensor | None, part: slice = slice(None)) -> list[Tensor]:
    """Some steps of x, with a row that counts in the place of each skipped one.

    A skipped row may hold anything, and a step may be undefined even at zero. Its NaN would reach the gradients.
    """
    if flags is None:
        return [tensor[part] for tensor in x]
    skip = (flags & SKIP).long()
    step = skip.amin(1).argmin(0, keepdim=True)
    place = skip.index_select(0, step)[0].argmin(0, keepdim=True)
    rows = [tensor.detach().index_select(0, step).index_select(1, place) for tensor in x]
    rows = [row.nan_to_num() if row.is_floating_point() else row for row in rows]
    skipped = skip[part].bool()
    return [torch.where(reference.by_row(skipped, t), row, t[part]) for t, row in zip(x, rows, strict=True)]


def _random_state(device: torch.device) -> list[Any]:
    """Of torch's, Python's and NumPy's own generators."""
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" and not route.capturing(device) else []
    torchs = [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpu)]
    return [*torchs, random.getstate(), pickle.dumps(np.random.get_state(legacy=False))]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, UnfusedWarning, stacklevel=5)


def _lowered(recording: Recording, sequences: int, states: int) -> Lowered:
    """A float is compiled in, until it is seen to change: from then on it is a parameter."""
    modes, tensors, numbers = (torch.is_grad_enabled(), internals.any_autocast()), recording.tensors, recording.numbers
    key = *recording.calls, recording.results, modes, sequences, *[(t.shape, t.dtype, t.is_cpu) for t in tensors]
    known = _traces.get(key, [])
    for lowered in known:
        if all(repr(numbers[k]) == repr(number) for k, number in lowered.fixed.items()):
            return lowered
    for state in (tensors[slot.index] for slot in recording.results):
        if state.shape != tensors[sequences].shape or (state.dtype != tensors[sequences].dtype and not modes[1]):
            raise Unfusable("a state that changes its shape or dtype")
    variable = {k for k in range(len(numbers)) if known and known[0].fixed.get(k) != numbers[k]}
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise Unfusable("a sparse tensor")
    lowered = lower(recording, Trace(recording, sequences, states, modes), states, variable)
    if len(_traces) >= _MOST_TRACES:
        _traces.clear()
    _traces[key] = [lowered, *known[: _MOST_PER_TRACE - 1]]
    return lowered


def _prepare(cell: Cell, outputs: int, flags: bool, tensors: list[Tensor], around: route.Surroundings) -> plan.Plan:
    state, dtypes = tensors[cell.sequences], {tensor.dtype for tensor in tensors[: len(tensors) - flags]}
    if detour := route.obstacle([state, *tensors], around):
        raise Unfusable(f"its tensors: {detour.reason}")
    computed = around.autocast or state.dtype
    if computed in inputs.HALVES and not backends.BACKENDS[state.device.type].halves:
        computed = torch.float32
    problem = Problem(
        cell,
        backends.DTYPES[computed],
        steps=len(tensors[0]),
        batch=state.shape[1],
        inputs=tuple(sequence.shape[-1] for sequence in tensors[: cell.sequences]),
        hidden=state.shape[2],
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
    return plan.Plan(run, (description,))
