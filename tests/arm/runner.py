"""Runs kernels on buffers that arrive on standard input. This is the side that runs on ARM, where there is no torch."""

import ctypes
import pickle
import sys
import threading
from unittest import mock

import numpy as np

from rnnfast_kernels.cpu.codegen import host, narrow
from rnnfast_kernels.cpu.plan import launch, stack
from rnnfast_kernels.cpu.plan.packing import packing
from rnnfast_kernels.cpu.runtime.threads import Pool
from tests.cpu.guard import Guard

WORD = ctypes.c_int64


@ctypes.CFUNCTYPE(None, *[WORD] * 5)
def _parallel_for(begin, end, _, function, data):
    """In the place of torch's pool, a thread for each worker."""
    work = ctypes.CFUNCTYPE(None, *[WORD] * 3)(function)
    threads = [threading.Thread(target=work, args=(k, k + 1, data)) for k in range(begin, end)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)


POOL = Pool(ctypes.cast(_parallel_for, ctypes.c_void_p).value, threads=lambda: 2)


def processor():
    return f"{host.TRIPLE} {host.NAME}, int8 by {narrow.dot_instruction() or '16-bit arithmetic'}"


def pack(problem, arrays):
    return packing(problem).pack(arrays)


def run_stack(problem, threads, partitions, direction, arguments, buffers):
    """`buffers` start with the tape, which a forward pass makes. `partitions` are by layer, if a test forces them."""
    with mock.patch.object(stack, "partition", (lambda layer, _: partitions[layer]) if partitions else stack.partition):
        planned = stack.Stack(problem, threads, POOL)
    if direction == "forward" and problem.training:
        buffers[0] = np.full(planned.tape_bytes, 0xFF, np.uint8)
    return _guarded(buffers, getattr(planned, direction)(*arguments))


def run_alone(kernel, dtype, groups, row_bytes, scalars, buffers):
    def start(*addresses):
        rows = [word for pair in zip(addresses, row_bytes, strict=True) for word in pair]
        launch.alone(kernel, dtype, groups, POOL)(0, *rows, *scalars)

    return _guarded(buffers, start)


def _guarded(buffers, start):
    """The buffers as `start` leaves them, when given their addresses."""
    guard = Guard()
    copies = [None if buffer is None else guard.bytes(len(buffer)) for buffer in buffers]
    for copy, buffer in zip(copies, buffers, strict=True):
        if copy is not None:
            copy[:] = buffer
    start(*(0 if copy is None else copy.ctypes.data for copy in copies))
    guard.check()
    return copies


def serve():
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(globals()[name](*arguments), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
