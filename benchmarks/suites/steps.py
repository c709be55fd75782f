"""One step of a small stack from a given state, in each layout, on a CPU: here the time is mostly Python's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.measure import Contest
from benchmarks.harness.results import Label
from benchmarks.suites.grids import Shape
from benchmarks.suites.layers import LayerCase
from benchmarks.suites.workload import CELLS
from rnnfast.compare import MODES

TITLE = "One step of a stack"
SHAPES = (Shape(1, 1, 64, 128, layers=2), Shape(1, 8, 24, 48, layers=3))
LAYOUTS = {
    "time-major": SHAPES,
    "batch_first": SHAPES,
    "unbatched": tuple(shape._replace(batch=1) for shape in SHAPES),
    "bidirectional": tuple(shape._replace(bidirectional=True) for shape in SHAPES),
}


class StackCase(NamedTuple):
    layout: str
    layer: LayerCase
    device: str = "cpu"

    @property
    def label(self) -> Label:
        """A layout's cells share a group, so that the summary has a line for each layout."""
        return self.layer.label._replace(cell=self.layout, case=f"{self.layer.cell} {self.layer.shape}")

    def contest(self) -> Contest:
        batch_first = self.layout == "batch_first"
        return self.layer.between(lambda library: self.layer.build(library, batch_first=batch_first), self._arguments)

    def _arguments(self, x: Tensor) -> tuple[Tensor, Any]:
        shape = self.layer.shape
        h, c = (torch.randn(shape.layers * (1 + shape.bidirectional), shape.batch, shape.hidden) for _ in "hc")
        if self.layout == "batch_first":
            x = x.view(shape.batch, 1, shape.inputs)
        elif self.layout == "unbatched":
            x, h, c = x[:, 0], h[:, 0], c[:, 0]
        return x, (h, c) if self.layer.cell == "LSTM" else h


def cases(device: str) -> list[StackCase]:
    return [
        StackCase(layout, LayerCase(device, "float32", mode, shape, cell))
        for layout, shapes in LAYOUTS.items()
        for mode in MODES
        for cell in CELLS
        for shape in shapes
        if device == "cpu"
    ]
