"""Which host memory stands for device memory, and launches that need no driver."""

import ctypes
import threading
import weakref
from contextlib import ExitStack, contextmanager
from functools import lru_cache, wraps
from unittest import mock

import numpy as np
import torch

from .grid import Grid
from .machine import Machine
from .memory import Allocation
from .ptx import parse
from .region import POISON

ALLOCATORS = [
    *((torch, name) for name in ("empty", "empty_like", "empty_strided")),
    *((torch.Tensor, name) for name in ("new_empty", "new_empty_strided")),
]
MAX_POISONED = 1 << 28  # bytes; a larger tensor is there to test offsets, and its pages are best left untouched

_exposed = weakref.WeakKeyDictionary()  # storage -> dtype. Weak, so that a pointer to a freed tensor is caught.
_lock = threading.Lock()
kernels_of = lru_cache(maxsize=64)(parse)


@contextmanager
def host_memory():
    """Make each tensor whose data_ptr() is taken addressable, and mark the results of torch.empty unwritten."""
    address = torch.Tensor.data_ptr

    def data_ptr(tensor):
        pointer = address(tensor)
        if pointer and tensor.device.type == "cpu":
            with _lock:
                _exposed[tensor.untyped_storage()] = tensor.dtype
        return pointer

    def poisoning(allocate):
        @wraps(allocate)
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is torch.Tensor and tensor.device.type == "cpu" and torch._C._has_storage(tensor):
                _poison(tensor.untyped_storage())
            return tensor

        return allocate_poisoned

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.Tensor, "data_ptr", data_ptr))
        for owner, name in ALLOCATORS:
            stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield


def _poison(storage):
    if 2 <= storage.nbytes() <= MAX_POISONED:
        halves = (ctypes.c_uint16 * (storage.nbytes() // 2)).from_address(storage.data_ptr())
        np.frombuffer(halves, np.uint16).fill(POISON)


def _allocation(storage, dtype):
    # As a 16-bit integer, POISON is an ordinary value: elsewhere it takes two in a row to count.
    unit = 2 if dtype in (torch.float16, torch.bfloat16) else 4
    return Allocation(storage.data_ptr(), storage.nbytes(), unit, storage)


def allocations():
    """The live storages that host_memory has seen."""
    with _lock:
        return [_allocation(storage, dtype) for storage, dtype in list(_exposed.items())]


def run(ptx, *args, grid=1, block=32, cluster=1, shared=0, seed=0, name=None):
    """Launch the kernel `name`, or the only one, and return its Counters."""
    kernels = kernels_of(ptx)
    [kernel] = [kernels[name]] if name else kernels.values()
    arguments, memory = [], {}
    for parameter, value in zip(kernel.parameters, args, strict=True):
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            memory[storage.data_ptr()], value = _allocation(storage, value.dtype), value.data_ptr()
        if isinstance(value, float):
            arguments.append(np.array(value, f"f{parameter.size}").tobytes())
        else:
            arguments.append(int(value).to_bytes(parameter.size, "little", signed=value < 0))
    return Machine(kernel, Grid(grid, block, cluster), shared, arguments, memory.values(), seed).run()
