"""Plays a stack's playlists on torch's tensors.

Everything is queued on torch's current stream, in memory from torch's allocator, and nothing waits for the device.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfast.backends import Backward, Forward
from rnnfast_kernels.cuda.runtime.blas import Blas
from rnnfast_kernels.cuda.runtime.driver import Device
from rnnfast_kernels.cuda.runtime.layer import Layer
from rnnfast_kernels.cuda.runtime.stack import Copy, Pass, Writer, saved_count
from rnnfast_kernels.cuda.runtime.tiers import Script
from rnnfast_kernels.problem import SKIP, Problem, Strides, Wanted

from . import runtime


@dataclasses.dataclass(frozen=True)
class Program:
    """Implements the back ends' `Program`."""

    problem: Problem
    layers: Sequence[Layer]
    device: Device
    blas: Blas
    description: str
    persistent: bool

    def forward(self, strides: Sequence[Strides]) -> Forward:
        run, saved = self._player(self._writer().forward(strides)), saved_count(self.problem)
        return lambda inputs, outputs: run([*inputs, *outputs])[:saved]

    def backward(self, strides: Sequence[Strides], upstream: Sequence[Strides | None], wanted: Wanted) -> Backward:
        p, written = self.problem, self._writer().backward(strides, upstream, wanted)
        run, place = self._player(written), list(written.buffers).index("gradients")
        rows, pitch = p.steps * p.batch, self.layers[0].gradient_pitch

        def backward(*groups: Sequence[Any]) -> None:
            tensors = [tensor for group in groups for tensor in group]
            planes = run(tensors)[place]
            for total in written.sums:
                parts = planes.as_strided((p.directions, rows, total.width), (rows * pitch, pitch, 1), total.start)
                torch.sum(parts, 0, out=tensors[total.tensor].as_strided((rows, total.width), (total.width, 1)))

        return backward

    def _writer(self) -> Writer:
        return Writer(self.problem, self.layers, Script(self.device, self.blas))

    def _player(self, written: Pass) -> Callable[[list[Any]], list[Tensor]]:
        """From the call's tensors, some of which it may replace by copies, to the pass's buffers."""
        index, bind = self.device.index, self.device.bind
        buffers = [(max(count, 1), getattr(torch, dtype)) for count, dtype in written.buffers.values()]
        play, copies, aligned, multiplies = written.play, written.copies, written.aligned, written.multiplies

        def run(tensors: list[Any]) -> list[Tensor]:
            for copy in copies:
                tensors[copy.tensor] = self._copy(tensors, copy)
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            for k, boundary in aligned:
                if addresses[k] % boundary:
                    tensors[k] = _moved(tensors[k])
                    addresses[k] = tensors[k].data_ptr()
            new = tensors[0].new_empty
            made = [new(count, dtype=dtype) for count, dtype in buffers]
            addresses += [buffer.data_ptr() for buffer in made]
            with runtime.on(index):
                bind()
                play(runtime.stream(index), runtime.blas_handle() if multiplies else 0, addresses)
            return made

        return run

    def _copy(self, tensors: list[Tensor], copy: Copy) -> Tensor:
        p = self.problem
        sequence = tensors[copy.tensor].as_strided((p.steps, p.batch, copy.width), (*copy.strides, 1))
        if not copy.zeroed:
            return sequence.clone(memory_format=torch.contiguous_format)
        skipped = (p.named_inputs(tensors).flags & SKIP).bool().view(p.directions, p.steps, p.batch, 1)
        return torch.where(skipped, 0, sequence).contiguous()


def _moved(tensor: Tensor) -> Tensor:
    """The memory that `tensor` spans, at an address from the allocator."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((extent,), (1,)).clone()
