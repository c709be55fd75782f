import numpy as np
import pytest

from rnnfast.backends import cpu
from rnnfast_kernels.cpu.plan import launch, stack
from tests.cpu.fences import Fences


@pytest.fixture
def fences(monkeypatch):
    """Fences the scratch memory and the tape."""
    fences = Fences()

    def scratch(size):
        memory, barriers = fences.bytes(size), np.zeros(launch.BARRIER_BYTES // 8, np.int64)
        return launch._Scratch(size, memory.ctypes.data, barriers.ctypes.data, (memory, barriers))

    monkeypatch.setattr(launch, "_kept", launch._Kept())
    monkeypatch.setattr(launch, "_more_scratch", scratch)
    monkeypatch.setattr(cpu, "empty_cpu", fences.around(cpu.empty_cpu))
    yield fences
    fences.check()


@pytest.fixture
def force(monkeypatch, threads):
    """Makes new programs take the partition of `choose(problem)`, on a given number of threads."""

    def apply(choose, count=2):
        monkeypatch.setattr(stack, "partition", lambda problem, _: choose(problem))
        threads(count)

    return apply
