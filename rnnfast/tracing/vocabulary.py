"""Torch's pointwise functions in a cell's operations, under torch's names and with its arguments.

Each has torch's result at infinities and NaN, and its gradient at kinks and ties. A boolean is 0 or 1.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from rnnfast.tracing.record import Unfusable
from rnnfast_kernels.cell.graph import ONE, ZERO, Value, apply, constant
from rnnfast_kernels.cell.operations import at_most, below, equal

_SAME_NAME = ("abs", "tanh", "sigmoid", "exp", "expm1", "log", "log1p", "sqrt", "erf", "softsign", "detach")
tanh, sigmoid, exp, log, sqrt, softplus = (
    functools.partial(apply, name) for name in ("tanh", "sigmoid", "exp", "log", "sqrt", "softplus")
)


def where(condition: Value, input: Value, other: Value) -> Value:
    if condition.operation in ("below", "at_most", "equal") and condition.operands[2:] == (ONE, ZERO):
        return apply(condition.operation, *condition.operands[:2], input, other)
    return equal(condition, 0, other, input)


def _maximum(input: Value, other: Value) -> Value:
    """A tie shares the gradient evenly. The same branch passes NaN on."""
    return below(input, other, other, below(other, input, input, input * 0.5 + other * 0.5))


def _minimum(input: Value, other: Value) -> Value:
    return below(input, other, input, below(other, input, other, input * 0.5 + other * 0.5))


def _clamp(input: Value, min: Value | None = None, max: Value | None = None) -> Value:
    input = input if min is None else below(input, min, min, input)
    return input if max is None else below(max, input, max, input)


def _hardtanh(input: Value, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Value:
    return at_most(input, min_val, min_val, at_most(max_val, input, max_val, input))


def _hardsigmoid(input: Value, inplace: bool = False) -> Value:
    return at_most(input, -3, 0, at_most(3, input, 1, (input + 3) * (1 / 6)))


def _power(input: Any, exponent: Any) -> Value:
    input, exponent = constant(input), constant(exponent)
    if input.operation == "constant" and input.detail[0] > 0:
        return exp(exponent * math.log(input.detail[0]))
    if exponent.operation != "constant" or not math.isfinite(power := exponent.detail[0]):
        raise Unfusable("pow with an exponent that is not a fixed number")
    if power < 0:
        return 1 / _power(input, -power)
    if power in (0, 0.5, 1):
        return {0: ONE, 0.5: sqrt(input), 1: input}[power]
    if power.is_integer():
        half = _power(input, power // 2)
        return half * half * input if power % 2 else half * half
    return equal(input, 0, 0, exp(log(equal(input, 0, 1, input)) * power))


def _divide(input: Any, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Unfusable("div with a rounding mode")
    return constant(input) / other


def _elu(input: Value, alpha: Any = 1, inplace: bool = False, *, rate: Any = ONE) -> Value:
    # The branch that is not taken gets a zero gradient, which must not meet an infinity there.
    negative = below(0, input, 0, input)
    return below(0, input, input, apply("expm1", negative if rate is ONE else negative / rate) * alpha)


def _gelu(input: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return input * 0.5 * (1 + tanh((input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)))
    return input * 0.5 * (1 + apply("erf", input * math.sqrt(0.5)))


def _softplus(input: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    smooth = softplus(input * beta)
    return below(threshold, input * beta, input, smooth if constant(beta) is ONE else smooth / beta)


def _dropout(input: Value, p: Any = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> Value:
    if training and train and constant(p) is not ZERO:
        raise Unfusable("dropout, which draws new random numbers at every step")
    return input


_ALIASES = {
    "add": "radd",
    "sub": "subtract",
    "mul": "multiply rmul",
    "div": "divide true_divide truediv",
    "rdiv": "rtruediv",
    "neg": "negative",
    "clamp": "clip",
    "maximum": "max",
    "minimum": "min",
    "sigmoid": "expit special_expit",
    "clone": "contiguous positive to type type_as float double half bfloat16",
    "gt": "greater",
    "lt": "less",
    "ge": "greater_equal",
    "le": "less_equal",
    "ne": "not_equal",
    "logical_and": "and bitwise_and mul",
    "logical_or": "or bitwise_or",
    "logical_not": "invert bitwise_not",
}

FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(apply, name) for name in _SAME_NAME},
    "add": lambda input, other, *, alpha=1: input + constant(other) * alpha,
    "sub": lambda input, other, *, alpha=1: input - constant(other) * alpha,
    "rsub": lambda input, other, *, alpha=1: other - input * alpha,
    "mul": lambda input, other: input * other,
    "div": _divide,
    "rdiv": lambda input, other: other / input,
    "neg": lambda input: -input,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: 1 / sqrt(input),
    "square": lambda input: input * input,
    "pow": _power,
    "rpow": lambda input, other: _power(other, input),
    "sign": lambda input: below(input, 0, -1, below(0, input, 1, 0)),
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + tensor1 * tensor2 * value,
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: input + tensor1 / tensor2 * value,
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "maximum": _maximum,
    "minimum": _minimum,
    "where": where,
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "clone": lambda input, *_, **__: input,
    "dropout": _dropout,
    "relu": lambda input, inplace=False: apply("relu", input),
    "relu6": lambda input, inplace=False: _hardtanh(input, 0, 6),
    "hardtanh": _hardtanh,
    "threshold": lambda input, threshold, value, inplace=False: at_most(input, threshold, value, input),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda input, inplace=False: input * _hardsigmoid(input),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: below(0, input, input, input * negative_slope),
    "prelu": lambda input, weight: below(0, input, input, input * weight),
    "elu": _elu,
    "celu": lambda input, alpha=1, inplace=False: _elu(input, alpha, rate=constant(alpha)),
    "selu": lambda input, inplace=False: _elu(input, 1.6732632423543772) * 1.0507009873554805,
    "gelu": _gelu,
    "silu": lambda input, inplace=False: input * sigmoid(input),
    "mish": lambda input, inplace=False: input * tanh(softplus(input)),
    "softplus": _softplus,
    "log_sigmoid": lambda input: -softplus(-input),
}
PREDICATES: dict[str, Callable[..., Value]] = {
    "lt": lambda input, other: below(input, other, 1, 0),
    "le": lambda input, other: at_most(input, other, 1, 0),
    "gt": lambda input, other: below(other, input, 1, 0),
    "ge": lambda input, other: at_most(other, input, 1, 0),
    "eq": lambda input, other: equal(input, other, 1, 0),
    "ne": lambda input, other: equal(input, other, 0, 1),
    "logical_and": lambda input, other: where(input, equal(other, 0, 0, 1), ZERO),
    "logical_or": lambda input, other: where(input, ONE, equal(other, 0, 0, 1)),
    "logical_not": lambda input: equal(input, 0, 1, 0),
}
for _table in (FUNCTIONS, PREDICATES):
    _table |= {alias: _table[name] for name, aliases in _ALIASES.items() if name in _table for alias in aliases.split()}

# These only pick and move elements. Running one on a tensor of indices shows what it does.
ARRANGEMENTS = frozenset(
    "chunk split split_with_sizes tensor_split hsplit narrow select getitem unbind cat concat concatenate hstack stack "  # noqa: SIM905
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as repeat tile "
    "transpose permute movedim".split()
)
