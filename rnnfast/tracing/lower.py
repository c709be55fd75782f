"""Turns a trace into a cell's graph.

A tensor with n times H numbers for each of the B rows becomes n values of the graph, its planes. One with a single
number for each row becomes one value, the same for every unit.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnfast.tracing import vocabulary
from rnnfast.tracing.assemble import Gate, Piece, Values, assemble
from rnnfast.tracing.record import Call, Number, Recording, Slot, Unfusable, decode, tensor_slots
from rnnfast.tracing.trace import Depends, Trace, name_of
from rnnfast_kernels.cell import graph
from rnnfast_kernels.cell.graph import Value
from rnnfast_kernels.cell.step import Cell

Shape = tuple[int, ...]
_FIXED_NUMBERS = ("pow", "rpow", "dropout")  # what these do depends on the values of their floats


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
    tensor = tensor if tensor.is_floating_point() else tensor.to(values.like.dtype)
    if varies and tensor.shape[1:] == shape and len(shape) == 2:
        return tensor
    tensor = tensor if varies else tensor[None]
    tensor = tensor[(slice(None), *[None] * (1 + len(shape) - tensor.dim()))].expand(-1, *shape)
    return tensor.reshape(len(tensor), len(values.like), -1).expand(values.steps, -1, -1)


class _Lowering:
    def __init__(self, recording: Recording, trace: Trace, states: int, variable: set[int]) -> None:
        self._tensors, self._numbers, self._trace, self._variable = (
            recording.tensors,
            recording.numbers,
            trace,
            variable,
        )
        first = recording.tensors[trace.inputs]
        self.batch, self.hidden = first.shape
        halves = (torch.float16, torch.bfloat16, torch.float32)
        self._floats = (
            halves if any(call.modes[1] for call in trace.calls) and first.dtype in halves else (first.dtype,)
        )
        self._known = {trace.inputs + k: [graph.state(k)] for k in range(states)}
        self.fixed: dict[int, float] = {}
        self.gates: list[Gate] = []
        self.vectors: list[Piece] = []
        self.sequences: list[tuple[Slot | None, Shape]] = []
        self._rows(None, (self.batch, self.hidden))

    def run(self, call: Call) -> None:
        """Finds the planes of a call's results."""
        name, results = name_of(call), [*tensor_slots(call.results)]
        module = getattr(call.function, "__module__", None) or "torch"
        known = module.partition(".")[0] in ("torch", "rnnfast")
        dtype = self._tensors[results[0].index].dtype
        if dtype not in self._floats and not (dtype is torch.bool and name not in vocabulary.FUNCTIONS):
            raise Unfusable(f"{name}, which gives {dtype} in a step of {self._floats[-1]}")
        try:
            if known and name in vocabulary.ARRANGEMENTS:
                found = self._arranged(call)
            elif known and (method := getattr(self, f"_{name}_", None)):
                found = [method(*call.args, **dict(call.kwargs))]
            elif known and (function := vocabulary.FUNCTIONS.get(name) or vocabulary.PREDICATES.get(name)):
                found = [self._pointwise(call, name, function)]
            else:
                raise Unfusable(name)
        except (TypeError, _Misfit) as error:
            raise Unfusable(f"{name} with these arguments or shapes") from error
        self._known.update(zip((slot.index for slot in results), found, strict=True))

    def planes(self, slot: Slot, shape: Shape) -> list[Value]:
        """Of a tensor broadcast to `shape`."""
        count, depends, own = self._count(shape), self._trace.depends[slot.index], self._shape(slot)
        if depends is Depends.INPUT and slot.index not in self._known and self._stays_in_kernel(slot):
            try:
                self.run(self._trace.origins[slot])
            except Unfusable:
                return self._rows(slot, shape)
        if (found := self._known.get(slot.index)) is not None:
            if own == shape:
                return found
            return found * count if self._is_narrow(own) else self._pick(found, self._indices(own, 0).expand(shape))
        if depends is Depends.STATE:  # a `cat` that only a product can take
            raise _Misfit
        places = torch.arange(math.prod(own), device="cpu").view(own).expand(shape).reshape(self.batch, -1)
        if depends is Depends.INPUT or (places != places[0]).any() or len(shape) > 2:
            return self._rows(slot, shape)
        row = (1, count * self.hidden)
        return [self._vector(Piece(slot, plane if math.prod(own) > 1 else 0, row)) for plane in range(count)]

    def _stays_in_kernel(self, slot: Slot) -> bool:
        """Whether a function of the input alone is worth trying in the graph, where it costs no memory."""
        call = self._trace.origins.get(slot)
        operands = [self._tensors[other.index] for other in self._trace.operands(call)] if call else []
        plain = all(tensor.dtype in self._floats for tensor in operands)
        return bool(call) and plain and math.prod(self._shape(slot)) % (self.batch * self.hidden) == 0

    def _shape(self, slot: Slot) -> Shape:
        return tuple(self._tensors[slot.index].shape)

    def _is_narrow(self, shape: Shape) -> bool:
        return math.prod(shape) == self.batch and shape[-1:] == (1,) and self.hidden > 1

    def _count(self, shape: Shape) -> int:
        count, left = divmod(math.prod(shape), self.batch * self.hidden)
        if self._is_narrow(shape):
            return 1
        if left or not count:
            raise _Misfit
        return count

    def _number(self, slot: Slot | float, fixed: bool = False) -> Any:
        if not isinstance(slot, Number):
            return slot
        if slot.index in self._variable and not fixed:
            return self._vector(Piece(slot))
        return self.fixed.setdefault(slot.index, self._numbers[slot.index])

    def _vector(self, piece: Piece) -> Value:
        return graph.vector(_place(self.vectors, piece))

    def _gate(self, gate: Gate) -> Value:
        return graph.linked(_place(self.gates, gate), 0)

    def _rows(self, slot: Slot | None, shape: Shape) -> list[Value]:
        """A tensor that torch supplies for every step."""
        shape = (*shape[:-1], self.hidden) if self._is_narrow(shape) else shape
        source, count = graph.sequence(_place(self.sequences, (slot, shape))), self._count(shape)
        return [self._gate(Gate(source, together=(source,), plane=plane)) for plane in range(count)]

    def _pointwise(self, call: Call, name: str, function: Callable[..., Value]) -> list[Value]:
        if not isinstance(call.results, Slot) or (name in ("max", "min") and len(self._trace.operands(call)) != 2):
            raise _Misfit
        shape, args = self._shape(call.results), call.args
        if self._tensors[call.results.index].device != self._tensors[self._trace.inputs].device:
            raise _Misfit
        if call.function is Tensor.where:  # the method has its condition second
            args = (args[1], args[0], *args[2:])
        planes = {slot: self.planes(slot, shape) for slot in self._trace.operands(call)}

        def one(plane: int) -> Value:
            def look_up(slot: Slot) -> Any:
                return (
                    self._number(slot, name in _FIXED_NUMBERS)
                    if isinstance(slot, Number)
                    else planes.get(slot, [None] * (plane + 1))[plane]
                )

            return self._with_bias(
                graph.constant(function(*decode(args, look_up), **dict(decode(call.kwargs, look_up))))
            )

        return [one(plane) for plane in range(self._count(shape))]

    def _with_bias(self, value: Value) -> Value:
        """A product plus a vector is a product with a bias, whose gradient costs less."""
        parts = {operand.operation: operand.detail[:1] for operand in value.operands}
        if value.operation == "add" and parts.keys() == {"linked", "vector"}:
            gate = self.gates[parts["linked"][0]]
            if gate.weight and not gate.bias and not gate.together:
                return self._gate(gate._replace(bias=self.vectors[parts["vector"][0]]))
        return value

    def _indices(self, shape: Shape, start: int) -> Tensor:
        """Numbers each element by its plane, counted from `start`, then its row and its unit."""
        count = self._count(shape)
        if self._is_narrow(shape):
            raise _Misfit
        numbers = torch.arange(count * self.batch * self.hidden, device="cpu") + start * self.batch * self.hidden
        return numbers.view(count, self.batch, self.hidden).transpose(0, 1).reshape(shape)

    def _pick(self, planes: Sequence[Value], indices: Tensor) -> list[Value]:
        """The planes that these indices make up, if they keep every row and unit in its place."""
        size = self.batch * self.hidden
        if self._is_narrow(tuple(indices.shape)):
            raise _Misfit
        indices = indices.reshape(self.batch, self._count(tuple(indices.shape)), self.hidden).transpose(0, 1).flatten(1)
        if (indices != indices[:, :1] // size * size + torch.arange(size, device="cpu")).any():
            raise _Misfit
        return [planes[plane] for plane in (indices[:, 0] // size).tolist()]

    def _arranged(self, call: Call) -> list[Any]:
        moved = [*tensor_slots(call.args[0])]
        if moved != self._trace.operands(call):
            raise _Misfit
        if self._side_by_side(call) and any(self._shape(slot)[-1] % self.hidden for slot in moved):
            return [None]
        planes: list[Value] = []
        indices = {}
        for slot in moved:
            indices[slot] = self._indices(self._shape(slot), len(planes))
            planes += self.planes(slot, self._shape(slot))

        def look_up(slot: Slot) -> Tensor:
            return indices[slot] if slot in indices else self._tensors[slot.index]

        results = call.function(*decode(call.args, look_up), **dict(decode(call.kwargs, look_up)))
        return [self._pick(planes, result) for result in ([results] if isinstance(results, Tensor) else results)]

    def _side_by_side(self, call: Call | None) -> bool:
        """Whether a call joins (B, n) tensors along their rows."""
        joins = call is not None and name_of(call) in ("cat", "concat", "concatenate", "hstack")
        return joins and self._shape(call.results)[:-1] == self._shape(call.args[0][0])[:-1] == (self.batch,)  # type: ignore[union-attr]

    def _product(self, source: Slot, weight: Slot, layout: str, bias: Slot | None = None) -> list[Value]:
        shape = self._shape(weight)
        rows = shape[0] * shape[1] if layout == "diagonal" else shape[layout == "columns"]
        if self._trace.depends[weight.index] is not Depends.PARAMETERS or len(shape) != 2 + (layout == "diagonal"):
            raise _Misfit
        parts, start, sums = self._operands(source), 0, []
        for value, width in parts:
            columns = None if len(parts) == 1 else (start, start + width)
            pieces = [Piece(weight, plane, (), layout, columns) for plane in range(self._count((self.batch, rows)))]
            sums.append([self._gate(Gate(value, piece)) for piece in pieces])
            start += width
        if self._is_narrow((self.batch, rows)):
            raise _Misfit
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
            raise _Misfit
        if not on_state:
            return [(graph.sequence(_place(self.sequences, (source, shape))), shape[1])]
        if origin and self._side_by_side(origin):
            return [part for slot in origin.args[0] for part in self._operands(slot)]
        return [(plane, self.hidden) for plane in self.planes(source, shape)]

    def _mean(self, planes: Sequence[Value], factor: float) -> Value:
        """A sum along the row, as a product with a matrix of one number."""
        matrix = Piece(factor, 0, (self.hidden, self.hidden))
        return self._gate(Gate(functools.reduce(Value.__add__, planes), matrix, together=(factor, *planes)))

    # A method named _name_ takes torch's function of that name.

    def _linear_(self, input: Slot, weight: Slot, bias: Slot | None = None) -> list[Value]:
        return self._product(input, weight, "rows", bias)

    def _matmul_(self, input: Slot, other: Slot) -> list[Value]:
        return self._product(input, other, "columns")

    _mm_ = _matmul_

    def _addmm_(self, input: Slot, mat1: Slot, mat2: Slot) -> list[Value]:
        return self._product(mat1, mat2, "columns", input)

    def _block_linear_(self, input: Slot, weight: Slot) -> list[Value]:
        heads, rows, columns = self._shape(weight)
        parts = self._operands(input)
        if rows != columns or len(parts) > 1 or parts[0][0].operation == "sequence":
            return self._product(input, weight, "diagonal")
        if self._trace.depends[weight.index] is not Depends.PARAMETERS:
            raise _Misfit
        return [self._gate(Gate(parts[0][0], Piece(weight, layout="blocks"), heads=heads))]

    def _sum_(self, input: Slot, dim: Any, keepdim: bool = False, *, mean: bool = False) -> list[Value]:
        shape = self._shape(input)
        if self._trace.depends[input.index] is not Depends.STATE or self._is_narrow(shape):
            raise _Misfit
        if shape[:-1] != (self.batch,) or dim not in (1, -1, (1,), (-1,)) or not keepdim:
            raise _Misfit
        return [self._mean(self.planes(input, shape), 1 / shape[1] if mean else 1.0)]

    _mean_ = functools.partialmethod(_sum_, mean=True)

    def _layer_norm_(
        self, input: Slot, normalized_shape: Any, weight: Slot | None = None, bias: Slot | None = None, eps: Any = 1e-5
    ) -> list[Value]:
        shape, eps = self._shape(input), self._number(eps, fixed=True)
        if shape != (self.batch, *normalized_shape) or len(shape) != 2 or self._is_narrow(shape):
            raise _Misfit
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
            raise _Misfit
        mean = self._mean(planes, 1 / shape[1])
        centred = [plane - mean for plane in planes]
        scale = 1 / vocabulary.sqrt(self._mean([plane * plane for plane in centred], 1 / shape[1]) + eps)
        return [
            plane * scale * (gains[k] if gains else 1) + (biases[k] if biases else 0) for k, plane in enumerate(centred)
        ]


class _Misfit(Exception):
    """An operation of the vocabulary, used in a way that does not keep to planes."""


def _place(items: list[Any], item: Any) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)
