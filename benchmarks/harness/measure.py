"""The one way in which a row is measured: check the answers, race the contenders, weigh their memory."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch

from benchmarks.harness import memory
from benchmarks.harness.results import OURS, Entry, Label, Row
from rnnfast import compare
from rnnfast.compare import Answer

NO_TF32 = "float32 without TF32"  # as a row's dtype. Plain "float32" has torch's defaults, which allow it on a GPU


class Ran(NamedTuple):
    """The code that does a contender's work, in words."""

    description: str
    handed_over: bool = False  # one of our layers passes the call to torch


class Contender(NamedTuple):
    """One way to do a case's work."""

    ran: Ran
    run: Callable[[], object]  # what is timed
    answer: Callable[[], Answer] | None = None  # what is checked; a yardstick that computes something else has none
    traced: bool = True  # its memory comes from torch and NumPy, where we can see it


class Contest(NamedTuple):
    """Contenders on the same weights and input, by name; the first is `OURS`. `expected` works in float64.

    `libraries` builds the contenders that are other people's code. If one raises, the row says so and goes on.
    """

    contenders: Mapping[str, Contender]
    expected: Callable[[], Answer]
    libraries: Mapping[str, Callable[[], Contender]] = {}
    operations: int = 0  # floating-point, for a plain CPU layer, whose row also gives its rate and memory
    tails: bool = False  # the row also gives 99th percentiles


class Case(Protocol):
    """A row before it is measured. It holds no tensors, so it is cheap to list and to send to another process.

    It may also have `surroundings()`, a context within which it is measured.
    """

    @property
    def label(self) -> Label: ...

    @property
    def device(self) -> str: ...

    def contest(self) -> Contest: ...


def torch_dtype(name: str) -> torch.dtype:
    return torch.float32 if name == NO_TF32 else getattr(torch, name)


def run_once(case: Case) -> None:
    """Compiles what our contenders need."""
    with _settings(case):
        for contender in case.contest().contenders.values():
            contender.run()


def measure(case: Case, seconds: float, repeat: Callable[..., object] = compare.repeat) -> Row:
    """Checks and times one case, spending about `seconds` on the timing. `repeat` is as in `compare.race`."""
    torch.manual_seed(0)
    with _settings(case):
        contest = case.contest()
        contenders, answers, unable = _line_up(contest)
        errors = compare.check(
            answers, contest.expected(), compare.tolerance(torch_dtype(case.label.dtype), case.device)
        )
        del answers
        timings = compare.race({name: c.run for name, c in contenders.items()}, seconds, case.device, repeat)
        peak = memory.on_gpu if case.device == "cuda" else memory.on_cpu
        weighed = contest.operations or case.device == "cuda"
        peaks = {name: peak(c.run) for name, c in contenders.items() if weighed and c.traced}

    entries = {
        name: Entry(1e3 * timings[name].seconds, timings[name].spread, errors.get(name), peaks.get(name), *c.ran)
        for name, c in contenders.items()
    }
    if contest.tails:
        entries = {name: entry._replace(p99_ms=1e3 * timings[name].tail) for name, entry in entries.items()}
    if contest.operations:
        entries[OURS] = entries[OURS]._replace(gflops=contest.operations / entries[OURS].ms / 1e6)
    return Row(case.label, entries, unable=unable)


def _settings(case: Case) -> contextlib.AbstractContextManager[object]:
    if case.label.dtype == NO_TF32:
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    return getattr(case, "surroundings", contextlib.nullcontext)()


def _line_up(contest: Contest) -> tuple[dict[str, Contender], dict[str, Answer], dict[str, str]]:
    """The contenders that run, the answers of those that have one, and why each other library does not run."""
    contenders, unable = dict(contest.contenders), {}
    answers = {name: c.answer() for name, c in contenders.items() if c.answer}
    for name, build in contest.libraries.items():
        try:
            contender = build()
            if contender.answer:
                answers[name] = contender.answer()
            contenders[name] = contender
        except Exception as error:  # each library has its own types
            unable[name] = f"{type(error).__name__}: {error}".splitlines()[0].partition(". ")[0]
    return contenders, answers, unable
