"""The forecaster's whole training step, against the same network on torch's LSTM."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks.harness.measure import Contender, Contest
from benchmarks.harness.results import OURS, Label
from benchmarks.suites.workload import explain, torch_library
from rnnfast.forecast import Forecaster
from rnnfast.forecast.model.graphs import replayed
from rnnfast.forecast.timing import matched_trainers

TITLE = "Forecaster step"


class Configuration(NamedTuple):
    settings: dict[str, Any]
    rows: int
    series: int
    season: int | None = None  # the defaults follow it

    def data(self) -> np.ndarray:
        """(rows, series) of random walks, with a cycle on top if there is a season."""
        walks = np.random.default_rng(0).normal(size=(self.rows, self.series)).cumsum(axis=0)
        return walks + (10 * np.sin(2 * np.pi * np.arange(self.rows) / self.season)[:, None] if self.season else 0)


_REFERENCE = {
    "horizon": 7,
    "history": 15,
    "hidden_size": 250,
    "dropout": 0.25,
    "batch_size": 200,
    "joint": True,
    "segment": 1,
    "scaling": "global",
}
CONFIGURATIONS = {
    "reference": Configuration(_REFERENCE | {"teacher_forcing": True}, rows=1258, series=5),
    "free running": Configuration(_REFERENCE | {"teacher_forcing": False}, rows=1258, series=5),
    "ETTh1 defaults": Configuration({"horizon": 96}, rows=11520, series=7, season=24),
}


class StepCase(NamedTuple):
    device: str
    name: str

    @property
    def label(self) -> Label:
        return Label("float32", "LSTM", "training", self.name)

    def contest(self) -> Contest:
        """`matched_trainers` compares a first step's loss and gradients itself, so no answers are left to check."""
        configuration = CONFIGURATIONS[self.name]
        model = Forecaster(**configuration.settings, cell="lstm", device=self.device, seed=0, verbose=False)
        ours, theirs, _ = matched_trainers(model, configuration.data())
        library = torch_library(lambda: nn.LSTM(1, 1, device=self.device)(torch.zeros(1, 1, 1, device=self.device)))
        contenders = {
            OURS: Contender(explain("training", ours.step), ours.step),
            "torch": Contender(library, theirs.step),
        }
        if self.device == "cuda":
            graphed = replayed(model.trainer(configuration.data(), fused=False).step, torch.device("cuda"))
            contenders["torch in a CUDA graph"] = Contender(library, graphed)
        return Contest(contenders, expected=dict)


def cases(device: str) -> list[StepCase]:
    return [StepCase(device, name) for name in CONFIGURATIONS]
