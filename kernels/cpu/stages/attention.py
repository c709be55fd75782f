"""Unscaled dot-product attention of a few queries over a sequence. The groups split the batch rows.

All operands are dense and time-major, with one time step as a row: the queries and the context are (S, B, H), the
memory is (T, B, H), and the weights are (S, B, T).
"""

import math

from ..codegen.arithmetic import exp_of_negative
from ..codegen.frame import Share
from ..codegen.tiles import dot_tile
from ..codegen.vector import Rows, at_most, element, head, inline, lanes_of, reshaped, shifted, total, zero_of
from . import portion


@inline
def _dots(vector: Rows, memory: Rows, out: Rows, steps: int, width: int) -> None:
    """out = memory @ vector."""
    for t in range(0, steps, lanes_of(out)):
        out[0, t, steps - t] = dot_tile(vector, shifted(memory, t, 0), steps - t, width)


@inline
def _blend(factors: Rows, rows: Rows, out: Rows, count: int, width: int) -> None:
    """out = the sum of `count` rows, each times its entry in the column `factors`."""
    for column in range(0, width, lanes_of(out)):
        blend = zero_of(out)
        for r in range(count):
            blend += element(factors, r, 0) * rows[r, column, width - column]
        out[0, column, width - column] = blend


@inline
def _softmax(scores: Rows, steps: int) -> None:
    lanes, sums = lanes_of(scores), zero_of(scores)
    top = sums - math.inf
    for t in range(steps):
        top = at_most(top, element(scores, 0, t), element(scores, 0, t), top)
    for t in range(0, steps, lanes):
        powers = head(exp_of_negative(scores[0, t, steps - t] - top), steps - t)
        scores[0, t, steps - t] = powers
        sums += powers
    for t in range(0, steps, lanes):
        scores[0, t, steps - t] /= total(sums)


def forward(
    share: Share,
    queries: Rows,
    memory: Rows,
    weights: Rows,
    context: Rows,
    batch: int,
    count: int,
    steps: int,
    width: int,
) -> None:
    """Fills `weights` and `context` for `count` queries."""
    for b in range(*portion(batch, share.group, share.groups)):
        rows = shifted(memory, 0, b * width)
        for s in range(count):
            scores = shifted(weights, s, b * steps)
            _dots(shifted(queries, s, b * width), rows, scores, steps, width)
            _softmax(scores, steps)
            _blend(reshaped(scores, 1), rows, shifted(context, s, b * width), steps, width)


def backward(
    share: Share,
    d_context: Rows,
    memory: Rows,
    weights: Rows,
    d_scores: Rows,
    d_queries: Rows,
    batch: int,
    count: int,
    steps: int,
    width: int,
) -> None:
    """Fills `d_queries`, and `d_scores`, which is the gradient of what enters the softmax."""
    lanes = lanes_of(memory)
    for b in range(*portion(batch, share.group, share.groups)):
        rows = shifted(memory, 0, b * width)
        for s in range(count):
            row, d_row, sums = shifted(weights, s, b * steps), shifted(d_scores, s, b * steps), zero_of(memory)
            _dots(shifted(d_context, s, b * width), rows, d_row, steps, width)
            for t in range(0, steps, lanes):
                sums += row[0, t, steps - t] * d_row[0, t, steps - t]
            for t in range(0, steps, lanes):
                d_row[0, t, steps - t] = row[0, t, steps - t] * (d_row[0, t, steps - t] - total(sums))
            _blend(reshaped(d_row, 1), rows, shifted(d_queries, s, b * width), steps, width)


def outer(
    share: Share, vectors: Rows, out: Rows, weights: Rows, batch: int, count: int, steps: int, width: int
) -> None:
    """out (T, B, H) = the sum over S of the outer products of `weights` (S, B, T) and `vectors` (S, B, H)."""
    for b in range(*portion(batch, share.group, share.groups)):
        for t in range(steps):
            factors = shifted(weights, 0, b * steps + t)
            _blend(factors, shifted(vectors, 0, b * width), shifted(out, t, b * width), count, width)
