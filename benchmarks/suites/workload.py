"""What the suites share: the meaning of training and inference for a layer, and the labels for what ran."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

import rnnfast
from benchmarks.harness.measure import Answer, Ran
from benchmarks.suites.grids import Shape

CELLS = ("LSTM", "GRU", "RNN")
MODES = ("training", "inference")
_OUR_KERNELS = re.compile("CPU kernel|CUDA .*tier")
_LIBRARIES = {"CudnnRnnBackward0": "cuDNN", "MkldnnRnnLayerBackward0": "oneDNN"}

# Returns what a layer does: the output, the final state and, under `return_cells`, every c.
Forward = Callable[[], tuple[Any, ...]]


class Workload(NamedTuple):
    """Inference is forward under `no_grad`. Training is forward, then backward from `upstream` to the weights."""

    mode: str
    upstream: Tensor  # shaped like the output

    def run(self, module: nn.Module, forward: Forward) -> Callable[[], tuple[tuple[Any, ...], tuple[Tensor, ...]]]:
        """The function to time. It gives the results of `forward` and the gradients of `module`'s parameters."""
        weights = tuple(module.parameters())
        upstream = self.upstream.to(weights[0].dtype)

        def infer() -> tuple[tuple[Any, ...], tuple[Tensor, ...]]:
            with torch.no_grad():
                return forward(), ()

        def train() -> tuple[tuple[Any, ...], tuple[Tensor, ...]]:
            results = forward()
            outputs = [_data(results[0]), *results[2:]]
            return results, torch.autograd.grad(outputs, weights, [upstream] * len(outputs))

        return train if self.mode == "training" else infer

    def answer(self, module: nn.Module, forward: Forward) -> Callable[[], Answer]:
        """The same work, giving every tensor by name."""

        def named() -> Answer:
            (output, state, *cells), gradients = self.run(module, forward)()
            names = (f"gradient of {name}" for name, _ in module.named_parameters())
            return {
                "output": _data(output),
                **dict(zip("hc", state if isinstance(state, tuple) else (state,), strict=False)),
                **dict(zip(["cells"], cells, strict=False)),
                **dict(zip(names, gradients, strict=False)),
            }

        return named


def explain(mode: str, call: Callable[..., object], *arguments: Any, **keywords: Any) -> Ran:
    """What serves our layers within a call. It counts as handed over if any of them is."""
    with torch.set_grad_enabled(mode == "training"):
        lines = rnnfast.explain(call, *arguments, **keywords).splitlines()
    distinct = dict.fromkeys(lines)
    return Ran("; ".join(distinct), handed_over=not all(map(_OUR_KERNELS.match, distinct)))


def torch_library(output: Tensor | PackedSequence) -> Ran:
    """The library behind one of torch's layers, read from the autograd graph of its output."""
    node = _data(output).grad_fn
    while node is not None and node.name() not in _LIBRARIES:
        node = node.next_functions[0][0] if node.next_functions else None
    return Ran("torch's own loop" if node is None else _LIBRARIES[node.name()])


def random_lengths(shape: Shape) -> Tensor:
    """(B,) in no order, spread evenly over the upper half of 1 to T, with the longest at T."""
    return torch.linspace(shape.steps, (shape.steps + 1) // 2, shape.batch).long()[torch.randperm(shape.batch)]


def _data(value: Tensor | PackedSequence) -> Tensor:
    return value.data if isinstance(value, PackedSequence) else value
