"""Nothing reaches a kernel whose memory is not what its plan expects."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import rnnfast
from tests.cases import KINDS, pair

pytestmark = pytest.mark.parametrize("kind", [*KINDS, "GRUCell"])


def example(kind, **settings):
    shape = (4, 8) if "Cell" in kind else (6, 4, 8)
    return *pair(kind, 8, 8, dtype=torch.float64, **settings), torch.randn(shape, dtype=torch.float64)


def second_order(layer, output):
    slopes = torch.autograd.grad(
        F.l1_loss(output, torch.ones_like(output)), list(layer.parameters()), create_graph=True
    )
    return sum(slope.square().sum() for slope in slopes)


def gathered(layer, output):
    """Torch's own layers take no sparse gradient."""
    sparse = type(layer).__module__.startswith("rnnfast")
    return output.gather(0, torch.zeros_like(output, dtype=torch.long), sparse_grad=sparse).sum()


LOSSES = {
    "a zero tensor": lambda layer, output: (
        torch.stack([output, output]).sgn().sum() + 0 * sum(map(torch.sum, layer.parameters()))
    ),
    "second order": second_order,
    "sparse": gathered,
    "lazily negated": lambda _, output: torch.complex(output, output).conj().imag.sin().sum(),
    "broadcast": lambda _, output: output.sum(-1).sin().sum(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_odd_gradients(kind, loss):
    ours, theirs, x = example(kind)
    for which in range(len(tree_leaves(ours(x)))):
        found = []
        for layer in ours, ours, theirs:
            output = tree_leaves(layer(x))[which]
            found.append(
                torch.autograd.grad(LOSSES[loss](layer, output), list(layer.parameters()), materialize_grads=True)
            )
        torch.testing.assert_close(found[:2], [found[2]] * 2)


@pytest.mark.parametrize("odd", [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype)])
def test_odd_inputs_after_plain_ones(kind, odd):
    ours, theirs, x = example(kind)
    ours(x)
    torch.testing.assert_close(ours(odd(x)), theirs(torch.empty_like(x).copy_(odd(x))))


@pytest.mark.parametrize(
    "change",
    [
        torch.nn.Module.half,
        torch.nn.Module.float,
        lambda layer: [setattr(weight, "data", weight.data[:1]) for weight in layer.parameters()],
        lambda layer: next(layer.parameters()).untyped_storage().resize_(0),
    ],
    ids=["half", "float", "cut", "freed"],
)
def test_a_weight_replaced_before_the_backward_pass_is_refused(kind, change):
    layer, _, x = example(kind)
    tree_leaves(layer(x))[0].sum().backward()
    output = tree_leaves(layer(x))[0]
    change(layer)
    with pytest.raises(RuntimeError, match="weight_ih of layer 0"):
        output.sum().backward()


def test_a_freed_input_is_refused(kind):
    layer, _, x = example(kind)
    rest = torch.cat([x, x])[len(x) :]
    layer(rest)
    rest.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="the input has been freed"):
        layer(rest)


def test_a_hook_may_lay_saved_tensors_out_anew(kind):
    ours, theirs, x = example(kind)

    def transposed(tensor):
        order = list(reversed(range(tensor.dim())))
        return tensor.detach().permute(order).contiguous().permute(order)

    with torch.autograd.graph.saved_tensors_hooks(transposed, lambda tensor: tensor):
        outputs = [tree_leaves(layer(x))[0].sum() for layer in (ours, theirs)]
    torch.testing.assert_close(
        *(torch.autograd.grad(o, list(m.parameters())) for o, m in zip(outputs, (ours, theirs), strict=True))
    )


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("route", ["kernels", "reference"])
def test_results_can_be_detached_in_place(kind, batched, route):
    layer, _, x = example(kind, **{} if "Cell" in kind else {"batch_first": True, "num_layers": 2})
    with rnnfast.engine.reference_only() if route == "reference" else torch.enable_grad():
        assert not any(result.detach_().requires_grad for result in tree_leaves(layer(x if batched else x[0])))
