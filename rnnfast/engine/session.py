"""What a thread has asked of its calls: to report what runs them, or to stay off the kernels."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch


class Session(threading.local):
    reference_only = False
    log: list[str] | None = None


session = Session()


def note(line: str) -> None:
    """Tells `explain`, if it is listening, what ran a call."""
    if not torch.compiler.is_dynamo_compiling() and session.log is not None:
        session.log.append(line)


@contextlib.contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    previous = getattr(session, name)
    setattr(session, name, value)
    try:
        yield
    finally:
        setattr(session, name, previous)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Within this block the thread's layers are plain torch operations, which `scan` can record."""
    before = session.reference_only, session.log
    session.reference_only, session.log = True, None
    try:
        yield
    finally:
        session.reference_only, session.log = before


# Within this block the thread's layers run through `rnnfast.reference`, with the same random masks.
reference_only = functools.partial(_setting, "reference_only", True)
# Within this block the thread's layers append to the given list a line about what runs them.
logging_to: Callable[[list[str]], contextlib.AbstractContextManager[None]] = functools.partial(_setting, "log")
