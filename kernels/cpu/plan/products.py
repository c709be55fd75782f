"""The stages of a link's product. Nothing else in a schedule knows how weights are packed or multiplied."""

from typing import NamedTuple

from ...cell.step import Link, Part
from ..runtime.records import View
from ..stages import frozen, products, unpacked
from .layout import Layout, Role, Tensor
from .program import ABSENT, Stages


class Shape(NamedTuple):
    """Of a matrix, as the product stages take it. `units` and `depth` are one head's."""

    units: int
    gates: int
    depth: int
    heads: int = 1


class Total(NamedTuple):
    """A group's part of a parameter's gradient, packed."""

    view: View
    part: Part
    shape: Shape


class Product:
    """`source @ weight.T`, plus the link's bias unless a norm comes between."""

    def __init__(self, layout: Layout, link: Link) -> None:
        assert link.weight
        self._link = link
        self._layout, self._weight, self._bias = layout, link.weight, None if link.gain else link.bias
        self._units, self._width = layout.problem.units(link), layout.problem.width(link.source)
        self.shape = Shape(self._units // link.heads, link.gates, self._width // link.heads, link.heads)
        self._blocks = link.heads * layout.vectors(self.shape.units)

    def pack(self, part: Part, depth: int) -> View:
        """A parameter in the layout that `products.multiply` reads, which each group makes for itself."""
        layout, shape = self._layout, self.shape._replace(depth=depth)
        packed = layout.one_row(self._blocks * shape.gates * depth)
        layout.setup.run(products.pack, layout.parameter(part, self._units, depth), packed, *shape)
        return packed

    def multiply(self, stages: Stages, source: View, out: View) -> None:
        layout, shape = self._layout, self.shape
        regrouped = self._straddles(shape.units)
        result = layout.step_rows(self._blocks * layout.lanes, shape.gates).view if regrouped else out
        if layout.problem.frozen:
            self._multiply_frozen(stages, source, result)
        elif layout.partition.unpacked:
            bias = layout.parameter(self._bias, self._units) if self._bias else ABSENT
            stages.run(unpacked.multiply, source, self._unpacked(), bias, result, *shape)
        else:
            weight, bias = self.pack(self._weight, shape.depth), self.pack(self._bias, 1) if self._bias else ABSENT
            stages.run(products.multiply, source, weight, bias, result, *shape, shape.depth)
        if regrouped:
            stages.run(products.regroup, result, out, shape.units, shape.gates, shape.heads, False)

    def _multiply_frozen(self, stages: Stages, source: View, out: View) -> None:
        layout, number = self._layout, self._layout.cell.links.index(self._link)
        if layout.problem.frozen == "int8":
            # Whole vectors of bytes, and a lane to spare for a head that starts between two.
            width = layout.vectors(frozen.FACTORS + layout.vectors(self._width) * layout.lanes // 4 + 1) * layout.lanes
            allot = layout.chunk_rows if self._link.is_input else layout.step_rows
            levels = allot(width * layout.partition.team, private=True).view
            stages.run(frozen.quantise, source, levels, self._width)
            source = levels
        packed = [layout.operand(Tensor(role, number)) for role in (Role.WEIGHT, Role.BIAS, Role.SCALES, Role.SUMS)]
        stages.run(frozen.multiply(layout.problem.frozen), source, *packed, out, *self.shape)

    def by_head(self, gradient: View) -> View:
        """The step's gradient of the product, as the other methods take it."""
        layout, shape = self._layout, self.shape
        if not self._straddles(shape.units):
            return gradient
        split = layout.chunk_rows(self._blocks * layout.lanes, shape.gates).view
        layout.step.run(products.regroup, split, gradient, shape.units, shape.gates, shape.heads, True)
        return split

    @property
    def adds(self) -> bool:
        """Whether `pull` can add to what is there."""
        return not self._straddles(self.shape.depth)

    def pull(self, stages: Stages, gradient: View, out: View, *, add: bool = False) -> None:
        """out = gradient @ weight."""
        layout, (units, gates, depth, heads) = self._layout, self.shape
        blocks, start = heads * layout.vectors(depth), out if add else ABSENT
        result = out if self.adds else layout.step_rows(blocks * layout.lanes).view
        if layout.partition.unpacked:
            stages.run(unpacked.pull, gradient, self._unpacked(), start, result, *self.shape)
        else:
            # Padding inside a head's gradients is zero. Padding at their end is left out.
            span = layout.vectors(units) * gates * layout.lanes
            length = span - -units % layout.lanes
            packed = layout.one_row(blocks * length)
            layout.setup.run(products.pack_for_backward, self._unpacked(), packed, *self.shape, length)
            stages.run(products.multiply, gradient, packed, start, result, depth, 1, length, heads, span)
        if not self.adds:
            stages.run(products.regroup, result, out, depth, 1, heads, False)

    def accumulate(self, sources: View, gradient: View, row_sums: dict[View, View]) -> list[Total]:
        """Adds a chunk to the parameters' gradients. `row_sums` has the gradients whose rows are summed already."""
        layout, shape, totals = self._layout, self.shape, []
        if layout.partition.unpacked:
            layout.chunk_end.run(unpacked.outer, sources, gradient, self._unpacked(gradient=True), *shape)
        else:
            totals.append(Total(layout.one_row(self._blocks * shape.gates * shape.depth), self._weight, shape))
            layout.chunk_end.run(products.accumulate, sources, gradient, totals[0].view, *shape)
        if self._bias:
            if gradient not in row_sums:
                row_sums[gradient] = layout.one_row(self._blocks * shape.gates)
                layout.chunk_end.run(products.accumulate_bias, gradient, row_sums[gradient], self._blocks, shape.gates)
            totals.append(Total(row_sums[gradient], self._bias, shape._replace(depth=1)))
        return totals

    def _unpacked(self, *, gradient: bool = False) -> View:
        return self._layout.parameter(self._weight, self._units, self.shape.depth, gradient=gradient)

    def _straddles(self, size: int) -> bool:
        """Whether heads of this size share vectors."""
        return self.shape.heads > 1 and size % self._layout.lanes != 0
