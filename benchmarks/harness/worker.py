"""Runs jobs in a child process that may crash or hang without taking the caller along."""

import contextlib
import faulthandler
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

T = TypeVar("T")

MAX_WORKERS = 12  # on a GPU, each holds a CUDA context and one case's tensors

# Children fork from a server that has imported torch and never used CUDA or OpenMP, so a restart is quick and clean.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])


class JobFailed(Exception):
    """The message says how, in one line. A traceback, if there is one, has gone to standard error."""


class Worker:
    """One child at a time, replaced after a death. No job runs past `deadline`, a `time.monotonic` value."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, job: Callable[..., T], *arguments: Any, limit: float = math.inf) -> T:
        """Returns `job(*arguments)` within `limit` seconds, or raises `JobFailed`."""
        limit = min(limit, self.deadline - time.monotonic())
        if limit <= 0:
            raise JobFailed("not reached before the deadline")
        process, pipe = self._child = self._child or _start()
        try:
            pipe.send((job, arguments))
            if not pipe.poll(limit):
                self.close()
                raise JobFailed(f"no answer in {limit:.0f} s")
            result, failure, usable = pipe.recv()
        except (EOFError, ConnectionError):
            process.join(1)
            self.close()
            code = process.exitcode or 0
            raise JobFailed(f"crashed: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}") from None
        if not usable:
            self.close()
        if failure:
            raise JobFailed(failure)
        return result

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.join(5)  # a process that is stuck in the driver can outlive even this signal
            pipe.close()


def share_out(job: Callable[[T], object], items: Iterable[T], deadline: float) -> None:
    """Runs `job` on each item, with a worker for each core, until `deadline`. Results and failures are dropped."""
    queue = iter(items)

    def drain() -> None:
        with contextlib.closing(Worker(deadline)) as worker:
            for item in queue:
                with contextlib.suppress(JobFailed):
                    worker.call(job, item)

    count = min(MAX_WORKERS, os.cpu_count() or 1)
    with ThreadPoolExecutor(count) as pool:
        for future in [pool.submit(drain) for _ in range(count)]:
            future.result()


def _start() -> tuple[BaseProcess, Connection]:
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    faulthandler.enable()
    torch.set_num_threads(1)  # many workers share the cores, and OpenMP's idle threads spin
    while True:
        job, arguments = pipe.recv()
        try:
            pipe.send((job(*arguments), None, True))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, f"{type(error).__name__}: {error}".splitlines()[0], _context_is_usable()))


def _context_is_usable() -> bool:
    """After an illegal access, every CUDA call in the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
