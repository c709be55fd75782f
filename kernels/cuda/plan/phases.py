"""The step tier's schedule: a step, cut wherever cuBLAS must make products, into what each kernel does between them."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...cell.graph import Value
from . import places
from .backward import backward
from .forward import Feed, Variant, forward
from .places import Stage

THREADS = 256
NORM_SHARED = 8 * THREADS // 32  # bytes, for a partial sum from each warp


class Norm(NamedTuple):
    """Layer norm over consecutive planes. Backward, `values` are the normalised ones, and `result` their gradient,
    which becomes that of the norm's input."""

    values: Value
    result: Value
    gates: int
    epsilon: float
    number: int  # of its reciprocal deviation, among those that follow a record's planes


Work = tuple[Stage | Norm, ...]


class Phase(NamedTuple):
    """One kernel, and the products that the host queues with it: before it forward, and after it backward."""

    work: Work
    feeds: tuple[Feed, ...]
    # What lies beyond the first round's products shares a kernel with the other end of the neighbouring step.
    next_step: Work = ()


def has_norm(variant: Variant) -> bool:
    """Whether there is one inside the time loop."""
    return any(link.gain and not link.is_input for link in variant.cell.links)


def is_bare(feed: Feed) -> bool:
    """Whether cuBLAS can read the operand from the state itself, which saves a lone step a launch."""
    return feed.weighted and feed.operand.operation == "carried"


@functools.cache
def phases(variant: Variant, backwards: bool) -> tuple[Phase, ...]:
    """In the order of their launches. A step that has no products is one phase."""
    parts: list[list[Stage | Norm]] = [[]]
    products: list[tuple[Feed, ...]] = []
    for item in _backward(variant) if backwards else _forward(variant):
        if not isinstance(item, int):
            parts[-1] += [item] if item else []
        elif feeds := tuple(feed for feed in forward(variant).feeds if feed.round == item and feed.weighted):
            products.append(feeds)
            parts.append([])
    if not products:
        return (Phase(tuple(parts[0]), ()),)
    end = -1 if backwards else 0
    shared = tuple(parts.pop(end))
    found = [Phase(tuple(work), feeds) for work, feeds in zip(parts, products, strict=True)]
    found[~end] = found[~end]._replace(next_step=shared)
    return tuple(found)


def norms(variant: Variant, backwards: bool, number: int) -> tuple[Norm, ...]:
    """Those of one round's links. Round 0 is the inputs', which every tier leaves to one launch over all steps."""
    ahead, rounds, found = forward(variant), variant.cell.rounds, []
    for statistic, (k, run) in enumerate(ahead.normalised.items()):
        if number < len(rounds) and k in rounds[number]:
            ends = (
                (ahead.recorded[run[0]], backward(variant).results[k][0])
                if backwards
                else (ahead.results[k][0], run[0])
            )
            found.append(Norm(*ends, len(run), variant.cell.links[k].epsilon, statistic))
    return tuple(found)


def _forward(variant: Variant) -> Iterator[Stage | Norm | int]:
    """A step's work, with the number of each round where its products belong."""
    ahead = forward(variant)
    for number in range(1, len(variant.cell.rounds)):
        feeds = (feed for feed in ahead.feeds if feed.round == number and not is_bare(feed))
        yield {places.scratch(feed.plane): feed.operand for feed in feeds}
        yield number
        yield from norms(variant, False, number)
    yield ahead.update


def _backward(variant: Variant) -> Iterator[Stage | Norm | int]:
    back = backward(variant)
    stages = (*back.rounds, back.main)
    for number, stage in zip(range(len(stages), 0, -1), stages, strict=True):
        yield stage
        yield from norms(variant, True, number)
        yield number
    yield back.returning
