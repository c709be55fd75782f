"""The CPU back end: allocates a call's tensors and hands their addresses to the kernels, on torch's own threads."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfast.call import Call, Gradients, Needs, Outputs, Unsupported, Upstream, flatten, group_weights
from rnnfast_kernels.cpu.codegen import host
from rnnfast_kernels.cpu.plan.launch import Launcher
from rnnfast_kernels.cpu.plan.schedule import Wanted
from rnnfast_kernels.cpu.runtime.threads import Pool
from rnnfast_kernels.problem import Problem

# Outside Windows this reaches all that torch links to: its own libraries, and libc.
_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
# Part of torch's stable C interface. A pool of our own would fight torch's spinning threads for the cores.
_parallel_for = _library.torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 4 + [ctypes.c_char_p]
pool = Pool(_parallel_for)

Tensors = Sequence[Tensor | None]
_UNSTEERED = (None,) * 5
_LARGE_BYTES = 4 << 20


def plan(problem: Problem, device: torch.device) -> "CpuPlan":
    return _plan(problem, 1 if pool.lost else torch.get_num_threads())


class CpuPlan:
    def __init__(self, problem: Problem, threads: int) -> None:
        if problem.dtype not in ("float32", "float64"):
            raise Unsupported(f"there is no CPU kernel for {problem.dtype}")
        self._problem, self._launcher = problem, Launcher(problem, threads, pool)
        tape_bytes = math.prod(self._launcher.tape_shape) * problem.training
        output_bytes = 4 * problem.steps * problem.batch * problem.hidden
        self._large = sys.platform == "linux" and max(tape_bytes, output_bytes) > _LARGE_BYTES

    @property
    def description(self) -> str:
        problem, division, threads = self._problem, self._launcher.partition, self._launcher.threads
        axes = {"directions": problem.directions, "batch rows": division.groups, "hidden units": division.team}
        split = " and ".join(axis for axis, parts in axes.items() if parts > 1)
        workers = f"{threads} threads over {split}" if threads > 1 else "1 thread"
        return f"CPU kernel: {problem.dtype} in {8 * host.VECTOR_BYTES}-bit vectors, {workers}"

    def forward(self, call: Call) -> tuple[Outputs, tuple[Tensor, ...]]:
        cell, _, _, batch, _, hidden, directions = self._problem[:7]
        inputs, new, (*leading, _), width = (
            _inputs(call),
            call.x.new_empty,
            call.x.shape,
            self._problem.projection or hidden,
        )
        outputs = (
            new(*leading, directions * width),
            new(directions, batch, width),
            new(directions, batch, hidden) if cell.has_c else None,
            new(*leading, directions * hidden) if call.controls.return_cells else None,
        )
        strides = None if inputs[0].is_contiguous() else self._launcher.strides(inputs[0].stride(), None, None, 0)
        tape = self.launch_forward(inputs, outputs, _steering(call), call.controls.zoneout, strides)
        return Outputs._make(outputs), () if tape is None else (tape,)

    def backward(self, call: Call, saved: tuple[Tensor, ...], upstream: Upstream, needs: Needs) -> Gradients:
        inputs, directions = _inputs(call), len(call.weights)
        dy, d_cells = (None if grad is None else _dense_rows(grad) for grad in (upstream.y, upstream.cells))
        dh, dc = (None if grad is None else grad.contiguous() for grad in (upstream.h, upstream.c))
        dx = call.x.new_empty(directions, *call.x.shape) if needs.x else None
        wanted = [needs.state] * 2 + [needs.weights] * (len(inputs) - 3)
        gradients = [
            dx,
            *(torch.empty_like(t) if w and t is not None else None for t, w in zip(inputs[1:], wanted, strict=True)),
        ]
        x, y, cells = (None if t is None else t.stride() for t in (inputs[0], dy, d_cells))
        strides = self._launcher.strides(x, y, cells, call.x.shape[:-1].numel())
        tape, steering, zoneout = saved[0].contiguous(), _steering(call), call.controls.zoneout
        self.launch_backward(inputs, (dy, dh, dc, d_cells), gradients, needs, tape, steering, zoneout, strides)
        if dx is not None:
            dx = dx[0] if directions == 1 else dx[0] + dx[1]
        return Gradients(dx, gradients[1], gradients[2], group_weights(gradients[3:]) if needs.weights else None)

    def launch_forward(
        self,
        inputs: Tensors,
        outputs: Tensors,
        steering: Tensors = _UNSTEERED,
        zoneout: float = 0.0,
        strides: bytes | None = None,
    ) -> Tensor | None:
        """Fills `outputs` and returns the tape. Every tensor is taken to be dense unless `strides` is given."""
        shape = self._launcher.tape_shape
        tape = torch.empty(*shape, dtype=torch.uint8, device="cpu") if self._problem.training else None
        if self._large:
            for tensor in (tape, outputs[0]):
                _prefer_huge_pages(tensor)
        addresses = [0 if t is None else t.data_ptr() for t in (tape, *steering, *outputs, *inputs)]
        self._launcher.run(self._launcher.forward, strides, zoneout, addresses)
        return tape

    def launch_backward(
        self,
        inputs: Tensors,
        upstream: Tensors,
        gradients: Tensors,
        needs: Needs,
        tape: Tensor,
        steering: Tensors = _UNSTEERED,
        zoneout: float = 0.0,
        strides: bytes | None = None,
    ) -> None:
        """Fills `gradients`, which match `inputs` but for a dx per direction."""
        if tape.shape != self._launcher.tape_shape:
            raise RuntimeError("a checkpoint ran a layer again with other sizes, or on another number of threads")
        addresses = [0 if t is None else t.data_ptr() for t in (tape, *steering, *upstream, *inputs, *gradients)]
        wanted = Wanted(needs.x, needs.state or self._problem.steps > 1, needs.weights)
        self._launcher.run(self._launcher.backward(wanted), strides, zoneout, addresses)


_plan = functools.lru_cache(maxsize=4096)(CpuPlan)


def _prefer_huge_pages(tensor: Tensor | None) -> None:
    """A large tensor is fresh memory at every call, and faulting it in 4 KiB at a time can double a layer's time."""
    if tensor is not None and tensor.nbytes > _LARGE_BYTES:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _library.madvise(start, size, mmap.MADV_HUGEPAGE)


def _inputs(call: Call) -> list[Any]:
    x, *others = flatten(call)
    return [_dense_rows(x), *[tensor if tensor is None else tensor.contiguous() for tensor in others]]


def _steering(call: Call) -> Tensors:
    flags, feed_scale, _, seeds, _ = call.controls
    return flags, call.starts, feed_scale, *((None, None) if seeds is None else seeds.unbind())


def _dense_rows(sequence: Tensor) -> Tensor:
    """The kernels take any strides but the last."""
    return sequence if sequence.stride(-1) == 1 else sequence.contiguous()
