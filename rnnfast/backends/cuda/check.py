"""The first-use check: newly built kernels run one small problem, and must agree with the reference in float64."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from rnnfast import reference
from rnnfast.autograd import flatten, unflatten
from rnnfast.call import Call, Controls, Needs, Outputs, Plan, Upstream, Weights
from rnnfast_kernels.cuda.plan.geometry import ROWS
from rnnfast_kernels.cuda.plan.planner import Limits, Variant
from rnnfast_kernels.problem import RESET, SKIP, Problem

# Three steps use both buffers of an exchange and come back to the first. Eleven rows are a full tile and a ragged one.
STEPS, BATCH, INPUTS = 3, 11, 3
STEP_TIER_HIDDEN = 37

# Relative to each tensor's norm. These tell a wrong kernel from a right one; they do not grade rounding.
TOLERANCE = {"bfloat16": 5e-2, "float16": 2e-2, "tf32": 2e-2, "float32": 1e-3, "float64": 1e-9}
# Rounding may put a value on the other side of a kink, which changes its gradient outright.
KINKED, KINKED_GRADIENT_TOLERANCE = {"relu", "hard_sigmoid"}, 0.2


def complaint(
    variant: Variant, limits: Limits, plan: Callable[[Problem], Plan], device: torch.device, tf32: bool
) -> str:
    """What the kernels got wrong, or an empty string."""
    # A new thread has none of the caller's modes: inference mode, autocast, a checkpoint's hooks, function transforms.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: next(_complaints(_problem(variant, limits), plan, device, tf32), "")).result()


def _problem(variant: Variant, limits: Limits) -> Problem:
    """One group for each direction, taking its tiles in turn, as far as a cooperative launch has room for that."""
    hidden, inputs = (variant.forward.hidden, variant.forward.inputs) if variant.forward else (STEP_TIER_HIDDEN, 0)
    cooperative = [g for g in (variant.forward, variant.backward) if g and g.tier == "grid"]
    directions = min([2, *(limits.multiprocessors // g.blocks for g in cooperative)])
    batch = min([BATCH, *(ROWS * g.room(limits.shared) for g in cooperative)])
    options: dict[str, Any] = {name: getattr(variant, name) for name in Variant._fields if name in Problem._fields}
    return Problem(steps=STEPS, batch=batch, inputs=inputs or INPUTS, hidden=hidden, directions=directions, **options)


def _complaints(problem: Problem, plan: Callable[[Problem], Plan], device: torch.device, tf32: bool) -> Iterator[str]:
    generator, dtype = torch.Generator().manual_seed(0), getattr(torch, problem.dtype)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    def move(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        return tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype)

    drawn = _example(problem, draw, generator)
    rounded = [t if t is None else t.to(dtype).double() for t in flatten(drawn)]
    exact = unflatten(drawn.cell, drawn.controls, rounded)
    leaves = [t.requires_grad_(problem.training) for t in flatten(exact) if t is not None]
    expected = reference.layer(exact)
    call = unflatten(exact.cell, Controls._make(map(move, exact.controls)), [*map(move, flatten(exact))])
    ours = plan(problem)
    outputs, saved = ours.forward(call)
    tolerance = TOLERANCE["tf32" if tf32 else problem.dtype]
    for name, got, want in zip(Outputs._fields, outputs, expected, strict=True):
        if want is not None:
            yield from _compare(name, got, want, tolerance)
    if not problem.training:
        return

    upstream = [None if out is None else draw(*out.shape) for out in expected]
    wanted = torch.autograd.grad([t for t in expected if t is not None], leaves, [t for t in upstream if t is not None])
    gradients = flatten(ours.backward(call, saved, Upstream._make(map(move, upstream)), Needs(True, True, True)))
    names = ("x", "h", "c", *Weights._fields * problem.directions)
    found = [(name, got) for name, got, t in zip(names, gradients, flatten(exact), strict=True) if t is not None]
    if KINKED & {problem.cell.activation, problem.cell.gate_activation}:
        tolerance = KINKED_GRADIENT_TOLERANCE
    for (name, got), want in zip(found, wanted, strict=True):
        yield from _compare(f"the gradient of {name}", got, want, tolerance)


def _example(problem: Problem, draw: Callable[..., Tensor], generator: torch.Generator) -> Call:
    """A call that uses everything the problem has, in float64 on the CPU."""
    cell, steps, batch, inputs, hidden, directions = (
        problem.cell,
        problem.steps,
        problem.batch,
        problem.inputs,
        problem.hidden,
        problem.directions,
    )
    rows, state = cell.gates * hidden, (directions, batch, hidden)

    def weights() -> Weights:
        weight_ih, weight_hh = (draw(rows, n) / n**0.5 / 2 for n in (inputs, hidden))
        plain = Weights(weight_ih, weight_hh, draw(rows) / 4, draw(rows) / 4)
        if cell.layer_norm:
            plain = plain._replace(gain_ih=draw(rows) / 4, gain_hh=draw(rows) / 4)
        if cell.layer_norm and cell.has_c:
            plain = plain._replace(gain_c=draw(hidden), bias_c=draw(hidden))
        return plain

    def bit(value: int) -> Tensor:
        return (draw(directions, steps, batch) > 0.8).to(torch.uint8) * value

    controls = Controls(
        flags=bit(SKIP) | bit(RESET) if problem.flags else None,
        feed_scale=draw(*state) if problem.feed_scale else None,
        zoneout=0.25 * problem.zoneout,
        seeds=torch.randint(2**31, (2, *state), generator=generator, dtype=torch.int32, device="cpu")
        if problem.zoneout
        else None,
        return_cells=problem.cells,
    )
    c = draw(*state) if cell.has_c else None
    return Call(
        cell, draw(steps, batch, inputs), draw(*state), c, tuple(weights() for _ in range(directions)), controls
    )


def _compare(name: str, got: Tensor | None, want: Tensor, tolerance: float) -> Iterator[str]:
    assert got is not None
    # The inputs are of size one. Without that floor, a lone bias gradient that cancels would fail on rounding alone.
    error = float((got.cpu().double() - want.detach()).norm() / want.detach().norm().clamp(min=1))
    if not error <= tolerance:
        yield f"{name} is off by {error:.2g} of its norm"
