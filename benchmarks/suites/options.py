"""Each option that torch lacks, beside our plain layer and beside what it takes in torch."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import rnnfast
from benchmarks.harness.measure import Contender, Contest, Ran
from benchmarks.harness.results import OURS, Label
from benchmarks.suites.grids import Shape
from benchmarks.suites.loop import NEED_NO_LOOP, around_torch, python_loop
from benchmarks.suites.workload import CELLS, explain, random_lengths, torch_library
from rnnfast.compare import MODES, Workload

TITLE = "Options"
SHAPE = Shape(100, 32, 16, 64)

# Constructor options with their values. ReLU is left out: at its kink, rounding decides a gradient.
SETTINGS = {
    "activation": "softsign",
    "gate_activation": "hard_sigmoid",
    "nonlinearity": "sigmoid",
    "input_dropout": 0.2,
    "recurrent_dropout": 0.2,
    "weight_dropout": 0.2,
    "zoneout": 0.2,
    "layer_norm": True,
    "reset_after": False,
}
# Arguments of `forward`, drawn for a shape on a device. Lengths stay on the CPU, where packing needs them.
ARGUMENTS: dict[str, Callable[[Shape, str], Tensor | bool]] = {
    "lengths": lambda shape, device: random_lengths(shape),
    "mask": lambda shape, device: torch.rand(shape.steps, shape.batch, device=device) < 0.8,
    "reset": lambda shape, device: torch.rand(shape.steps, shape.batch, device=device) < 0.05,
    "return_cells": lambda shape, device: True,
}
ONLY_FOR = {
    "activation": ("LSTM", "GRU"),
    "gate_activation": ("LSTM", "GRU"),
    "nonlinearity": ("RNN",),
    "reset_after": ("GRU",),
    "return_cells": ("LSTM",),
}


class OptionCase(NamedTuple):
    device: str
    mode: str
    option: str
    cell: str
    shape: Shape = SHAPE

    @property
    def label(self) -> Label:
        value = f"={SETTINGS[self.option]}" if self.option in SETTINGS else ""
        return Label("float32", self.cell, self.mode, self.option + value)

    def contest(self) -> Contest:
        """The contenders draw different random masks, so their answers are taken with the noise off, as in eval."""
        shape, name, training = self.shape, self.option, self.mode == "training"
        settings = {name: SETTINGS[name]} if name in SETTINGS else {}
        arguments = {name: ARGUMENTS[name](shape, self.device)} if name in ARGUMENTS else {}
        option = settings | arguments

        def build(library: Any, **settings: Any) -> nn.RNNBase:
            torch.manual_seed(0)  # the same weights in each
            layer = getattr(library, self.cell)(shape.inputs, shape.hidden, device=self.device, **settings)
            for key, parameter in layer.named_parameters():
                # At gain 1 a normalised LSTM magnifies rounding: after 100 steps, torch's own float32 is off by 1e-3.
                if key.startswith("gain"):
                    nn.init.uniform_(parameter, 0.1, 0.3)
            return layer.train(training)

        ours, quiet, plain = build(rnnfast, **settings), build(rnnfast, **settings).eval(), build(rnnfast)
        exact = copy.deepcopy(quiet).double()
        x = torch.randn(shape.steps, shape.batch, shape.inputs, device=self.device)
        work = Workload(self.mode, torch.randn(shape.steps, shape.batch, shape.hidden, device=self.device))
        contenders = {
            OURS: Contender(
                explain(self.mode, ours, x, **arguments),
                work.run(ours, partial(ours, x, **arguments)),
                work.answer(quiet, partial(quiet, x, **arguments)),
            ),
            "plain layer": Contender(explain(self.mode, plain, x), work.run(plain, partial(plain, x))),
            "Python loop": Contender(
                Ran("a loop of torch operations"),
                work.run(ours, partial(python_loop, ours, x, option)),
                work.answer(quiet, partial(python_loop, quiet, x, option)),
            ),
        }
        if name in NEED_NO_LOOP:
            theirs = build(nn)
            around = partial(around_torch, theirs, x, option)
            contenders["torch"] = Contender(
                torch_library(partial(around, noisy=False)),
                work.run(theirs, partial(around, noisy=training)),
                work.answer(theirs, partial(around, noisy=False)),
            )
        return Contest(contenders, work.answer(exact, partial(python_loop, exact, x.double(), option)))


def cases(device: str) -> list[OptionCase]:
    return [
        OptionCase(device, mode, option, cell)
        for mode in MODES
        for option in (*SETTINGS, *ARGUMENTS)
        for cell in ONLY_FOR.get(option, CELLS)
    ]
