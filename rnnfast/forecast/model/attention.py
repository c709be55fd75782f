"""The decoder's attention: a fused kernel on the CPU, and torch's operation elsewhere."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rnnfast import backends, internals
from rnnfast.engine import autograd, route
from rnnfast.engine.gate import Gate, Spec

Attend = Callable[[Tensor], Tensor]
# Per backward pass, pairs of (S, B, T) and (S, B, H) tensors whose outer products add up to the memory's gradient.
Factors = dict[int, list[tuple[Tensor, Tensor]]]


def over(memory: Tensor, *, fused: bool = True) -> Attend:
    """The function from queries (S, B, H) to their context (S, B, H), by their unscaled products with (T, B, H)."""
    plain = type(memory) is Tensor and memory.is_cpu and memory.dtype in (torch.float32, torch.float64)
    if not fused or not plain or route.anything_watching() or not backends.cpu_starts():
        return functools.partial(_in_torch, memory=memory)
    factors: Factors = {}
    shared = _Shared.apply(memory.contiguous(), factors)
    return lambda queries: _Attention.apply(queries, shared, factors)


def _in_torch(queries: Tensor, memory: Tensor) -> Tensor:
    # For one query, forward and backward, this operation takes 0.6 of the time of two products and a softmax.
    queries, memory = (tensor.transpose(0, 1)[:, None] for tensor in (queries, memory))
    return F.scaled_dot_product_attention(queries, memory, memory, scale=1.0).squeeze(1).transpose(0, 1)


def _kernels() -> Any:
    from rnnfast.backends import cpu_ranges  # which loads Numba

    return cpu_ranges


@functools.lru_cache(maxsize=64)
def _gate(dtype: torch.dtype, *shapes: tuple[int, ...]) -> Gate:
    names = "the queries", "the memory", "the weights", "the gradient"
    return Gate([Spec(*pair, dtype) for pair in zip(names, shapes, strict=False)], torch.device("cpu"), lambda: None)


class _Shared(internals.Function):
    """Writes the memory's gradient once, after all the calls. One gradient per call would cost more than the rest."""

    @staticmethod
    def forward(ctx: Any, memory: Tensor, factors: Factors) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.factors = factors
        return memory

    @staticmethod
    @internals.whole_or_eager
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if pairs := ctx.factors.pop(internals.backward_pass(), None):
            summed = _kernels().sum_of_outer_products(*map(torch.cat, zip(*pairs, strict=True)))
            grad = summed if grad is None else grad + summed
        return grad, None


class _Attention(internals.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, memory: Tensor, factors: Factors) -> Tensor:
        (steps, *rest), count = memory.shape, len(queries)
        ctx.expected = memory.dtype, (count, *rest), (steps, *rest), (count, rest[0], steps), (count, *rest)
        context, weights = _kernels().attend(*_gate(*ctx.expected[:3])([queries, memory])[0])
        ctx.save_for_backward(queries, memory, weights)
        ctx.factors = factors
        return context

    @staticmethod
    @internals.whole_or_eager
    def backward(ctx: Any, grad: Tensor) -> Any:
        queries, memory, weights = ctx.saved_tensors
        if autograd.beyond_kernels([grad]):
            return *torch.func.vjp(_in_torch, queries, memory)[1](grad), None
        queries, memory, weights, grad = _gate(*ctx.expected)([queries, memory, weights, grad])[0]
        d_queries, d_scores = _kernels().attend_backward(grad, memory, weights)
        ctx.factors.setdefault(internals.backward_pass(), []).extend([(weights, grad), (d_scores, queries.detach())])
        return d_queries, None, None
