"""The other ways in which people call torch's layers on a CPU, each small and large."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.harness.measure import Contest
from benchmarks.harness.results import Label
from benchmarks.suites.grids import Shape
from benchmarks.suites.layers import LayerCase
from benchmarks.suites.workload import CELLS
from rnnfast.compare import MODES

TITLE = "Other kinds of call"
SHAPES = (Shape(1, 1, 64, 128), Shape(100, 32, 16, 64), Shape(30, 32, 256, 256))


class Wrapper(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner


class Rollout(Wrapper):
    """Calls a cell step by step."""

    def forward(self, x: Tensor) -> tuple[Tensor, Any]:
        state, outputs = None, []
        for step in x:
            state = self.inner(step, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(outputs), state


class Autocast(Wrapper):
    def forward(self, x: Tensor) -> Any:
        with torch.autocast("cpu", enabled=x.dtype != torch.float64):
            return self.inner(x)


class Variant(NamedTuple):
    shapes: tuple[Shape, ...] = SHAPES
    dtype: str = "float32"
    build: Callable[[LayerCase, Any], nn.Module] = LayerCase.build
    cells: tuple[str, ...] = CELLS
    precision: str | None = None  # where that is not the weights' dtype


VARIANTS = {
    "packed": Variant((Shape(400, 16, 32, 64, packed=True),)),
    "cell classes": Variant(
        (Shape(20, 1, 8, 8), Shape(20, 1, 64, 128), Shape(20, 32, 128, 128), Shape(20, 64, 512, 512)),
        build=lambda case, library: Rollout(getattr(library, f"{case.cell}Cell")(*case.shape[2:4])),
    ),
    "stacked": Variant(tuple(shape._replace(layers=2, bidirectional=True) for shape in SHAPES)),
    "batch_first": Variant(build=lambda case, library: case.build(library, batch_first=True)),
    "proj_size=H/2": Variant(
        build=lambda case, library: case.build(library, proj_size=case.shape.hidden // 2), cells=("LSTM",)
    ),
    "double": Variant(dtype="float64"),
    "half": Variant(dtype="float16"),
    "bfloat16 weights": Variant(dtype="bfloat16"),
    "autocast": Variant(build=lambda case, library: Autocast(case.build(library)), precision="bfloat16"),
}


class VariantCase(NamedTuple):
    device: str
    name: str
    layer: LayerCase

    @property
    def label(self) -> Label:
        """A variant's cells share a group, so that the summary has a line for each variant."""
        layer = self.layer
        return Label(VARIANTS[self.name].precision or layer.dtype, self.name, layer.mode, f"{layer.cell} {layer.shape}")

    def contest(self) -> Contest:
        layer, (steps, batch) = self.layer, self.layer.shape[:2]
        if self.name == "batch_first":
            layer = layer._replace(shape=layer.shape._replace(steps=batch, batch=steps))
        return layer.between(lambda library: VARIANTS[self.name].build(layer, library))


def cases(device: str) -> list[VariantCase]:
    return [
        VariantCase(device, name, LayerCase(device, variant.dtype, mode, shape, cell))
        for name, variant in VARIANTS.items()
        for mode in MODES
        for cell in variant.cells
        for shape in variant.shapes
        if device == "cpu"
    ]
