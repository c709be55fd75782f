"""Each cell, in training and inference, against its torch.nn namesake and, on a CPU, ONNX Runtime."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map_only

import rnnfast
from benchmarks.harness.measure import NO_TF32, Contender, Contest, Ran, torch_dtype
from benchmarks.harness.results import HELD_TO, OURS, Label
from benchmarks.suites import grids, onnx_runtime
from benchmarks.suites.grids import Shape
from benchmarks.suites.workload import CELLS, explain, random_lengths, torch_library
from rnnfast.compare import MODES, Workload, twins

TITLE = "Layers"
GRIDS = {"cpu": grids.CPU, "cuda": grids.GPU}
DTYPES = {"cpu": ("float32",), "cuda": ("float32", "float16", "bfloat16", NO_TF32)}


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
        shape, kind = self.shape, getattr(library, self.cell)
        return kind(shape.inputs, shape.hidden, shape.layers, bidirectional=shape.bidirectional, **settings)

    def contest(self) -> Contest:
        plain = self.device == "cpu" and self.dtype == "float32" and self.shape == Shape(*self.shape[:4])
        # ONNX Runtime has no setting that holds it to an older instruction set.
        contest = self.between(self.build, exported=plain and self.mode == "inference" and not HELD_TO)
        return contest._replace(operations=self._operations()) if plain else contest

    def between(
        self,
        build: Callable[[Any], nn.Module],
        arrange: Callable[[Any], tuple[Any, ...]] = lambda x: (x,),
        *,
        exported: bool = False,
    ) -> Contest:
        """The contest of `build(rnnfast)` and `build(torch.nn)`. `arrange` turns time-major input into arguments."""
        shape, mode = self.shape, self.mode
        ours = build(rnnfast).to(self.device, torch_dtype(self.dtype)).train(mode == "training")
        theirs, exact = twins(ours, build(nn))

        padded = torch.randn(shape.steps, shape.batch, shape.inputs, device=self.device, dtype=torch_dtype(self.dtype))
        x = pack_padded_sequence(padded, random_lengths(shape), enforce_sorted=False) if shape.packed else padded
        arguments = arrange(x)
        doubled = tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, arguments)
        with torch.set_grad_enabled(mode == "training"):  # otherwise it would compile kernels that the row never uses
            work = Workload(mode, torch.randn_like(ours(*arguments)[0].data))

        def contender(layer: nn.Module, ran: Ran) -> Contender:
            forward = partial(layer, *arguments)
            return Contender(ran, work.run(layer, forward), work.answer(layer, forward))

        contenders = {OURS: contender(ours, explain(mode, ours, *arguments))}
        if shape.packed and self.device == "cpu":
            whole = Workload(mode, torch.randn_like(ours(padded)[0])).run(ours, partial(ours, padded))
            contenders["our padded call"] = Contender(explain(mode, ours, padded), whole)
        libraries = {"torch": lambda: contender(theirs, torch_library(partial(theirs, *arguments)))}
        if exported:
            libraries[onnx_runtime.NAME] = lambda: onnx_runtime.contender(theirs, padded)
        return Contest(contenders, work.answer(exact, partial(exact, *doubled)), libraries)

    def _operations(self) -> int:
        """Those of the matrix products. Training adds the weights' gradients and the state's, but not the input's."""
        steps, batch, inputs, hidden = self.shape[:4]
        depth = inputs + hidden if self.mode == "inference" else 2 * inputs + 3 * hidden
        return 2 * steps * batch * {"LSTM": 4, "GRU": 3, "RNN": 1}[self.cell] * hidden * depth


def cases(device: str, grid: Sequence[Shape] | None = None) -> list[LayerCase]:
    """Most informative first, for a run that is cut short: float32 training covers every shape and both kernels."""
    rows = itertools.product(DTYPES[device], MODES, grid or GRIDS[device], CELLS)
    return [LayerCase(device, *row) for row in rows]
