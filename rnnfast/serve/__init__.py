"""`rnnfast.freeze`: a copy of a model for inference, whose recurrent layers keep their weights packed."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from rnnfast import internals
from rnnfast.serve.layers import FREEZABLE, Frozen, freeze_in_place
from rnnfast.serve.stream import Stream
from rnnfast.swap import accelerate
from rnnfast_kernels.problem import FORMATS

__all__ = ["Frozen", "Stream", "freeze"]


def freeze(model: nn.Module, weights: str = "float32") -> Any:
    """A copy of a layer, a cell or a model, in eval mode and without gradients. It is called like the original.

    `weights` is how its recurrent layers store their matrices: "float32", "float16", "bfloat16" or "int8". On a CPU
    they are packed once, and every kernel that a call can need is compiled now.

        >>> frozen = rnnfast.freeze(torch.nn.GRU(40, 256, num_layers=2), weights="int8")
        >>> output, h = frozen(torch.randn(100, 1, 40))
        >>> y = frozen.stream()(torch.randn(1, 40))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes a torch.nn.Module, but got {type(model).__name__}")
    weights = str(weights).replace("torch.", "")
    if weights not in FORMATS:
        raise ValueError(f"Unknown weights {weights!r}. Select from {', '.join(map(repr, FORMATS))}.")
    # Hooks such as `weight_norm`'s leave results of the last call behind, which torch refuses to copy.
    kept = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    model = copy.deepcopy(model, {id(value): value.detach().clone() for value in kept if not value.is_leaf})
    model.eval().requires_grad_(False).zero_grad()
    for module in model.modules():
        if isinstance(module, nn.RNNBase | nn.RNNCellBase):
            accelerate(module)

    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, FREEZABLE)]
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no LSTM, GRU, RNN, cell of theirs or layer of rnnfast.zoo")
    for name, layer in layers:
        try:
            _settle(layer)
            freeze_in_place(layer, weights)
        except ValueError as error:
            raise ValueError(f"cannot freeze {f'layer {name!r}' if name else 'this layer'}: {error}") from None
    return model


def _settle(layer: nn.Module) -> None:
    """Gives each weight that is computed from others the value that it has now."""
    hooks, _ = internals.forward_hooks(layer)
    for key, hook in list(hooks.items()):
        if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
            hook.remove(layer)
            del hooks[key]
    if parametrize.is_parametrized(layer):  # torch's way to undo this would edit a class that the original shares
        values = {name: getattr(layer, name) for name in layer.parametrizations}  # type: ignore[union-attr]
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        for name, value in values.items():
            setattr(layer, name, nn.Parameter(value))
    layer.requires_grad_(False)
