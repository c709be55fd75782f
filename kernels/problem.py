"""What a planner needs to know about a call, as plain hashable values, and the order of the call's tensors.

Shape letters everywhere: T steps, B batch, I input size, H hidden size, P projected size, L layers, D directions,
G gates. The second direction reads time backwards.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from .cell.graph import Value
from .cell.step import Cell, Link

# Bits of the byte that steers one row at one step.
SKIP = 1  # carry the state over, write a zero output, ignore the input
RESET = 2  # zero the state first, also when the step is skipped

FORMATS = ("float32", "float16", "bfloat16", "int8")  # of frozen weights

Shape = tuple[int, ...]
ANY_ROWS = -1  # as N. It is new at almost every batch, so nothing that is kept depends on it


class Strides(NamedTuple):
    """Of a (T, B, n) tensor whose rows are dense, in elements. Either may be zero. Packed data has only `row`."""

    step: int
    row: int


class Wanted(NamedTuple):
    """The gradients that a backward pass computes."""

    sequences: bool
    states: bool
    parameters: bool


class Inputs(NamedTuple):
    """A call's inputs by name: tensors, addresses or shapes. Laid out flat, they come in this order, less the absent.

    All but the sequences are dense. The first three have gradients, which are dense and time-major.
    """

    sequences: tuple[Any, ...]  # (T, B, I) each, or packed (N, I)
    states: tuple[Any, ...]  # (L*D, B, width) each; empty for zeros
    parameters: tuple[tuple[Any, ...], ...]  # per layer and direction, in the cell's order
    flags: Any = None  # (D, T, B) uint8 of SKIP and RESET bits, by position in the sequence
    starts: Any = None  # (T,) int64: the first packed row of each step
    recurrent_mask: Any = None  # (L*D, B, width of the first state), a factor on the source of each `masked` link
    seeds: Any = None  # (states, L*D, B, H) int32 for zoneout's draws

    def flat(self) -> list[Any]:
        steering = (self.flags, self.starts, self.recurrent_mask, self.seeds)
        parameters = itertools.chain.from_iterable(self.parameters)
        return [*self.sequences, *self.states, *parameters, *(item for item in steering if item is not None)]


class Outputs(NamedTuple):
    """A call's results by name, all dense. Laid out flat, they come in this order."""

    sequences: tuple[Any, ...]  # (T, B, D*width), or packed: the last layer's first few states at every step
    states: tuple[Any, ...]  # (L*D, B, width) each

    def flat(self) -> list[Any]:
        return [*self.sequences, *self.states]


class Problem(NamedTuple):
    """A stack of layers of one cell over one batch. Each layer's output is the next one's only sequence."""

    cell: Cell
    dtype: str  # torch's name for it, such as "float32"
    steps: int  # all sizes are at least 1
    batch: int
    inputs: tuple[int, ...]  # the width of each sequence
    hidden: int
    directions: int = 1
    layers: int = 1
    projection: int = 0  # P, for a cell with a link that projects: the width of its first state
    training: bool = False  # a backward pass may follow
    initial: bool = False  # first states are given
    outputs: int = 1  # how many of the states, from the first, are put out at every step; 0 for a cell class
    flags: bool = False
    packed: int = 0  # N, if sequences hold only the rows that the flags do not skip, which come first at each step
    recurrent_dropout: bool = False
    zoneout: float = 0.0  # the chance that a unit keeps its state. Code is compiled only for whether it is zero
    seeded: bool = False  # zoneout draws; otherwise it takes the expectation
    frozen: str = ""  # one of `FORMATS`, if the parameters are one block of bytes that was packed ahead for the CPU

    def layer(self, number: int) -> "Problem":
        """One layer of the stack, as a problem of its own."""
        inputs = (self.directions * self.state_width(0),) if number else self.inputs
        return self._replace(layers=1, inputs=inputs, outputs=self.outputs if number == self.layers - 1 else 1)

    def units(self, link: Link) -> int:
        """The width of each of a link's gates."""
        return self.projection if link.projects else self.hidden

    def state_width(self, number: int) -> int:
        return self.projection if self.projection and number == 0 else self.hidden

    def width(self, source: Value) -> int:
        """Of a link's source, in the first layer."""
        if source.operation == "sequence":
            return self.inputs[source.detail[0]]
        return self.state_width(source.detail[0]) if source.operation == "state" else self.hidden

    def parameter_shapes(self) -> tuple[Shape, ...]:
        """In the first layer."""
        shapes: list[Shape] = [(self.hidden,)] * len(self.cell.parameters)
        for link in self.cell.links:  # of two links that share a parameter, the later has its last rows
            for part, rest in (
                (link.weight, (self.width(link.source) // link.heads,)),
                (link.bias, ()),
                (link.gain, ()),
            ):
                if part:
                    shapes[part.parameter] = ((part.gate + link.gates) * self.units(link), *rest)
        return tuple(shapes)

    def input_shapes(self) -> Inputs:
        count, states = self.layers * self.directions, self.output_shapes().states
        layers = [self.layer(number).parameter_shapes() for number in range(self.layers)]
        return Inputs(
            tuple((*self._rows, width) for width in self.inputs),
            states if self.initial else (),
            tuple(shapes for shapes in layers for _ in range(self.directions)),
            (self.directions, self.steps, self.batch) if self.flags else None,
            (self.steps,) if self.packed else None,
            states[0] if self.recurrent_dropout else None,
            (self.cell.states, count, self.batch, self.hidden) if self.seeded else None,
        )

    def output_shapes(self) -> Outputs:
        widths = [self.state_width(number) for number in range(self.cell.states)]
        return Outputs(
            tuple((*self._rows, self.directions * width) for width in widths[: self.outputs]),
            tuple((self.layers * self.directions, self.batch, width) for width in widths),
        )

    def named_inputs(self, flat: Iterable[Any]) -> Inputs:
        """Undoes `Inputs.flat`. The steering tensors may be left off, as they are from the gradients."""
        cell, items = self.cell, iter(flat)

        def take(count: int) -> tuple[Any, ...]:
            return tuple(itertools.islice(items, count))

        counts = [1] if self.frozen else [len(cell.parameters)] * (self.layers * self.directions)
        return Inputs(
            take(len(self.inputs)),
            take(cell.states * self.initial),
            tuple(map(take, counts)),
            *(
                next(items, None) if on else None
                for on in (self.flags, self.packed, self.recurrent_dropout, self.seeded)
            ),
        )

    def named_outputs(self, flat: Iterable[Any]) -> Outputs:
        items = tuple(flat)
        return Outputs(items[: self.outputs], items[self.outputs :])

    @property
    def _rows(self) -> Shape:
        return (self.packed,) if self.packed else (self.steps, self.batch)
