"""The forward and the backward pass of a layer, as lists of stages. An option that is off adds no work.

A member of a team owns the same units in every stage, so it needs a barrier only around stages that read whole rows.
"""

from collections.abc import Sequence

from ...cell import graph
from ...problem import RESET, Problem, Wanted
from ..codegen.pointwise import Access
from ..runtime import records
from ..stages import norm, products
from . import equations
from .equations import Phase, name
from .layout import Layout, Place, Role, Tensor
from .partition import Partition
from .products import Product, Shape, Total
from .program import Draft, Program, Stages, real


class Schedule(Layout):
    """What the two passes have in common."""

    def compute_phases(self, phases: Sequence[Phase], scope: int = records.LIVE) -> None:
        for phase in phases:
            self.compute(self.step, self.width(phase), phase.stores, phase.skipped, scope=scope)

    def states_by_width(self) -> list[tuple[int, list[int]]]:
        widths = [self.problem.state_width(k) for k in range(self.cell.states)]
        return [(width, [k for k, own in enumerate(widths) if own == width]) for width in dict.fromkeys(widths)]

    def reset(self, kind: str) -> None:
        """Zeroes the states or their gradients in the rows that are reset."""
        for width, states in self.states_by_width() if equations.resets(self.problem) else ():
            places = {(kind, k): self.places[kind, k] for k in states}
            places |= {key: p._replace(access=Access.DENSE) for key, p in places.items() if p.access is Access.NARROW}
            zeros = [(name(kind, k), graph.ZERO) for k in states]
            self.compute(self.step, width, (), zeros, RESET, places=places, scope=records.ALL)

    def gather_sequence(self, number: int) -> Place:
        """Collects the chunk's inputs into dense rows. Skipped ones become zero, so a NaN there goes nowhere."""
        if ("gathered", number) not in self.places:
            width = self.problem.inputs[number]
            rows = self.places["gathered", number] = self.chunk_rows(width)
            self.copy(self.gather, width, [(self.dense(Role.SEQUENCE, number), rows)], skips=True)
        return self.places["gathered", number]

    def finish(self, *, backward: bool) -> Program:
        return self.encode(
            self.problem.batch,
            interleave=bool(self.problem.packed),
            backward=backward,
            taped=self.problem.training,
            record_bytes=self.record_bytes,
            group_bytes=self.scratch.size,
        )


class Forward(Schedule):
    def build(self) -> Program:
        problem, places, (inputs, *rounds) = self.problem, self.places, self.cell.rounds
        phases = equations.forward(equations.sizeless(problem)).phases
        places |= {("output", k): self.dense(Role.OUTPUT, k) for k in range(problem.outputs)}
        places |= {key: self.step_rows(units) for key, units, _ in self.written(phases) if key[0] == "carried"}
        for width, states in self.states_by_width():
            first = [(self.dense(Role.FIRST, k) if problem.initial else None, places["state", k]) for k in states]
            self.copy(self.block_start, width, first)
            self.copy(self.block_end, width, [(places["state", k], self.dense(Role.LAST, k)) for k in states])
        if self.partition.blocks > self.partition.groups:
            self.block_end.meet()

        self.multiply(self.chunk_start, inputs)
        self.reset("state")
        waiting = list(inputs)  # for their norms, which share a pair of barriers where they can
        for links, before in zip(rounds, phases, strict=False):
            if before:
                self.normalise(waiting)
                waiting.clear()
            self.compute_phases(before)
            self.multiply(self.step, links)
            waiting += links
        self.normalise(waiting)
        self.compute_phases(phases[-1], records.ALL)
        if self.chunk_start.meets and not self.step.meets:
            self.chunk_end.meet()
        return self.finish(backward=False)

    def multiply(self, stages: Stages, links: Sequence[int]) -> None:
        """Runs a round of links, as far as their bare products."""
        if any(self.cell.links[k].weight for k in links):
            stages.meet()
        for k in links:
            link = self.cell.links[k]
            if link.weight:
                source = self.gather_sequence(link.source.detail[0]) if link.is_input else self.source(link)
                allot = self.chunk_rows if link.is_input else self.step_rows
                out = self.places["linked", k] = allot(self.problem.units(link), link.gates, private=not link.gain)
                Product(self, link).multiply(stages, source.view, out.view)
            elif not link.is_input:
                self.places["linked", k] = self.source(link)

    def normalise(self, links: Sequence[int]) -> None:
        """Takes the moments of those links that have a norm."""
        if not (normed := [k for k in links if self.cell.links[k].gain]):
            return
        self.step.meet()
        for k in normed:
            link, rows = self.cell.links[k], self.places["linked", k]
            units = self.problem.units(link)
            shape = (units, link.gates) if rows.access is Access.PADDED else (units * link.gates, 1)
            self.step.run(norm.moments, rows.view, self.places["moments", k].view, *shape, real(link.epsilon))
        self.step.meet()


