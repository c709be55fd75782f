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
    contenders: Sequence[Run],
    problem: Problem,
    device: torch.device,
    example: Callable[[], list[Tensor]],
    key: tuple[object, ...],
) -> int:
    """The place of the fastest contender. The first is taken unless another is clearly faster.

    `key` names whatever else the verdict depends on.
    """

    def calls() -> dict[str, Callable[[], None]]:
        tensors = example()
        leaves = [tensor.requires_grad_() for tensor in tensors if problem.training and tensor.is_floating_point()]

        def call(run: Run) -> None:
            # The caller may be autograd's one thread for this device, which can take no backward pass while it waits.
            with torch.autograd.set_multithreading_enabled(False):
                output = run(tensors)[0]
                if leaves:
                    torch.autograd.grad(output, leaves, output.detach())

        return {str(place): partial(call, run) for place, run in enumerate(contenders)}

    def measure() -> bytes:
        times = [timing.seconds for timing in compare.race(calls(), SECONDS, device).values()]
        return bytes([times.index(min(times)) if MARGIN * min(times) < times[0] else 0])

    key = "race", _size_class(problem), torch.cuda.get_device_name(device) if device.type == "cuda" else "", *key
    if (key, device) not in _verdicts:
        # A new thread has none of the caller's modes: inference mode, autocast, a checkpoint's hooks, its stream.
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            try:
                # A graph's capture may need the loser, and cannot create library handles. These two threads leave
                # one each in torch's pool, for the caller's thread and for autograd's.
                for thread in first, second:
                    thread.submit(lambda: [call() for call in calls().values()]).result()
                versions = torch.__version__, torch.backends.cudnn.version()
                _verdicts[key, device] = second.submit(cache.fetch, "cuda", (key, versions), measure).result()[0]
            except RuntimeError:  # such as a lack of memory, which is no reason to fail a call that the first can run
                _verdicts[key, device] = 0
    return _verdicts[key, device]


def _size_class(problem: Problem) -> tuple[object, ...]:
    """T and B count to within a factor of two. cuDNN's fastest kernel needs B to be a multiple of 8."""
    rounded = {name: getattr(problem, name).bit_length() for name in ("steps", "batch")}
    return problem._replace(initial=False, **rounded), problem.batch % 8 == 0
