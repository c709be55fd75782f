"""How answers and times are compared: by `rnnfast bench`, `doctor` and `demo`, by the benchmarks and by the tests.

This module imports nothing of rnnfast's, so any layer may use it.
"""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

# The largest error allowed in a tensor, as a share of that tensor's largest value.
TOLERANCES: dict[torch.dtype | str, float] = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    "tf32": 4e-3,  # operands keep 10 bits, as in float16
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.int8: 4e-2,  # frozen weights
}
SLACK = 10  # times a tolerance: too loose to grade rounding, but it still tells one function from another

OURS = "rnnfast"
MODES = ("training", "inference")
TURN_SECONDS = 0.02  # several calls in a row, so that the typical one finds its own data in the caches
TURNS = 5  # at least; three will do where a single round of turns takes all the time there is

Answer = Mapping[str, Tensor]
Forward = Callable[[], tuple[Any, ...]]  # gives a layer's output, its final state and, under `return_cells`, every c


class WrongAnswer(RuntimeError):
    """A result is off, so its time would mean nothing."""


class Difference(NamedTuple):
    """The largest error in an answer, relative to its tensor's largest value, and that tensor's name."""

    error: float
    tensor: str


class Timing(NamedTuple):
    """The median of single calls, their interquartile range over that median, and their 99th percentile."""

    seconds: float
    spread: float
    tail: float


def tolerance(dtype: torch.dtype, device: torch.device | str) -> float:
    """For a recurrent layer, which on a GPU may use TF32 unless torch's setting forbids it."""
    tf32 = dtype == torch.float32 and torch.device(device).type == "cuda" and torch.backends.cudnn.allow_tf32
    return TOLERANCES["tf32" if tf32 else dtype]


def difference(answer: Answer, expected: Answer) -> Difference:
    """A NaN or a wrong shape counts as an infinite error."""

    def error(got: Tensor, want: Tensor) -> float:
        if got.shape != want.shape:
            return math.inf
        if not want.numel():
            return 0.0
        want = want.detach().double()
        relative = (got.detach().to(want) - want).abs().max() / want.abs().max().clamp(min=math.ulp(0))
        return relative.nan_to_num(math.inf, math.inf).item()

    return max(Difference(error(answer[name], want), name) for name, want in expected.items())


def check(answers: Mapping[str, Answer], expected: Answer, limit: float) -> dict[str, float]:
    """Each contender's largest error. Ours may pass `limit` only within twice a peer's, and a peer has `SLACK`."""
    found = {name: difference(answer, expected) for name, answer in answers.items()}
    best_peer = min((each.error for name, each in found.items() if name != OURS), default=0)
    for name, (error, tensor) in found.items():
        allowed = max(limit, 2 * best_peer) if name == OURS else SLACK * limit
        if error > allowed or math.isinf(error):
            raise WrongAnswer(f"{name}: {tensor} is off by {error:.1e} of its scale; the limit is {allowed:.1e}")
    return {name: each.error for name, each in found.items()}


def handed_over(explanation: str) -> bool:
    """Whether, by the text of `rnnfast.explain`, torch ran any of the layers."""
    return "torch, because" in explanation


def twins(ours: nn.Module, theirs: nn.Module) -> tuple[nn.Module, nn.Module]:
    """`theirs` with the weights, mode, dtype and device of `ours`, and a copy of that in float64."""
    theirs.to(next(ours.parameters())).train(ours.training).load_state_dict(ours.state_dict())
    # cuDNN runs bfloat16, but `flatten_parameters` skips it, so torch would copy the weights in every timed call.
    flattened = torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    added = {torch.bfloat16} - flattened
    flattened |= added
    try:
        for layer in theirs.modules():
            if isinstance(layer, nn.RNNBase):
                with contextlib.suppress(RuntimeError):  # before Ampere, where torch does not use cuDNN for it
                    layer.flatten_parameters()
    finally:
        flattened -= added
    return theirs, copy.deepcopy(theirs).double()


