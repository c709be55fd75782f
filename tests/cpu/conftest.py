import numpy as np
import pytest
import torch

from rnnfast import internals
from rnnfast.backends import cpu
from rnnfast.engine import plan
from rnnfast_kernels.cpu.plan import launch, stack
from tests.cpu.fences import Fences


@pytest.fixture
def fences(monkeypatch):
    """Fences all scratch memory, and every tensor that the engine or the back end allocates."""
    fences = Fences()

    def scratch(size):
        memory, barriers = fences.bytes(size), np.zeros(launch.BARRIER_BYTES // 8, np.int64)
        return launch._Scratch(size, memory.ctypes.data, barriers.ctypes.data, (memory, barriers))

    monkeypatch.setattr(launch, "_kept", launch._Kept())
    monkeypatch.setattr(launch, "_more_scratch", scratch)
    allocators = (cpu, "empty_cpu"), (internals, "empty_cpu"), (torch, "empty"), (torch, "empty_like")
    for owner, name in (*allocators, (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, fences.around(getattr(owner, name)))
    plan.forget()
    yield fences
    plan.forget()
    fences.check()


@pytest.fixture
def force(monkeypatch, threads):
    """Makes new programs take the partition of `choose(problem)`, on a given number of threads."""

    def apply(choose, count=2):
        monkeypatch.setattr(stack, "partition", lambda problem, _: choose(problem))
        monkeypatch.setattr(cpu, "_program", cpu.CpuProgram)
        threads(count)
        plan.forget()

    yield apply
    plan.forget()
