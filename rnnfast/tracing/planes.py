"""A step's tensors as values of a cell's graph, through pointwise operations and those that only move elements.

A tensor with n times H numbers for each of the B rows becomes n values of the graph, its planes. One with a single
number for each row becomes one value, the same for every unit.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfast.tracing import vocabulary
from rnnfast.tracing.assemble import Gate, Piece
from rnnfast.tracing.record import Call, Number, Recording, Slot, Unfusable, decode, tensor_slots
from rnnfast.tracing.trace import Depends, Trace, name_of
from rnnfast_kernels.cell import graph
from rnnfast_kernels.cell.graph import Value

Shape = tuple[int, ...]
_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "mat2": "other"}
_FIXED_NUMBERS = ("pow", "rpow", "dropout")  # what these do depends on the values of their floats


class Planes:
    """A subclass's method named _name_ takes torch's function of that name."""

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
        table = vocabulary.PREDICATES if dtype is torch.bool else vocabulary.FUNCTIONS
        if dtype not in (*self._floats, torch.bool):
            raise Unfusable(f"{name}, which gives {dtype} in a step of {self._floats[-1]}")
        try:
            if known and name in vocabulary.ARRANGEMENTS:
                found = self._arranged(call)
            elif known and (method := getattr(self, f"_{name}_", None)):
                found = [method(*call.args, **{_SPELLINGS.get(key, key): value for key, value in call.kwargs})]
            elif known and name in table:
                found = [self._pointwise(call, name, table[name])]
            else:
                raise Unfusable(name)
        except (TypeError, ValueError, LookupError, RuntimeError, ArithmeticError, Misfit) as error:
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
            return found if own == shape else self._pick(found, self._indices(own, 0).expand(shape))
        if depends is Depends.STATE:  # a `cat` that only a product can take
            raise Misfit
        if depends is Depends.PARAMETERS and math.prod(own) == 1:
            return [self._vector(Piece(slot, 0, (*[1] * max(1, len(own) - 1), self.hidden)))] * count
        places = torch.arange(math.prod(own), device="cpu").view(own).expand(shape).reshape(self.batch, -1)
        if depends is Depends.INPUT or (places != places[0]).any() or shape[:-1] != (self.batch,):
            return self._rows(slot, shape)
        return [self._vector(Piece(slot, plane, (1, count * self.hidden))) for plane in range(count)]

    def _stays_in_kernel(self, slot: Slot) -> bool:
        """Whether a function of the input alone is worth trying in the graph, where it costs no memory."""
        call = self._trace.origins.get(slot)
        operands = [self._tensors[other.index] for other in self._trace.operands(call)] if call else []
        plain = all(tensor.dtype in self._floats for tensor in operands)
        return bool(call) and plain and math.prod(self._shape(slot)) % (self.batch * self.hidden) == 0

    def _shape(self, slot: Slot) -> Shape:
        return tuple(self._tensors[slot.index].shape)

    def _is_narrow(self, shape: Shape) -> bool:
        return math.prod(shape) == self.batch and self.hidden > 1

    def _count(self, shape: Shape) -> int:
        count, left = divmod(math.prod(shape), self.batch * self.hidden)
        if self._is_narrow(shape):
            return 1
        if left or not count:
            raise Misfit
        return count

    def _number(self, slot: Slot | float, fixed: bool = False) -> Any:
        if not isinstance(slot, Number):
            return slot
        if slot.index in self._variable and not fixed:
            return self._vector(Piece(slot))
        return self.fixed.setdefault(slot.index, self._numbers[slot.index])

    def _vector(self, piece: Piece) -> Value:
        return graph.vector(place_of(self.vectors, piece))

    def _gate(self, gate: Gate) -> Value:
        return graph.linked(place_of(self.gates, gate), 0)

    def _rows(self, slot: Slot | None, shape: Shape) -> list[Value]:
        """A tensor that torch supplies for every step."""
        if self._is_narrow(shape) and shape[-1:] != (1,):
            raise Misfit
        shape = (*shape[:-1], self.hidden) if self._is_narrow(shape) else shape
        source, count = graph.sequence(place_of(self.sequences, (slot, shape))), self._count(shape)
        return [self._gate(Gate(source, together=(source,), plane=plane)) for plane in range(count)]

    def _pointwise(self, call: Call, name: str, function: Callable[..., Value]) -> list[Value]:
        if not isinstance(call.results, Slot) or (name in ("max", "min") and len(self._trace.operands(call)) != 2):
            raise Misfit
        shape, args, kwargs = self._shape(call.results), call.args, call.kwargs
        if self._tensors[call.results.index].device != self._tensors[self._trace.inputs].device:
            raise Misfit
        if call.function is Tensor.where:  # the method has its condition second
            args, kwargs = ((args[1], args[0], *args[2:]), kwargs) if args[1:] else ((), (*kwargs, ("input", args[0])))
        if name == "prelu" and len(shape) != 2:  # its weights lie along the second axis
            raise Misfit
        planes = {slot: self.planes(slot, shape) for slot in self._trace.operands(call)}

        def one(plane: int) -> Value:
            def look_up(slot: Slot) -> Any:
                return (
                    self._number(slot, name in _FIXED_NUMBERS)
                    if isinstance(slot, Number)
                    else planes.get(slot, [None] * (plane + 1))[plane]
                )

            return self._with_bias(graph.constant(function(*decode(args, look_up), **dict(decode(kwargs, look_up)))))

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
        """Numbers each element by its plane, from `start`, its row and its unit. A row's one number is negative."""
        count = self._count(shape)
        numbers = torch.arange(count * self.batch * self.hidden, device="cpu") + start * self.batch * self.hidden
        numbers = numbers.view(count, self.batch, self.hidden).transpose(0, 1)
        return (-1 - numbers[..., 0] if self._is_narrow(shape) else numbers).contiguous().view(shape)

    def _pick(self, planes: Sequence[Value], indices: Tensor) -> list[Value]:
        """The planes that these indices make up, if they keep every row and unit in its place."""
        size, units = self.batch * self.hidden, torch.arange(self.hidden, device="cpu")
        indices = indices.reshape(self.batch, self._count(tuple(indices.shape)), -1).transpose(0, 1)
        indices = torch.where(indices < 0, units - 1 - indices, indices).flatten(1)
        if (indices != indices[:, :1] // size * size + torch.arange(size, device="cpu")).any():
            raise Misfit
        return [planes[plane] for plane in (indices[:, 0] // size).tolist()]

    def _arranged(self, call: Call) -> list[Any]:
        moved = [*tensor_slots(call.args[0])]
        if moved != self._trace.operands(call):
            raise Misfit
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


class Misfit(Exception):
    """An operation of the vocabulary, used in a way that does not keep to planes."""


def place_of(items: list[Any], item: Any) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)
