"""The one way in which anything is measured: check the answers, warm up, take turns, keep the median."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import memory
from benchmarks.harness.results import OURS, Entry, Label, Row

# Largest error allowed, relative to a tensor's largest value. TF32 keeps as many mantissa bits as float16.
TOLERANCES = {"float64": 1e-12, "float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
PEER_SLACK = 10  # a peer may round worse than we allow ourselves, but has to compute the same function
TURN_SECONDS = 0.02  # several calls in a row, so that the typical one finds its own data in the caches
MIN_TURNS = 5

Answer = Mapping[str, Tensor]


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
    """Contenders on the same weights and input, by name; one is `OURS`. `expected` works in float64."""

    contenders: Mapping[str, Contender]
    expected: Callable[[], Answer]
    operations: int = 0  # floating-point, for a plain CPU layer, whose row also gives its rate and memory


class Case(Protocol):
    """A row before it is measured. It holds no tensors, so it is cheap to list and to send to another process."""

    @property
    def label(self) -> Label: ...

    @property
    def device(self) -> str: ...

    def contest(self) -> Contest: ...


class WrongAnswer(Exception):
    """A contender's result is off, so its time would mean nothing."""


def repeat(target: Callable[[], None], *, setup: Callable[[], None], rounds: int) -> None:
    """Stands in for pytest-benchmark's `pedantic` outside pytest."""
    for _ in range(rounds):
        setup()
        target()


def measure(case: Case, seconds: float, pedantic: Callable[..., object] = repeat) -> Row:
    """Checks and times one case, spending about `seconds` on the timing.

    `pedantic` makes our calls, and the peers take their turns in its untimed set-up. So under pytest-benchmark, its
    statistics and its comparisons between runs describe one call of ours.
    """
    torch.manual_seed(0)
    contest = case.contest()
    errors = _check(contest, _tolerance(case))
    watches = {name: _Stopwatch(contender.run, case.device) for name, contender in contest.contenders.items()}
    peak = memory.on_gpu if case.device == "cuda" else memory.on_cpu
    weighed = contest.operations or case.device == "cuda"
    peaks = {name: peak(c.run) for name, c in contest.contenders.items() if weighed and c.traced}

    turn = min(TURN_SECONDS, seconds / MIN_TURNS)
    lap = sum(watch.warm_up(turn) for watch in watches.values())
    ours = watches[OURS]

    def give_way() -> None:
        if len(ours.samples) % ours.calls_per_turn == 0:
            for peer in watches.values():
                if peer is not ours:
                    peer.take_turn()

    pedantic(ours.call, setup=give_way, rounds=max(MIN_TURNS, round(seconds / lap)) * ours.calls_per_turn)

    entries = {}
    for name, contender in contest.contenders.items():
        low, median, high = np.percentile(watches[name].samples, [25, 50, 75]).tolist()
        entries[name] = Entry(1e3 * median, (high - low) / median, errors.get(name), peaks.get(name), *contender.ran)
    if contest.operations:
        entries[OURS] = entries[OURS]._replace(gflops=contest.operations / entries[OURS].ms / 1e6)
    return Row(case.label, entries)


def _tolerance(case: Case) -> float:
    tf32 = case.device == "cuda" and case.label.dtype == "float32"  # torch's default for recurrent layers
    return TOLERANCES["tf32" if tf32 else case.label.dtype]


def _check(contest: Contest, tolerance: float) -> dict[str, float]:
    """Each contender's largest error. Ours may pass `tolerance` only while it is within twice a peer's."""
    expected = contest.expected()
    worst = {name: _worst(c.answer(), expected) for name, c in contest.contenders.items() if c.answer is not None}
    peers = [error for name, (error, _) in worst.items() if name != OURS]
    for name, (error, tensor) in worst.items():
        limit = max(tolerance, 2 * min(peers, default=0)) if name == OURS else PEER_SLACK * tolerance
        if error > limit or math.isinf(error):
            raise WrongAnswer(f"{name}: {tensor} is off by {error:.1e} of its scale; the limit is {limit:.1e}")
    return {name: error for name, (error, _) in worst.items()}


def _worst(answer: Answer, expected: Answer) -> tuple[float, str]:
    """The largest error relative to its tensor's scale, and that tensor's name. NaN counts as infinite."""

    def error(name: str) -> float:
        got, want = answer[name].detach(), expected[name].detach()
        if got.shape != want.shape:
            return math.inf
        relative = (got - want).abs().max() / want.abs().max().clamp_min(torch.finfo(want.dtype).tiny)
        return relative.nan_to_num(math.inf, math.inf).item()

    return max((error(name), name) for name in expected)


class _Stopwatch:
    """Times single calls by the wall clock. Each ends with the device idle, so host overhead cannot hide."""

    def __init__(self, run: Callable[[], object], device: str) -> None:
        self.run, self.on_gpu = run, device == "cuda"
        self.samples: list[float] = []
        self.calls_per_turn = 1

    def call(self) -> None:
        start = time.perf_counter()
        self.run()
        if self.on_gpu:
            torch.cuda.synchronize()
        self.samples.append(time.perf_counter() - start)

    def take_turn(self) -> None:
        for _ in range(self.calls_per_turn):
            self.call()

    def warm_up(self, turn: float) -> float:
        """Fits `calls_per_turn` to a turn of that many seconds, and returns how long one really takes."""
        self.call()  # may compile
        self.samples.clear()
        while not self.samples or sum(self.samples) < turn:
            self.call()
        self.calls_per_turn, seconds = len(self.samples), sum(self.samples)
        self.samples.clear()
        return seconds
