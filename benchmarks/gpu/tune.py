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
from rnnfast import engine
from rnnfast.engine import race
from rnnfast_kernels.cuda.plan import planner
from rnnfast_kernels.cuda.plan.geometry import Geometry, Limits
from rnnfast_kernels.cuda.plan.planner import Plan
from rnnfast_kernels.cuda.runtime import driver

T = TypeVar("T")

SEPARATOR = " on "


class Candidate(NamedTuple):
    """A row of the grid, held to one plan."""

    row: LayerCase
    plan: Plan

    @property
    def device(self) -> str:
        return self.row.device

    @property
    def label(self) -> Label:
        names = " and ".join(_name(g) for g in (self.plan.forward, self.plan.backward) if g)
        return self.row.label._replace(case=f"{self.row.shape}{SEPARATOR}{names or 'step'}")

    def contest(self) -> Contest:
        return self.row.contest()


def _name(g: Geometry) -> str:
    fields = (f"{name}={getattr(g, name)}" for name in ("blocks", "units", "lanes", "warps", "parts", "inputs"))
    return " ".join([g.tier, *fields])


def device_limits(device: str) -> Limits:
    """A dry run on the CPU lists an H100's plans."""
    if device == "cpu":
        return kernel_report.limits(emulator.H100)
    return driver.Device(torch.device(device).index or 0).limits


def candidates(row: LayerCase, limits: Limits) -> list[Candidate]:
    """The planner's choice comes first."""
    problem = kernel_report.problems(row.shape, row.dtype, row.cell.lower(), row.mode == "training")[0]
    return [Candidate(row, plan) for plan in planner.plans(problem, limits, tf32=True)]


@contextlib.contextmanager
def held_to(plan: Plan) -> Iterator[None]:
    """Within this block every CUDA layer runs on `plan`, however fast cuDNN is."""
    engine.forget()
    with mock.patch.object(planner, "plans", return_value=(plan,)), mock.patch.object(race, "winner", return_value=0):
        yield
    engine.forget()


def run(job: Callable[..., T], case: Case, *arguments: float) -> T:
    """`job(case, *arguments)`, on the case's plan if it is a candidate."""
    with held_to(case.plan) if isinstance(case, Candidate) else contextlib.nullcontext():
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
