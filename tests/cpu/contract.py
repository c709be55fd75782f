"""Runs a problem on the CPU back end as the engine would, and judges it against the interpreter in float64."""

import torch

from rnnfast.backends import cpu, interpreter
from rnnfast_kernels.problem import RESET, SKIP, Inputs, Strides, Wanted
from tests.compare import TOLERANCES, assert_close

EVERYTHING = Wanted(True, True, True)


def random_inputs(problem):
    shapes, dtype = problem.input_shapes(), getattr(torch, problem.dtype)
    flags = starts = None
    if problem.packed:
        sizes = torch.tensor([problem.batch] + [1] * (problem.steps - 1))
        while (missing := problem.packed - sizes.sum()) > 0:
            sizes[1:] += (sizes[1:] < problem.batch) & (torch.randperm(problem.steps - 1) < missing.clamp(max=2))
        sizes = sizes.sort(descending=True).values
        flags = (torch.arange(problem.batch) >= sizes[:, None]).to(torch.uint8).repeat(problem.directions, 1, 1)
        starts = sizes.cumsum(0) - sizes
    elif problem.flags:
        flags = ((torch.rand(shapes.flags) < 0.3) * SKIP + (torch.rand(shapes.flags) < 0.2) * RESET).to(torch.uint8)

    def parameter(shape):
        return (torch.randn(shape) * 0.7 / (shape[1] ** 0.5 if len(shape) > 1 else 1)).to(dtype)

    return Inputs(
        tuple(torch.randn(shape, dtype=dtype) for shape in shapes.sequences),
        tuple(torch.randn(shape, dtype=dtype) for shape in shapes.states),
        tuple(tuple(map(parameter, own)) for own in shapes.parameters),
        flags,
        starts,
        shapes.recurrent_mask and (torch.rand(shapes.recurrent_mask) < 0.7).to(dtype) * 1.25,
        shapes.seeds and torch.randint(-(2**31), 2**31 - 1, shapes.seeds, dtype=torch.int32),
    )


def strides(sequence):
    return Strides(sequence.stride(0) * (sequence.dim() == 3), sequence.stride(-2))


def run(problem, inputs, upstream=None, wanted=EVERYTHING, allocate=lambda tensor: tensor):
    """The flat outputs, and the gradients if there is an `upstream`."""
    program, flat = next(cpu.programs(problem, torch.device("cpu"), cpu.conditions())), inputs.flat()
    dtype, given = getattr(torch, problem.dtype), [strides(x) for x in inputs.sequences]
    outputs = [allocate(torch.empty(shape, dtype=dtype)) for shape in problem.output_shapes().flat()]
    saved = program.forward(given)(flat, outputs)
    if upstream is None:
        return outputs, []
    groups = (inputs.sequences, inputs.states, [p for own in inputs.parameters for p in own])
    gradients = [
        allocate(torch.empty(t.shape, dtype=dtype)) if on else None
        for group, on in zip(groups, wanted, strict=True)
        for t in group
    ]
    arriving = [None if gradient is None else strides(gradient) for gradient in upstream[: problem.outputs]]
    program.backward(given, arriving, wanted)(flat, saved, upstream, gradients)
    return outputs, gradients


def check(problem, fences, wanted=EVERYTHING):
    """Training and inference, with NaN in skipped rows, some batch-first strides and some absent gradients."""

    def laid_out(tensor, is_sequence):
        swap = is_sequence and tensor.dim() == 3 and torch.rand(()) < 0.5
        return fences.copy(tensor.transpose(0, 1).contiguous().transpose(0, 1) if swap else tensor)

    flat = [laid_out(t, n < len(problem.inputs)) for n, t in enumerate(random_inputs(problem).flat())]
    inputs = problem.named_inputs(flat)
    for x in inputs.sequences if problem.flags and not problem.packed else ():
        x[(inputs.flags & SKIP).bool().all(0)] = torch.nan
    exact = [t.double().clone().requires_grad_() if t.is_floating_point() else t for t in flat]
    expected = interpreter.run(problem, problem.named_inputs(exact)).flat()
    upstream = [laid_out(torch.randn(e.shape).to(flat[0]), n < problem.outputs) for n, e in enumerate(expected)]
    if len(upstream) > 1 and torch.rand(()) < 0.3:
        upstream[torch.randint(len(upstream), ())] = None
    sum((e * u).sum() for e, u in zip(expected, upstream, strict=True) if u is not None).backward()

    outputs, gradients = run(problem, inputs, upstream, wanted, fences.like)
    inferred, _ = run(problem._replace(training=False), inputs, allocate=fences.like)
    limit = TOLERANCES[flat[0].dtype]
    for number, right in enumerate(expected):
        assert_close(f"output {number}", outputs[number], right, limit)
        assert_close(f"output {number} in inference", inferred[number], right, limit)
    for number, (gradient, tensor) in enumerate(zip(gradients, exact, strict=False)):
        if gradient is not None:
            assert_close(
                f"gradient {number}", gradient, torch.zeros_like(tensor) if tensor.grad is None else tensor.grad, limit
            )
