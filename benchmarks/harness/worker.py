"""Runs jobs in a child process that may crash or hang without taking the caller along."""

import faulthandler
import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

T = TypeVar("T")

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

    def call(self, job: Callable[..., T], *arguments: Any, limit: float) -> T:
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


def _start() -> tuple[BaseProcess, Connection]:
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    faulthandler.enable()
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
