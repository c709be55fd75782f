"""Times the host's share of a CUDA call, with the driver's and cuBLAS's work stubbed out. No GPU is needed.

The tensors are CPU tensors, so torch's CPU allocator stands in for its CUDA one. What is left out besides: the
driver's and cuBLAS's own time, and four calls that ask torch for its device, stream, handle and graph capture.
"""

import collections
import contextlib
import ctypes
import ctypes.util
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import rnnfast
from benchmarks.suites.grids import Shape
from emulator.backend import Emulation
from rnnfast import internals
from rnnfast.backends.cuda import runtime
from rnnfast_kernels.cuda.runtime import driver

CALLS = (
    (Shape(100, 32, 16, 64), torch.float32),
    (Shape(100, 32, 16, 64), torch.bfloat16),
    (Shape(100, 8, 256, 256), torch.float32),
    (Shape(20, 8, 512, 512), torch.float32),
    (Shape(1, 200, 5, 250), torch.float32),
    (Shape(100, 8, 256, 256, layers=2, bidirectional=True), torch.float32),
)


STEPWISE: tuple[tuple[str, dict[str, Any]], ...] = (
    ("LSTM", {"dtype": torch.float64}),
    ("LSTM", {"layer_norm": True, "bidirectional": True}),
    ("GRU", {"reset_after": False}),
)
SHORT, LONG = Shape(100, 1, 4, 4), Shape(1100, 1, 4, 4)


@contextlib.contextmanager
def stubbed(find: Callable[[str], int]) -> Iterator[None]:
    """The real back end, over the C functions that `find` gives for those of the driver and cuBLAS."""
    allocate = mock.patch.object(internals, "empty_cpu", internals.empty_cpu)
    with Emulation().installed() as target, allocate, mock.patch.object(runtime, "blas_function", find):
        target.driver.cuGetProcAddress = lambda name, *_: (0, find(name.decode()))
        driver.Device(0).bind()
        context = target.driver.cuCtxGetCurrent()
        target.driver.cuCtxGetCurrent = lambda: context
        yield


@functools.cache
def idle(_: str) -> int:
    """A C function that ignores its arguments and returns 0."""
    return ctypes.cast(ctypes.CDLL(ctypes.util.find_library("m")).fegetround, ctypes.c_void_p).value or 0


def median(call: Callable[[], object]) -> float:
    """Of many calls, in microseconds."""
    samples = []
    for _ in range(1000):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return 1e6 * statistics.median(samples)


def calls(kind: str, shape: Shape, **options: Any) -> list[Callable[[], object]]:
    """Inference, the forward pass of training, and both its passes."""
    options = {"num_layers": shape.layers, "bidirectional": shape.bidirectional} | options
    layer = getattr(rnnfast, kind)(shape.inputs, shape.hidden, **options)
    x = torch.zeros(shape.steps, shape.batch, shape.inputs, dtype=options.get("dtype"))
    frozen = getattr(rnnfast, kind)(shape.inputs, shape.hidden, **options).requires_grad_(False)
    weights, upstream = list(layer.parameters()), torch.zeros_like(layer(x)[0])
    return [lambda: frozen(x), lambda: layer(x), lambda: torch.autograd.grad(layer(x)[0], weights, upstream)]


def queued(shape: Shape, dtype: torch.dtype) -> list[str]:
    """How many kernels and cuBLAS products each of the `calls` queues."""
    counts, stubs = collections.Counter[str](), []

    def counting(name: str) -> int:
        stubs.append(ctypes.CFUNCTYPE(ctypes.c_int)(lambda: counts.update([name]) or 0))
        return ctypes.cast(stubs[-1], ctypes.c_void_p).value or 0

    found = []
    with stubbed(counting):
        for call in calls("LSTM", shape, dtype=dtype):
            counts.clear()
            call()
            found.append(f"({counts['cuLaunchKernelEx']} + {counts['cublasGemmEx']})")
    return found


def main() -> None:
    columns = "{:<58} {:>18} {:>18} {:>18}"
    print("An LSTM. In brackets, our kernels + cuBLAS products.")
    print(columns.format("(T, B, I, H)", "inference", "training forward", "with backward"))
    for shape, dtype in CALLS:
        with stubbed(idle):
            times = [median(call) for call in calls("LSTM", shape, dtype=dtype)]
        cells = (f"{us:.0f} us {count}" for us, count in zip(times, queued(shape, dtype), strict=True))
        print(columns.format(f"{shape} {str(dtype).removeprefix('torch.')}", *cells), flush=True)

    print("\nEach further step on the step tier.")
    with stubbed(idle):
        for kind, options in STEPWISE:
            short, long = ([median(call) for call in calls(kind, shape, **options)] for shape in (SHORT, LONG))
            cells = (f"{(b - a) / (LONG.steps - SHORT.steps):.3f} us" for a, b in zip(short, long, strict=True))
            print(columns.format(f"{kind} {options}", *cells), flush=True)


if __name__ == "__main__":
    main()
