"""One layer's passes: the large products over all steps, and the recurrence between them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...cell.step import Link
from ...problem import Problem
from ..plan.arguments import SIZES, SUM_THREADS, SUMMED, Arguments, Sums, computed, pitch, record_pitch
from ..plan.backward import backward
from ..plan.forward import Variant, forward
from ..plan.geometry import ceil
from ..plan.phases import NORM_SHARED
from .blas import Factors, Matrix
from .driver import Kernel
from .tiers import Script, Tier, parameters, plane_of

CHUNK_BYTES = 2**28  # inference projects its input this much at a time


class Gradients(NamedTuple):
    """Where a backward pass puts them. Either may be empty."""

    sequences: Sequence[Any]
    parameters: Sequence[tuple[Any, ...]]  # of each direction


class Layer(NamedTuple):
    problem: Problem
    tiers: Sequence[Tier]  # the forward pass's, then in training the backward one's
    norms: Sequence[Kernel]  # likewise, if any input has a norm
    summation: Kernel | None

    @property
    def record_pitch(self) -> int:
        return record_pitch(Variant.of(self.problem), self.problem.hidden)

    @property
    def gradient_pitch(self) -> int:
        return pitch(backward(Variant.of(self.problem)).gradients * self.problem.hidden)

    def forward(self, script: Script, a: Arguments) -> None:
        """In training `a.records` is given. The rows of a sequence that cuBLAS multiplies must be evenly spaced."""
        p, tier, length = self.problem, self.tiers[0], self.record_pitch
        results, products = forward(Variant.of(p)).results, [] if tier.projects else list(self._weighted_inputs())
        chunk = p.steps
        if length and not tier.projects and not p.training:
            chunk = min(p.steps, max(1, CHUNK_BYTES // (p.directions * p.batch * length * SIZES[p.dtype])))
            a = a._replace(records=script.buffer("records", p.directions * chunk * p.batch * length, p.dtype))
        for first in range(0, p.steps, chunk):
            span = min(chunk, p.steps - first)
            for k, link in products:
                for d, own in enumerate(parameters(a)):
                    x, t = a.sequences[k], p.steps - first - span if d else first
                    result = plane_of(a.records, d * span * p.batch, length, results[k][0].detail[0], p)
                    source = plane_of(x.address, t * p.batch, x.row, 0, p)
                    script.blas.result(script, p, Factors(link, result, source, own, span * p.batch))
            a = a._replace(first=first, span=span)
            self._normalise(script, a, False)
            tier.write(script, a)
            a = a._replace(entering=a.leaving)

    def backward(self, script: Script, a: Arguments, fed: Sequence[Sequence[Matrix]], gradients: Gradients) -> None:
        """`fed` has each sequence for each direction, with nothing but numbers in the steps that it skips."""
        p, tier, variant = self.problem, self.tiers[1], Variant.of(self.problem)
        ahead, back, rows = forward(variant), backward(variant), p.steps * p.batch
        a = a._replace(
            span=p.steps, gradients=script.buffer("gradients", p.directions * rows * self.gradient_pitch, p.dtype)
        )
        if gradients.parameters and back.totals:
            count = tier.rows * p.directions * back.total_planes * p.hidden
            a = a._replace(totals=script.buffer("totals", count, computed(p.dtype)))
        tier.write(script, a)
        self._normalise(script, a, True)

        def result(k: int, d: int) -> Matrix:
            return plane_of(a.gradients, d * rows, self.gradient_pitch, back.results[k][0].detail[0], p)

        for k, link in self._weighted_inputs() if gradients.sequences else ():
            for d, own in enumerate(parameters(a)):
                factors = Factors(link, result(k, d), Matrix(gradients.sequences[k], p.inputs[k]), own, rows)
                script.blas.source_gradient(script, p, factors, add=d > 0)
        for d, own in enumerate(gradients.parameters):
            sources = {k: fed[k][d] for k, _ in self._weighted_inputs()}
            for feed in ahead.feeds:
                if feed.weighted:
                    (plane,) = ahead.recorded[feed.operand].detail
                    sources |= dict.fromkeys(feed.links, plane_of(a.records, d * rows, self.record_pitch, plane, p))
            for k, source in sources.items():
                script.blas.weight_gradient(script, p, Factors(p.cell.links[k], result(k, d), source, own, rows))
        if a.totals:
            self._sum(script, a.totals, gradients.parameters)

    def _normalise(self, script: Script, a: Arguments, backwards: bool) -> None:
        if self.norms:
            self.norms[backwards].launch(script, (a.span * a.batch, a.directions, 1), NORM_SHARED, a)

    def _weighted_inputs(self) -> Iterator[tuple[int, Link]]:
        return ((k, link) for k, link in enumerate(self.problem.cell.links) if link.is_input and link.weight)

    def _sum(self, script: Script, totals: Any, targets: Sequence[Sequence[Any]]) -> None:
        """Adds up the rows of the totals, into the gradients of the parameters that have a value per unit."""
        p, back = self.problem, backward(Variant.of(self.problem))
        assert self.summation
        plane_bytes, gate_bytes = p.hidden * SIZES[computed(p.dtype)], p.hidden * SIZES[p.dtype]
        pairs = [
            (
                totals + (d * back.total_planes + plane) * plane_bytes,
                own[place.detail[0]] + place.detail[1] * gate_bytes,
            )
            for d, own in enumerate(targets)
            for place, plane in back.totals.items()
        ]
        for start in range(0, len(pairs), SUMMED):
            some = pairs[start : start + SUMMED]
            sources, into = zip(*some, *[(0, 0)] * (SUMMED - len(some)), strict=True)
            sums = Sums(sources, into, self.tiers[1].rows, p.hidden, p.directions * back.total_planes * p.hidden)
            self.summation.launch(script, (ceil(p.hidden, 32), len(some), 1), 8 * SUM_THREADS, sums)
