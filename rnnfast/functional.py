"""The layers' operations on explicit weights.

`weights` has one entry per layer and direction, in the order of `layer.all_weights`. An entry is either torch's list
`[weight_ih, weight_hh, bias_ih, bias_hh, weight_hr]`, without what the layer lacks, or a `Weights`, which can also
hold the parameters of layer norm. The other arguments and the results are those of the layers.

    >>> layer = rnnfast.LSTM(8, 32)
    >>> output, (h, c) = rnnfast.functional.lstm(torch.randn(100, 4, 8), None, layer.all_weights)
"""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import handle_torch_function, has_torch_function_variadic

from rnnfast import engine
from rnnfast.engine import inputs, plan
from rnnfast.reference import Weights

__all__ = ["Weights", "block_linear", "drop_weights", "gru", "lstm", "rnn"]

AllWeights = Sequence[Sequence[Tensor | None]]


class Settings(TypedDict, total=False):
    """The keyword arguments that every cell takes. `training` is False unless given."""

    bidirectional: bool
    batch_first: bool
    dropout: float
    training: bool
    input_dropout: float
    recurrent_dropout: float
    weight_dropout: float
    zoneout: float
    lengths: plan.Lengths
    mask: Tensor | None
    reset: Tensor | None


_KEYWORDS = tuple(Settings.__annotations__)


def lstm(
    input: Tensor | PackedSequence,
    hx: tuple[Tensor, Tensor] | None,
    weights: AllWeights,
    *,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    return_cells: bool = False,
    **settings: Unpack[Settings],
) -> Any:
    """Returns `output, (h, c)`, and then `cells` under `return_cells`."""
    activations = {"activation": activation, "gate_activation": gate_activation}
    return _run("lstm", input, hx, weights, return_cells, activations, settings)


def gru(
    input: Tensor | PackedSequence,
    hx: Tensor | None,
    weights: AllWeights,
    *,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    reset_after: bool = True,
    **settings: Unpack[Settings],
) -> Any:
    """Returns `output, h`."""
    cell = {"activation": activation, "gate_activation": gate_activation, "reset_after": reset_after}
    return _run("gru", input, hx, weights, False, cell, settings)


def rnn(
    input: Tensor | PackedSequence,
    hx: Tensor | None,
    weights: AllWeights,
    *,
    nonlinearity: str = "tanh",
    **settings: Unpack[Settings],
) -> Any:
    """Returns `output, h`."""
    return _run("rnn", input, hx, weights, False, {"nonlinearity": nonlinearity}, settings)


def drop_weights(weights: AllWeights, p: float) -> AllWeights:
    """One draw of weight dropout, in the form given, for use over several calls such as a decoder's steps."""
    rate, named = inputs.probability("p", p), [_named(entry) for entry in weights]
    dropped: list[Any] = [
        [*plan.drop((0, 1), rate, entry[:2]), *old[2:]] for entry, old in zip(named, weights, strict=True)
    ]
    return [Weights(*new) if isinstance(old, Weights) else new for old, new in zip(weights, dropped, strict=True)]


def block_linear(input: Tensor, weight: Tensor) -> Tensor:
    """A block-diagonal product: (..., heads * n) and (heads, m, n) give (..., heads * m).

    Under `scan`, square blocks cost only their own multiplications.
    """
    if has_torch_function_variadic(input, weight):
        return handle_torch_function(block_linear, (input, weight), input, weight)
    if weight.dim() != 3 or input.shape[-1:] != (len(weight) * weight.shape[2],):
        raise ValueError(
            f"weight should be (heads, m, n) with heads * n = {input.shape[-1]}, but is {tuple(weight.shape)}"
        )
    heads = input.reshape(-1, len(weight), weight.shape[2]).transpose(0, 1)
    return torch.bmm(heads, weight.mT).transpose(0, 1).reshape(*input.shape[:-1], len(weight) * weight.shape[1])


def _run(kind: str, input: Any, hx: Any, weights: AllWeights, return_cells: bool, cell: Any, settings: Any) -> Any:
    if unknown := [name for name in settings if name not in _KEYWORDS]:
        raise TypeError(f"{kind}() got an unexpected keyword argument {unknown[0]!r}")
    entries = [_named(entry)._asdict() for entry in weights]
    held = [name for name in Weights._fields if entries and entries[0][name] is not None]
    names = inputs.parameters(kind, "bias_ih" in held, "weight_hr" in held, "gain_ih" in held)
    for entry in entries:
        for name, tensor in entry.items():
            if (tensor is None) == (name in names):
                raise RuntimeError(
                    f"{name} should be {'given' if tensor is None else 'absent'} in each entry of weights"
                )
    lengths, mask, reset = [settings.pop(name, None) for name in ("lengths", "mask", "reset")]
    flat = [entry[name] for entry in entries for name in names]
    return engine.call(
        inputs.settings(kind, names, **cell, **settings), flat, input, hx, lengths, mask, reset, return_cells
    )


def _named(entry: Any) -> Weights:
    if isinstance(entry, Weights):
        return entry
    if isinstance(entry, Tensor) or not 2 <= len(entry) <= 5:
        raise ValueError("weights should be like layer.all_weights: a list of 2 to 5 tensors per layer and direction")
    return Weights(*entry[:-1], weight_hr=entry[-1]) if len(entry) % 2 else Weights(*entry)  # type: ignore[misc]
