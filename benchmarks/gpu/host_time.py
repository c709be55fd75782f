"""Times the host's share of a CUDA call, with the kernel launch and cuBLAS's work stubbed out. No GPU is needed.

The tensors are CPU tensors, so torch's CPU allocator stands in for its CUDA one. What is left out besides: the
driver's and cuBLAS's own time, and three calls that ask torch for its device, stream and handle.
"""

import contextlib
import ctypes
import ctypes.util
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch

import rnnfast
from benchmarks.suites.grids import Shape
from emulator.backend import Emulation
from rnnfast import shortcut
from rnnfast.backends.cuda import blas, runtime
from rnnfast_kernels.cuda.runtime import driver

CALLS = (
    (Shape(100, 32, 16, 64), torch.float32),
    (Shape(100, 32, 16, 64), torch.bfloat16),
    (Shape(100, 8, 256, 256), torch.float32),
    (Shape(20, 8, 512, 512), torch.float32),
    (Shape(1, 200, 5, 250), torch.float32),
    (Shape(100, 8, 256, 256, layers=2, bidirectional=True), torch.float32),
)


@contextlib.contextmanager
def stubbed() -> Iterator[None]:
    """The real back end, over a driver that launches nothing."""
    # A C function that ignores its arguments and returns 0, so that ctypes still has to convert them.
    idle = ctypes.cast(ctypes.CDLL(ctypes.util.find_library("m")).fegetround, ctypes.c_void_p).value or 0
    # The shortcut is for CPU calls. It turns a CUDA tensor away at once, but would look into these.
    no_shortcut = mock.patch.object(shortcut, "signature", lambda *_: (None, ()))  # noqa: PT008 (a mock is slow)
    with Emulation().installed() as target, no_shortcut:
        runtime.gemm_address = lambda: idle
        target.driver.cuLaunchKernelEx = lambda *_: (0,)
        driver.Device(0).bind()
        context = target.driver.cuCtxGetCurrent()
        target.driver.cuCtxGetCurrent = lambda: context
        yield


def measure(call: Callable[[], object]) -> str:
    """The median of many calls, and the kernels and cuBLAS products that one queues."""
    call()
    with mock.patch.object(driver.Kernel, "launch") as kernels, mock.patch.object(blas.Blas, "multiply") as products:
        call()
    samples = []
    for _ in range(2000):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return f"{1e6 * statistics.median(samples):5.0f} us ({kernels.call_count} + {products.call_count})"


def times(shape: Shape, dtype: torch.dtype) -> list[str]:
    layer = rnnfast.LSTM(shape.inputs, shape.hidden, shape.layers, bidirectional=shape.bidirectional, dtype=dtype)
    x, weights = torch.zeros(shape[:3], dtype=dtype), list(layer.parameters())
    upstream = torch.zeros_like(layer(x)[0])
    with torch.no_grad():
        inference = measure(lambda: layer(x))
    return [inference, measure(lambda: layer(x)), measure(lambda: torch.autograd.grad(layer(x)[0], weights, upstream))]


def main() -> None:
    columns = "{:<44} {:<9} {:>18} {:>18} {:>18}"
    print("An LSTM. In brackets, our kernels + cuBLAS products.")
    print(columns.format("(T, B, I, H)", "dtype", "inference", "training forward", "with backward"))
    with stubbed():
        for shape, dtype in CALLS:
            print(columns.format(str(shape), str(dtype).removeprefix("torch."), *times(shape, dtype)), flush=True)


if __name__ == "__main__":
    main()
