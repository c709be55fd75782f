import random

import pytest
import torch

from rnnfast.forecast.model import attention
from tests.compare import TOLERANCES, assert_close


def specification(memory):
    return lambda queries: torch.einsum(
        "sbt,tbh->sbh", torch.einsum("sbh,tbh->sbt", queries, memory).softmax(2), memory
    )


def rollout(over, memory, queries):
    """Each call's queries depend on the context before, as a decoder's do."""
    attend, contexts = over(memory), [torch.zeros_like(queries[0])]
    for part in queries:
        contexts.append(attend(part + contexts[-1] / memory.shape[2]))
    return torch.stack(contexts[1:])


def results(over, memory, queries, upstream):
    inputs = [tensor.detach().requires_grad_() for tensor in (memory, queries)]
    context = rollout(over, *inputs)
    return context, *torch.autograd.grad(context, inputs, upstream)


@pytest.mark.parametrize("seed", range(24))
def test_matches_float64(seed, fences, threads):
    draw = random.Random(seed).choice
    steps, batch, width = draw([2, 15, 16, 17, 70]), draw([1, 3, 67]), draw([1, 7, 16, 33, 250])
    dtype, shape = draw([torch.float32, torch.float64]), (draw([1, 3]), draw([1, 2, 7]), batch, width)
    threads(draw([1, 2, 3]))
    torch.manual_seed(seed)
    tensors = [torch.randn(steps, batch, width), torch.randn(shape) / width**0.5, torch.randn(shape)]
    actual = results(attention.over, *(fences.copy(tensor.to(dtype)) for tensor in tensors))
    expected = results(specification, *(tensor.double() for tensor in tensors))
    for name, *pair in zip(("context", "d_memory", "d_queries"), actual, expected, strict=True):
        assert_close(name, *pair, TOLERANCES[dtype])


@pytest.mark.parametrize("scale", [1e4, -1e4])
def test_huge_scores_pick_one_step(scale):
    memory = torch.arange(1.0, 20).view(19, 1, 1)
    assert attention.over(memory)(torch.full((1, 1, 1), scale)).item() == (19 if scale > 0 else 1)


def test_nan_stays_in_its_row():
    memory = torch.randn(5, 3, 7)
    memory[2, 1, 4] = torch.nan
    context = attention.over(memory)(torch.randn(2, 3, 7))
    assert context[:, 1].isnan().all()
    assert context[:, ::2].isfinite().all()


def test_backward_passes_over_one_graph_do_not_mix():
    memory, queries = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 3, 7), (2, 3, 7)))
    gradients = []
    for attend in attention.over(memory), specification(memory):
        first, second = attend(queries), attend(2 * queries)
        torch.autograd.grad(first.sum(), queries, retain_graph=True)  # stops short of the memory
        gradients.append(
            [torch.autograd.grad(out.square().sum(), memory, retain_graph=True) for out in (second, first)]
        )
    torch.testing.assert_close(*gradients)


def test_batched_gradients():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 3, 7), (2, 1, 3, 7))]
    upstream = torch.randn(4, 2, 1, 3, 7)
    actual, expected = (
        torch.autograd.grad(rollout(over, *inputs), inputs, upstream, is_grads_batched=True)
        for over in (attention.over, specification)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("queries", [torch.zeros(1, 3, 6), torch.zeros(1, 2, 7), torch.zeros(1, 3, 7).half()])
def test_mismatched_queries_never_reach_the_kernel(queries):
    with pytest.raises(RuntimeError, match="the queries should be"):
        attention.over(torch.zeros(5, 3, 7))(queries)


def test_a_zero_tensor_as_the_gradient():
    memory = torch.randn(5, 3, 7, requires_grad=True)
    attention.over(memory)(torch.randn(1, 3, 7)).sgn().sum().backward()
    assert not memory.grad.any()
