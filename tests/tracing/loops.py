"""Judges `scan` against the loop that defines it."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

import rnnfast
from tests.compare import TOLERANCES, assert_close


def loop(step, x, state):
    outputs = []
    for t in range(len(tree_leaves(x)[0])):
        state = step(tree_map(lambda sequence, t=t: sequence[t], x), state)
        outputs.append(tree_leaves(state)[0])
    return torch.stack(outputs), state


def results(run, step, x, state, parameters):
    """The outputs and, under fixed upstream gradients, those of x, the state and the parameters."""
    x, state = tree_map(lambda t: t.detach().requires_grad_(t.is_floating_point()), (x, state))
    outputs, generator = tree_leaves(run(step, x, state)), torch.Generator().manual_seed(0)
    loss = sum((out * torch.randint(-8, 9, out.shape, generator=generator).to(out)).sum() for out in outputs)
    leaves = [t for t in (*tree_leaves((x, state)), *parameters) if t.requires_grad]
    return [*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_like_loop(step, x, state, parameters=(), *, ran="CPU kernel", scan=rnnfast.scan, expected=loop):
    assert rnnfast.explain(scan, step, x, state).startswith(ran)
    parameters = list(parameters)
    found, wanted = (results(run, step, x, state, parameters) for run in (scan, expected))
    for k, (got, want) in enumerate(zip(found, wanted, strict=True)):
        assert got.dtype == want.dtype
        assert_close(f"result {k}", got, want, TOLERANCES[want.dtype])
    with torch.no_grad():
        assert_close("inference", scan(step, x, state)[0], wanted[0], TOLERANCES[wanted[0].dtype])
