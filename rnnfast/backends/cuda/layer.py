"""One layer on a GPU: its buffers, the large products over all steps, and the recurrence between them.

Everything is queued on torch's current stream, in memory from torch's allocator, and nothing waits for the device.
"""

from typing import Any

import torch
from torch import Tensor

from rnnfast.call import Call, Gradients, Needs, Outputs, Upstream, Weights
from rnnfast_kernels import noise
from rnnfast_kernels.cuda.plan.arguments import HALVES, SIZES, Arguments, Parameters, alignment, pitch, planes
from rnnfast_kernels.cuda.runtime.driver import Device
from rnnfast_kernels.problem import SKIP, Problem

from . import runtime
from .blas import Blas, Matrix
from .tiers import Persistent, Queue, Stepwise

CHUNK_BYTES = 2**28  # inference projects its input this much at a time


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class LayerPlan:
    """Implements `Plan`. `passes` holds the forward recurrence, then in training the backward one."""

    def __init__(
        self, problem: Problem, device: Device, blas: Blas, passes: list[Persistent | Stepwise], description: str
    ) -> None:
        self.description = description
        self._problem, self._device, self._blas, self._passes = problem, device, blas, passes
        self._planes = planes(problem.cell, problem.training)
        self._size = SIZES[problem.dtype]
        self._pitch = pitch(self._planes.records * problem.hidden)
        self._rows = problem.cell.gates * problem.hidden
        self._alignment, self._input_alignment = (alignment(n, problem.dtype) for n in (problem.hidden, problem.inputs))
        step_bytes = problem.directions * problem.batch * self._pitch * self._size
        self._chunk = problem.steps if problem.training else min(problem.steps, max(1, CHUNK_BYTES // step_bytes))

    def forward(self, call: Call) -> tuple[Outputs, tuple[Tensor, ...]]:
        cell, steps, batch, hidden, directions = (
            self._problem.cell,
            self._problem.steps,
            self._problem.batch,
            self._problem.hidden,
            self._problem.directions,
        )
        new = call.x.new_empty
        out = Outputs(
            new(steps, batch, directions * hidden),
            new(directions, batch, hidden),
            new(directions, batch, hidden) if cell.has_c else None,
            new(steps, batch, directions * hidden) if self._problem.cells else None,
        )
        with runtime.on(self._device.index):
            self._device.bind()
            saved = (self._project_in_kernel if self._passes[0].projects else self._project_in_cublas)(call, out)
        return out, saved if self._problem.training else ()

    def _project_in_kernel(self, call: Call, out: Outputs) -> tuple[Any, ...]:
        """The whole forward pass is one launch, which reads x where it lies. Returns what backward needs."""
        p, tier, x = self._problem, self._passes[0], self._aligned(call.x, self._input_alignment)
        assert isinstance(tier, Persistent)
        records = x.new_empty(p.directions, p.steps, p.batch, self._pitch) if p.training else None
        tensors = (records, out.y, out.cells, _dense(call.h), _dense(call.c), out.h, out.c)
        (_held, parameters), (x_step, x_row, _) = self._weights(call), x.stride()
        arguments = self._arguments(call, 0, p.steps, tensors, tier.tiles, x.data_ptr(), x_step, x_row)
        tier.run(runtime.stream(self._device.index), arguments, parameters, x)
        return (records,)

    def _project_in_cublas(self, call: Call, out: Outputs) -> tuple[Any, ...]:
        tier, p = self._passes[0], self._problem
        steps, batch, inputs, directions = p.steps, p.batch, p.inputs, p.directions
        x, h, c = self._input(call), _dense(call.h), _dense(call.c)
        (weights, parameters), queue = self._weights(call), self._queue()
        records = x.new_empty(directions, self._chunk, batch, self._pitch)
        scratch = tier.new_scratch(x) if isinstance(tier, Stepwise) else None
        for first in range(0, steps, self._chunk):
            span = min(self._chunk, steps - first)
            for d, w in enumerate(weights):
                rows = self._input_rows(x, d, steps - first - span if d else first)
                factors = self._plane(records, d * span, 0), rows, (w.weight_ih.data_ptr(), inputs)
                self._blas.multiply(queue.handle, "NT", *factors, span * batch, self._rows, inputs)
            tensors = (records, out.y, out.cells, h, c, out.h, out.c)
            if isinstance(tier, Persistent):
                tier.run(queue.stream, self._arguments(call, first, span, tensors, tier.tiles), parameters, x)
            else:
                scale, carry = call.controls.feed_scale, self._new_carry(out.h) if span > 1 else None
                feed = None if scale is None else torch.empty_like(scale) if h is None else h * scale
                buffers = {"scratch": _address(scratch), "feed": _address(feed), "carry": _address(carry)}
                tier.forward(queue, self._arguments(call, first, span, tensors, **buffers), parameters)
            h, c = out.h, out.c
        return (records, x, scratch) if self._planes.keeps_scratch else (records, x)

    def backward(self, call: Call, saved: tuple[Tensor, ...], upstream: Upstream, needs: Needs) -> Gradients:
        problem, tier, layout = self._problem, self._passes[1], self._planes
        steps, batch, inputs, hidden, directions = (
            problem.steps,
            problem.batch,
            problem.inputs,
            problem.hidden,
            problem.directions,
        )
        records = saved[0]
        weights, parameters = self._weights(call)
        new = records.new_empty
        gradients = new(directions, steps, batch, pitch(layout.gradients * hidden))
        dh = new(directions, batch, hidden)
        dc = new(directions, batch, hidden) if problem.cell.has_c else None
        dy, d_cells = (None if grad is None else self._aligned(grad, self._alignment) for grad in upstream[::3])
        tensors = (records, dy, _dense(d_cells), _dense(upstream.h), _dense(upstream.c), dh, dc)
        y_step, y_row, _ = (0, 0, 0) if dy is None else dy.stride()
        fields = {"gradients": gradients.data_ptr(), "y_step": y_step, "y_row": y_row}
        bias_sums = dx = d_weights = None

        with runtime.on(self._device.index):
            self._device.bind()
            queue = self._queue()
            if isinstance(tier, Persistent):
                if needs.weights and problem.bias:
                    bias_sums = new(tier.rows, directions, 2, self._rows)
                fields.update(tiles=tier.tiles, bias_sums=_address(bias_sums))
                tier.run(queue.stream, self._arguments(call, 0, steps, tensors, **fields), parameters, records)
            else:
                feed, d_inner = torch.empty_like(dh), torch.empty_like(dh) if problem.cell.two_phase else None
                carry = self._new_carry(dh)
                fields.update(
                    carry=_address(carry),
                    scratch=_address(saved[2] if layout.keeps_scratch else None),
                    feed=feed.data_ptr(),
                    d_inner=_address(d_inner),
                )
                tier.backward(queue, self._arguments(call, 0, steps, tensors, **fields), parameters, needs.state)

            if needs.x:
                dx = new(steps, batch, inputs)
                for d, w in enumerate(weights):
                    d_product = self._plane(gradients, d * steps, layout.d_input_product)
                    factors = (dx.data_ptr(), inputs), d_product, (w.weight_ih.data_ptr(), inputs)
                    self._blas.multiply(queue.handle, "NN", *factors, steps * batch, inputs, self._rows, add=d > 0)
            if needs.weights:
                saved = saved if len(saved) > 1 else (records, self._input(call))
                matrices = [self._matrix_gradients(queue, call, d, saved, gradients) for d in range(directions)]
                if bias_sums is None:
                    vectors = [self._vector_gradients(d, saved, gradients) for d in range(directions)]
                else:
                    vectors = [both.unbind() for both in bias_sums.sum(0).unbind()]
                d_weights = tuple(Weights(*m, *v) for m, v in zip(matrices, vectors, strict=True))
        if not needs.state:
            return Gradients(dx, None, None, d_weights)
        return Gradients(dx, None if call.h is None else dh, None if call.c is None else dc, d_weights)

    def _matrix_gradients(
        self, queue: Queue, call: Call, d: int, saved: tuple[Tensor, ...], gradients: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of weight_ih and weight_hh: each product's gradient, transposed, times what fed it."""
        cell, steps, batch, inputs, hidden = (
            self._problem.cell,
            self._problem.steps,
            self._problem.batch,
            self._problem.inputs,
            self._problem.hidden,
        )
        layout, (records, x, *scratch) = self._planes, saved
        d_ih, d_hh = x.new_empty(self._rows, inputs), x.new_empty(self._rows, hidden)

        def contract(out: Tensor, plane: int, fed: Matrix) -> None:
            rows, columns = out.shape
            d_product = self._plane(gradients, d * steps, plane)
            self._blas.multiply(
                queue.handle, "TN", (out.data_ptr(), columns), d_product, fed, rows, columns, steps * batch
            )

        contract(d_ih, layout.d_input_product, self._input_rows(x, d, 0))
        fed = self._plane(records, d * steps, layout.h)
        if call.controls.feed_scale is not None:
            scaled = (self._view(records[d], layout.h, 1) * call.controls.feed_scale[d]).contiguous()
            fed = scaled.data_ptr(), hidden
        if cell.reset_after:
            contract(d_hh, layout.d_recurrent_product, fed)
        else:
            contract(d_hh[:-hidden], layout.d_recurrent_product, fed)
            inner = self._plane(scratch[0], d * steps, layout.inner)
            contract(d_hh[-hidden:], layout.d_recurrent_product + layout.mixed, inner)
        return d_ih, d_hh

    def _vector_gradients(self, d: int, saved: tuple[Tensor, ...], gradients: Tensor) -> tuple[Any, ...]:
        """The gradients of the biases and of layer norm's parameters, in the order of `Weights`."""
        cell, layout, over = self._problem.cell, self._planes, (0, 1)
        d_input, d_recurrent = (self._view(gradients[d], plane, cell.gates) for plane in (0, layout.d_recurrent))
        found: list[Tensor | None] = [d_input.sum(over), d_recurrent.sum(over)] if self._problem.bias else [None, None]
        if cell.layer_norm:
            records, scratch = saved[0][d], saved[2][d]
            found.append((d_input * self._view(records, 0, cell.gates)).sum(over))
            found.append((d_recurrent * self._view(scratch, 0, cell.gates)).sum(over))
            if cell.has_c:
                d_mixed = self._view(gradients[d], layout.d_mixed, 1)
                found.append((d_mixed * self._view(scratch, layout.mixed, 1)).sum(over))
                found.append(d_mixed.sum(over))
        return tuple(found)

    def _queue(self) -> Queue:
        return Queue(runtime.stream(self._device.index), runtime.blas_handle())

    def _new_carry(self, state: Tensor) -> Tensor | None:
        return state.new_empty(2, *state.shape, dtype=torch.float32) if self._problem.dtype in HALVES else None

    def _input(self, call: Call) -> Tensor:
        """A contiguous x: (T, B, I), or (D, T, B, I) with zeros in the skipped steps.

        The kernels ignore those steps, but a NaN there times a zero gradient would still ruin that of weight_ih.
        """
        flags = call.controls.flags
        if flags is None or not self._problem.training:
            return call.x.contiguous()
        return torch.where((flags & SKIP).bool().unsqueeze(-1), 0, call.x).contiguous()

    def _aligned(self, sequence: Tensor, boundary: int) -> Tensor:
        """A (T, B, n) tensor with contiguous, aligned rows. An axis that is broadcast, as after a sum, stays so."""
        step, row, unit = sequence.stride()
        if unit == 1 and (sequence.data_ptr() | (step | row) * self._size) % boundary == 0:
            return sequence
        distinct = sequence[: None if step else 1, : None if row else 1]
        return distinct.clone(memory_format=torch.contiguous_format).expand_as(sequence)

    def _weights(self, call: Call) -> tuple[list[Weights], list[Parameters]]:
        """Contiguous, aligned weights, to be held until the launch, and their addresses."""
        weights, parameters = [], []
        for w in call.weights:
            found = Parameters._make([0 if t is None else t.data_ptr() if t.is_contiguous() else -1 for t in w[:8]])
            if -1 in found or found.weight_ih % self._input_alignment or found.weight_hh % self._alignment:
                w = Weights._make([None if t is None else t.clone(memory_format=torch.contiguous_format) for t in w])
                found = Parameters._make(map(_address, w[:8]))
            weights.append(w)
            parameters.append(found)
        return weights, parameters

    def _arguments(
        self, call: Call, first: int, span: int, tensors: tuple[Tensor | None, ...], *following: int, **more: int
    ) -> Arguments:
        """`tensors` are those of the fields from `records` to `c_out`. `following` starts at `tiles`."""
        p, (flags, feed_scale, zoneout, seeds, _) = self._problem, call.controls
        addresses = [0 if t is None else t.data_ptr() for t in (*tensors, flags, feed_scale, seeds)]
        threshold = round(zoneout * 2**noise.BITS)
        values: list[Any] = [p.steps, p.batch, p.hidden, p.directions, first, span, *addresses, threshold, zoneout]
        return Arguments(*values, *following, **more)

    def _plane(self, buffer: Tensor, step: int, plane: int) -> Matrix:
        """A (D, span, B, pitch) buffer as a matrix, from a plane of the `step`-th of its D * span steps onwards."""
        length = buffer.stride(2)
        return buffer.data_ptr() + self._size * (
            step * self._problem.batch * length + plane * self._problem.hidden
        ), length

    def _input_rows(self, x: Tensor, d: int, t: int) -> Matrix:
        """What `_input` gave for direction d as a matrix, from step t onwards."""
        p = self._problem
        return x.data_ptr() + self._size * (d * p.steps * (x.dim() == 4) + t) * p.batch * p.inputs, p.inputs

    def _view(self, rows: Tensor, plane: int, count: int) -> Tensor:
        return rows.narrow(-1, plane * self._problem.hidden, count * self._problem.hidden)
