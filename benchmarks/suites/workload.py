"""What the suites share: the cells, the lengths of ragged batches, and the labels for what ran."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rnnfast
from benchmarks.harness.measure import Ran
from benchmarks.suites.grids import Shape
from rnnfast import compare

CELLS = ("LSTM", "GRU", "RNN")
_LIBRARIES = {"CudnnRnnBackward0": "cuDNN", "MkldnnRnnLayerBackward0": "oneDNN"}


def explain(mode: str, call: Callable[..., object], *arguments: Any, **keywords: Any) -> Ran:
    """What serves our layers within a call. It counts as handed over if any of them is."""
    with torch.set_grad_enabled(mode == "training"):
        text = rnnfast.explain(call, *arguments, **keywords)
    return Ran("; ".join(dict.fromkeys(text.splitlines())), compare.handed_over(text))


def torch_library(forward: compare.Forward) -> Ran:
    """The library behind one of torch's layers, read from the autograd graph of its output."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        output = forward()[0]
    node = (output if isinstance(output, Tensor) else output.data).grad_fn
    while node is not None and node.name() not in _LIBRARIES:
        node = node.next_functions[0][0] if node.next_functions else None
    copies = any("contiguous chunk of memory" in str(warning.message) for warning in caught or ())
    library = "torch's own loop" if node is None else _LIBRARIES[node.name()]
    return Ran(library + ", copying its weights in every call" * copies)


def random_lengths(shape: Shape) -> Tensor:
    """(B,) in no order, spread evenly over the upper half of 1 to T, with the longest at T."""
    return torch.linspace(shape.steps, (shape.steps + 1) // 2, shape.batch).long()[torch.randperm(shape.batch)]
