"""What the command does about its surroundings: closed pipes, a request to terminate, and a full memory."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO

# Torch reports these as RuntimeError: its CPU allocator, C++ itself, and a GPU.
NO_MEMORY = ("can't allocate memory", "not enough memory", "bad_alloc", "out of memory")

terminating = threading.Event()


class Notes(io.TextIOBase):
    """Standard error, for which nobody listening is no reason to stop."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        if self.stream is not None:
            try:
                self.stream.write(text)
                self.stream.flush()
            except OSError:
                discard(self.stream)
        return len(text)

    def isatty(self) -> bool:
        return self.stream is not None and self.stream.isatty()

    def fileno(self) -> int:
        return super().fileno() if self.stream is None else self.stream.fileno()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self.stream, "encoding", "utf-8")


def discard(stream: TextIO) -> None:
    """Sends a broken stream nowhere, or Python would fail to flush it at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def guarded() -> Iterator[None]:
    """Notes may go unread, and SIGTERM is Ctrl-C, so that a scheduler's time limit keeps the best model too."""

    def terminate(number: int, frame: Any) -> None:
        terminating.set()
        raise KeyboardInterrupt

    notes: Any = Notes(sys.stderr)
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    terminating.clear()
    if ours:
        signal.signal(signal.SIGTERM, terminate)
    try:
        with redirect_stderr(notes):
            yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in NO_MEMORY)
    )
