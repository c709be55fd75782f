"""How each tier runs the recurrence: one persistent launch, or a product and a launch per step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnnfast_kernels.cuda.plan import planner
from rnnfast_kernels.cuda.plan.arguments import STATISTICS, Arguments, Parameters, pitch, planes
from rnnfast_kernels.cuda.plan.geometry import ROWS, SIGNAL_BYTES, Geometry
from rnnfast_kernels.cuda.plan.planner import STEP_THREADS
from rnnfast_kernels.cuda.runtime.driver import Kernel
from rnnfast_kernels.problem import Problem

from .blas import Blas, Matrix

NORM_SHARED = 8 * STEP_THREADS // 32  # a partial sum per warp


class Queue(NamedTuple):
    """Where a call's work goes."""

    stream: int
    handle: int  # cuBLAS's, bound to that stream


class Persistent:
    """One pass of the block, the cluster or the grid tier."""

    def __init__(self, kernel: Kernel, geometry: Geometry, problem: Problem, tiles: int) -> None:
        groups = planner.groups(problem.batch, tiles)
        self.tiles, self.rows, self.projects = tiles, groups * ROWS, geometry.inputs > 0
        self._kernel, self._shared = kernel, geometry.shared(tiles)
        self._grid = (groups * geometry.blocks, problem.directions, 1)
        groups *= problem.directions
        self._signal_bytes = groups * SIGNAL_BYTES if geometry.tier == "grid" else 0
        self._mail_bytes = groups * tiles * 2 * geometry.mail_bytes
        self.description = f"{groups} x {geometry.blocks} blocks of {geometry.threads} threads"

    def run(self, stream: int, arguments: Arguments, parameters: Sequence[Parameters], like: Tensor) -> None:
        if self._signal_bytes:
            # Made for each call, so that calls on several streams, and each replay of a graph, count from zero.
            signals = like.new_zeros(self._signal_bytes, dtype=torch.uint8)
            mail = like.new_empty(self._mail_bytes, dtype=torch.uint8)
            arguments = arguments._replace(signals=signals.data_ptr(), mail=mail.data_ptr())
        self._kernel.launch(self._grid, self._shared, stream, (*arguments, *parameters[0], *parameters[-1]))


class Stepwise:
    """One pass of the step tier. `kernels` are a step's main kernel, after its opening one if it has two."""

    projects = False

    def __init__(self, kernels: Sequence[Kernel], blas: Blas, problem: Problem, size: int) -> None:
        cell, hidden = problem.cell, problem.hidden
        *self._opening, self._main = kernels
        self._blas, self._problem, self._size = blas, problem, size
        self._planes = planes(cell, problem.training)
        self._direct = cell.recurrent_gates * hidden  # the rows of weight_hh that multiply h itself
        self._grid = (problem.batch, problem.directions, 1 if cell.layer_norm else -(-hidden // STEP_THREADS))
        self._shared = NORM_SHARED if cell.layer_norm else 0
        self.scratch_pitch = pitch(self._planes.scratch * hidden + STATISTICS)

    def new_scratch(self, like: Tensor) -> Tensor:
        p = self._problem
        return like.new_empty(p.directions, p.steps if self._planes.keeps_scratch else 1, p.batch, self.scratch_pitch)

    def forward(self, queue: Queue, a: Arguments, parameters: Sequence[Parameters]) -> None:
        """`a.feed`, if there is a feed scale, holds the initial h times that scale."""
        multiply, batch, hidden, layout = self._blas.multiply, a.batch, a.hidden, self._planes

        def scratch(d: int, step: int, plane: int) -> Matrix:
            row = self._row(a, d, step) if layout.keeps_scratch else d * batch
            return a.scratch + self._size * (row * self.scratch_pitch + plane * hidden), self.scratch_pitch

        for step in range(a.span):
            if step or a.h_in:
                feed = a.feed or (a.h_out if step else a.h_in)
                for d, p in enumerate(parameters):
                    out, h = scratch(d, step, 0), self._state(feed, d)
                    multiply(queue.handle, "NT", out, h, (p.weight_hh, hidden), batch, self._direct, hidden)
            values = (*a._replace(step=step), *parameters[0], *parameters[-1])
            for opening in self._opening:
                opening.launch(self._grid, self._shared, queue.stream, values)
                for d, p in enumerate(parameters):
                    out, inner = scratch(d, step, layout.mixed), scratch(d, step, layout.inner)
                    multiply(queue.handle, "NT", out, inner, self._candidate_weights(p), batch, hidden, hidden)
            self._main.launch(self._grid, self._shared, queue.stream, values)

    def backward(self, queue: Queue, a: Arguments, parameters: Sequence[Parameters], needs_state: bool) -> None:
        multiply, batch, hidden, layout = self._blas.multiply, a.batch, a.hidden, self._planes
        length = pitch(layout.gradients * hidden)

        def gradient(d: int, step: int, gate: int) -> Matrix:
            offset = self._row(a, d, step) * length + (layout.d_recurrent_product + gate) * hidden
            return a.gradients + self._size * offset, length

        for step in reversed(range(a.span)):
            values = (*a._replace(step=step), *parameters[0], *parameters[-1])
            for opening in self._opening:
                opening.launch(self._grid, self._shared, queue.stream, values)
                for d, p in enumerate(parameters):
                    out, d_mixed = self._state(a.d_inner, d), gradient(d, step, layout.mixed)
                    multiply(queue.handle, "NN", out, d_mixed, self._candidate_weights(p), batch, hidden, hidden)
            self._main.launch(self._grid, self._shared, queue.stream, values)
            if step or needs_state:
                for d, p in enumerate(parameters):
                    out, d_gates = self._state(a.feed, d), gradient(d, step, 0)
                    multiply(queue.handle, "NN", out, d_gates, (p.weight_hh, hidden), batch, hidden, self._direct)
        if needs_state:
            values = (*a._replace(step=-1), *parameters[0], *parameters[-1])
            self._main.launch(self._grid, self._shared, queue.stream, values)

    @staticmethod
    def _row(a: Arguments, d: int, step: int) -> int:
        """The first row of a step in a (D, span, B) buffer."""
        return (d * a.span + (a.span - 1 - step if d else step)) * a.batch

    def _state(self, address: int, d: int) -> Matrix:
        """One direction of a (D, B, H) buffer."""
        return address + self._size * d * self._problem.batch * self._problem.hidden, self._problem.hidden

    def _candidate_weights(self, p: Parameters) -> Matrix:
        return p.weight_hh + self._size * self._direct * self._problem.hidden, self._problem.hidden
