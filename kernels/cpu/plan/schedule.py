"""The forward and the backward pass of a layer, as lists of stages. An option that is off adds no stage.

A member of a team owns the same units in every stage, so it needs a barrier only around stages that read whole rows.
"""

from typing import NamedTuple

from ...problem import RESET, SKIP, Problem
from ..codegen.host import VECTOR_BYTES
from ..runtime import operands, records
from ..runtime.operands import FLAGS, ZONEOUT, X
from ..runtime.records import View
from ..stages import cell, norm, products, unpacked
from ..stages.state import combine, copy, emit, emit_backward, hold
from .layout import Layout, Link
from .partition import Partition
from .program import ABSENT, Arena, Draft, Program, Stages


class Wanted(NamedTuple):
    """The gradients to compute."""

    x: bool
    h: bool  # of the h that enters a step, which a single step may not need
    weights: bool


class Pass(Draft):
    """A draft with the layer's layout and scratch memory."""

    def __init__(self, problem: Problem, partition: Partition) -> None:
        super().__init__(problem, partition)
        self.layout = Layout(problem, partition)
        self.scratch = Arena(records.SCRATCH, 0 if problem.training else 2 * self.layout.record_bytes)

    def step_rows(self, units: int, gates: int = 1, *, private: bool = True) -> View:
        return self.layout.allot(self.scratch, self.layout.rows, units, gates, private)

    def chunk_rows(self, units: int, gates: int = 1, *, private: bool = False) -> View:
        rows = self.layout.rows * self.partition.chunk_steps
        return self.layout.allot(self.scratch, rows, units, gates, private)._replace(space=records.CHUNK)

    def packed_rows(self, depth: int, units: int, gates: int = 1) -> View:
        return self.scratch.rows(1, depth * self.layout.vectors(units, gates))._replace(stride=0)

    def pack(self, link: Link, parameter: View, depth: int = 1) -> View:
        """Packs one of a link's parameters, once per group. A bias or a gain becomes a row that repeats."""
        if parameter == ABSENT:
            return ABSENT
        packed = self.packed_rows(depth, *link.shape)
        self.setup.run(products.pack, parameter, packed, *link.shape, depth)
        return packed

    def gather_input(self, stages: Stages) -> View:
        """Collects the chunk's inputs into dense rows. Skipped ones become zero, so a NaN there goes nowhere."""
        x = self.chunk_rows(self.problem.inputs)
        stages.run(copy, X, x, self.problem.inputs, FLAGS, SKIP)
        return x

    @property
    def group_bytes(self) -> int:
        return self.scratch.size + 4 * VECTOR_BYTES  # a cell's unused loads may run past the last buffer

    def finish(self, *, backward: bool) -> Program:
        return self.encode(backward=backward, record_bytes=self.layout.record_bytes, group_bytes=self.group_bytes)


class Forward(Pass):
    def build(self) -> Program:
        layout, problem, step = self.layout, self.problem, self.step
        h, hidden = layout.h, problem.hidden
        for state in layout.states:
            self.block_start.run(copy, state.first, state.tape, state.width, ABSENT, 0)
            self.block_end.run(copy, state.tape, state.last, state.width, ABSENT, 0)
        self.block_end.meet()

        private = not problem.cell.layer_norm
        gx = self.chunk_rows(*layout.input.shape, private=private)
        gh = self.step_rows(*layout.recurrent.shape, private=private)
        self.multiply(self.chunk_start, layout.input, self.gather_input(self.gather), gx)

        if layout.resets:
            for state in layout.states:
                step.run(copy, state.tape, state.tape, state.width, FLAGS, RESET, all_rows=True)
        if problem.feed_scale:
            step.run(combine, h.tape, layout.feed_scale, ABSENT, layout.feed, h.width)
        self.multiply(step, layout.recurrent, layout.feed, gh)
        self.normalise((layout.input, gx, gx), (layout.recurrent, gh, gh))

        inputs = gx, gh, layout.cell_h, layout.c, layout.mixed
        if middle := layout.middle:
            source = self.step_rows(hidden, private=False) if layout.inner == ABSENT else layout.inner
            step.run((cell.forward, problem.cell, True), *inputs, source, ABSENT, ABSENT, ABSENT, hidden)
            if middle.weight != ABSENT:
                if problem.feed_scale:
                    step.run(combine, source, layout.feed_scale, ABSENT, source, hidden)
                self.multiply(step, middle, source, layout.mixed)
                source = layout.mixed
            self.normalise((middle, source, layout.mixed))
        saved = ABSENT if layout.saved == h.next else layout.saved
        outputs = layout.unprojected, layout.states[-1].next, saved, ABSENT if h.emitted else h.output
        step.run((cell.forward, problem.cell, False), *inputs, *outputs, hidden)

        if layout.projection:
            self.multiply(step, layout.projection, layout.unprojected, h.next)
        for state in layout.states:
            if state.emitted:
                step.run(emit, state.tape, state.next, state.output, state.width, state.seeds, ZONEOUT)
            if problem.flags:
                output = ABSENT if problem.packed else state.output
                step.run(hold, state.tape, state.next, output, state.width, FLAGS, all_rows=True)
        return self.finish(backward=False)

    def multiply(self, stages: Stages, link: Link, source: View, out: View) -> None:
        """The link's product, and its bias unless a norm comes between."""
        bias = self.pack(link, link.bias) if link.gain == ABSENT else ABSENT
        stages.meet()
        if self.partition.unpacked:
            stages.run(unpacked.multiply, source, link.weight, bias, out, *link.shape, link.depth)
        else:
            stages.run(
                products.multiply, source, self.pack(link, link.weight, link.depth), bias, out, *link.shape, link.depth
            )

    def normalise(self, *jobs: tuple[Link, View, View]) -> None:
        """Each (link, source, out): the link's norm and bias, in a cell that has layer norm."""
        if self.problem.cell.layer_norm:
            self.step.meet()
            for link, source, out in jobs:
                gain, bias = self.pack(link, link.gain), self.pack(link, link.bias)
                self.step.run(norm.normalise, source, gain, bias, out, link.normal, link.scale, *link.shape)
            self.step.meet()


