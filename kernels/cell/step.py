"""A cell's step: pointwise expressions, joined by links that work on whole rows."""

import functools
from typing import NamedTuple

from .graph import Value, leaves


class Part(NamedTuple):
    """The rows of a parameter that a link uses: as many gates as the link has, from this one on."""

    parameter: int
    gate: int = 0


class Link(NamedTuple):
    """`norm(source @ weight.T) * gain + bias`, with any part absent. The graph reads it as `linked(k, gate)`.

    Without a weight, the source is as wide as the result. Only a link with a norm has a gain, and it always does.
    """

    source: Value  # a `sequence`, or any value of the step
    gates: int = 1
    weight: Part | None = None  # (gates * H, the source's width / heads)
    bias: Part | None = None  # (gates * H,)
    gain: Part | None = None  # (gates * H,); the norm is over all gates together
    epsilon: float = 1e-5  # of the norm
    heads: int = 1  # a unit reads only the units of its own head. Never for a sequence
    masked: bool = False  # recurrent dropout's mask multiplies the source. Never for a sequence
    projects: bool = (
        False  # one gate, P wide rather than H. It is a state's whole update, and that state feeds links only
    )

    @property
    def is_input(self) -> bool:
        """Whether it can be computed for many steps at once."""
        return self.source.operation == "sequence"

    @property
    def state(self) -> int | None:
        """The state that is its source, unchanged, if one is."""
        return self.source.detail[0] if self.source.operation == "state" else None


class Cell(NamedTuple):
    """One step, for any sizes. Its repr names it for the disk cache.

    Link k < the number of sequences has sequence k as its source, and a link depends only on links before it. Each
    gate of each parameter is used once: by one link, or as one `vector`.
    """

    name: str  # for messages and profilers; nothing may depend on it
    parameters: tuple[str, ...]  # their names, likewise
    links: tuple[Link, ...]
    updates: tuple[Value, ...]  # the new value of each state. The first is the step's output

    @property
    def states(self) -> int:
        return len(self.updates)

    @property
    def sequences(self) -> int:
        return sum(link.is_input for link in self.links)

    @property
    def vectors(self) -> list[int]:
        """The parameters that have one number per unit."""
        values = (*self.updates, *(link.source for link in self.links))
        return sorted(leaf.detail[0] for leaf in leaves(values, "vector"))

    @property
    def rounds(self) -> tuple[tuple[int, ...], ...]:
        """The links by when they can run. Round 0 is the input links; each later one needs results of the last."""
        return _rounds(self.links)


@functools.cache
def _rounds(links: tuple[Link, ...]) -> tuple[tuple[int, ...], ...]:
    numbers: list[int] = []
    for link in links:
        needed = [numbers[leaf.detail[0]] for leaf in leaves([link.source], "linked")]
        numbers.append(0 if link.is_input else 1 + max(needed, default=0))
    return tuple(tuple(k for k, n in enumerate(numbers) if n == number) for number in range(max(numbers) + 1))
