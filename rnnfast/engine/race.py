"""Times our GPU kernels against torch's operator, once per device and class of sizes, and keeps the verdict."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from rnnfast.engine.autograd import Run
from rnnfast_kernels import cache
from rnnfast_kernels.problem import Problem

SECONDS = 0.1
MARGIN = 1.03  # a smaller lead may be noise, and would make the choice differ from machine to machine
MIN_ROUNDS = 2

clock = time.perf_counter
_verdicts: dict[object, int] = {}


def winner(
    contenders: Callable[[], Sequence[Run]],
    problem: Problem,
    example: Callable[[], list[Tensor]],
    key: tuple[object, ...],
) -> int:
    """The place of the fastest contender. The first is taken unless another is clearly faster.

    `key` names the device and whatever else the verdict depends on.
    """

    def measure() -> bytes:
        # A new thread has none of the caller's modes: inference mode, autocast, a checkpoint's hooks, its stream.
        with ThreadPoolExecutor(1) as pool:
            times = pool.submit(_times, contenders(), example, problem.training).result()
        best = min(range(len(times)), key=times.__getitem__)
        return bytes([best if MARGIN * times[best] < times[0] else 0])

    key = "race", _size_class(problem), *key
    if key not in _verdicts:
        _verdicts[key] = cache.fetch("cuda", (key, torch.__version__, torch.backends.cudnn.version()), measure)[0]
    return _verdicts[key]


def _size_class(problem: Problem) -> tuple[object, ...]:
    """T, B and N count to within a factor of two. cuDNN's fastest kernel needs B to be a multiple of 8."""
    rounded = {name: getattr(problem, name).bit_length() for name in ("steps", "batch", "packed")}
    return problem._replace(initial=False, **rounded), problem.batch % 8 == 0


def _times(contenders: Sequence[Run], example: Callable[[], list[Tensor]], training: bool) -> list[float]:
    """The median time of each, with its backward pass in training. They take turns, after one call to warm up."""
    tensors = example()
    leaves = [tensor.requires_grad_() for tensor in tensors if training and tensor.is_floating_point()]

    def timed(run: Run) -> float:
        start, output = clock(), run(tensors)[0]
        if training:
            torch.autograd.grad(output, leaves, output.detach())
        if output.is_cuda:
            torch.cuda.synchronize(output.device)
        return clock() - start

    rounds: list[list[float]] = []
    while len(rounds) <= MIN_ROUNDS or sum(itertools.chain(*rounds[1:])) < SECONDS:
        rounds.append([timed(run) for run in contenders])
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
