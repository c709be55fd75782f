"""The layers under torch's ways of replacing weights, saving activations and differentiating."""

import copy
import os
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import rnnfast
from rnnfast import engine
from tests.cases import KINDS, pair
from tests.compare import assert_same_results

pytestmark = pytest.mark.parametrize("kind", KINDS)


def gradients(layer, output, **kwargs):
    return torch.autograd.grad(output.sin().sum(), list(layer.parameters()), **kwargs)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "rewrite",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
def test_rewritten_weights_train(kind, rewrite):
    layers, x = pair(kind, 4, 6, dtype=torch.float64), torch.randn(5, 2, 4, dtype=torch.float64)
    for layer in layers:
        torch.manual_seed(1)
        rewrite(layer, "weight_hh_l0")
        optimiser = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            layer(x)[0].square().sum().backward()
            optimiser.step()
    assert rnnfast.explain(layers[0], x).startswith("CPU kernel")
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))


def test_edits_that_leave_the_version_alone_are_seen(kind):
    ours, theirs = pair(kind, 4, 40)
    x = torch.randn(5, 8, 4)
    for _ in range(2):
        assert_same_results(ours, theirs, x)
        for parameter in (*ours.parameters(), *theirs.parameters()):
            parameter.data.mul_(-1.1)


def test_functional_call(kind):
    ours, theirs = pair(kind, 4, 6)
    x, weights = torch.randn(5, 2, 4), {name: torch.randn_like(p) for name, p in ours.named_parameters()}
    torch.testing.assert_close(*(torch.func.functional_call(layer, weights, (x,)) for layer in (ours, theirs)))
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_reproduces_every_mask(kind, reentrant):
    options = dict.fromkeys(("dropout", "input_dropout", "recurrent_dropout", "weight_dropout", "zoneout"), 0.3)
    layer = getattr(rnnfast, kind)(4, 6, num_layers=2, **options)
    x, found = torch.randn(5, 2, 4, requires_grad=True), []
    for run in (lambda f: f(x), lambda f: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        layer.zero_grad()
        run(lambda x: layer(x)[0]).sin().sum().backward()
        found.append([parameter.grad for parameter in layer.parameters()])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("suffix", ["", "Cell"])
def test_checkpointing_a_shape_that_was_never_seen(kind, suffix, dtype):
    layer, x = getattr(rnnfast, kind + suffix)(4, 6, dtype=dtype), torch.randn(3, 4, dtype=dtype)
    engine.forget()
    found = gradients(layer, checkpoint(layer, x, use_reentrant=False)[0])
    torch.testing.assert_close(found, gradients(layer, layer(x)[0]), rtol=0, atol=0)


@pytest.mark.skipif(os.cpu_count() < 2, reason="one core runs every layer on one thread")
@pytest.mark.parametrize("check", ["default", "none"])
def test_a_checkpoint_on_other_threads_is_refused(kind, check, threads):
    layer = getattr(rnnfast, kind)(16, 60)
    threads(2)
    output = checkpoint(layer, torch.randn(50, 32, 16), use_reentrant=False, determinism_check=check)[0]
    threads(1)
    with pytest.raises(RuntimeError, match=r"different metadata|number of threads"):
        gradients(layer, output)


def test_saved_tensors_can_be_moved_and_the_input_freed(kind):
    layer, x = pair(kind, 4, 6, num_layers=2)[0], torch.randn(5, 2, 4)
    expected, alive = gradients(layer, layer(x)[0]), weakref.ref(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        output = layer(x)[0]
    del x
    assert alive() is None
    torch.testing.assert_close(gradients(layer, output), expected, rtol=0, atol=0)


def test_retain_graph_in_eval_mode(kind):
    ours, theirs = pair(kind, 4, 6)
    x = torch.randn(5, 2, 4)
    output = ours.eval()(x)[0]
    first = gradients(ours, output, retain_graph=True)
    torch.testing.assert_close(gradients(ours, output), first, rtol=0, atol=0)
    torch.testing.assert_close(first, gradients(theirs, theirs(x)[0]))


def test_a_weight_changed_before_backward_is_an_error(kind):
    layer = pair(kind, 4, 6)[0]
    output = layer(torch.randn(5, 2, 4))[0]
    with torch.no_grad():
        layer.weight_hh_l0.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_inference_mode(kind):
    ours, theirs = pair(kind, 4, 6)
    with torch.inference_mode():
        x = torch.randn(5, 2, 4)
        torch.testing.assert_close(ours(x), theirs(x))
    assert_same_results(ours, theirs, x.clone())


def test_a_gradient_penalty_with_tied_weights(kind):
    found, x = [], torch.randn(5, 2, 4, dtype=torch.float64, requires_grad=True)
    for layer in pair(kind, 4, 4, bidirectional=True, dtype=torch.float64):
        layer.weight_hh_l0_reverse = layer.weight_hh_l0
        slopes = torch.autograd.grad(layer(x)[0].sin().sum(), [x, layer.weight_hh_l0], create_graph=True)
        found.append(torch.autograd.grad(sum(slope.square().sum() for slope in slopes), [x, *layer.parameters()]))
    torch.testing.assert_close(*found)


def test_jacobians_agree_however_they_are_taken(kind):
    ours, theirs = pair(kind, 2, 3, dtype=torch.float64)
    x = torch.randn(3, 2, 2, dtype=torch.float64)
    expected = torch.autograd.functional.jacobian(lambda x: theirs(x)[0], x)

    def run(x):
        return ours(x)[0]

    torch.testing.assert_close(torch.func.jacrev(run)(x), expected)
    torch.testing.assert_close(torch.func.jacfwd(run)(x), expected)
    torch.testing.assert_close(torch.func.grad(lambda x: run(x).sum())(x), expected.sum((0, 1, 2)))
    torch.testing.assert_close(torch.autograd.functional.jacobian(run, x, vectorize=True), expected)
    torch.testing.assert_close(torch.func.jvp(run, (x,), (x,))[1], torch.tensordot(expected, x, 3))
    with torch.autograd.forward_ad.dual_level():
        tangent = torch.autograd.forward_ad.unpack_dual(run(torch.autograd.forward_ad.make_dual(x, x))).tangent
    torch.testing.assert_close(tangent, torch.tensordot(expected, x, 3))


def test_per_sample_gradients(kind):
    ours, theirs = pair(kind, 2, 3, num_layers=2)
    xs = torch.randn(4, 5, 2)

    def loss(weights, x):
        return torch.func.functional_call(ours, weights, (x,))[0].sin().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(ours.named_parameters()), xs)
    for index, x in enumerate(xs):
        torch.testing.assert_close([g[index] for g in found.values()], list(gradients(theirs, theirs(x)[0])))


def test_an_ensemble_under_vmap(kind):
    layers, x = [getattr(rnnfast, kind)(2, 3) for _ in range(3)], torch.randn(5, 2, 2)
    weights, base = torch.func.stack_module_state(layers)[0], copy.deepcopy(layers[0])
    outputs = torch.func.vmap(lambda weights: torch.func.functional_call(base, weights, (x,))[0])(weights)
    torch.testing.assert_close(outputs, torch.stack([layer(x)[0] for layer in layers]))


def test_double_backward_through_packed_input(kind):
    layer = pair(kind, 2, 3, bidirectional=True, dtype=torch.float64)[0]
    packed = nn.utils.rnn.pack_sequence([torch.randn(n, 2, dtype=torch.float64) for n in (3, 1)])
    assert torch.autograd.gradgradcheck(
        lambda data: layer(packed._replace(data=data))[0].data, [packed.data.requires_grad_()]
    )
