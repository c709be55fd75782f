"""The plan of a call whose weights were packed ahead. Their block is its one weight, which only kernels can read."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfast import backends
from rnnfast.engine import gate, inputs, plan, route
from rnnfast.engine.autograd import specs
from rnnfast.engine.inputs import Extras, Settings, Sizes
from rnnfast.engine.plan import Plan
from rnnfast.engine.route import Surroundings
from rnnfast_kernels.problem import Problem

CPU = torch.device("cpu")
NO_GRADIENTS = (
    "a frozen layer has no gradients, but its input or state requires them: "
    "call it under torch.no_grad(), or train the layer that it was made from"
)


@dataclasses.dataclass(frozen=True, eq=False)  # every call hashes it, and a cell's graph is slow to hash
class Stack:
    """Takes the place of `Settings.equations`."""

    kind: str  # for messages
    states: int
    problem: Problem  # of one step of one row
    dtype: torch.dtype  # of the caller's tensors


def prepare(settings: Settings, extras: Extras, given: int, tensors: list[Tensor], around: Surroundings) -> Plan:
    """For `engine.call`."""
    stack: Any = settings.equations
    whole, end = stack.problem, 2 + given
    inputs.check_types(extras, given, tensors)
    if found := route.watcher():
        raise RuntimeError(
            f"a frozen layer cannot run here, because {found.reason}: use the layer that it was made from"
        )
    first = torch.empty(0, *whole.inputs, dtype=stack.dtype, device=CPU)
    sizes = Sizes(first, whole.hidden, whole.projection, whole.layers * whole.directions)
    problem, form = inputs.read(settings, extras, given, tensors, sizes)
    problem = problem._replace(cell=whole.cell, dtype=whole.dtype, frozen=whole.frozen)
    if around.grad and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError(NO_GRADIENTS)
    if not problem.batch:
        return Plan(
            lambda _: [torch.empty(s.shape, dtype=stack.dtype, device=CPU) for s in specs(problem, form)[1]], ()
        )
    if found := route.obstacle(tensors[:end], around._replace(reference_only=False)):
        raise TypeError(f"a frozen layer cannot take this call, because {found.reason}")

    (run, description, _), _ = next(route.on_kernels(problem, form, CPU, around))
    if any(tensor.dtype is not torch.float32 for tensor in (first, *tensors[: end - 1])):
        run = functools.partial(plan.in_dtype, torch.float32, stack.dtype, False, run)
    run = plan.with_flags(problem, form, extras.steering, end, run)
    return Plan(plan.in_callers_order(problem, extras.steering, run), (description,))


def bind(
    stack: Stack, form: str, x: Tensor, states: Sequence[Tensor], block: Tensor, y: Tensor, threads: int
) -> tuple[Callable[[], object], str]:
    """A call on these very tensors, which advances the states in place, and its description. Nobody else may hold them.

    They pass the gate once, here, which is most of what makes a stream's step quicker than a layer's.
    """
    sizes = dict(zip(form, x.shape, strict=False))
    problem = stack.problem._replace(steps=sizes.get("T", 1), batch=sizes.get("B", 1), initial=True, outputs=1)
    given, results = [x, *states, block], [y, *states]
    expected, layout = specs(problem, "TB"), (problem.steps, problem.batch, -1)
    for tensors, wanted in zip((given, results), expected, strict=True):
        tensors[0] = tensors[0].transpose(0, 1) if form == "BT" else tensors[0].view(layout)
        gate.check(wanted, tensors, CPU)
    if not all(tensor.is_contiguous() for tensor in results):
        raise RuntimeError("a stream's output and states should be dense")
    passed, strides = gate.Gate(expected[0], CPU, lambda *strides: strides)(given)
    program: Any = next(backends.load("cpu").programs(problem, CPU, threads))
    return program.bound(strides, [*passed, *results]), program.description
