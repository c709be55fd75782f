"""The operations of a cell's graph on vectors, to a few units of rounding, with torch's infinities and NaN."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import chebyshev

from ...cell.operations import Arithmetic
from .vector import FUSE, Emitter, VectorType, primitive

LN2 = math.log(2)
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
LN2_HIGH = 0.693145751953125
LN2_LOW = 1.42860682030941723212e-6


def arithmetic(e: Emitter) -> Arithmetic:
    """What `operations.evaluate` needs to emit a graph."""
    plain = {"add": e.fadd, "subtract": e.fsub, "multiply": e.fmul, "divide": e.fdiv}
    comparisons = {"below": "<", "at_most": "<=", "equal": "=="}
    return {
        "constant": lambda number: _constant(e, number),
        "negative": e.fneg,
        "abs": functools.partial(e.intrinsic, "fabs", e.type),
        "sqrt": functools.partial(e.intrinsic, "sqrt", e.type),
        **{name: functools.partial(emit, flags=FUSE) for name, emit in plain.items()},
        **{name: functools.partial(_where, e, comparison) for name, comparison in comparisons.items()},
        **{name: functools.partial(emit, e) for name, emit in POLYNOMIALS.items()},
    }


def _constant(e: Emitter, number: float) -> Any:
    with np.errstate(over="ignore"):
        return e.type(float(_info(e).dtype.type(number)))


def _info(e: Emitter) -> np.finfo:
    return np.finfo(f"f{e.itemsize}")


def _integers(e: Emitter) -> Any:
    return ir.VectorType(ir.IntType(8 * e.itemsize), e.lanes)


def _where(e: Emitter, comparison: str, *operands: Any) -> Any:
    """`a if x <comparison> y else b`, for vectors or Python floats x, y, a and b."""
    x, y, a, b = (e.type(value) if isinstance(value, float) else value for value in operands)
    return e.select(e.fcmp_ordered(comparison, x, y), a, b)


def _fma(e: Emitter, a: Any, b: Any, c: Any) -> Any:
    return e.fadd(e.fmul(a, b, flags=FUSE), c, flags=FUSE)


def _horner(e: Emitter, coefficients: Sequence[float], x: Any) -> Any:
    return functools.reduce(lambda p, c: _fma(e, p, x, c), (e.type(float(c)) for c in reversed(coefficients)))


def _series(e: Emitter, x: Any, term: Callable[[int], float], domain: tuple[float, float], *terms: int) -> Any:
    """The sum of term(n) * x**n, as a near-minimax polynomial with this many terms in float32 and in float64."""
    return _horner(e, _economised(tuple(map(term, range(24))), domain, terms[e.itemsize == 8]), x)


@functools.cache
def _economised(series: tuple[float, ...], domain: tuple[float, float], terms: int) -> list[float]:
    converted = np.polynomial.Polynomial(series).convert(domain=domain, kind=np.polynomial.Chebyshev)
    return list(converted.truncate(terms).convert(kind=np.polynomial.Polynomial).coef)


def _reduce(e: Emitter, x: Any, low: float | None, high: float | None) -> tuple[Any, Any]:
    """(n, p) with e**x = 2**n * (1 + p), for x clamped to [low, high]. n is a biased exponent, in the low bits."""
    for comparison, limit in (("<", low), (">", high)):
        if limit is not None:
            x = _where(e, comparison, x, limit, limit, x)
    magic = e.type(1.5 * 2.0 ** _info(e).nmant + _info(e).maxexp - 1)  # adding this rounds to an integer
    rounded = _fma(e, x, e.type(1 / LN2), magic)
    n = e.fsub(rounded, magic)
    r = _fma(e, n, e.type(-LN2_LOW), _fma(e, n, e.type(-LN2_HIGH), x))
    p = _series(e, r, lambda n: 1 / math.factorial(n + 2), (-0.35, 0.35), 5, 11)
    return e.bitcast(rounded, _integers(e)), _fma(e, p, e.fmul(r, r), r)


def _power_of_two(e: Emitter, biased: Any) -> Any:
    return e.bitcast(e.shl(biased, biased.type(_info(e).nmant)), e.type)


def _exponential(e: Emitter, x: Any, low: float | None, high: float | None) -> tuple[Any, Any]:
    """(s, p) with e**x = s * (1 + p) and s a power of two, for limits within the type's exponents."""
    biased, p = _reduce(e, x, low, high)
    return _power_of_two(e, biased), p


def _any_exponential(e: Emitter, x: Any) -> tuple[Any, Any, Any]:
    """(a, b, p) with e**x = a * b * (1 + p). Two factors let a result overflow or underflow just where it should."""
    info = _info(e)
    biased, p = _reduce(e, x, -(info.maxexp + info.nmant + 2) * LN2, (info.maxexp + 1) * LN2)
    both = e.add(biased, biased.type(info.maxexp - 1))
    half = e.lshr(both, both.type(1))
    return _power_of_two(e, half), _power_of_two(e, e.sub(both, half)), p


def exp(e: Emitter, x: Any) -> Any:
    a, b, p = _any_exponential(e, x)
    return e.fmul(_fma(e, a, p, a), b)


def expm1(e: Emitter, x: Any) -> Any:
    a, b, p = _any_exponential(e, x)
    s = e.fmul(a, b)
    small = _where(e, "==", x, 0.0, x, _fma(e, s, p, e.fsub(s, e.type(1.0))))
    return _where(e, ">", x, 40.0, e.fmul(_fma(e, a, p, a), b), small)


@primitive(VectorType)
def exp_of_negative(e: Emitter, x: Any) -> Any:
    """e**x for x <= 0. It stops at e**-60, which no sum with 1 can see, so that its multiples are not denormal."""
    s, p = _exponential(e, x, -60.0, 0.0)
    return _fma(e, s, p, s)