class Backward(Pass):
    def __init__(self, problem: Problem, partition: Partition, wanted: Wanted) -> None:
        super().__init__(problem, partition)
        self.wanted = wanted
        self.totals: list[tuple[Link, View, View, int]] = []  # what `unpack` must sum over the groups

    def build(self) -> list[Program]:
        layout, problem, step = self.layout, self.problem, self.step
        h, hidden = layout.h, problem.hidden
        gradients = [self.step_rows(state.width) for state in layout.states]
        dh, dc = gradients[0], gradients[-1]
        for state, gradient in zip(layout.states, gradients, strict=True):
            self.block_start.run(copy, state.last, gradient, state.width, ABSENT, 0)
            self.block_end.run(copy, gradient, self.gradient(state.first), state.width, ABSENT, 0)

        bypasses = [self.step_rows(state.width) for state in layout.states]
        for state, gradient, bypass in zip(layout.states, gradients, bypasses, strict=True):
            if state.emitted:
                step.run(emit_backward, gradient, state.output, bypass, state.width, FLAGS, state.seeds, ZONEOUT)

        d_out = dh  # of what the cell itself puts out
        if layout.projection:
            d_projected, d_out = self.chunk_rows(h.width), self.step_rows(hidden)
            step.run(copy, dh, d_projected, h.width, ABSENT, 0)
            step.run(copy, ABSENT, dh, h.width, ABSENT, 0)
            self.multiply(layout.projection, layout.unprojected, d_projected, ABSENT, d_out)

        d_inner = d_out
        inputs = layout.saved, layout.cell_h, layout.c, layout.mixed, ABSENT if h.emitted else h.output, d_out, dc
        if middle := layout.middle:
            d_inner = d_mixed = self.chunk_rows(hidden)
            step.run((cell.backward, problem.cell, True), *inputs, d_out, d_mixed, ABSENT, hidden, FLAGS)
            self.normalise((middle, d_mixed))
            if middle.weight != ABSENT:
                d_inner = self.step_rows(hidden)
                self.multiply(middle, layout.inner, d_mixed, ABSENT, d_inner)
                if problem.feed_scale:
                    step.run(combine, d_inner, layout.feed_scale, ABSENT, d_inner, hidden)

        dgx = dgh = self.chunk_rows(*layout.input.shape)
        if problem.cell.kind == "gru" or problem.cell.layer_norm:
            dgh = self.chunk_rows(*layout.recurrent.shape)
        step.run((cell.backward, problem.cell, False), *inputs, d_inner, dgx, dgh, hidden, FLAGS)
        self.normalise((layout.input, dgx), (layout.recurrent, dgh))

        if problem.feed_scale:
            d_feed = self.step_rows(h.width)
            self.multiply(layout.recurrent, layout.feed, dgh, ABSENT, d_feed)
            step.run(combine, d_feed, layout.feed_scale, dh, dh, h.width)
        else:
            self.multiply(layout.recurrent, layout.feed, dgh, dh, dh)
        for state, gradient, bypass in zip(layout.states, gradients, bypasses, strict=True):
            if state.emitted and (problem.flags or problem.zoneout):
                step.run(combine, bypass, ABSENT, gradient, gradient, state.width)
            if layout.resets:
                step.run(copy, gradient, gradient, state.width, FLAGS, RESET, all_rows=True)

        if self.wanted.weights:
            self.accumulate(layout.input, self.gather_input(self.gather), dgx)
        if self.wanted.x:
            dx = self.chunk_rows(problem.inputs, private=True)
            self.pull(self.chunk_end, layout.input, dgx, ABSENT, dx)
            self.scatter.run(copy, dx, self.gradient(X), problem.inputs, FLAGS, SKIP, all_rows=not problem.packed)
        self.chunk_end.meet()
        self.setup.meet()
        return self.finish_with_totals()

    def gradient(self, view: View) -> View:
        return operands.gradient(view, self.problem.directions)

    def multiply(self, link: Link, source: View, gradient: View, start: View, d_source: View) -> None:
        """Takes `gradient` back through a link's product at each step. `source` is on the tape."""
        if self.wanted.weights:
            sources = self.chunk_rows(link.depth)
            self.step.run(copy, source, sources, link.depth, ABSENT, 0)
            self.accumulate(link, sources, gradient)
        self.step.meet()
        if self.wanted.h or link != self.layout.recurrent:
            self.pull(self.step, link, gradient, start, d_source)

    def pull(self, stages: Stages, link: Link, gradient: View, start: View, d_source: View) -> None:
        """d_source = start + gradient @ weight."""
        if self.partition.unpacked:
            stages.run(unpacked.pull, gradient, link.weight, start, d_source, *link.shape, link.depth)
            return
        # Padding inside a row of gradients is zero. Padding at its end is left out, and may hold anything.
        depth = self.layout.vectors(*link.shape) * self.layout.lanes - -link.units % self.layout.lanes
        packed = self.packed_rows(depth, link.depth)
        self.setup.run(products.pack_for_backward, link.weight, packed, *link.shape, link.depth, depth)
        stages.run(products.multiply, gradient, packed, start, d_source, link.depth, 1, depth)

    def accumulate(self, link: Link, sources: View, gradient: View) -> None:
        """The gradients of a link's weight and, unless a norm comes between, of its bias."""
        if self.partition.unpacked:
            self.chunk_end.run(unpacked.outer, sources, gradient, self.gradient(link.weight), *link.shape, link.depth)
        else:
            total = self.total(link, link.weight, link.depth)
            self.chunk_end.run(products.accumulate, sources, gradient, total, *link.shape, link.depth)
        if link.bias != ABSENT and link.gain == ABSENT:
            self.chunk_end.run(products.accumulate_bias, gradient, self.total(link, link.bias), *link.shape)

    def normalise(self, *jobs: tuple[Link, View]) -> None:
        """Takes each (link, gradient) back through the link's norm, in place, in a cell that has layer norm."""
        if not self.problem.cell.layer_norm:
            return
        for link, gradient in jobs if self.wanted.weights else ():
            totals = [self.total(link, parameter) for parameter in (link.gain, link.bias)]
            for total in totals:
                self.setup.run(copy, ABSENT, total, self.layout.vectors(*link.shape) * self.layout.lanes, ABSENT, 0)
            self.step.run(norm.accumulate_norm, gradient, link.normal, *totals, *link.shape)
        self.step.meet()
        for link, gradient in jobs:
            gain = self.pack(link, link.gain)
            self.step.run(norm.normalise_backward, gradient, gain, link.normal, link.scale, gradient, *link.shape)
        self.step.meet()

    def total(self, link: Link, parameter: View, depth: int = 1) -> View:
        """Room for this group's part of a parameter's gradient."""
        total = self.packed_rows(depth, *link.shape)
        if parameter != ABSENT:
            self.totals.append((link, total, parameter, depth))
        return total

    def finish_with_totals(self) -> list[Program]:
        """Adds the stages that write the parameters' gradients. With several blocks they are a second program."""
        second = Draft(self.problem, self.partition)
        stages = self.block_end if self.partition.blocks == 1 else second.setup
        for link, total, parameter, depth in self.totals:
            packed = total._replace(stride=self.group_bytes)
            stages.run(products.unpack, packed, self.gradient(parameter), *link.shape, depth, self.partition.groups)
        programs = [self.finish(backward=True)]
        if second.setup.stages:
            programs.append(second.encode(backward=True, record_bytes=0, group_bytes=self.group_bytes))
        return programs
