"""Frozen weights on the CPU: from a stack's parameters to the one block of bytes that its kernels read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rnnfast.backends import cpu
from rnnfast_kernels.cpu.plan.packing import Stored, packing, store
from rnnfast_kernels.problem import Problem, Strides


def stored(problem: Problem, parameters: Sequence[Sequence[Tensor]]) -> list[Stored]:
    """Each layer and direction's parameters, rounded."""
    return [store(problem, [tensor.detach().float().contiguous().numpy() for tensor in entry]) for entry in parameters]


def pack(problem: Problem, arrays: Sequence[Stored]) -> Tensor:
    """The block. It also compiles every stage that a call can need, which no size has a part in."""
    outputs = range(min(2, problem.cell.states) + 1) if problem.outputs else (0, 1)
    for count in outputs[problem.outputs :]:
        for initial in (False, True):
            for flags, packed in ((False, 0), (True, 0), (True, 1))[: 3 if problem.outputs else 1]:
                call = problem._replace(outputs=count, initial=initial, flags=flags, packed=packed)
                cpu.CpuProgram(call, 1).forward([Strides(0, 0)])
    return torch.from_numpy(packing(problem).pack(arrays))


def unpack(problem: Problem, block: Tensor) -> list[Stored]:
    return packing(problem).unpack(block.numpy())


def size(problem: Problem) -> int:
    return packing(problem).size
