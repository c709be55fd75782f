"""A layer's answer depends on its present settings, weights and arguments, and on nothing that happened to it before.

Each seed draws a layer or a cell, then changes one thing at a time between calls. The right answer comes from a new
module, built from a record of those changes, so it cannot share a stale plan or an ignored option.
"""

import copy
import pickle
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import rnnfast
from tests.cases import DRAWS, KINDS, relaid
from tests.compare import inferred, results
from tests.judge import Judge, assert_right_twice, convert

CHANGES = 10
LAYER_OPTIONS = {
    "batch_first": (False, True),
    "dropout": (0.0, 0.25),
    "input_dropout": (0.0, 0.25),
    "recurrent_dropout": (0.0, 0.25),
    "weight_dropout": (0.0, 0.5),
    "zoneout": (0.0, 0.25),
}
OPTIONS = {  # one other activation for each cell, since each is a compilation
    "LSTM": LAYER_OPTIONS | {"activation": ("tanh", "softsign")},
    "GRU": LAYER_OPTIONS | {"reset_after": (True, False)},
    "RNN": LAYER_OPTIONS | {"nonlinearity": ("tanh", "sigmoid")},
    "RNNCell": {"nonlinearity": ("tanh", "sigmoid")},
}


class Caller(nn.Module):
    """Gives a module its arguments in some form, and its results a layer's form."""

    def __init__(self, module, arrange=lambda x, hx: (x, hx)):
        super().__init__()
        self.module, self.arrange = module, arrange

    def forward(self, x, hx, **keywords):
        found = self.module(*self.arrange(x, hx), **keywords)
        return (
            found if isinstance(self.module, nn.RNNBase) else (found[0] if isinstance(found, tuple) else found, found)
        )


class History:
    """A module, a record of its settings, and the form of its next call. Each `change_` method alters one thing."""

    def __init__(self, rng):
        self.rng, self.is_cell = rng, rng.random() < 0.3
        self.name = rng.choice(KINDS) + "Cell" * self.is_cell
        self.settings = {
            "input_size": rng.choice((3, 8)),
            "hidden_size": rng.choice((8, 19)),
            "bias": rng.random() < 0.8,
        }
        if not self.is_cell:
            self.settings |= {"num_layers": rng.choice((1, 1, 2)), "bidirectional": rng.random() < 0.25}
        self.module = getattr(rng.choice((rnnfast, nn)), self.name)(**self.settings)
        if not isinstance(self.module, getattr(rnnfast, self.name)):
            rnnfast.accelerate(self.module)
        self.training, self.dtype = True, torch.float32
        self.steps, self.batch, self.layout, self.state, self.keyword = 3, 2, "batched", "tuple", None
        for change in (self.change_sizes, self.change_layout, self.change_state):
            if rng.random() < 0.5:
                change()

    def change_option(self):
        if options := OPTIONS.get(self.name):
            name = self.rng.choice(list(options))
            default, other = options[name]
            self.settings[name] = other if self.settings.get(name, default) == default else default
            setattr(self.module, name, self.settings[name])
            return name
        return None

    def change_mode(self):
        self.training = not self.training
        self.module.train(self.training)

    def change_dtype(self):
        self.dtype = self.rng.choice((torch.float32, torch.float64, torch.bfloat16, torch.float16))
        self.module.to(self.dtype)
        return self.dtype

    def change_weight(self):
        name, weight = self.rng.choice(list(self.module.named_parameters()))
        new = (torch.randn(weight.shape) / 4).to(self.dtype)
        ways = {
            "edited": lambda: weight.detach().copy_(new),
            "edited behind autograd": lambda: weight.data.copy_(new),
            "given other memory": lambda: setattr(weight, "data", new),
            "given other strides": lambda: setattr(weight, "data", relaid(new, self.rng)),
            "replaced": lambda: setattr(self.module, name, nn.Parameter(new)),
            "assigned": lambda: self.module.load_state_dict({name: new}, strict=False, assign=True),
            "frozen or thawed": lambda: weight.requires_grad_(not weight.requires_grad),
        }
        way = self.rng.choice(list(ways))
        ways[way]()
        return f"{name} {way}"

    def change_object(self):
        self.module = self.rng.choice((copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))))(self.module)

    def change_sizes(self):
        self.steps, self.batch = self.rng.choice((1, 1, 3, 8)), self.rng.choice((1, 2, 8))

    def change_layout(self):
        self.layout = self.rng.choice(("batched", "unbatched", "strided") + ("packed",) * (not self.is_cell))
        return self.layout

    def change_state(self):
        self.state = self.rng.choice(("absent", "tuple", "list", "strided", "stacked"))
        return self.state

    def change_keyword(self):
        self.keyword = self.rng.choice((None, "lengths", "mask", "reset", "return_cells"))
        return self.keyword

    def arguments(self):
        """New values for x, hx and the keywords."""
        settings, batch = self.settings, () if self.layout == "unbatched" else (self.batch,)
        axes, layers = batch, ()
        if not self.is_cell:
            axes = (*batch, self.steps) if settings.get("batch_first") else (self.steps, *batch)
            layers = (settings["num_layers"] * (1 + settings["bidirectional"]),)
        x = torch.randn(*axes, settings["input_size"]).to(self.dtype)
        h, c = (torch.randn(*layers, *batch, settings["hidden_size"]).to(self.dtype) for _ in "hc")
        hx = None if self.state == "absent" else (h, c) if "LSTM" in self.name else h

        lengths = torch.randint(1, self.steps + 1, (self.batch,))
        if self.layout == "packed":
            return pack_padded_sequence(x, lengths, settings.get("batch_first", False), enforce_sorted=False), hx, {}
        keywords = {} if self.is_cell else {"mask": torch.rand(axes) < 0.7, "reset": torch.rand(axes) < 0.3}
        keywords |= {"lengths": lengths} if keywords and batch else {}
        keywords |= {"return_cells": True} if self.name == "LSTM" else {}
        return x, hx, {name: value for name, value in keywords.items() if name == self.keyword}

    def arrange(self, seed, x, hx):
        """The same values in the present form."""
        strided = partial(relaid, rng=random.Random(seed))
        x = strided(x) if self.layout == "strided" else x
        if self.state == "strided":
            return x, convert(hx, strided)
        if self.state == "list" and isinstance(hx, tuple):
            return x, list(hx)
        if self.state == "stacked" and isinstance(hx, tuple) and self.layout == "unbatched":  # as far as torch allows
            return x, torch.stack(hx)
        return x, hx

    def anew(self):
        module = getattr(rnnfast, self.name)(**self.settings).to(self.dtype).train(self.training)
        module.load_state_dict(self.module.state_dict())
        return module


@pytest.mark.filterwarnings("ignore:dropout option adds dropout")
@pytest.mark.parametrize("seed", range(DRAWS // 3))
def test_drawn_history(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    history = History(rng)
    changes = [name for name in vars(History) if name.startswith("change_")] + ["change_option", "change_weight"] * 2
    print(type(history.module), history.settings, history.layout, history.state)  # shown on a failure

    for turn in range(1 + CHANGES):
        torch.manual_seed(rng.getrandbits(32))
        if turn:
            change = rng.choice(changes)
            print(change, getattr(history, change)() or "")
        x, hx, keywords = history.arguments()
        judge = Judge(Caller(history.anew()), x, hx, keywords)
        caller = Caller(history.module, partial(history.arrange, turn))
        for call in rng.sample((results, inferred), 2):
            assert_right_twice(judge, partial(call, caller, x, hx, **keywords))
