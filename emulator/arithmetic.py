"""Instructions that compute one thread's registers from its other registers."""

import operator

import numpy as np

from .decode import elements, instruction
from .errors import UnknownInstruction
from .formats import DTYPES, FLOATS, INTEGERS, ROUNDINGS, flush, fused_multiply_add, narrow, quantize, widen


def compute(d, function, result, kinds):
    """The step `operands[0] = function(*operands[1:])`, with the given types."""
    if len(kinds) != len(d.operands) - 1:
        raise UnknownInstruction(f"{d.name} is known only with {len(kinds)} sources")
    write = d.write(d.operands[0], result)
    reads = [d.read(text, kind) for text, kind in zip(d.operands[1:], kinds, strict=True)]
    return lambda machine, group: write(machine, group, function(*[read(machine, group) for read in reads]))


def bits(x):
    return 8 * x.itemsize


def doubled(kind):
    return f"{kind[0]}{2 * int(kind[1:])}"


def truncated_quotient(a, b):
    return (a - np.fmod(a, b)) // b


def high_product(a, b):
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return (a.astype(wide) * b.astype(wide) >> bits(a)).astype(a.dtype)


def bit_length(x):
    return sum((x >> shift != 0).astype(np.uint32) for shift in range(bits(x)))


def shift_left(a, count):
    return a << np.minimum(count, bits(a)).astype(a.dtype)  # NumPy, like PTX, shifts everything out at full width


def shift_right(a, count):
    return a >> np.minimum(count, bits(a)).astype(a.dtype)


def extract_field(a, start, length):
    start, length = start & 255, length & 255
    spare = bits(a) - np.minimum(length, bits(a))
    return np.where(length == 0, 0, shift_right(shift_left(shift_right(a, start), spare), spare))


def insert_field(a, b, start, length):
    mask = shift_left(~shift_left(~np.zeros(1, a.dtype), length & 255), start & 255)
    return b & ~mask | shift_left(a, start & 255) & mask


def permute_bytes(a, b, selectors):
    pool, result = b.astype(np.uint64) << 32 | a, 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = pool >> 8 * (selector & 7) & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def look_up(a, b, c, table):
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8))
    return sum(term * (table >> row & 1) for row, term in enumerate(terms))


# name: (function, result and source types, where T is the instruction's own type)
INTEGER = {
    "add": (operator.add, "T T T"),
    "sub": (operator.sub, "T T T"),
    "div": (truncated_quotient, "T T T"),
    "rem": (np.fmod, "T T T"),
    "min": (np.minimum, "T T T"),
    "max": (np.maximum, "T T T"),
    "neg": (operator.neg, "T T"),
    "abs": (np.abs, "T T"),
    "and": (operator.and_, "T T T"),
    "or": (operator.or_, "T T T"),
    "xor": (operator.xor, "T T T"),
    "not": (operator.invert, "T T"),
    "shl": (shift_left, "T T u32"),
    "shr": (shift_right, "T T u32"),
    "popc": (np.bitwise_count, "u32 T"),
    "clz": (lambda a: bits(a) - bit_length(a), "u32 T"),
    "brev": (lambda a: sum((a >> place & 1) << bits(a) - 1 - place for place in range(bits(a))), "T T"),
    "bfe": (extract_field, "T T u32 u32"),
    "bfi": (insert_field, "T T T u32 u32"),
    "prmt": (permute_bytes, "T T T T"),
    "lop3": (look_up, "T T T T T"),
}
# name: (function of float64 values, number of sources)
FLOAT = {
    "add": (operator.add, 2),
    "sub": (operator.sub, 2),
    "mul": (operator.mul, 2),
    "div": (operator.truediv, 2),
    "fma": (lambda a, b, c: a * b + c, 3),
    "min": (np.fmin, 2),
    "max": (np.fmax, 2),
    "neg": (operator.neg, 1),
    "abs": (np.abs, 1),
    "copysign": (lambda a, b: np.copysign(b, a), 2),
    "rcp": (np.reciprocal, 1),
    "sqrt": (np.sqrt, 1),
    "rsqrt": (lambda a: 1 / np.sqrt(a), 1),
    "ex2": (np.exp2, 1),
    "lg2": (np.log2, 1),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    # The ISA allows tanh.approx a relative error of 2^-11. An exact answer would hide it from float32 tests.
    "tanh": (lambda a: quantize(np.tanh(a), 12, -125), 1),
}


@instruction(*INTEGER, *FLOAT, "mad")
def arithmetic(d):
    if d.name in FLOAT and (kind := d.take(*FLOATS)):
        return floating(d, kind)
    if d.name in ("mul", "mad"):
        return product(d)
    if d.name not in INTEGER:
        d.need(*FLOATS)
    kind = d.need(*INTEGERS, "pred")
    function, signature = INTEGER[d.name]
    result, *kinds = signature.replace("T", kind).split()
    return compute(d, function, result, kinds)


