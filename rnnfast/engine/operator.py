"""Torch's own recurrent operators, for the calls that are handed over."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfast.engine.autograd import Grads, Recorded, beyond_kernels, interpreted_gradients
from rnnfast.reference import Equations
from rnnfast_kernels.problem import Problem


def name(equations: Equations) -> str | None:
    """That of the operator that computes these equations, if torch has one."""
    if "gain_ih" in equations.parameters or equations.gate_activation != "sigmoid" or not equations.reset_after:
        return None
    if equations.kind == "rnn":
        return f"rnn_{equations.activation}" if equations.activation in ("tanh", "relu") else None
    return equations.kind if equations.activation == "tanh" else None


class Operator:
    """Runs a problem without options on torch's operator, just as torch's module would."""

    def __init__(self, equations: Equations, problem: Problem, form: str, dropout: float, training: bool) -> None:
        self._problem, self._form, self._bias = problem, form, "bias_ih" in equations.parameters
        self._function = getattr(torch, f"{name(equations)}{'' if problem.outputs else '_cell'}")
        self._dropout, self._training, self._states = dropout, training, equations.states
        self._zeros = [shape if problem.outputs else shape[1:] for shape in problem.output_shapes().states]
        self._batch_axis = None if "B" in form or "N" in form else 1 if problem.outputs else 0

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Packed data is followed by its `batch_sizes`."""
        problem, axis, start = self._problem, self._batch_axis, 1 + self._states * self._problem.initial
        x, states, weights = tensors[0], tensors[1:start], list(tensors[start:])
        if axis is not None:
            x, states = x.unsqueeze(axis), [state.unsqueeze(axis) for state in states]
        states = [state.contiguous() for state in states] if x.is_cuda else states  # cuDNN refuses any other
        states = states or [x.new_zeros(shape) for shape in self._zeros]
        state = states[0] if len(states) == 1 else states
        if problem.outputs:
            sizes = [weights.pop()] if self._form == "N" else []
            # cuDNN has a backward pass only in training mode, which without dropout computes the same.
            training = self._training or (x.is_cuda and torch.is_grad_enabled())
            settings = self._bias, problem.layers, self._dropout, training, problem.directions == 2
            results = self._function(x, *sizes, state, weights, *settings, *([] if sizes else [self._form == "BT"]))
        else:
            results = self._function(x, state, *weights)
            results = [results] if len(states) == 1 else results
        return results if axis is None else [result.squeeze(axis) for result in results]


class Borrowed:
    """Torch's operator in the place of `Fused`, with all that it offers: cuDNN itself has no double backward.

    As `Passes`, it takes the operator's results after the inputs. An ordinary gradient goes straight on to those.
    """

    def __init__(self, equations: Equations, problem: Problem, form: str) -> None:
        _allow_scattered_weights()
        self._problem, self._form, self._dtype = problem, form, getattr(torch, problem.dtype)
        self._operator, self._count = (
            Operator(equations, problem, form, 0.0, False),
            len(problem.output_shapes().flat()),
        )

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        given = [*tensors[:-2], (tensors[-2][0] == 0).sum(1)] if self._problem.packed else tensors
        results = self._operator.run(given)
        if self._problem.training:
            return Recorded.apply(self, *tensors, *results)
        return [result if result.dtype is self._dtype else result.to(self._dtype) for result in results]

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        # Copies, since cuDNN keeps its output for the backward pass, and ours may be changed in place.
        return [result.to(self._dtype, copy=True) for result in tensors[-self._count :]], ()

    def backward(self, tensors: Sequence[Tensor], saved: Any, grads: Grads, needed: Sequence[bool]) -> Grads:
        inputs = len(tensors) - self._count
        if not beyond_kernels(grads):
            return *[None] * inputs, *grads
        found = interpreted_gradients(self._problem, self._form, tensors[:inputs], grads, needed[:inputs])
        return *found, *[None] * self._count


@functools.cache
def _allow_scattered_weights() -> None:
    """Part of a stack never lies in memory as cuDNN wants it. The race counts that copy, and users cannot avoid it."""
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous", module=__name__)