class Workload(NamedTuple):
    """Inference is forward under `no_grad`. Training is forward, then backward from `upstream` to the weights."""

    mode: str
    upstream: Tensor  # shaped like the output

    def run(self, module: nn.Module, forward: Forward, *inputs: Tensor) -> Callable[[], tuple[Any, tuple[Tensor, ...]]]:
        """The function to time. It gives the results of `forward`, and the gradients of the weights and `inputs`."""
        leaves = (*module.parameters(), *inputs)
        upstream = self.upstream.to(leaves[0])

        def infer() -> tuple[Any, tuple[Tensor, ...]]:
            with torch.no_grad():
                return forward(), ()

        def train() -> tuple[Any, tuple[Tensor, ...]]:
            results = forward()
            outputs = [_data(results[0]), *results[2:]]
            return results, torch.autograd.grad(outputs, leaves, [upstream] * len(outputs))

        return train if self.mode == "training" else infer

    def answer(self, module: nn.Module, forward: Forward, **inputs: Tensor) -> Callable[[], Answer]:
        """The same work, giving every tensor by name."""

        def named() -> Answer:
            (output, state, *cells), gradients = self.run(module, forward, *inputs.values())()
            names = (f"gradient of {name}" for name in (*dict(module.named_parameters()), *inputs))
            return {
                "output": _data(output),
                **dict(zip("hc", state if isinstance(state, tuple) else (state,), strict=False)),
                **dict(zip(["cells"], cells, strict=False)),
                **dict(zip(names, gradients, strict=False)),
            }

        return named


def repeat(target: Callable[[], None], *, setup: Callable[[], None], rounds: int) -> None:
    for _ in range(rounds):
        setup()
        target()


def race(
    runs: Mapping[str, Callable[[], object]],
    seconds: float,
    device: torch.device | str,
    repeat: Callable[..., object] = repeat,
) -> dict[str, Timing]:
    """Warms the contenders up, then times them in alternating turns for about `seconds` in all.

    `repeat` makes the first contender's calls, and the others take their turns in its set-up. Given pytest-benchmark's
    `pedantic`, that library's statistics describe one call of the first.
    """
    first, *others = watches = [_Stopwatch(run, torch.device(device)) for run in runs.values()]
    lap = sum(watch.warm_up(min(TURN_SECONDS, seconds / TURNS)) for watch in watches)

    def give_way() -> None:
        if len(first.samples) % first.calls_per_turn == 0:
            for other in others:
                for _ in range(other.calls_per_turn):
                    other.call()

    turns = 3 if lap > seconds else max(TURNS, round(seconds / lap))
    repeat(first.call, setup=give_way, rounds=turns * first.calls_per_turn)
    return {name: watch.timing() for name, watch in zip(runs, watches, strict=True)}


class _Stopwatch:
    """Times single calls by the wall clock. Each ends with the device idle, so host overhead cannot hide."""

    def __init__(self, run: Callable[[], object], device: torch.device) -> None:
        self.run, self.gpu = run, device if device.type == "cuda" else None
        self.samples: list[float] = []
        self.calls_per_turn = 1

    def call(self) -> None:
        start = time.perf_counter()
        self.run()
        if self.gpu:
            torch.cuda.synchronize(self.gpu)
        self.samples.append(time.perf_counter() - start)

    def warm_up(self, turn: float) -> float:
        """Fits `calls_per_turn` to a turn of that many seconds, and returns how long one really takes."""
        self.call()  # may compile
        self.samples.clear()
        seconds = 0.0
        while not self.samples or seconds < turn:
            self.call()
            seconds += self.samples[-1]
        self.calls_per_turn = len(self.samples)
        self.samples.clear()
        return seconds

    def timing(self) -> Timing:
        low, median, high, tail = np.percentile(self.samples, [25, 50, 75, 99]).tolist()
        return Timing(median, (high - low) / median, tail)


def _data(value: Tensor | PackedSequence) -> Tensor:
    return value.data if isinstance(value, PackedSequence) else value
