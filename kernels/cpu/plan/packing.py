"""Frozen parameters: rounded to a format, then packed into one block of memory as this processor's stages read them.

`Stored` arrays are the same on every processor, and a block can be turned back into them.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...cell.step import Link, Part
from ...problem import Problem
from ..codegen.host import LINE_BYTES, VECTOR_BYTES
from ..codegen.narrow import PAIR_LIMIT
from ..codegen.tiles import PANEL
from .layout import Role, Tensor

# One direction of a layer. A product's arrays are (gates * units, depth), with a depth of one for all but its weight.
Stored = dict[tuple[str, int], np.ndarray]

LANES = VECTOR_BYTES // 4
DEEPEST = 2**31 // (255 * PAIR_LIMIT) * 2  # terms whose sum in int8 cannot overflow
_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16, "int8": np.int8}


class Piece(NamedTuple):
    """An array's place in the block, where it is [head][panel][depth / terms][vector][lane][term]."""

    offset: int
    dtype: np.dtype
    units: int  # of a head
    gates: int = 1
    depth: int = 1
    heads: int = 1
    panel: int = 1  # vectors
    terms: int = 1  # of a sum, in one lane

    @property
    def _blocks(self) -> int:
        return -(-self.units // LANES)

    @property
    def _shape(self) -> tuple[int, ...]:
        panels, length = -(-self._blocks * self.gates // self.panel), -(-self.depth // self.terms)
        return self.heads, panels, length, self.panel, LANES, self.terms

    @property
    def end(self) -> int:
        return self.offset + -(-math.prod(self._shape) * self.dtype.itemsize // LINE_BYTES) * LINE_BYTES

    def _in(self, block: np.ndarray) -> np.ndarray:
        """A view, as [head][panel][vector][lane][depth / terms][term]."""
        return np.ndarray(self._shape, self.dtype, block, self.offset).transpose(0, 1, 3, 4, 2, 5)

    def write(self, block: np.ndarray, values: np.ndarray) -> None:
        packed, values = self._in(block), values.reshape(self.gates, self.heads, self.units, self.depth)
        values = np.pad(values, [(0, 0), (0, 0), (0, -self.units % LANES), (0, -self.depth % self.terms)])
        by_block = values.reshape(self.gates, self.heads, self._blocks, -1).transpose(1, 2, 0, 3)
        vectors = by_block.reshape(self.heads, self._blocks * self.gates, -1)
        packed[...] = np.pad(vectors, [(0, 0), (0, -vectors.shape[1] % self.panel), (0, 0)]).reshape(packed.shape)

    def read(self, block: np.ndarray) -> np.ndarray:
        packed = self._in(block)
        vectors = packed.reshape(self.heads, packed.shape[1] * self.panel, -1)[:, : self._blocks * self.gates]
        values = vectors.reshape(self.heads, self._blocks, self.gates, -1).transpose(2, 0, 1, 3)
        values = values.reshape(self.gates, self.heads, self._blocks * LANES, -1)[:, :, : self.units, : self.depth]
        return values.reshape(-1, self.depth).copy()


class Packing(NamedTuple):
    """Where a stack's parameters lie in its block."""

    pieces: tuple[dict[Tensor, Piece], ...]  # per layer and direction
    size: int

    def pack(self, stored: Sequence[Stored]) -> np.ndarray:
        """A new block, which starts at a cache line."""
        memory = np.zeros(self.size + LINE_BYTES, np.uint8)
        block = memory[-memory.ctypes.data % LINE_BYTES :][: self.size]
        for pieces, arrays in zip(self.pieces, stored, strict=True):
            for tensor, piece in pieces.items():
                piece.write(block, arrays[_key(tensor)])
        return block

    def unpack(self, block: np.ndarray) -> list[Stored]:
        return [{_key(tensor): piece.read(block) for tensor, piece in pieces.items()} for pieces in self.pieces]


def packing(problem: Problem) -> Packing:
    """It is the same for every call of a stack."""
    sizes = problem.inputs, problem.hidden, problem.directions, problem.layers, problem.projection
    return _packing(Problem(problem.cell, "float32", 1, 1, *sizes, frozen=problem.frozen))


@functools.lru_cache(maxsize=256)
def _packing(problem: Problem) -> Packing:
    entries, end, floats = [], 0, np.dtype(np.float32)
    for number in range(problem.layers * problem.directions):
        layer, pieces = problem.layer(number // problem.directions), dict[Tensor, Piece]()
        for k, link in enumerate(problem.cell.links):
            row = Piece(0, floats, layer.units(link) // link.heads, link.gates, heads=link.heads)
            pieces |= {Tensor(role, k): row for role in _rows(link, problem.frozen)}
            if link.weight:
                dtype, terms = np.dtype(_DTYPES[problem.frozen]), 4 if problem.frozen == "int8" else 1
                depth = layer.width(link.source) // link.heads
                pieces[Tensor(Role.WEIGHT, k)] = row._replace(dtype=dtype, depth=depth, panel=PANEL, terms=terms)
        for k in _left_alone(problem):
            pieces[Tensor(Role.PARAMETER, k)] = Piece(0, floats, layer.parameter_shapes()[k][0])
        for tensor, piece in pieces.items():
            pieces[tensor] = piece._replace(offset=end)
            end = pieces[tensor].end
        entries.append(pieces)
    return Packing(tuple(entries), max(end, LINE_BYTES))


def _rows(link: Link, weights: str) -> list[Role]:
    """What a link's product reads besides its weight."""
    if not link.weight:
        return []
    return [Role.BIAS] * bool(link.bias and not link.gain) + [Role.SCALES, Role.SUMS] * (weights == "int8")


def _left_alone(problem: Problem) -> list[int]:
    """The parameters that pointwise stages read."""
    links = problem.cell.links
    parts = [part for link in links if link.gain or not link.weight for part in (link.gain, link.bias) if part]
    return sorted({*problem.cell.vectors, *(part.parameter for part in parts)})


def _key(tensor: Tensor) -> tuple[str, int]:
    return tensor.role.name.lower(), tensor.number


def store(problem: Problem, parameters: Sequence[np.ndarray]) -> Stored:
    """Rounds one direction's float32 parameters. Raises ValueError if the format cannot hold them."""

    def rows(part: Part, link: Link) -> np.ndarray:
        units = problem.units(link)
        return parameters[part.parameter][part.gate * units : (part.gate + link.gates) * units]

    stored = {_key(Tensor(Role.PARAMETER, k)): parameters[k] for k in _left_alone(problem)}
    for k, link in enumerate(problem.cell.links):
        if link.weight:
            arrays = _rounded(rows(link.weight, link), problem.frozen, problem.cell.parameters[link.weight.parameter])
            if link.bias and not link.gain:
                arrays = {**arrays, Role.BIAS: rows(link.bias, link)}
            stored |= {_key(Tensor(role, k)): array for role, array in arrays.items()}
    return stored


def _rounded(weight: np.ndarray, weights: str, name: str) -> Mapping[Role, np.ndarray]:
    if weights == "float32":
        return {Role.WEIGHT: weight}
    limit = float(np.finfo(np.float16).max) if weights == "float16" else 2.0**127
    if not (largest := np.abs(weight).max()) <= limit:
        raise ValueError(f"{weights} cannot hold {name}, which has a value of size {largest:g}")
    if weights == "int8":
        if weight.shape[1] > DEEPEST:
            raise ValueError(f"int8 takes rows of at most {DEEPEST} weights, but {name} has {weight.shape[1]}")
        levels, scales = quantise(weight)
        return {Role.WEIGHT: levels, Role.SCALES: scales, Role.SUMS: levels.sum(axis=1).astype(np.float32)}
    if weights == "float16":
        return {Role.WEIGHT: weight.astype(np.float16)}
    bits = weight.view(np.uint32)
    return {Role.WEIGHT: ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)}  # to the nearest, or to even


def quantise(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Levels, and a scale per row: the finest at which each weight fits a byte and each pair is within its limit.

    A row's rounding leans so as to keep its sum, since errors that share a sign add up on inputs that do. A pair's sum
    then grows by less than two, and a pair of opposite signs cannot exceed 255 * 127.
    """
    pairs = np.add.reduceat(weight, np.arange(0, weight.shape[1], 2), axis=1)
    scales = np.maximum(np.abs(weight).max(axis=1) / 127, np.abs(pairs).max(axis=1) / (PAIR_LIMIT - 1))
    scales = np.maximum(scales, np.finfo(np.float32).smallest_normal)
    exact, lean = weight / scales[:, None], np.zeros((len(weight), 1), np.float32)
    for _ in range(3):
        lean = np.clip(lean + (exact - np.rint(exact + lean)).mean(axis=1, keepdims=True), -0.25, 0.25)
    return np.rint(exact + lean).astype(np.int8), scales
