"""All that this back end asks of torch's CUDA state. The emulator's tests replace these functions."""

import contextlib
import ctypes
import functools
import os
import sys
from typing import Any

import torch

from rnnfast import internals

_ALREADY = contextlib.nullcontext()
_TF32_FORBIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"  # which cuDNN and cuBLAS obey behind torch's back
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # a cublasMath_t


def allows_tf32(cudnn: bool) -> bool:
    """Whether cuDNN's recurrent layers may use TF32, or else torch's matrix products."""
    return not _TF32_FORBIDDEN and internals.float32_precision("cuda", "rnn" if cudnn else "matmul") == "tf32"


def on(index: int) -> contextlib.AbstractContextManager[Any]:
    """Makes a device the current one for a block."""
    return _ALREADY if internals.cuda_device() == index else torch.cuda.device(index)


def stream(index: int) -> int:
    """This thread's current stream on a device."""
    return internals.cuda_stream(index)


def capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def blas_handle() -> int:
    """torch's cuBLAS handle for this thread and the current device, which this call binds to the current stream.

    By default cuBLAS may add a long product's partial sums in 16 bits. Torch's next use resets the mode.
    """
    handle = torch.cuda.current_blas_handle()
    _cublas().cublasSetMathMode(ctypes.c_void_p(handle), _DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle


def blas_function(name: str) -> int:
    return ctypes.cast(getattr(_cublas(), name), ctypes.c_void_p).value or 0


@functools.cache
def _cublas() -> ctypes.CDLL:
    """The library that made torch's handle. The loader knows it by this name already."""
    major = str(torch.version.cuda).split(".")[0]
    return ctypes.CDLL(f"cublas64_{major}.dll" if sys.platform == "win32" else f"libcublas.so.{major}")