def product(d):
    part, kind = d.need("lo", "hi", "wide"), d.need(*INTEGERS)
    result = doubled(kind) if part == "wide" else kind
    multiply = high_product if part == "hi" else lambda a, b: np.multiply(a, b, dtype=DTYPES[result])
    if d.name == "mul":
        return compute(d, multiply, result, [kind, kind])
    return compute(d, lambda a, b, c: multiply(a, b) + c, result, [kind, kind, result])


def clamping(d):
    """Take the modifiers that limit a float64 result, and return the function that applies them."""
    if d.take("sat"):
        return lambda x: np.fmin(np.fmax(x, 0.0), 1.0)
    if d.take("relu"):
        return lambda x: np.maximum(x, 0.0)
    return lambda x: x


def floating(d, kind):
    function, count = FLOAT[d.name]
    if d.name in ("min", "max") and d.take("NaN"):
        function = np.minimum if d.name == "min" else np.maximum
    if (d.name, kind) == ("fma", "f64"):
        function = fused_multiply_add
    mode = (d.take("rn") if kind == "f64" else d.take("rn", "rz", "rm", "rp")) or "rn"
    d.take("approx", "full")
    flushed, clamp = flush if d.take("ftz") else lambda x, kind: x, clamping(d)

    def rounded(*sources):
        exact = function(*[flushed(widen(source, kind), kind) for source in sources])
        return narrow(flushed(clamp(exact), kind), kind, mode)

    return compute(d, rounded, kind, [kind] * count)


@instruction("shf")
def funnel_shift(d):
    left, wrap, kind = d.need("l", "r") == "l", d.need("wrap", "clamp") == "wrap", d.need("b32")

    def shift(low, high, count):
        both, count = high.astype(np.uint64) << 32 | low, count & 31 if wrap else np.minimum(count, 32)
        return both << count >> 32 if left else both >> count

    return compute(d, shift, kind, [kind] * 3)


ORDERED = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
ORDERED["ne"] = lambda a, b: (a < b) | (a > b)
COMPARISONS = {
    **ORDERED,
    **{f"{name}u": lambda a, b, test=test: test(a, b) | (a != a) | (b != b) for name, test in ORDERED.items()},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@instruction("setp")
def compare(d):
    test, kind = COMPARISONS[d.need(*COMPARISONS)], d.need(*INTEGERS, "f32", "f64", "f16", "bf16")
    flushed, combine = d.take("ftz"), d.take("and", "or", "xor")

    def function(a, b, *other):
        if kind in FLOATS:
            a, b = (flush(widen(x, kind), kind) if flushed else widen(x, kind) for x in (a, b))
        return INTEGER[combine][0](test(a, b), *other) if combine else test(a, b)

    return compute(d, function, "pred", [kind, kind] + ["pred"] * bool(combine))


@instruction("selp")
def select(d):
    kind = d.need(*DTYPES)
    return compute(d, lambda a, b, choose: np.where(choose, a, b), kind, [kind, kind, "pred"])


@instruction("mov")
def move(d):
    kind = d.need(*DTYPES)
    targets, sources = map(elements, d.operands)
    if len(targets) == len(sources) == 1:
        d.operands = targets + sources
        return compute(d, lambda a: a, kind, [kind])
    width = 8 * DTYPES[kind].itemsize // max(len(targets), len(sources))
    if len(sources) > 1:
        d.operands = targets + sources

        def pack(*parts):
            return sum(part.astype(DTYPES[kind]) << width * place for place, part in enumerate(parts))

        return compute(d, pack, kind, [f"b{width}"] * len(sources))
    read, writes = d.read(sources[0], kind), [d.write(target, f"b{width}") for target in targets]

    def unpack(machine, group):
        for place, write in enumerate(writes):
            write(machine, group, (read(machine, group) >> width * place).astype(DTYPES[f"b{width}"]))

    return unpack


def saturate(x, dtype):
    """Whole float64 values -> integers, clamped to the type's range; NaN becomes 0."""
    limits = np.iinfo(dtype)
    inside = np.where(np.isnan(x), 0, np.maximum(x, limits.min)).astype(dtype)
    return np.where(x >= limits.max, dtype.type(limits.max), inside)


@instruction("cvt")
def convert(d):
    to, source = d.need(*DTYPES), d.need(*DTYPES)
    if to in INTEGERS and source in INTEGERS:
        return compute(d, lambda a: a.astype(DTYPES[to]), to, [source])
    whole, mode = d.take("rni", "rzi", "rmi", "rpi"), d.take(*ROUNDINGS) or "rn"
    flushed, clamp = d.take("ftz"), clamping(d)

    def function(*sources):
        values = [widen(each, source) for each in sources]
        x = np.stack(np.broadcast_arrays(*values[::-1]), axis=1) if len(values) == 2 else values[0]
        x = flush(x, "f32") if flushed else x
        x = ROUNDINGS[whole[:2]](x) if whole else x
        return saturate(x, DTYPES[to]) if to in INTEGERS else narrow(clamp(x), to, mode)

    return compute(d, function, to, [source] * (2 if to.endswith("x2") else 1))
