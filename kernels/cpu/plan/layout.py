"""What the forward and the backward schedule agree on: a layer's links, its states and the record of a step."""

from typing import NamedTuple

import numpy as np

from ...problem import Problem
from ..codegen.host import VECTOR_BYTES
from ..runtime import operands, records
from ..runtime.records import View
from .partition import Partition
from .program import ABSENT, Arena


class Link(NamedTuple):
    """An operation on whole rows: `norm(source @ weight.T) * gain + bias`, with any of the three parameters absent."""

    depth: int  # the width of the source
    units: int
    gates: int
    weight: View
    gain: View
    bias: View
    normal: View  # on the tape, for the norm's backward pass
    scale: View

    @property
    def shape(self) -> tuple[int, int]:
        return self.units, self.gates


class State(NamedTuple):
    """h or c."""

    width: int
    tape: View  # as it enters the step
    first: View  # the caller's tensors
    last: View
    output: View
    seeds: View
    emitted: bool  # a stage after the cell's finishes it and writes its output

    @property
    def next(self) -> View:
        return self.tape._replace(slot=1)


class Layout:
    """Views of a layer's operands and of its tape."""

    def __init__(self, problem: Problem, partition: Partition) -> None:
        cell, hidden = problem.cell, problem.hidden
        width = problem.projection or hidden
        self.problem = problem
        self.itemsize = np.dtype(problem.dtype).itemsize
        self.lanes = VECTOR_BYTES // self.itemsize
        self.rows = -(-problem.batch // partition.blocks)
        self.resets = problem.flags and not problem.packed
        self._tape, self._team = Arena(records.TAPE), partition.team

        self.feed_scale = self._state(operands.FEED_SCALE, width)

        self.h = State(
            width,
            self._taped(width, narrow=not problem.projection),
            self._state(operands.FIRST_H, width),
            self._state(operands.LAST_H, width),
            operands.Y,
            View(records.STATE, 0, 4 * hidden, operands.H_SEEDS),
            problem.zoneout or problem.projection > 0,
        )
        self.states = [self.h]
        # Stands in for an argument that the cell does not use, and is valid to read.
        self.unused = self.c = self.mixed = self.h.tape
        if cell.has_c:
            self.unused = self.c = self.mixed = self._taped(hidden, private=True, narrow=True)
            first, last = self._state(operands.FIRST_C, hidden), self._state(operands.LAST_C, hidden)
            seeds = self.h.seeds._replace(slot=operands.C_SEEDS)
            self.states.append(
                State(hidden, self.c, first, last, operands.CELLS, seeds, problem.zoneout or problem.cells)
            )
        self.cell_h = self.unused if problem.projection else self.h.tape

        self.feed = self._taped(width) if problem.feed_scale else self.h.tape
        self.unprojected = self._taped(hidden) if problem.projection else self.h.next
        if not problem.training:
            self.saved = ABSENT
        elif cell.kind == "rnn" and not self.resets and not problem.zoneout:
            self.saved = self.h.next
        else:
            self.saved = self._taped(hidden, cell.saved, private=True, narrow=True)

        self.input = self._link(
            problem.inputs, hidden, cell.gates, operands.WEIGHT_IH, operands.GAIN_IH, operands.BIAS_IH
        )
        self.recurrent = self._link(
            width, hidden, cell.recurrent_gates, operands.WEIGHT_HH, operands.GAIN_HH, operands.BIAS_HH
        )
        self.projection = self._link(hidden, width, 1, operands.WEIGHT_HR, None, None) if problem.projection else None
        self.middle = None
        if cell.two_phase:
            # Only a weight's gradient needs `inner` again.
            self.inner, self.mixed = ABSENT if cell.has_c else self._taped(hidden), self._taped(hidden)
            if cell.has_c:
                self.middle = self._link(hidden, hidden, 1, None, operands.GAIN_C, operands.BIAS_C)
            else:
                self.middle = self._link(
                    hidden, hidden, 1, operands.WEIGHT_HH, operands.GAIN_HH, operands.BIAS_HH, row=2 * hidden
                )
        self.record_bytes = self._tape.size

    def vectors(self, units: int, gates: int = 1) -> int:
        return -(-units // self.lanes) * gates

    def allot(self, arena: Arena, rows: int, units: int, gates: int, private: bool) -> View:
        """`private` rows are ones of which no member ever needs more than its own units."""
        return arena.rows(rows, self.vectors(units), gates, self._team if private else 1)

    def _taped(self, units: int, gates: int = 1, *, private: bool = False, narrow: bool = False) -> View:
        """Padding to a vector would make most of a small layer's tape, so what may be `narrow` has none."""
        if narrow and units < self.lanes:
            return self._tape.narrow_rows(self.rows, units * self.itemsize, gates)
        return self.allot(self._tape, self.rows, units, gates, private)

    def _state(self, slot: int, width: int) -> View:
        return View(records.STATE, 0, width * self.itemsize, slot)

    def _link(
        self, depth: int, units: int, gates: int, weight: int | None, gain: int | None, bias: int | None, row: int = 0
    ) -> Link:
        """A link whose parameters start at `row` of the caller's."""

        def parameter(index: int | None, width: int) -> View:
            stride = width * self.itemsize
            return ABSENT if index is None else View(records.PARAMETER, row * stride, stride, index)

        gain = gain if self.problem.cell.layer_norm else None
        bias = bias if self.problem.bias else None
        taped = gain is not None and self.problem.training
        normal, scale = (self._taped(units, gates), self._taped(1)) if taped else (ABSENT, ABSENT)
        return Link(
            depth, units, gates, parameter(weight, depth), parameter(gain, 1), parameter(bias, 1), normal, scale
        )
