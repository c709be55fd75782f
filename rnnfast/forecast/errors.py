"""How the forecaster refuses its input."""

from collections.abc import Iterable
from numbers import Integral, Real


class DataError(ValueError):
    """The data cannot be forecast as it is. The message is one line that names the cause."""


def listing(names: Iterable[object], limit: int = 8) -> str:
    """The first few names, quoted, for a message."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")


def show(time: object) -> str:
    return str(time).removesuffix(" 00:00:00")


def amount(value: float) -> str:
    """Four digits or more, as people write numbers: 12,345,678 and 0.001235."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}; got {int(value):,}")


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise ValueError(f"{name} must be a positive number; got {value!r}")


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
