"""Gathers a step's products into as few links as possible, and says how to make each tensor that the kernels take."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnfast.tracing.record import Number, Slot
from rnnfast_kernels.cell import graph
from rnnfast_kernels.cell.graph import Value
from rnnfast_kernels.cell.step import Cell, Link, Part


class Values(NamedTuple):
    """What one call's tensors are made from."""

    tensors: Sequence[Tensor]  # by slot. Those that depend on the input have T first
    numbers: Sequence[float]
    like: Tensor  # has the kernels' device
    steps: int


Recipe = Callable[[Values], Tensor]


class Piece(NamedTuple):
    """H rows of a parameter."""

    source: Slot | float  # a tensor, a number that varies, or a fixed one
    plane: int = 0
    shape: tuple[int, ...] = ()  # of a row of results, which the source is broadcast to; or of a filled matrix
    layout: str = "vector"  # or a matrix: "rows", "columns", "blocks" for (heads, n, n), or "diagonal" for any others
    columns: tuple[int, int] | None = None  # of a matrix, if not all


class Gate(NamedTuple):
    """One gate of a link to be. Until `assemble`, the graph reads gate k as `linked(k, 0)`."""

    source: Value
    weight: Piece | None = None
    bias: Piece | None = None
    gain: Piece | None = None
    heads: int = 1
    together: tuple[Any, ...] = ()  # names a norm, or a row of the input: those gates make a link by themselves
    epsilon: float = 1e-5
    plane: int = 0  # of a row of the input


class Assembly(NamedTuple):
    cell: Cell
    sequences: list[int]  # which of the step's sequences each of the cell's is
    parameters: list[Recipe]


def assemble(updates: Sequence[Value], gates: Sequence[Gate], vectors: Sequence[Piece], hidden: int) -> Assembly:
    """Keeps only what the `updates` need. The graph reads vector k as `vector(k)`."""
    used = {leaf.detail[0] for leaf in graph.leaves(updates, "linked")}
    for k in reversed(range(len(gates))):
        if k in used or any(gates[k].together and gates[j].together == gates[k].together for j in used):
            used |= {k, *(leaf.detail[0] for leaf in graph.leaves([gates[k].source], "linked"))}
    if not any(gates[k].source.operation == "sequence" for k in used):
        used.add(0)  # a cell needs an input, so the first gate is a row of zeros
    groups: dict[Any, list[int]] = {}
    for k in sorted(used, key=lambda k: (gates[k].source.operation != "sequence", k)):
        groups.setdefault((gates[k].source, gates[k].heads, gates[k].together), []).append(k)

    renamed: dict[Value, Value] = {}
    parameters: list[Recipe] = []
    sequences: list[int] = []
    links: list[Link] = []

    def parameter(pieces: Sequence[Piece | None]) -> Part | None:
        if not any(pieces):
            return None
        parameters.append(_joined([piece or Piece(0.0) for piece in pieces], hidden))
        return Part(len(parameters) - 1)

    for leaf in graph.leaves([*updates, *(gates[k].source for k in sorted(used))], "vector"):
        renamed[leaf] = graph.vector(len(parameters))
        parameter([vectors[leaf.detail[0]]])
    for members in groups.values():
        if not gates[members[0]].together:  # in the order of the weights' own rows, so that they need no copy
            members.sort(key=lambda k: _place(gates[k].weight))
        group, source = [gates[k] for k in members], gates[members[0]].source
        if source.operation == "sequence":
            sequences.append(source.detail[0])
        source = graph.sequence(len(links)) if source.operation == "sequence" else graph.substitute(source, renamed)
        weight, bias, gain = (parameter([getattr(gate, role) for gate in group]) for role in ("weight", "bias", "gain"))
        renamed |= {graph.linked(k, 0): graph.linked(len(links), place) for place, k in enumerate(members)}
        links.append(Link(source, len(group), weight, bias, gain, group[0].epsilon, group[0].heads))
    names = tuple(f"parameter {k}" for k in range(len(parameters)))
    cell = Cell("scan", names, tuple(links), tuple(graph.substitute(update, renamed) for update in updates))
    return Assembly(cell, sequences, parameters)


def _place(piece: Piece | None) -> tuple[int, int]:
    return (piece.source.index, piece.plane) if piece and isinstance(piece.source, Slot) else (-1, 0)


def _joined(pieces: Sequence[Piece], hidden: int) -> Recipe:
    """Neighbouring pieces are taken as one, and a whole tensor as it is: each operation here is one more to record."""
    runs = itertools.groupby(enumerate(pieces), lambda pair: pair[1]._replace(plane=pair[1].plane - pair[0]))
    spans = [(first, len(rest) + 1) for (_, first), *rest in (list(run) for _, run in runs)]

    def make(values: Values) -> Tensor:
        parts = []
        for piece, count in spans:
            whole = _whole(piece, values, hidden)
            parts.append(
                whole if whole.shape[0] == count * hidden else whole.narrow(0, piece.plane * hidden, count * hidden)
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    return make


def _whole(piece: Piece, values: Values, hidden: int) -> Tensor:
    source, layout = piece.source, piece.layout
    if type(source) is not Slot:
        number = values.numbers[source.index] if isinstance(source, Number) else source
        return values.like.new_full(piece.shape or (hidden,), number)  # type: ignore[arg-type]
    tensor = values.tensors[source.index]
    if layout == "vector":
        if tensor.device != values.like.device and not tensor.requires_grad:  # a copy would wait for the GPU
            return values.like.new_full((hidden,), tensor.item())
        if tensor.shape != piece.shape[1:]:
            tensor = tensor.to(values.like.device).expand(piece.shape).reshape(-1)
        return tensor if tensor.is_floating_point() else tensor.to(values.like.dtype)
    if layout in ("blocks", "diagonal"):
        tensor = tensor.flatten(0, 1) if layout == "blocks" else torch.block_diag(*tensor)
    tensor = tensor.T if layout == "columns" else tensor
    tensor = tensor.expand(hidden, -1) if tensor.shape[0] == 1 else tensor  # one number for the row, in every unit
    return tensor if piece.columns is None else tensor[:, slice(*piece.columns)]
