"""Times our GPU kernels against torch's operator, once per device and class of sizes, and keeps the verdict."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from rnnfast import compare
from rnnfast.engine.autograd import Run
from rnnfast_kernels import cache
from rnnfast_kernels.problem import Problem

SECONDS = 0.1
MARGIN = 1.03  # a smaller lead may be noise

_verdicts: dict[object, int] = {}


def winner(
    contenders: Sequence[Run], problem: Problem, example: Callable[[], list[Tensor]], key: tuple[object, ...]
) -> int:
    """The place of the fastest contender. The first is taken unless another is clearly faster.

    `key` names the device and whatever else the verdict depends on.
    """

    def decide() -> int:
        tensors = example()
        leaves = [tensor.requires_grad_() for tensor in tensors if problem.training and tensor.is_floating_point()]

        def call(run: Run) -> None:
            output = run(tensors)[0]
            if leaves:
                torch.autograd.grad(output, leaves, output.detach())

        def starts(run: Run) -> bool:
            try:
                call(run)
            except RuntimeError:  # such as a lack of memory, which is no reason to fail a call that ours can run
                return False
            return True

        def measure() -> bytes:
            times = [timing.seconds for timing in compare.race(calls, SECONDS, tensors[0].device).values()]
            return bytes([times.index(min(times)) if MARGIN * min(times) < times[0] else 0])

        calls = {str(place): partial(call, run) for place, run in enumerate(contenders)}
        # The caller may be autograd's one thread for this device, which cannot take our backward passes while it waits.
        with torch.autograd.set_multithreading_enabled(False):
            # Also under a stored verdict: a graph's capture may need the loser, and could not start it.
            if not all(map(starts, contenders)):
                return 0
            return cache.fetch("cuda", (key, torch.__version__, torch.backends.cudnn.version()), measure)[0]

    key = "race", _size_class(problem), *key
    if key not in _verdicts:
        # A new thread has none of the caller's modes: inference mode, autocast, a checkpoint's hooks, its stream.
        with ThreadPoolExecutor(1) as pool:
            _verdicts[key] = pool.submit(decide).result()
    return _verdicts[key]


def _size_class(problem: Problem) -> tuple[object, ...]:
    """T and B count to within a factor of two. cuDNN's fastest kernel needs B to be a multiple of 8."""
    rounded = {name: getattr(problem, name).bit_length() for name in ("steps", "batch")}
    return problem._replace(initial=False, **rounded), problem.batch % 8 == 0
