"""Pointwise expressions: what one hidden unit computes in one step.

Equal expressions are the same object, so `is` compares them, common parts are shared, and hashing is quick.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

_interned: dict[tuple[Any, ...], "Value"] = {}


class Value:
    """An operation on other values, or a leaf. `detail` is a leaf's indices, or a constant's number."""

    __slots__ = ("detail", "digest", "operands", "operation")
    operation: str
    operands: tuple["Value", ...]
    detail: tuple[Any, ...]
    digest: str  # the same in every process, for the disk cache

    def __new__(cls, operation: str, operands: tuple["Value", ...] = (), detail: tuple[Any, ...] = ()) -> "Value":
        key = operation, operands, repr(detail)  # as text, 0.0 differs from -0.0 and NaN equals itself
        if (value := _interned.get(key)) is not None:
            return value
        value = super().__new__(cls)
        value.operation, value.operands, value.detail = operation, operands, detail
        value.digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        return _interned.setdefault(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Value, (self.operation, self.operands, self.detail)

    def __repr__(self) -> str:
        return f"{self.operation}#{self.digest}" if self.operands else f"{self.operation}{list(self.detail)}"

    # Signs move outward, where a sum absorbs them, so a derived gradient costs no more than a handwritten one.

    def __neg__(self) -> "Value":
        if self.operation == "constant":
            return constant(-self.detail[0])
        return self.operands[0] if self.operation == "negative" else apply("negative", self)

    def __add__(self, other: "Operand") -> "Value":
        other = constant(other)
        if ZERO in (self, other):
            return other if self is ZERO else self
        if "negative" in (self.operation, other.operation):
            return self - -other if other.operation == "negative" else other - -self
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        other = constant(other)
        if other is ZERO:
            return self
        return self + -other if other.operation == "negative" else apply("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Value":
        other = constant(other)
        if ONE in (self, other):
            return other if self is ONE else self
        if "negative" in (self.operation, other.operation):
            return -(self * -other if other.operation == "negative" else -self * other)
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return apply("divide", self, other)

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __radd__(self, other: float) -> "Value":
        return constant(other) + self

    def __rsub__(self, other: float) -> "Value":
        return constant(other) - self

    def __rmul__(self, other: float) -> "Value":
        return constant(other) * self

    def __rtruediv__(self, other: float) -> "Value":
        return constant(other) / self


Operand = Value | float


def constant(number: Operand) -> Value:
    """A number as a value. A value stays as it is."""
    return number if isinstance(number, Value) else Value("constant", detail=(float(number),))


def apply(operation: str, *operands: Operand) -> Value:
    """One of `operations.OPERATIONS`."""
    return Value(operation, tuple(map(constant, operands)))


def _leaf(kind: str) -> Callable[..., Value]:
    return lambda *indices: Value(kind, detail=indices)


ZERO, ONE = constant(0), constant(1)

state = _leaf("state")  # (k): state k as it enters the step
linked = _leaf("linked")  # (k, gate): one gate of link k's result
vector = _leaf("vector")  # (k): parameter k, which has one number per unit
sequence = _leaf("sequence")  # (k): this step's row of input k; only ever the whole source of a link

saved = _leaf("saved")  # (k): what the forward step kept for the backward one
d_state = _leaf("d_state")  # (k): the gradient of state k as it leaves the step
d_source = _leaf("d_source")  # (k): the gradient of link k's source, as it comes back through that link


def ordered(results: Iterable[Value]) -> list[Value]:
    """All that `results` depend on, and themselves, each once and after its operands."""
    found: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in found:
            for operand in value.operands:
                visit(operand)
            found[value] = None

    for result in results:
        visit(result)
    return list(found)


def leaves(results: Iterable[Value], kind: str | None = None) -> list[Value]:
    """The leaves that must be loaded to compute `results`, or those of one kind."""
    found = (value for value in ordered(results) if not value.operands and value.operation != "constant")
    return [value for value in found if kind in (None, value.operation)]


def substitute(value: Value, replacements: dict[Value, Value]) -> Value:
    """`value`, with other values in place of some of its parts."""
    new = dict(replacements)
    for part in ordered([value]):
        if part not in new:
            new[part] = Value(part.operation, tuple(new[operand] for operand in part.operands), part.detail)
    return new[value]
