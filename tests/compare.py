"""Judges a layer's outputs and gradients against the float64 reference."""

import copy

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from rnnfast import engine
from rnnfast.compare import TOLERANCES, difference


def assert_close(name, actual, expected, tolerance):
    assert actual.shape == expected.shape, f"{name}: shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    error = difference({name: actual}, {name: expected}).error
    assert error <= tolerance, f"{name} is off by {error:.3g} of its scale"


def results(layer, x, hx=None, *, seed=0, **options):
    """Every output, and every gradient under fixed random output gradients, by name."""
    packed = isinstance(x, PackedSequence)
    data = (x.data if packed else x).detach().requires_grad_()
    hx = pytree.tree_map_only(torch.Tensor, lambda state: state.detach().requires_grad_(), hx)
    torch.manual_seed(seed)
    outputs = _by_name(*layer(x._replace(data=data) if packed else data, hx, **options))
    inputs = {"x": data, **{name: p for name, p in layer.named_parameters() if p.requires_grad}}
    if hx is not None:
        inputs |= zip(("h_0", "c_0"), pytree.tree_leaves(hx), strict=False)

    generator = torch.Generator().manual_seed(seed)
    # Multiples of 1/8 are the same in every dtype.
    upstream = [torch.randint(-8, 9, out.shape, generator=generator).to(out) / 8 for out in outputs.values()]
    gradients = torch.autograd.grad(list(outputs.values()), list(inputs.values()), upstream)
    return outputs | {f"gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


def inferred(layer, x, hx=None, *, seed=0, **options):
    """Every output of a call under `no_grad`, by name."""
    torch.manual_seed(seed)
    with torch.no_grad():
        return _by_name(*layer(x, hx, **options))


def on_reference(layer, x, hx=None, **options):
    with engine.reference_only():
        return results(layer, x, hx, **options)


def _by_name(output, state, *cells):
    sequences = [each.data if isinstance(each, PackedSequence) else each for each in (output, *cells)]
    outputs = dict(zip(("output", "cells"), sequences, strict=False))
    return outputs | dict(zip(("h_n", "c_n"), pytree.tree_leaves(state), strict=False))


def assert_same_results(layer, peer, x, hx=None, **options):
    actual, expected = results(layer, x, hx, **options), results(peer, x, hx, **options)
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert_close(name, tensor, expected[name], TOLERANCES[expected[name].dtype])


def check_layer(layer, x, hx=None, *, tolerance=None, **options):
    """Compares `layer` with itself in float64 on the reference.

    `tolerance` is a key of TOLERANCES, and defaults to the layer's dtype. The inference path is checked too.
    """
    dtype = next(layer.parameters()).dtype
    limit = TOLERANCES[dtype if tolerance is None else tolerance]
    double = pytree.tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, (x, hx))
    expected = on_reference(copy.deepcopy(layer).double(), *double, **options)
    actual = results(layer, x, hx, **options)
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert tensor.dtype == dtype, name
        assert_close(name, tensor, expected[name], limit)
    for name, tensor in inferred(layer, x, hx, **options).items():
        assert_close(f"{name} in inference", tensor, expected[name], limit)
