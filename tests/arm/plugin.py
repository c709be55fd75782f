"""A pytest plugin that sends every launch of a CPU kernel to an aarch64 Python under qemu-user. See `make test-arm`.

That Python plans, compiles and runs the kernels. The tests, torch and the float64 references stay in this one.
"""

import functools
import os
import pickle
import subprocess
from pathlib import Path

import pytest
import torch

from rnnfast.backends import DTYPES, cpu, cpu_frozen, cpu_ranges
from rnnfast_kernels.cpu.plan import partition, stack

ROOT = Path(__file__).parents[2]


def pytest_addoption(parser):
    parser.addoption("--arm-prefix", type=Path, required=True, help="a conda environment for linux-aarch64")
    parser.addoption("--arm-cpu", default="neoverse-n1", help="a processor that both qemu and LLVM know")


class Machine:
    """Calls the functions of `runner`, in a process that is started again if a kernel kills it."""

    def __init__(self, prefix, processor, folder):
        (folder / "rnnfast_kernels").symlink_to(ROOT / "kernels")
        libraries, python = prefix.resolve() / "aarch64-conda-linux-gnu/sysroot", prefix.resolve() / "bin/python3"
        command = ["qemu-aarch64", "-cpu", processor, "-L", libraries, python, "-m", "tests.arm.runner"]
        # Under qemu, LLVM would read the host's /proc/cpuinfo.
        settings = {"PYTHONPATH": str(folder), "NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": "+neon"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._start = functools.partial(subprocess.Popen, command, cwd=ROOT, env=os.environ | settings, **pipes)
        self._process, self.calls = self._start(), 0

    def __call__(self, name, *arguments):
        self.calls += 1
        pickle.dump((name, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            status, self._process = self.close(), self._start()
            pytest.fail(f"the ARM process ended with status {status}")

    def close(self):
        self._process.communicate()
        return self._process.returncode


def _memory(tensor):
    """The bytes from a tensor's first element to its last."""
    if tensor is None:
        return None
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((extent,), (1,)).view(torch.uint8).numpy()


def _write(tensors, buffers):
    for tensor, buffer in zip(tensors, buffers[len(buffers) - len(tensors) :], strict=True):
        if tensor is not None:
            _memory(tensor)[:] = buffer


class Program:
    """Stands in for `cpu.CpuProgram`."""

    persistent = True

    def __init__(self, machine, problem, threads):
        self._machine, self._problem = machine, problem
        self.description = "CPU kernel: on ARM" + f", frozen {problem.frozen} weights" * bool(problem.frozen)
        layers = map(problem.layer, range(problem.layers)) if stack.partition is not partition.partition else ()
        forced = {layer: stack.partition(layer, threads) for layer in layers}
        self._run = functools.partial(machine, "run_stack", problem, threads, forced)

    def forward(self, strides):
        def run(inputs, outputs):
            problem, buffers = self._problem, [None, *map(_memory, (*inputs, *outputs))]
            if problem.frozen:  # each processor has its own layout for the block
                place = len(problem.inputs) + problem.cell.states * problem.initial
                buffers[1 + place] = self._machine("pack", problem, cpu_frozen.unpack(problem, inputs[place]))
            buffers = self._run("forward", (strides,), buffers)
            _write(outputs, buffers)
            return [torch.tensor(buffers[0])] if problem.training else ()

        return run

    def backward(self, *arguments):
        def run(inputs, saved, upstream, gradients):
            buffers = list(map(_memory, (*saved, *inputs, *upstream, *gradients)))
            _write(gradients, self._run("backward", arguments, buffers))

        return run


def _run_range(machine, kernel, count, _, tensors, *scalars):
    """Stands in for `cpu_ranges._run`."""
    rows, dtype = [tensor.stride(0) * tensor.itemsize for tensor in tensors], DTYPES[tensors[0].dtype]
    buffers = list(map(_memory, tensors))
    _write(tensors, machine("run_alone", kernel, dtype, max(1, min(2, count)), rows, (count, *scalars), buffers))


@pytest.fixture(scope="session")
def arm(pytestconfig, tmp_path_factory):
    machine = Machine(*map(pytestconfig.getoption, ("arm_prefix", "arm_cpu")), tmp_path_factory.mktemp("arm"))
    found = machine("processor")
    assert found.startswith("aarch64")
    with pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print(f"\nKernels run on {found}")
    yield machine
    assert machine.close() == 0


@pytest.fixture(autouse=True)
def _on_arm(arm, monkeypatch):
    for name in ("CpuProgram", "_program"):
        monkeypatch.setattr(cpu, name, functools.partial(Program, arm))
    monkeypatch.setattr(cpu_ranges, "_run", functools.partial(_run_range, arm))
    before = arm.calls
    yield
    assert arm.calls > before, "this test ran nothing on ARM"
