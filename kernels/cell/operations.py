"""The vocabulary of a cell's graph: each operation, its gradient, and how a back end evaluates them."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from .graph import Operand, Value, apply, ordered

# A back end's function for each operation without a definition, and for "constant", which takes a Python float.
Arithmetic = Mapping[str, Callable[..., Any]]

ACTIVATIONS = ("tanh", "sigmoid", "relu", "identity", "softsign", "hard_sigmoid")  # those that the layers offer

# (x, y, a, b) gives a where the comparison of x with y holds, and otherwise b: so b where either is NaN.
below, at_most, equal = (functools.partial(apply, name) for name in ("below", "at_most", "equal"))


class Operation(NamedTuple):
    """`gradient(y, dy, *operands)` gives one value per operand, or None for zero.

    Where it can, it works from the result y and not from the operands, which then need not be saved.
    """

    gradient: Callable[..., tuple[Value | None, ...]]
    definition: Callable[..., Value] | None = None  # in terms of other operations


def _selection(name: str) -> Operation:
    return Operation(lambda _, dy, x, y, a, b: (None, None, apply(name, x, y, dy, 0), apply(name, x, y, 0, dy)))


def _hard_sigmoid(x: Value) -> Value:
    y = x * (1 / 6) + 1 / 2
    return at_most(y, 0, 0, at_most(1, y, 1, y))


OPERATIONS = {
    "add": Operation(lambda y, dy, a, b: (dy, dy)),
    "subtract": Operation(lambda y, dy, a, b: (dy, -dy)),
    "multiply": Operation(lambda y, dy, a, b: (dy * b, dy * a)),
    "divide": Operation(lambda y, dy, a, b: (dy / b, -(dy / b * y))),
    "negative": Operation(lambda y, dy, x: (-dy,)),
    "abs": Operation(lambda y, dy, x: (below(x, 0, -dy, below(0, x, dy, 0)),)),
    "below": _selection("below"),
    "at_most": _selection("at_most"),
    "equal": _selection("equal"),
    "tanh": Operation(lambda y, dy, x: (dy * (1 - y * y),)),
    "sigmoid": Operation(lambda y, dy, x: (dy * (y * (1 - y)),)),
    "exp": Operation(lambda y, dy, x: (dy * y,)),
    "expm1": Operation(lambda y, dy, x: (dy * (y + 1),)),
    "log": Operation(lambda y, dy, x: (dy / x,)),
    "log1p": Operation(lambda y, dy, x: (dy / (x + 1),)),
    "sqrt": Operation(lambda y, dy, x: (dy / (y + y),)),
    "erf": Operation(lambda y, dy, x: (dy * (2 / math.sqrt(math.pi)) * apply("exp", -(x * x)),)),
    "detach": Operation(lambda y, dy, x: (None,), lambda x: x),
    "relu": Operation(lambda y, dy, x: (at_most(y, 0, 0, dy),), lambda x: at_most(x, 0, 0, x)),
    "softsign": Operation(lambda y, dy, x: (dy * ((1 - abs(y)) * (1 - abs(y))),), lambda x: x / (1 + abs(x))),
    "hard_sigmoid": Operation(lambda y, dy, x: (at_most(y, 0, 0, at_most(1, y, 0, dy * (1 / 6))),), _hard_sigmoid),
    "softplus": Operation(
        lambda y, dy, x: (dy * apply("sigmoid", x),), lambda x: apply("relu", x) + apply("log1p", apply("exp", -abs(x)))
    ),
}


def activate(name: str, x: Operand) -> Value:
    """Applies one of `ACTIVATIONS`. Each passes NaN on."""
    return x if name == "identity" and isinstance(x, Value) else apply(name, x)


def evaluate(results: Iterable[Value], load: Callable[[Value], Any], arithmetic: Arithmetic) -> list[Any]:
    """Computes `results` in a back end's numbers, which may be registers in code being emitted.

    `load` is called once for each leaf that is needed, and a shared part is computed once.
    """
    known: dict[Value, Any] = {}

    def compute(result: Value) -> Any:
        for value in ordered([result]):
            if value in known:
                continue
            if value.operation == "constant":
                known[value] = arithmetic["constant"](*value.detail)
            elif not value.operands:
                known[value] = load(value)
            elif value.operation in arithmetic:
                known[value] = arithmetic[value.operation](*(known[operand] for operand in value.operands))
            elif definition := OPERATIONS[value.operation].definition:
                known[value] = compute(definition(*value.operands))
            else:
                raise NotImplementedError(f"this back end has no {value.operation}")
        return known[result]

    return [compute(result) for result in results]
