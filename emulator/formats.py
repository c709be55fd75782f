"""PTX's number formats: how each is stored, and how a float64 is rounded to it."""

import numpy as np

# How a register of each type is viewed. The formats that NumPy lacks, and their kin, stay as raw bits.
DTYPES = {
    name: np.dtype(code)
    for name, code in {
        **{f"{kind}{8 * size}": f"{'i' if kind == 's' else 'u'}{size}" for kind in "bus" for size in (1, 2, 4, 8)},
        **{"f32": "f4", "f64": "f8", "f16": "u2", "bf16": "u2", "f16x2": "u4", "bf16x2": "u4", "tf32": "u4"},
        "pred": "?",
    }.items()
}
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
FLOATS = ("f32", "f64", *HALVES)
INTEGERS = tuple(name for name in DTYPES if name[0] in "bus" and name not in HALVES)

# Significant bits, and the frexp exponent of the smallest normal number.
PRECISION = {"f32": (24, -125), "tf32": (11, -125), "bf16": (8, -125), "f16": (11, -13)}
ROUNDINGS = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


def quantize(x, bits, lowest, mode="rn"):
    """Round float64 values to `bits` significant bits, with gradual underflow below exponent `lowest`."""
    exponent = np.maximum(np.frexp(x)[1], lowest) - bits
    return np.ldexp(ROUNDINGS[mode](np.ldexp(x, -exponent)), exponent)


def widen(x, kind):
    """Register contents [n] -> float64 values: [n], or [n, 2] for a packed pair, low half first."""
    if kind.endswith("x2"):
        return widen(np.ascontiguousarray(x).view(np.uint16).reshape(-1, 2), kind[:-2])
    if kind == "f16":
        x = x.view(np.float16)
    elif kind == "bf16":
        x = (x.astype(np.uint32) << 16).view(np.float32)
    elif kind == "tf32":  # tensor cores ignore the low 13 bits
        x = (x & np.uint32(0xFFFFE000)).view(np.float32)
    return x.astype(np.float64)


def narrow(x, kind, mode="rn"):
    """The inverse of `widen`, rounding by `mode`."""
    if kind.endswith("x2"):
        return np.ascontiguousarray(narrow(x, kind[:-2], mode)).view(np.uint32)[:, 0]
    if kind == "f64":
        return x
    if mode != "rn" or kind in ("bf16", "tf32"):
        bits, lowest = PRECISION[kind]
        x, largest = quantize(x, bits, lowest, mode), (1 - 2.0**-bits) * 2.0 ** (3 - lowest)
        # Rounding toward zero never overflows to infinity.
        low, high = (-largest if mode in ("rz", "rp") else -np.inf), (largest if mode in ("rz", "rm") else np.inf)
        x = np.where(np.isinf(x), x, np.clip(x, low, high))
    if kind == "f16":
        return x.astype(np.float16).view(np.uint16)
    x = x.astype(np.float32)
    if kind == "bf16":
        return (x.view(np.uint32) >> 16).astype(np.uint16)
    return x.view(DTYPES[kind])


def flush(x, kind):
    """Replace the values that are subnormal in `kind` by zeros of the same sign."""
    lowest = -1021 if kind == "f64" else PRECISION[kind.removesuffix("x2")][1]
    return np.where(np.abs(x) < 2.0 ** (lowest - 1), np.copysign(0.0, x), x)


def fused_multiply_add(a, b, c):
    """a * b + c in float64, keeping the product's rounding error: libdevice's range reductions depend on it."""

    def halves(x):
        high = (x.view(np.uint64) + np.uint64(1 << 26) >> 27 << 27).view(np.float64)
        return high, x - high

    (a1, a0), (b1, b0), product = halves(a), halves(b), a * b
    total = product + c
    part = total - product
    error = (a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0) + ((product - (total - part)) + (c - part))
    return np.where(np.isfinite(error) & (error != 0), total + error, total)
