"""CUDA graphs for a function that is called again and again on the same tensors."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

WARM_UP_CALLS = 3  # kernels are built and checked, and an optimiser makes its state, outside the capture
FEWEST_CALLS = 16  # a capture waits for the device and runs the function once more, so it needs replays to repay it


def replayed(function: Callable[[], Any], device: torch.device, calls: float = math.inf) -> Callable[[], Any]:
    """`function`, which must not wait for the device. On CUDA, each result is only valid until the next call."""
    return Replay(function, device) if device.type == "cuda" and calls >= FEWEST_CALLS else function


class Replay:
    """Runs a function eagerly a few times, then captures it and replays the graph.

    Torch advances its generator on each replay, so random windows and masks are fresh.
    """

    def __init__(self, function: Callable[[], Any], device: torch.device) -> None:
        self.function, self.device, self.calls = function, device, 0
        self.stream = torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.result = None

    def __call__(self) -> Any:
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= WARM_UP_CALLS:
                return self._warm_up()
            if self.calls == WARM_UP_CALLS + 1:
                self._capture()
            if self.graph is None:
                return self.function()
            self.graph.replay()
            return self.result

    def _warm_up(self) -> Any:
        """Torch requires this on a side stream."""
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            result = self.function()
        current.wait_stream(self.stream)
        return result

    def _capture(self) -> None:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[torch.cuda.current_device()]
        state = generator.clone_state()
        try:
            # A capture that fails leaves its stream current and the generator in capture mode: put both back.
            with torch.cuda.stream(self.stream), torch.cuda.graph(graph, stream=self.stream):
                self.result = self.function()
        except RuntimeError as error:
            generator.graphsafe_set_state(state)
            warnings.warn(f"running eagerly, because CUDA graph capture failed: {error}", RuntimeWarning, stacklevel=2)
        else:
            self.graph = graph
