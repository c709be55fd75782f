"""Seeded draws of a layer and a call, for the property tests of both back ends."""

import os
import random
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import rnnfast

CLASSES = {"lstm": rnnfast.LSTM, "gru": rnnfast.GRU, "rnn": rnnfast.RNN}
KINDS = ["LSTM", "GRU", "RNN"]
DRAWS = int(os.environ.get("RNNFAST_TEST_CASES", 150))  # `make stress` sets this


class Case(NamedTuple):
    layer: torch.nn.Module
    x: torch.Tensor
    hx: object
    options: dict


def pair(kind, *args, **kwargs):
    """Our module and torch's, each built from the same seed."""
    modules = []
    for package in (rnnfast, torch.nn):
        torch.manual_seed(0)
        modules.append(getattr(package, kind)(*args, **kwargs))
    return modules


def random_state(layer, batch):
    like = layer.weight_ih_l0
    count = layer.num_layers * (2 if layer.bidirectional else 1)
    h, c = (torch.randn(count, batch, n).to(like) for n in (layer.proj_size or layer.hidden_size, layer.hidden_size))
    return (h, c) if isinstance(layer, torch.nn.LSTM) else h


def relaid(tensor, rng):
    """The same values with their axes in another order in memory, or with gaps between the rows."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    gapped = torch.nn.functional.pad(tensor.permute(order), (0, rng.choice((0, 1, 7))), value=torch.nan)
    return gapped.contiguous()[..., : tensor.shape[order[-1]]].permute(*map(order.index, range(tensor.dim())))


def draw_case(
    seed, *, packed=False, dtype=torch.float64, hidden=(3, 8, 17, 40, 75), batch=(1, 2, 7, 19), steps=(1, 2, 5, 9)
):
    """Each option is on about one time in three. Activations keep their defaults: each choice is a compilation."""
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def sometimes():
        return rng.random() < 0.33

    kind, hidden, batch, steps = (rng.choice(choices) for choices in (list(CLASSES), hidden, batch, steps))
    settings = {
        "num_layers": rng.choice((1, 1, 2)),
        "bias": not sometimes(),
        "batch_first": sometimes(),
        "bidirectional": sometimes(),
        "layer_norm": sometimes(),
    }
    for name in ("input_dropout", "recurrent_dropout", "weight_dropout", "zoneout"):
        settings[name] = 0.25 * sometimes()
    if kind == "gru":
        settings["reset_after"] = not sometimes()
    if kind == "lstm" and sometimes() and hidden > 2:
        settings["proj_size"] = rng.randrange(2, hidden)
    inputs = rng.choice((2, 5, 16, 35))
    layer = CLASSES[kind](inputs, hidden, dtype=dtype, **settings).train(not sometimes())
    for name, parameter in layer.named_parameters():
        if name.startswith(("gain", "bias_c")):
            parameter.data += torch.randn_like(parameter) / 4

    shape = (batch, steps) if layer.batch_first else (steps, batch)
    x, options = torch.randn(*shape, inputs, dtype=dtype), {}
    if sometimes():
        options["lengths"] = torch.randint(steps + 1, (batch,))
    if sometimes():
        options["mask"] = torch.rand(shape) < 0.7
        x[~options["mask"]] = torch.nan
    if sometimes():
        options["reset"] = torch.rand(shape) < 0.3
    if packed and not options:
        x = pack_padded_sequence(x, torch.randint(1, steps + 1, (batch,)), layer.batch_first, enforce_sorted=False)
    if kind == "lstm" and sometimes():
        options["return_cells"] = True
    return Case(layer, x, None if sometimes() else random_state(layer, batch), options)
