"""Each row's candidate plans as benchmark cases, so that one run shows whether the planner picks the fastest."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from unittest import mock

import torch

import emulator
from benchmarks.gpu import kernel_report
from benchmarks.harness.measure import Case, Contest
from benchmarks.harness.results import OURS, Label, Row
from benchmarks.suites.layers import LayerCase
from rnnfast import shortcut
from rnnfast.backends import cuda as backend
from rnnfast.backends.cuda import cudnn
from rnnfast_kernels.cuda.plan import planner
from rnnfast_kernels.cuda.plan.geometry import Geometry
from rnnfast_kernels.cuda.plan.planner import Limits, Variant

T = TypeVar("T")

RUNNERS_UP = 2  # besides the best of each tier, with and without the input product
SEPARATOR = " on "


class Candidate(NamedTuple):
    """A row of the grid, held to one plan."""

    row: LayerCase
    variant: Variant

    @property
    def device(self) -> str:
        return self.row.device

    @property
    def label(self) -> Label:
        g = self.variant.backward or self.variant.forward
        return self.row.label._replace(case=f"{self.row.shape}{SEPARATOR}{_name(g) if g else 'step'}")

    def contest(self) -> Contest:
        return self.row.contest()


def _name(g: Geometry) -> str:
    fields = (f"{name}={getattr(g, name)}" for name in ("blocks", "units", "lanes", "warps", "parts", "inputs"))
    return " ".join([g.tier, *fields])


def device_limits(device: str) -> Limits:
    """A dry run on the CPU lists an H100's plans."""
    if device == "cpu":
        return kernel_report.limits(emulator.H100)
    return backend._programs().limits(torch.device(device))


def candidates(row: LayerCase, limits: Limits) -> list[Candidate]:
    """The planner's choice comes first. Inference varies the forward kernel, and training the backward one."""
    training = row.mode == "training"
    problem = kernel_report.problems(row.shape, row.dtype, row.cell.lower(), training)[0]
    chosen, others = planner.choose(problem, limits, tf32=True), []
    if chosen.forward:
        ranked = planner.ranked(problem, limits, training)
        best_of_kind = {(g.tier, g.inputs): g for g in reversed(ranked)}
        for g in (*ranked[: 1 + RUNNERS_UP], *best_of_kind.values()):
            others.append(chosen._replace(backward=g) if training else chosen._replace(forward=g))
    return [Candidate(row, variant) for variant in dict.fromkeys([chosen, *others, planner.stepwise(problem)])]


@contextlib.contextmanager
def held_to(variant: Variant) -> Iterator[None]:
    """Within this block every CUDA layer runs on `variant`."""

    def forget() -> None:
        backend._plan.cache_clear()
        backend.handover.cache_clear()
        shortcut.known.clear()

    forget()
    with (
        mock.patch.object(planner, "choose", return_value=variant),
        mock.patch.object(cudnn, "keeps", return_value=False),
    ):
        yield
    forget()


def run(job: Callable[..., T], case: Case, *arguments: float) -> T:
    """`job(case, *arguments)`, on the case's plan if it is a candidate."""
    with held_to(case.variant) if isinstance(case, Candidate) else contextlib.nullcontext():
        return job(case, *arguments)


def verdicts(rows: Sequence[Row]) -> Iterator[str]:
    """For each row of the grid, how the planner's choice and the fastest candidate compare with torch."""
    for label, found in itertools.groupby(rows, lambda row: str(row.label).partition(SEPARATOR)[0]):
        chosen, *others = found
        if chosen.entries:
            best = min((row for row in (chosen, *others) if row.entries), key=lambda row: row.entries[OURS].ms)
            line = f"{label}: the planner's choice {chosen.speedup('torch'):.2f}x torch"
            plan = best.label.case.partition(SEPARATOR)[2]
            yield line if best is chosen else f"{line}, but {best.speedup('torch'):.2f}x on {plan}"
