import numpy as np
import pytest
import torch

from rnnfast import shortcut
from rnnfast.backends import cpu
from rnnfast_kernels.cpu.plan import launch
from tests.cpu.fences import Fences


def forget_plans():
    cpu._plan.cache_clear()
    shortcut.known.clear()


@pytest.fixture
def fences(monkeypatch):
    """Fences all scratch memory, and every tensor that the back end allocates."""
    fences = Fences()

    def scratch(size):
        memory, barriers = fences.bytes(size), np.zeros(launch.BARRIER_BYTES // 8, np.int64)
        return (memory, barriers), memory.ctypes.data, barriers.ctypes.data

    monkeypatch.setattr(launch, "_scratch", scratch)
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, fences.around(getattr(owner, name)))
    yield fences
    fences.check()


@pytest.fixture
def force(monkeypatch, threads):
    """Makes the planner return the partition of `choose(problem)`, on a given number of threads."""

    def apply(choose, count=2):
        monkeypatch.setattr(launch, "partition", lambda problem, _: choose(problem))
        threads(count)
        forget_plans()

    yield apply
    forget_plans()
