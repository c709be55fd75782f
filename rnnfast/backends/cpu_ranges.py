"""The CPU kernels that need no time loop, on dense float32 or float64 tensors: dropout masks and attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rnnfast.backends import DTYPES
from rnnfast.backends.cpu import conditions, pool
from rnnfast_kernels.cpu.codegen import compiler
from rnnfast_kernels.cpu.plan import launch
from rnnfast_kernels.cpu.stages import attention, noise

_GRAIN = 1 << 15  # elements of work that repay waking a thread


def dropout_mask(shape: Sequence[int], dtype: torch.dtype, seed: int, threshold: int, scale: float) -> Tensor:
    mask = torch.empty(shape, dtype=dtype if dtype is torch.float64 else torch.float32, device="cpu")
    _run(noise.fill, mask.numel(), 1, [mask], seed, threshold, scale)
    return mask if mask.dtype is dtype else mask.to(dtype)


def attend(queries: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """The context (S, B, H) and the weights (S, B, T), for queries (S, B, H) and memory (T, B, H)."""
    context, weights = torch.empty_like(queries), queries.new_empty(*queries.shape[:2], memory.shape[0])
    _run_attention(attention.forward, queries, memory, weights, context)
    return context, weights


def attend_backward(d_context: Tensor, memory: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the queries (S, B, H) and of the scores (S, B, T)."""
    d_queries, d_scores = torch.empty_like(d_context), torch.empty_like(weights)
    _run_attention(attention.backward, d_context, memory, weights, d_scores, d_queries)
    return d_queries, d_scores


def sum_of_outer_products(weights: Tensor, vectors: Tensor) -> Tensor:
    """(T, B, H) from (S, B, T) and (S, B, H)."""
    out = vectors.new_empty(weights.shape[2], *vectors.shape[1:])
    _run_attention(attention.outer, vectors, out, weights)
    return out


def _run_attention(kernel: compiler.Kernel, *tensors: Tensor) -> None:
    count, (steps, batch, width) = tensors[0].shape[0], tensors[1].shape
    _run(kernel, batch, count * steps * width, tensors, count, steps, width)


def _run(kernel: compiler.Kernel, count: int, work: int, tensors: Sequence[Tensor], *scalars: float) -> None:
    """`kernel` takes the tensors, by their first axis, then `count` and the scalars. An item is `work` elements."""
    groups = max(1, min(conditions(), count, count * work // _GRAIN))
    rows = [word for tensor in tensors for word in (tensor.data_ptr(), tensor.stride(0) * tensor.itemsize)]
    launch.alone(kernel, DTYPES[tensors[0].dtype], groups, pool)(0, *rows, count, *scalars)
