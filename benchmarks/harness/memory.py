"""The most memory that one call holds, in MiB, beyond its weights and input. The call has been made before."""

import itertools
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch


def on_gpu(run: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def on_cpu(run: Callable[[], object]) -> float:
    """The peak of torch's allocator, plus NumPy's arrays, which are our scratch memory.

    A thread keeps its scratch memory from call to call, so only a new thread shows it.
    """

    def measure() -> int:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            tracemalloc.start()
            run()
            scratch = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert profile.kineto_results is not None
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        return scratch + max(itertools.accumulate((event.nbytes() for event in events), initial=0))

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(measure).result() / 2**20
