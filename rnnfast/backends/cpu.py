"""The CPU back end: hands the addresses of a call's tensors to the kernels, which run on torch's own threads."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfast.backends import Backward, Forward, KernelFailure, Unsupported, cpu_failure
from rnnfast.internals import LIBRARY, empty_cpu
from rnnfast_kernels.cpu.codegen import host
from rnnfast_kernels.cpu.plan.launch import Launcher
from rnnfast_kernels.cpu.plan.launch import start as start
from rnnfast_kernels.cpu.plan.punctual import Punctual
from rnnfast_kernels.cpu.plan.stack import Stack
from rnnfast_kernels.cpu.runtime.threads import Pool
from rnnfast_kernels.problem import Problem, Strides, Wanted

_library = ctypes.CDLL(LIBRARY)
# Part of torch's stable C interface. A pool of our own would fight torch's spinning threads for the cores.
pool = Pool(ctypes.cast(_library.torch_parallel_for, ctypes.c_void_p).value or 0, torch.get_num_threads)

_LARGE_BYTES = 4 << 20
_BRIEF_STEPS = 16  # in a longer call, a team soon sheds a member that is late
_address = Tensor.data_ptr


def conditions(cudnn: bool = False) -> int:
    """The number of threads to plan for."""
    return torch.get_num_threads() if pool.address else 1


def programs(problem: Problem, device: torch.device, conditions: int) -> Iterator["CpuProgram"]:
    if problem.dtype not in ("float32", "float64"):
        raise Unsupported(f"there is no CPU kernel for {problem.dtype}")
    if reason := cpu_failure():
        raise KernelFailure(reason)
    yield _program(problem, conditions)


class CpuProgram:
    persistent = True

    def __init__(self, problem: Problem, threads: int) -> None:
        self._problem, self._stack = problem, Stack(problem, threads, pool)
        brief = problem.frozen and problem.steps <= _BRIEF_STEPS
        self._alone = Stack(problem, 1, pool) if brief and self._stack.threaded else None
        self._forward = functools.lru_cache(8)(self._launcher)
        self._backward = functools.lru_cache(8)(self._stack.backward)
        output_bytes = 4 * problem.steps * problem.batch * problem.directions * problem.hidden
        self._large = hasattr(mmap, "MADV_HUGEPAGE") and max(self._stack.tape_bytes, output_bytes) > _LARGE_BYTES

    @property
    def description(self) -> str:
        problem, splits = self._problem, []
        for division in (layer.partition for layer in self._stack.layers):
            axes = {"directions": problem.directions, "batch rows": division.groups, "hidden units": division.team}
            split = " and ".join(axis for axis, parts in axes.items() if parts > 1)
            threads = problem.directions * division.groups * division.team
            splits.append(f"{threads} threads over {split}" if division.threaded else "1 thread")
        workers = ", then ".join(dict.fromkeys(splits))
        frozen = f", frozen {problem.frozen} weights" * bool(problem.frozen)
        return f"CPU kernel: {problem.dtype} in {8 * host.VECTOR_BYTES}-bit vectors{frozen}, {workers}"

    def _launcher(self, strides: Sequence[Strides]) -> Launcher:
        launch = self._stack.forward(strides)
        return Punctual(self._alone.forward(strides), launch).launch if self._alone else launch

    def bound(self, strides: Sequence[Strides], tensors: Sequence[Tensor]) -> Callable[[], None]:
        """Inference on these inputs and outputs, whose memory must stay where it is."""
        call: Any = functools.partial(self._forward(tuple(strides)), 0, *map(_address, tensors))
        call.tensors = tensors  # which keeps them alive
        return call

    def forward(self, strides: Sequence[Strides]) -> Forward:
        launch, large = self._forward(tuple(strides)), self._large
        tape_shape = (self._stack.tape_bytes,)
        # An empty tensor of this shape tells the tape from one that another number of threads lays out otherwise.
        divisions = dict.fromkeys(layer.partition for layer in self._stack.layers)
        label = (0, *(size for division in divisions for size in (division.blocks, division.team)))

        def infer(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
            if large:
                _prefer_huge_pages(outputs[0])
            launch(0, *map(_address, inputs), *map(_address, outputs))
            return ()

        def train(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
            tape = empty_cpu(tape_shape, (1,), torch.uint8)
            if large:
                _prefer_huge_pages(tape, outputs[0])
            launch(_address(tape), *map(_address, inputs), *map(_address, outputs))
            return tape, empty_cpu(label, label, torch.uint8)

        return train if self._problem.training else infer

    def backward(self, strides: Sequence[Strides], upstream: Sequence[Strides | None], wanted: Wanted) -> Backward:
        launch = self._backward(tuple(strides), tuple(upstream), wanted)

        def run(
            inputs: Sequence[Tensor],
            saved: Sequence[Tensor],
            upstream: Sequence[Tensor | None],
            gradients: Sequence[Tensor | None],
        ) -> None:
            optional = [0 if tensor is None else _address(tensor) for tensor in (*upstream, *gradients)]
            launch(_address(saved[0]), *map(_address, inputs), *optional)

        return run


_program = functools.lru_cache(maxsize=1024)(CpuProgram)


def _prefer_huge_pages(*tensors: Tensor) -> None:
    """A large tensor is fresh memory at every call, and faulting it in 4 KiB at a time can double a layer's time."""
    for tensor in tensors:
        if tensor.nbytes > _LARGE_BYTES:
            skipped = -tensor.data_ptr() % mmap.PAGESIZE
            start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
            _library.madvise(start, size, mmap.MADV_HUGEPAGE)
