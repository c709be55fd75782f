"""The first-use check: newly built kernels run one small problem, and must agree with the interpreter in float64."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from rnnfast.backends import Program, interpreter
from rnnfast_kernels.cell import graph
from rnnfast_kernels.cuda.plan.geometry import ROWS, Limits
from rnnfast_kernels.cuda.plan.planner import Plan
from rnnfast_kernels.problem import RESET, SKIP, Inputs, Problem, Strides, Wanted

# Three steps use both buffers of an exchange and come back to the first. Eleven rows are a full tile and a ragged one.
STEPS, BATCH, INPUTS = 3, 11, 3
ANY_HIDDEN, PROJECTION = 37, 5  # for kernels that take H as an argument

# Relative to each tensor's norm. These tell a wrong kernel from a right one; they do not grade rounding.
TOLERANCE = {"bfloat16": 5e-2, "float16": 2e-2, "tf32": 2e-2, "float32": 1e-3, "float64": 1e-9}
# Rounding may put a value on the other side of a kink, which changes its gradient outright.
KINKED, KINKED_TOLERANCE = {"relu", "hard_sigmoid", "abs", "below", "at_most"}, 0.2
# A cell may magnify rounding. Its limit is then this many times the effect of inputs that are off by a share of it.
MAGNIFIED, NUDGE = 4, 1 / 20


def problem_for(plan: Plan, limits: Limits) -> Problem:
    """One group for each direction, taking its tiles in turn, as far as a cooperative launch has room for that."""
    variant, g, links = plan.variant, plan.forward, plan.variant.cell.links
    heads = math.lcm(*(link.heads for link in links))
    hidden = heads * (g.hidden if g else math.ceil(ANY_HIDDEN / heads))
    inputs = tuple(
        (g and g.inputs) or INPUTS if link.weight else link.gates * hidden for link in links if link.is_input
    )
    cooperative = [g for g in (plan.forward, plan.backward) if g and g.tier == "grid"]
    options: dict[str, Any] = variant._asdict() | {"zoneout": 0.25 * variant.zoneout}
    return Problem(
        **options,
        steps=STEPS,
        batch=min([BATCH, *(ROWS * g.room(limits.shared) for g in cooperative)]),
        inputs=inputs,
        hidden=hidden,
        directions=min([2, *(limits.multiprocessors // (g.blocks * heads) for g in cooperative)]),
        projection=PROJECTION * any(link.projects for link in links),
        initial=True,
        seeded=variant.zoneout,
    )


def complaint(problem: Problem, program: Program, device: torch.device, tf32: bool) -> str:
    """What the kernels got wrong, or an empty string."""
    # A new thread has none of the caller's modes: inference mode, autocast, a checkpoint's hooks, function transforms.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: next(_complaints(problem, program, device, tf32), "")).result()


def _complaints(problem: Problem, program: Program, device: torch.device, tf32: bool) -> Iterator[str]:
    generator, tolerance = torch.Generator().manual_seed(0), TOLERANCE["tf32" if tf32 else problem.dtype]
    inputs, upstream = example(problem, generator)
    nudged = [t * (1 + NUDGE * tolerance * _draw(t.shape, generator)) if t.is_floating_point() else t for t in inputs]
    found, wanted = answers(problem, program, device, inputs, upstream), expected(problem, inputs, upstream)
    parts = graph.ordered([*problem.cell.updates, *(link.source for link in problem.cell.links)])
    kinked = any(part.operation in KINKED for part in parts)
    for (name, want), near in zip(wanted.items(), expected(problem, nudged, upstream).values(), strict=True):
        # The inputs are of size one. Without that floor, a bias gradient that cancels would fail on rounding alone.
        real = want.isfinite() & near.isfinite()
        error, effect = ((t - want)[real].norm() / want[real].norm().clamp(min=1) for t in (found[name], near))
        if not error <= max(tolerance, MAGNIFIED * effect, KINKED_TOLERANCE * (kinked and "gradient" in name)):
            yield f"{name} is off by {error:.2g} of its norm"


def _draw(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def example(problem: Problem, generator: torch.Generator) -> tuple[list[Tensor], list[Tensor]]:
    """Flat inputs that use everything the problem has, and gradients for its outputs, in float64 on the CPU."""
    shapes = problem.input_shapes()

    def draw(shape: Sequence[int], scale: float = 1, mean: float = 0) -> Tensor:
        return (mean + scale * _draw(shape, generator)).to(getattr(torch, problem.dtype)).double()

    def bit(value: int) -> Tensor:
        return (draw(shapes.flags) > 0.8).to(torch.uint8) * value

    def parameter(shape: Sequence[int]) -> Tensor:
        return draw(shape, 1 / 4 if len(shape) == 1 else 1 / 2 / math.sqrt(shape[1]))

    inputs = Inputs(
        tuple(map(draw, shapes.sequences)),
        tuple(draw(shape, 1 / 8, 3 / 4) for shape in shapes.states),  # a cell may divide by one, or take its logarithm
        tuple(tuple(map(parameter, entry)) for entry in shapes.parameters),
        flags=shapes.flags and bit(SKIP) | bit(RESET),
        recurrent_mask=shapes.recurrent_mask and draw(shapes.recurrent_mask),
        seeds=shapes.seeds and torch.randint(2**31, shapes.seeds, generator=generator, dtype=torch.int32, device="cpu"),
    )
    return inputs.flat(), [draw(shape) for shape in problem.output_shapes().flat()]


def _named(problem: Problem, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> dict[str, Tensor]:
    states, directions = range(problem.cell.states), range(problem.layers * problem.directions)
    inputs = [f"sequence {k}" for k in range(len(problem.inputs))] + [f"state {k}" for k in states] * problem.initial
    inputs += [
        f"parameter {k} ({name}) of direction {d}" for d in directions for k, name in enumerate(problem.cell.parameters)
    ]
    names = [*(f"output {k}" for k in range(problem.outputs)), *(f"last state {k}" for k in states)]
    names += [f"the gradient of {name}" for name in inputs] * problem.training
    return {name: t.detach().cpu().double() for name, t in zip(names, [*outputs, *gradients], strict=True)}


def expected(problem: Problem, inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> dict[str, Tensor]:
    """The interpreter's outputs and, in training, gradients."""
    inputs = [t.detach().requires_grad_(problem.training and t.is_floating_point()) for t in inputs]
    named = problem.named_inputs(inputs)
    outputs, leaves = (
        interpreter.run(problem, named).flat(),
        Inputs(named.sequences, named.states, named.parameters).flat(),
    )
    if not problem.training:
        return _named(problem, outputs, [])
    loss = torch.stack([(y * dy).sum() for y, dy in zip(outputs, upstream, strict=True)]).sum()
    return _named(problem, outputs, torch.autograd.grad(loss, leaves, materialize_grads=True))


def answers(
    problem: Problem, program: Program, device: torch.device, inputs: Sequence[Tensor], upstream: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The same from the kernels."""
    dtype = getattr(torch, problem.dtype)
    inputs, upstream = (
        [t.to(device, dtype if t.is_floating_point() else t.dtype) for t in group] for group in (inputs, upstream)
    )
    strides, named = [Strides(*x.stride()[:2]) for x in inputs[: len(problem.inputs)]], problem.named_inputs(inputs)
    outputs = [torch.empty_like(t) for t in upstream]
    saved = program.forward(strides)(inputs, outputs)
    if not problem.training:
        return _named(problem, outputs, [])
    gradients = [torch.empty_like(t) for t in Inputs(named.sequences, named.states, named.parameters).flat()]
    given = [Strides(*dy.stride()[:2]) for dy in upstream[: problem.outputs]]
    program.backward(strides, given, Wanted(True, problem.initial, True))(inputs, saved, upstream, gradients)
    return _named(problem, outputs, gradients)
