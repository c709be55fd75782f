"""Each cell, in training and inference, against its torch.nn namesake and, on a CPU, ONNX Runtime."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import rnnfast
from benchmarks.harness.measure import Contender, Contest, Ran
from benchmarks.harness.results import HELD_TO, OURS, Label
from benchmarks.suites import grids, onnx_runtime
from benchmarks.suites.grids import Shape
from benchmarks.suites.workload import CELLS, MODES, Workload, explain, random_lengths, torch_library

TITLE = "Layers"
GRIDS = {"cpu": grids.CPU, "cuda": grids.GPU}
DTYPES = {"cpu": ("float32",), "cuda": ("float32", "float16", "bfloat16")}


class LayerCase(NamedTuple):
    device: str
    dtype: str
    mode: str
    shape: Shape
    cell: str

    @property
    def label(self) -> Label:
        return Label(self.dtype, self.cell, self.mode, str(self.shape))

    def build(self, library: Any, **settings: Any) -> nn.Module:
        _, _, inputs, hidden, layers, bidirectional, _ = self.shape
        return getattr(library, self.cell)(inputs, hidden, layers, bidirectional=bidirectional, **settings)

    def contest(self) -> Contest:
        plain = self.device == "cpu" and self.dtype == "float32" and self.shape == Shape(*self.shape[:4])
        # ONNX Runtime has no setting that holds it to an older instruction set.
        contest = self.between(self.build, exported=plain and self.mode == "inference" and not HELD_TO)
        return contest._replace(operations=self._operations()) if plain else contest

    def between(self, build: Callable[[Any], nn.Module], *, exported: bool = False) -> Contest:
        """The contest of `build(rnnfast)` and `build(torch.nn)`, which take time-major input of this shape."""
        shape = self.shape
        like: dict[str, Any] = {"device": self.device, "dtype": getattr(torch, self.dtype)}
        ours, theirs, exact = (
            build(library).to(**like).train(self.mode == "training") for library in (rnnfast, nn, nn)
        )
        theirs.load_state_dict(ours.state_dict())
        exact.double().load_state_dict(ours.state_dict())

        padded = torch.randn(shape.steps, shape.batch, shape.inputs, **like)
        x = pack_padded_sequence(padded, random_lengths(shape), enforce_sorted=False) if shape.packed else padded

        output = theirs(x)[0]
        work = Workload(self.mode, torch.randn(output.data.shape, **like))

        def contender(layer: nn.Module, ran: Ran) -> Contender:
            forward = functools.partial(layer, x)
            return Contender(ran, work.run(layer, forward), work.answer(layer, forward))

        contenders = {
            OURS: contender(ours, explain(self.mode, ours, x)),
            "torch": contender(theirs, torch_library(output)),
        }
        if exported:
            contenders[onnx_runtime.NAME] = onnx_runtime.contender(theirs, padded)
        if shape.packed and self.device == "cpu":
            whole = Workload(self.mode, torch.randn_like(ours(padded)[0])).run(ours, functools.partial(ours, padded))
            contenders["our padded call"] = Contender(explain(self.mode, ours, padded), whole)
        return Contest(contenders, work.answer(exact, lambda: exact(x.double())))

    def _operations(self) -> int:
        """Those of the matrix products. Training adds the weights' gradients and the state's, but not the input's."""
        steps, batch, inputs, hidden = self.shape[:4]
        depth = inputs + hidden if self.mode == "inference" else 2 * inputs + 3 * hidden
        return 2 * steps * batch * {"LSTM": 4, "GRU": 3, "RNN": 1}[self.cell] * hidden * depth


def cases(device: str, grid: Sequence[Shape] | None = None) -> list[LayerCase]:
    """Most informative first, for a run that is cut short: float32 training covers every shape and both kernels."""
    rows = itertools.product(DTYPES[device], MODES, grid or GRIDS[device], CELLS)
    return [LayerCase(device, *row) for row in rows]