class Backward(Schedule):
    def __init__(self, problem: Problem, partition: Partition, wanted: Wanted, upstream: tuple[bool, ...]) -> None:
        """Here `wanted.states` stands for the states that enter any step, which a single step may not need."""
        super().__init__(problem, partition)
        self.wanted = wanted
        self.equations = equations.backward(equations.sizeless(problem), wanted._replace(states=True), upstream)
        self.totals: list[Total] = []
        self.row_sums: dict[records.View, records.View] = {}

    def build(self) -> list[Program]:
        places, links, (inputs, *rounds) = self.places, self.cell.links, self.cell.rounds
        self.place_names()
        for width, states in self.states_by_width():
            places |= {("d_state", k): self.step_rows(width) for k in states}
            self.copy(self.block_start, width, [(self.gradient(Role.LAST, k), places["d_state", k]) for k in states])
            if self.problem.initial:
                self.copy(self.block_end, width, [(places["d_state", k], self.gradient(Role.FIRST, k)) for k in states])
        if not any(link.weight and link.state is not None for link in links):  # then a step does not end in a barrier
            self.chunk_end.meet()

        for turn, phases in zip(reversed(rounds), self.equations.phases, strict=False):
            self.compute_phases(phases)
            self.take_back([k for k in turn if links[k].state is None])
        self.compute_phases(self.equations.phases[-1])
        self.take_back([*inputs, *(k for k, link in enumerate(links) if link.state is not None)])
        self.reset("d_state")
        self.add_sums()
        self.chunk_end.meet()
        return self.finish_with_totals()

    def place_names(self) -> None:
        places = self.places
        for k in range(self.problem.outputs):
            places["d_output", k] = self.gradient(Role.OUTPUT, k)._replace(access=Access.DENSE)
        for key, units, gates in self.written(self.equations.phases):
            if key[0] == "carried":
                places[key] = self.step_rows(units)
            elif key[0] in ("gradient", "listed"):
                places[key] = self.chunk_rows(units, gates)
            elif key[0] == "sum":
                places[key] = Place(self.one_row(self.vectors(units) * gates), Access.SUM, gates)

    def take_back(self, links: Sequence[int]) -> None:
        """Takes the gradients of some links back through their norms and their products."""
        jobs = [(k, self.cell.links[k], self.places["gradient", self.equations.gradients[k]]) for k in links]
        if normed := [(k, link, gradient) for k, link, gradient in jobs if link.gain]:
            self.step.meet()
            for k, link, gradient in normed:
                views = gradient.view, self.places["normal", k].view, self.places["moments", k].view
                self.step.run(norm.backward, *views, self.problem.units(link), link.gates, self.flags)
        if normed or any(link.weight and not link.is_input for _, link, _ in jobs):
            self.step.meet()
        for k, link, gradient in jobs:
            (self.to_sequence if link.is_input else self.to_source)(k, gradient)

    def to_sequence(self, k: int, gradient: Place) -> None:
        link, number = self.cell.links[k], self.cell.links[k].source.detail[0]
        width = self.problem.inputs[number] if link.weight else self.problem.units(link)
        if link.weight and self.wanted.parameters:
            x = self.gather_sequence(number)
            self.totals += Product(self, link).accumulate(x.view, gradient.view, self.row_sums)
        if self.wanted.sequences:
            dx = self.chunk_rows(width, private=True) if link.weight else gradient
            if link.weight:
                Product(self, link).pull(self.chunk_end, gradient.view, dx.view)
            pair = dx, self.gradient(Role.SEQUENCE, number, gates=dx.gates)
            self.copy(self.scatter, width, [pair], skips=True, scope=None if self.problem.packed else records.ALL)

    def to_source(self, k: int, gradient: Place) -> None:
        """Leaves the gradient in `d_source`, and adds that to a state's if the source is one."""
        link, problem, places = self.cell.links[k], self.problem, self.places
        width, needed = problem.width(link.source), link.state is None or self.wanted.states
        places["d_source", k] = gradient
        if link.weight:
            product = Product(self, link)
            rows = product.by_head(gradient.view)
            if self.wanted.parameters:
                sources = places["listed", equations.source_number(problem, link)]
                self.totals += product.accumulate(sources.view, rows, self.row_sums)
            if needed and product.adds and (state := equations.bare_state(problem, link)) is not None:
                product.pull(self.step, rows, places["d_state", state].view, add=True)
                return
            if needed:
                places["d_source", k] = self.step_rows(width)
                product.pull(self.step, rows, places["d_source", k].view)
        if needed and link.state is not None:
            masked = equations.bare_state(problem, link) is None
            more, target = graph.d_source(k) * (name("mask") if masked else 1), graph.d_state(link.state)
            self.compute(self.step, width, [(target, target + more)], ())

    def add_sums(self) -> None:
        """Each chunk's sums start from zero and then join the group's, which keeps a long sum accurate."""
        for key, units, gates in self.written(self.equations.phases):
            if key[0] == "sum":
                chunk, group = Place(self.places[key].view, gates=gates), self.one_row(self.vectors(units) * gates)
                self.copy(self.setup, units, [(None, Place(group, gates=gates))])
                self.copy(self.chunk_start, units, [(None, chunk)], scope=records.ONE)
                self.copy(self.chunk_end, units, [(chunk, Place(group, Access.SUM, gates))], scope=records.ONE)
                parts = (part for part, index in self.equations.sums if index == key[1])
                self.totals += [Total(group, part, Shape(units, gates, 1)) for part in parts]

    def finish_with_totals(self) -> list[Program]:
        """Adds the stages that write the parameters' gradients. With several blocks they are a second program."""
        division = self.partition
        draft = self if division.blocks == 1 else Draft(self.dtype, division._replace(blocks=division.groups))
        for view, part, shape in self.totals:
            row = shape.depth * self.itemsize
            tensor = Tensor(Role.PARAMETER, part.parameter, gradient=True)
            out = draft.operand(tensor, part.gate * shape.heads * shape.units * row, row)
            draft.block_end.run(products.unpack, view._replace(stride=self.scratch.size), out, *shape)
        programs = [self.finish(backward=True)]
        if draft is not self and self.totals:
            programs.append(draft.encode(division.groups, group_bytes=self.scratch.size))
        return programs


def sum_of_gradients(problem: Problem, division: Partition, width: int) -> Program:
    """A program that adds the gradient of sequence 1 to that of sequence 0."""
    layout, (total, more) = Layout(problem, division), (name("dx", number) for number in range(2))
    places = {("dx", number): layout.gradient(Role.SEQUENCE, number) for number in range(2)}
    scope = records.LIVE if problem.packed else records.ALL
    layout.compute(layout.step, width, [(total, total + more)], places=places, scope=scope)
    return layout.encode(problem.batch, interleave=bool(problem.packed))
