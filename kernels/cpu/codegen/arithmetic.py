"""tanh, sigmoid and exp on vectors, to a few units of rounding. All saturate for infinite input and pass NaN on."""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir

from ...activations import Arithmetic
from .vector import FUSE, Emitter, VectorType, at_most, inline, primitive

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
LN2_HIGH = 0.693145751953125
LN2_LOW = 1.42860682030941723212e-6


@functools.cache
def _coefficients(itemsize: int) -> list[float]:
    """A near-minimax polynomial for (e**r - 1 - r) / r**2 on |r| <= ln(2) / 2, highest power first."""
    series = np.polynomial.Polynomial([1 / math.factorial(n + 2) for n in range(18)])
    chebyshev = series.convert(domain=[-0.35, 0.35], kind=np.polynomial.Chebyshev)
    return list(chebyshev.truncate(5 if itemsize == 4 else 11).convert(kind=np.polynomial.Polynomial).coef[::-1])


def _fma(e: Emitter, a: Any, b: Any, c: Any) -> Any:
    return e.fadd(e.fmul(a, b, flags=FUSE), c, flags=FUSE)


def _exponential(e: Emitter, x: Any, low: float | None, high: float) -> tuple[Any, Any]:
    """(s, p) with e**x = s * (1 + p) and s a power of two, for x clamped to [low, high]."""
    info = np.finfo(f"f{e.itemsize}")
    for comparison, limit in (("<", low), (">", high)):
        if limit is not None:
            x = e.select(e.fcmp_ordered(comparison, x, e.type(limit)), e.type(limit), x)
    # Adding this rounds to an integer and leaves the biased exponent of s in the low bits.
    magic = e.type(1.5 * 2.0**info.nmant + info.maxexp - 1)
    rounded = _fma(e, x, e.type(1 / math.log(2)), magic)
    n = e.fsub(rounded, magic)
    r = _fma(e, n, e.type(-LN2_LOW), _fma(e, n, e.type(-LN2_HIGH), x))
    p = functools.reduce(lambda p, c: _fma(e, p, r, c), (e.type(float(c)) for c in _coefficients(e.itemsize)))
    bits = ir.VectorType(ir.IntType(info.bits), e.lanes)
    return e.bitcast(e.shl(e.bitcast(rounded, bits), bits(info.nmant)), e.type), _fma(e, p, e.fmul(r, r), r)


@primitive(VectorType)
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


@primitive(VectorType)
def sigmoid(e: Emitter, x: Any) -> Any:
    """At the upper limit s is infinite, which makes the result exactly zero."""
    one = e.type(1.0)
    s, p = _exponential(e, e.fneg(x), -40.0, np.finfo(f"f{e.itemsize}").maxexp * math.log(2))
    return e.fdiv(one, _fma(e, s, e.fadd(p, one), one))


@primitive(VectorType)
def exp_of_negative(e: Emitter, x: Any) -> Any:
    """e**x for x <= 0. It stops at e**-60, which no sum with 1 can see, so that its multiples are not denormal."""
    s, p = _exponential(e, x, -60.0, 0.0)
    return _fma(e, s, p, s)


ARITHMETIC = Arithmetic(inline, float, tanh, sigmoid, at_most)
