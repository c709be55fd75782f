"""The places that a kernel reads and writes, as leaves of the cell's graph, and the stages that connect them.

A buffer has a row for each sequence, which is divided into planes of H values. A state that a link projects has only P.
"""

import functools
from collections.abc import Iterable

from ...cell.graph import Value, leaves

Stage = dict[Value, Value]  # what to put in each place. Every value is worked out before the first is stored


def _place(kind: str, *indices: int) -> Value:
    return Value(kind, detail=indices)


# The call's tensors.
given = functools.partial(_place, "given")  # (sequence, gate), of a sequence that no weight multiplies
parameter = functools.partial(_place, "parameter")  # (parameter, gate)
output = functools.partial(_place, "output")  # (state) at this step; backward, its gradient
entering = functools.partial(_place, "entering")  # (state) before the first step; backward, the last state's gradient
leaving = functools.partial(_place, "leaving")  # (state) after the last step; backward, the first state's gradient

# The buffers of a pass.
record = functools.partial(_place, "record")  # (plane): the input products, and then what the backward pass needs
gradient = functools.partial(_place, "gradient")  # (plane): of the products, for the gradients of weights and inputs

# What lasts no longer than a step. The persistent tiers hold these in registers.
scratch = functools.partial(_place, "scratch")  # (plane): operands and results of the recurrent links
projected = functools.partial(_place, "projected")  # (plane): a plane of scratch of which cuBLAS filled only P values
carried = functools.partial(_place, "carried")  # (state) between steps; backward, its gradient
partial = functools.partial(_place, "partial")  # (number): a gradient that still lacks the first round's products
total = functools.partial(_place, "total")  # (plane): a running sum over steps, for a parameter with a value per unit

# The options.
MASK = _place("mask")  # recurrent dropout's
kept = functools.partial(_place, "kept")  # (state): the share of the old value that zoneout keeps
SKIPPED = _place("skipped")  # two conditions for `where`. Rows, steps and units that do not exist count as skipped
RESET = _place("reset")


def where(condition: Value, a: Value, b: Value) -> Value:
    """Nothing of the other value, not even NaN, gets through."""
    return a if a is b else Value("where", (condition, a, b))


def read(values: Iterable[Value], *kinds: str) -> list[Value]:
    """The places of these kinds that `values` read."""
    return [leaf for leaf in leaves(values) if leaf.operation in kinds]


def written(stage: Stage, *kinds: str) -> Stage:
    """The part of `stage` that writes places of these kinds."""
    return {place: value for place, value in stage.items() if place.operation in kinds}
