"""Memory that starts as NaN and ends at a page that cannot be touched. It needs no torch, so `tests.arm` has it too."""

import ctypes
import mmap

import numpy as np

FRONT = 1024  # bytes before each buffer that must stay as they were
_libc = ctypes.CDLL(None)


class Guard:
    def __init__(self):
        self._fronts = []

    def bytes(self, size):
        pages = -(-(FRONT + size) // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
        memory[:pages] = 0xFF
        self._fronts.append(memory[: pages - size])
        return memory[pages - size : pages]

    def check(self):
        assert all((front == 0xFF).all() for front in self._fronts), "a kernel wrote in front of a buffer"
