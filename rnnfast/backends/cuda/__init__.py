"""The CUDA back end: chooses kernels for a problem, builds and checks them once, and hands out programs."""

import importlib.util
from collections.abc import Iterator

import torch

from rnnfast.backends import KernelFailure, Program, Unsupported
from rnnfast_kernels.problem import Problem

from . import runtime

MAX_SIZE = 2**31 - 1  # cuBLAS and the kernels count rows in 32 bits


def conditions(cudnn: bool) -> bool:
    """Whether products in float32 may use TF32."""
    return runtime.allows_tf32(cudnn)


def programs(problem: Problem, device: torch.device, conditions: bool) -> Iterator[Program]:
    if problem.directions * problem.steps * problem.batch > MAX_SIZE:
        raise Unsupported(f"the CUDA kernels take at most {MAX_SIZE:,} steps over all sequences and directions")
    if problem.layers > 1 and not problem.cell.links[0].weight:
        raise Unsupported("the CUDA kernels stack only cells that multiply their input by a weight")
    if torch.version.hip:
        raise Unsupported("the GPU kernels are for NVIDIA devices")
    if importlib.util.find_spec("numba_cuda") is None:
        extra = "cu12" if (torch.version.cuda or "").startswith("12") else "cu13"
        raise KernelFailure(f'the CUDA kernels need numba-cuda: in rnnfast\'s source folder, pip install ".[{extra}]"')

    from . import loading  # needs the packages that come with numba-cuda

    return loading.programs(problem, device, conditions)
