"""Runs any problem in plain torch operations, straight from its cell's forward graph.

Autograd differentiates this, so it checks a derived backward pass, and serves the derivatives beyond the first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rnnfast import reference
from rnnfast_kernels.cell.graph import Value
from rnnfast_kernels.cell.operations import evaluate
from rnnfast_kernels.cell.step import Cell, Link, Part
from rnnfast_kernels.problem import Inputs, Outputs, Problem

_SAME_NAME = ("add", "subtract", "multiply", "divide", "negative", "abs", "exp", "expm1", "log", "log1p", "sqrt", "erf")
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    **reference.ACTIVATIONS,
    "below": lambda x, y, a, b: torch.where(x < y, a, b),
    "at_most": lambda x, y, a, b: torch.where(x <= y, a, b),
    "equal": lambda x, y, a, b: torch.where(x == y, a, b),
    "detach": torch.detach,
    "softplus": lambda x: -F.logsigmoid(-x),
}


def run(problem: Problem, inputs: Inputs) -> Outputs:
    """The results, for tensors of the problem's own shapes."""
    step = functools.partial(_step, problem)
    return reference.stack(step, inputs, problem.output_shapes(), problem.directions, problem.zoneout)


def _step(
    problem: Problem, x: Sequence[Tensor], states: Sequence[Tensor], parameters: Sequence[Tensor], mask: Tensor | None
) -> list[Tensor]:
    cell: Cell = problem.cell
    results: list[Sequence[Tensor]] = []
    like = states[0]
    arithmetic: dict[str, Any] = _ARITHMETIC | {"constant": lambda number: like.new_full((), number)}

    def load(leaf: Value) -> Tensor:
        if leaf.operation == "linked":
            return results[leaf.detail[0]][leaf.detail[1]]
        return {"sequence": x, "state": states, "vector": parameters}[leaf.operation][leaf.detail[0]]

    def compute(values: Sequence[Value]) -> list[Tensor]:
        found = evaluate(values, load, arithmetic)
        return [value if value.dim() == 2 else value.expand(len(like), problem.hidden) for value in found]

    def rows(link: Link, part: Part) -> Tensor:
        return parameters[part.parameter].narrow(0, part.gate * problem.units(link), link.gates * problem.units(link))

    for link in cell.links:
        (value,) = compute([link.source])
        if link.masked and mask is not None:
            value = value * mask
        if link.weight:
            blocks = rows(link, link.weight).unflatten(0, (link.gates, link.heads, -1))
            value = torch.einsum("bni,gnoi->bgno", value.unflatten(1, (link.heads, -1)), blocks).flatten(1)
        if link.gain:
            value = F.layer_norm(value, value.shape[1:], eps=link.epsilon) * rows(link, link.gain)
        results.append((value + rows(link, link.bias) if link.bias else value).chunk(link.gates, dim=1))
    return compute(cell.updates)
