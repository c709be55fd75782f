"""The 16-bit calls that torch's own operators finish sooner than our kernels."""

import functools

import torch

from rnnfast import autograd, backends, native, precision
from rnnfast.request import Batch, Stack
from rnnfast_kernels.problem import Problem

# Widening 16-bit weights costs about as much as this many of torch's steps.
_WIDENING_STEPS = 2
# Where torch's products start to outweigh the rest of its step, measured with AVX-512's bfloat16 instructions.
_ONE_DNN_WEIGHTS = 96_000
_ONE_DNN_TRAINING_ROWS = 16
_STEP_MULTIPLIES = 12_000_000
_MATRIX_UNIT_GAIN = 4  # AMX over those instructions; a cautious share of its nominal rate, not a measurement


def reason(stack: Stack, batch: Batch) -> str | None:
    """Why torch should take this call, if it should."""
    x, weights = batch.x, stack.weights[0]
    if not precision.lowered(x):
        return None
    if not backends.on_cpu_kernels(x):
        return _on_gpu(stack, batch)
    if not native.can_run(stack, batch):
        return None
    steps, rows = batch.shape
    if weights.weight_hh.dtype in precision.HALF and steps <= _WIDENING_STEPS:
        return "widening 16-bit weights would take longer than so few steps"
    dtype = torch.get_autocast_dtype("cpu") if precision.autocasts(x) else x.dtype
    if gain := _hardware_gain(dtype):
        work = gain * (weights.weight_ih.numel() + weights.weight_hh.numel())
        if precision.takes_one_dnn(stack, batch):
            wins = work >= _ONE_DNN_WEIGHTS and steps > _WIDENING_STEPS
            wins &= rows >= _ONE_DNN_TRAINING_ROWS or not torch.is_grad_enabled()
        else:
            wins = work * rows >= _STEP_MULTIPLIES * stack.options.cell.gates
        if wins:
            return f"this processor has {dtype} instructions, which win at this size"
    return None


def _on_gpu(stack: Stack, batch: Batch) -> str | None:
    x, weights = batch.x, stack.weights
    if len(weights) > 1 or batch.batch_sizes is not None or batch.hidden % 128 or batch.width != batch.hidden:
        return None
    if not (native.can_run(stack, batch) and torch.backends.cudnn.enabled):
        return None
    from rnnfast.backends import cuda

    dtype, training = (
        backends.DTYPES[precision.dtypes(stack, batch)[0]],
        autograd.is_recorded((*batch[:3], *weights[0])),
    )
    steps, rows, inputs = x.shape
    problem = Problem(stack.options.cell, dtype, steps, rows, inputs, batch.hidden, training=training)
    return cuda.handover(problem, x.device)


@functools.cache
def _hardware_gain(dtype: torch.dtype) -> int:
    """0 if the processor has no product instructions for `dtype`."""
    from rnnfast_kernels.cpu.codegen.host import ENABLED

    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if not torch.backends.mkldnn.is_available():
        return 0
    return _MATRIX_UNIT_GAIN if f"+amx-{name}" in ENABLED else int(f"+avx512{name}" in ENABLED and name == "bf16")
