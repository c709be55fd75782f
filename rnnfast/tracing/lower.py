"""Turns a trace into a cell's graph: its products, norms and sums along a row become links."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnfast.tracing import vocabulary
from rnnfast.tracing.assemble import Gate, Piece, Values, assemble
from rnnfast.tracing.planes import Misfit, Planes, Shape, place_of
from rnnfast.tracing.record import Recording, Slot, tensor_slots
from rnnfast.tracing.trace import Depends, Trace
from rnnfast_kernels.cell import graph
from rnnfast_kernels.cell.graph import Value
from rnnfast_kernels.cell.operations import equal
from rnnfast_kernels.cell.step import Cell


class Lowered(NamedTuple):
    cell: Cell
    # From a recording, the inputs over all steps and a state, to the cell's sequences and parameters.
    gather: Callable[[Recording, Sequence[Tensor], Tensor], tuple[list[Tensor], list[Tensor]]]
    in_torch: bool  # torch computes something from the input first
    fixed: dict[int, float]  # the recording's numbers that are compiled in
    varying: list[int]  # the slots whose tensors change from step to step
    repeated: list[Any]  # what the step could reach when it was last seen to repeat itself, and its numbers


def lower(recording: Recording, trace: Trace, states: int, variable: set[int]) -> Lowered:
    """`variable` are the numbers to pass as parameters."""
    lowering = _Lowering(recording, trace, states, variable)
    for call in trace.calls:
        if any(trace.depends[slot.index] is Depends.STATE for slot in tensor_slots(call.results)):
            lowering.run(call)
    shape = lowering.batch, lowering.hidden
    updates = [lowering.planes(slot, shape)[0] for slot in recording.results]
    cell, used, recipes = assemble(updates, lowering.gates, lowering.vectors, lowering.hidden)
    rows = [lowering.sequences[k] for k in used]
    per_step = [slot is not None and trace.depends[slot.index] is Depends.INPUT for slot, _ in rows]
    hoisted = [slot for (slot, _), varies in zip(rows, per_step, strict=True) if slot and varies]
    over_all_steps = trace.over_all_steps(hoisted)

    def gather(recording: Recording, inputs: Sequence[Tensor], like: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        values = Values(over_all_steps(recording, inputs), recording.numbers, like, len(inputs[0]))
        sequences = [_sequence(values, *row, varies) for row, varies in zip(rows, per_step, strict=True)]
        return sequences, [recipe(values) for recipe in recipes]

    varying = [k for k, depends in enumerate(trace.depends) if depends is not Depends.PARAMETERS]
    return Lowered(cell, gather, any(slot in trace.origins for slot in hoisted), lowering.fixed, varying, [])


def _sequence(values: Values, slot: Slot | None, shape: Shape, varies: bool) -> Tensor:
    """(T, B, n) from a tensor that broadcasts to `shape` at each step."""
    tensor = values.like.new_zeros(()) if slot is None else values.tensors[slot.index]
    if not tensor.is_floating_point() or not tensor.dim():
        tensor = tensor.to(values.like)
    if varies and tensor.shape[1:] == shape and len(shape) == 2:
        return tensor
    tensor = tensor if varies else tensor[None]
    tensor = tensor[(slice(None), *[None] * (1 + len(shape) - tensor.dim()))].expand(-1, *shape)
    return tensor.reshape(len(tensor), len(values.like), -1).expand(values.steps, -1, -1)


class _Lowering(Planes):
    def _product(self, source: Slot, weight: Slot, layout: str, bias: Slot | None = None) -> list[Value]:
        shape = self._shape(weight)
        rows = shape[0] * shape[1] if layout == "diagonal" else shape[layout == "columns"]
        if self._trace.depends[weight.index] is not Depends.PARAMETERS or len(shape) != 2 + (layout == "diagonal"):
            raise Misfit
        parts, start, sums = self._operands(source), 0, []
        for value, width in parts:
            columns = None if len(parts) == 1 else (start, start + width)
            pieces = [Piece(weight, plane, (), layout, columns) for plane in range(self._count((self.batch, rows)))]
            sums.append([self._gate(Gate(value, piece)) for piece in pieces])
            start += width
        if bias is not None:
            sums[0] = [
                self._with_bias(a + b) for a, b in zip(sums[0], self.planes(bias, (self.batch, rows)), strict=True)
            ]
        return [functools.reduce(Value.__add__, terms) for terms in zip(*sums, strict=True)]

    def _operands(self, source: Slot) -> list[tuple[Value, int]]:
        """The sources of the links that make up a product with this tensor, and their widths."""
        shape, origin = self._shape(source), self._trace.origins.get(source)
        on_state = self._trace.depends[source.index] is Depends.STATE
        if shape[:-1] != (self.batch,) or (on_state and self._is_narrow(shape)):
            raise Misfit
        if not on_state:
            return [(graph.sequence(place_of(self.sequences, (source, shape))), shape[1])]
        if origin and self._side_by_side(origin):
            return [part for slot in origin.args[0] for part in self._operands(slot)]
        return [(plane, self.hidden) for plane in self.planes(source, shape)]

    def _mean(self, planes: Sequence[Value], factor: float) -> Value:
        """A sum along the row, as a product with a matrix of one number."""
        matrix = Piece(factor, 0, (self.hidden, self.hidden))
        return self._gate(Gate(functools.reduce(Value.__add__, planes), matrix, together=(factor, *planes)))

    def _linear_(self, input: Slot, weight: Slot, bias: Slot | None = None) -> list[Value]:
        return self._product(input, weight, "rows", bias)

    def _matmul_(self, input: Slot, other: Slot) -> list[Value]:
        return self._product(input, other, "columns")

    _mm_ = _matmul_

    def _addmm_(self, input: Slot, mat1: Slot, other: Slot) -> list[Value]:
        return self._product(mat1, other, "columns", input)

    def _block_linear_(self, input: Slot, weight: Slot) -> list[Value]:
        heads, rows, columns = self._shape(weight)
        parts = self._operands(input)
        if rows != columns or len(parts) > 1 or parts[0][0].operation == "sequence":
            return self._product(input, weight, "diagonal")
        if self._trace.depends[weight.index] is not Depends.PARAMETERS:
            raise Misfit
        return [self._gate(Gate(parts[0][0], Piece(weight, layout="blocks"), heads=heads))]

    def _row(self, input: Slot, dim: Any) -> tuple[list[Value], int]:
        """The planes and the width of a (B, n) function of the state, for an operation along its rows."""
        shape = self._shape(input)
        if self._trace.depends[input.index] is not Depends.STATE or self._is_narrow(shape):
            raise Misfit
        if shape[:-1] != (self.batch,) or dim is True or dim not in (1, -1, (1,), (-1,)):  # `var(True)` has no axis
            raise Misfit
        return self.planes(input, shape), shape[1]

    def _sum_(self, input: Slot, dim: Any, keepdim: bool = False) -> list[Value]:
        return [self._mean(self._row(input, dim)[0], 1.0)]

    def _mean_(self, input: Slot, dim: Any, keepdim: bool = False) -> list[Value]:
        planes, width = self._row(input, dim)
        return [self._mean(planes, 1 / width)]

    def _var_(
        self, input: Slot, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
    ) -> list[Value]:
        (planes, width), (mean,) = self._row(input, dim), self._mean_(input, dim)
        count = width - (unbiased if correction is None else self._number(correction, fixed=True))
        return [self._mean([(plane - mean) * (plane - mean) for plane in planes], 1 / count)]

    def _std_(self, *args: Any, **kwargs: Any) -> list[Value]:
        """Like torch's, it has a gradient of zero at zero."""
        (variance,) = self._var_(*args, **kwargs)
        return [equal(variance, 0, 0, vocabulary.sqrt(equal(variance, 0, 1, variance)))]

    def _glu_(self, input: Slot, dim: int = -1) -> list[Value]:
        planes = self._row(input, dim)[0]
        halves = zip(planes[: len(planes) // 2], planes[len(planes) // 2 :], strict=True)
        return [value * vocabulary.sigmoid(gate) for value, gate in halves]

    def _rms_norm_(
        self, input: Slot, normalized_shape: Any, weight: Slot | None = None, eps: Any = None
    ) -> list[Value]:
        planes, width = self._row(input, -len(normalized_shape))
        dtype = torch.promote_types(self._tensors[input.index].dtype, torch.float32)
        eps = torch.finfo(dtype).eps if eps is None else self._number(eps)
        scale = 1 / vocabulary.sqrt(self._mean([plane * plane for plane in planes], 1 / width) + eps)
        gains = self.planes(weight, self._shape(input)) if weight else [graph.ONE] * len(planes)
        return [plane * scale * gain for plane, gain in zip(planes, gains, strict=True)]

    def _layer_norm_(
        self, input: Slot, normalized_shape: Any, weight: Slot | None = None, bias: Slot | None = None, eps: Any = 1e-5
    ) -> list[Value]:
        shape, eps = self._shape(input), self._number(eps, fixed=True)
        if shape != (self.batch, *normalized_shape) or len(shape) != 2 or self._is_narrow(shape):
            raise Misfit
        planes = self.planes(input, shape)
        gains, biases = (None if slot is None else self.planes(slot, shape) for slot in (weight, bias))
        gates = [self.gates[plane.detail[0]] for plane in planes if plane.operation == "linked"]
        bare = [gate for gate in gates if gate == Gate(gates[0].source, gate.weight) and gate.weight]
        learnt = all(value.operation == "vector" for value in (*(gains or ()), *(biases or ())))
        on_state = self._trace.depends[input.index] is Depends.STATE
        if learnt and (len(set(bare)) == len(planes) or (len(planes) == 1 and on_state)):  # a link has such a norm
            pieces = [[self.vectors[v.detail[0]] for v in group] if group else None for group in (gains, biases)]
            together = (*planes, weight, bias, eps)
            return [
                self._gate(
                    gate._replace(
                        gain=pieces[0][k] if pieces[0] else Piece(1.0),
                        bias=pieces[1][k] if pieces[1] else None,
                        together=together,
                        epsilon=eps,
                    )
                )
                for k, gate in enumerate(bare or [Gate(planes[0])])
            ]
        if not on_state:
            raise Misfit
        (mean,), (variance,) = self._mean_(input, 1), self._var_(input, 1, False)
        normal = [(plane - mean) * (1 / vocabulary.sqrt(variance + eps)) for plane in planes]
        return [value * (gains[k] if gains else 1) + (biases[k] if biases else 0) for k, value in enumerate(normal)]