def tanh(e: Emitter, x: Any) -> Any:
    """m / (m + 2) with m = e**|2x| - 1, which keeps its relative accuracy near zero.

    Toward saturation it is 1 - 2 / (m + 2). That rounds correctly, and the gradient 1 - y**2 has only those last bits.
    """
    size = e.intrinsic("fabs", e.type, x)
    s, p = _exponential(e, e.fadd(size, size), None, 40.0)
    m, two = _fma(e, s, p, e.fsub(s, e.type(1.0))), e.type(2.0)
    large = e.fcmp_ordered(">", m, two)
    ratio = e.fdiv(e.select(large, two, m), e.fadd(m, two))
    return e.intrinsic("copysign", e.type, e.select(large, e.fsub(e.type(1.0), ratio), ratio), x)


def sigmoid(e: Emitter, x: Any) -> Any:
    """At the upper limit s is infinite, which makes the result exactly zero."""
    one = e.type(1.0)
    s, p = _exponential(e, e.fneg(x), -40.0, _info(e).maxexp * LN2)
    return e.fdiv(one, _fma(e, s, e.fadd(p, one), one))


def _log_near_one(e: Emitter, f: Any, reach: float, *terms: int) -> Any:
    """log(1 + f), which is 2 atanh(s) with s = f / (2 + f), for s**2 up to `reach`. As 2s = f - sf, f itself leads."""
    s = e.fdiv(f, e.fadd(f, e.type(2.0)))
    z = e.fmul(s, s)
    rest = _series(e, z, lambda n: 2 / (2 * n + 3), (0.0, reach), *terms)
    return _fma(e, s, _fma(e, z, rest, e.fneg(f)), f)


def log(e: Emitter, x: Any, correction: Any = None) -> Any:
    """n ln 2 + log(m), with m within a factor of sqrt(2) of 1. `correction` is added if the result is finite."""
    info, integers = _info(e), _integers(e)
    tiny = e.fcmp_ordered("<", x, e.type(float(info.smallest_normal)))
    bits = e.bitcast(e.select(tiny, e.fmul(x, e.type(2.0**info.nmant)), x), integers)
    lowest = integers(int(info.dtype.type(math.sqrt(0.5)).view(f"i{e.itemsize}")))
    exponent = e.ashr(e.sub(bits, lowest), integers(info.nmant))
    m = e.bitcast(e.sub(bits, e.shl(exponent, integers(info.nmant))), e.type)
    n = e.sitofp(e.trunc(exponent, ir.VectorType(ir.IntType(32), e.lanes)), e.type)
    n = e.fsub(n, e.select(tiny, e.type(float(info.nmant)), e.zero))
    small = _fma(e, n, e.type(LN2_LOW), _log_near_one(e, e.fsub(m, e.type(1.0)), 0.03, 3, 7))
    y = _fma(e, n, e.type(LN2_HIGH), small if correction is None else e.fadd(small, correction))
    positive = _where(e, "<", x, math.inf, y, x)
    return _where(e, ">", x, 0.0, positive, _where(e, "==", x, 0.0, -math.inf, math.nan))


def log1p(e: Emitter, x: Any) -> Any:
    """The logarithm of 1 + x as it rounds, corrected by what the rounding lost."""
    u = e.fadd(x, e.type(1.0))
    return _where(e, "==", u, 1.0, x, log(e, u, e.fdiv(e.fsub(x, e.fsub(u, e.type(1.0))), u)))


def softplus(e: Emitter, x: Any) -> Any:
    """max(x, 0) + log(1 + e**-|x|). That logarithm needs no reduction, and at the lower limit s is zero."""
    s, p = _exponential(e, e.fneg(e.intrinsic("fabs", e.type, x)), (1 - _info(e).maxexp) * LN2, None)
    return e.fadd(_where(e, "<=", x, 0.0, 0.0, x), _log_near_one(e, _fma(e, s, p, s), 1 / 9, 4, 10))


def erf(e: Emitter, x: Any) -> Any:
    """Its series below 1. Beyond, 1 - erf(x) is e**-x**2 times a smooth function of 1 / (x + 2)."""

    def term(n: int) -> float:
        return 2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) - (n == 0)

    def smooth(u: Any) -> Any:
        return np.array([math.erfc(x) * math.exp(x * x) for x in scale / (u + offset) - 2])

    scale, offset = 9.6, 2.2  # u = scale / (x + 2) - offset runs from 1 to -1 as x runs from 1 to 6
    size = e.intrinsic("fabs", e.type, x)
    size = _where(e, ">", size, 6.0, 6.0, size)
    z = e.fmul(size, size)
    near = _fma(e, size, _series(e, z, term, (0.0, 1.0), 7, 14), size)
    nodes = chebyshev.chebpts1(200)  # many, so that the rounding of their values averages out
    fit = chebyshev.cheb2poly(chebyshev.chebfit(nodes, smooth(nodes), 6 if e.itemsize == 4 else 14))
    u = e.fsub(e.fdiv(e.type(scale), e.fadd(size, e.type(2.0))), e.type(offset))
    s, p = _exponential(e, e.fneg(z), None, None)
    far = _fma(e, e.fneg(_fma(e, s, p, s)), _horner(e, list(fit), u), e.type(1.0))
    return e.intrinsic("copysign", e.type, _where(e, "<", size, 1.0, near, far), x)


POLYNOMIALS: dict[str, Callable[[Emitter, Any], Any]] = {
    emit.__name__: emit for emit in (tanh, sigmoid, exp, expm1, log, log1p, softplus, erf)
}
