"""Global memory, and the conversions between a tensor's dtype and the numbers that a thread computes with.

`live` says how many leading lanes exist: the others read as zero and are never written. Accesses are predicated, so
a ragged edge costs no branch. 16-bit values are fetched raw and widened later, since a conversion right after the
load would wait for it.
"""

import functools
from typing import Any

from ...problem import SKIP
from ..plan.arguments import HALVES, SIZES
from .compiler import Jitted, jit, primitive
from .lanes import F32, I16, I32, SCALARS, Lanes, pack, unpack
from .ptx import I64, asm, if_positive, int32, int64, pure, vector, void


@primitive(int64, int64, int32, int32)
def row_address(builder: Any, base: Any, row: Any, row_bytes: Any) -> Any:
    """base + row * row_bytes, in 64 bits. As one opaque instruction it leaves offsets within the row immediate."""
    return pure(builder, "mad.wide.s32 $0, $1, $2, $3;", [row, row_bytes, base], I64)


def _piece(builder: Any, base: Any, index: Any, live: Any, dtype: str, lane: int) -> list[Any]:
    """How many lanes are live from `lane` on, and its address."""
    offset = builder.mul(builder.add(index, I64(lane)), I64(SIZES[dtype]))
    return [builder.sub(live, I32(lane)), builder.add(base, offset)]


def _registers(dtype: str, width: int) -> tuple[str, int]:
    """The type and number of the registers that `width` raw values take."""
    if dtype not in HALVES:
        return dtype, width
    return ("int16", 1) if width == 1 else ("int32", width // 2)


@functools.cache
def fetcher(dtype: str, count: int, width: int) -> Jitted:
    """`fetch(base, index, live)` of `count` raw lanes, `width` at a time. Address and `live` are multiples of that."""
    name, registers = _registers(dtype, width)
    kind = SCALARS[name]
    suffix, operand = vector(kind, registers, 0)
    clear = "".join(f"mov.b{8 * SIZES[name]} ${i}, 0;\n\t" for i in range(registers))
    text = clear + if_positive(registers, f"ld.global.{suffix} {operand}, [${registers + 1}];")

    @primitive(Lanes(name, count // width * registers), int64, int64, int32)
    def fetch(builder: Any, base: Any, index: Any, live: Any) -> Any:
        pieces = (_piece(builder, base, index, live, dtype, lane) for lane in range(0, count, width))
        return pack(builder, [x for piece in pieces for x in asm(builder, text, piece, [kind] * registers)])

    return fetch


def _widen(builder: Any, dtype: str, raw: Any) -> list[Any]:
    if dtype not in HALVES:
        return [raw]
    if dtype == "bfloat16":  # the upper half of a float32
        low = builder.shl(builder.zext(raw, I32), I32(16))
        words = [low] if raw.type == I16 else [low, builder.and_(raw, I32(0xFFFF0000))]
        return [builder.bitcast(word, F32) for word in words]
    if raw.type == I16:
        return [pure(builder, "cvt.f32.f16 $0, $1;", [raw], F32)]
    text = "{{\n\t.reg .b16 low, high;\n\tmov.b32 {{low, high}}, $1;\n\tcvt.f32.f16 $0, {};\n\t}}"
    return [pure(builder, text.format(half), [raw], F32) for half in ("low", "high")]


def _narrow(builder: Any, dtype: str, values: list[Any]) -> list[Any]:
    """The raw registers for one value, or for an even number of them."""
    if dtype not in HALVES:
        return values
    if len(values) == 1:
        return [pure(builder, f"cvt.rn.{HALVES[dtype]}.f32 $0, $1;", values, I16)]
    text = f"cvt.rn.{HALVES[dtype]}x2.f32 $0, $2, $1;"  # the first source goes to the upper half
    return [pure(builder, text, values[i : i + 2], I32) for i in range(0, len(values), 2)]


@functools.cache
def widener(dtype: str) -> Jitted:
    """`widen(raw)`: what `fetcher` gave, as numbers."""

    def result(raw: Lanes) -> Lanes:
        return Lanes("float32", raw.count * SIZES[raw.scalar] // 2) if dtype in HALVES else raw

    @primitive(result, None)
    def widen(builder: Any, raw: Any) -> Any:
        return pack(builder, [x for each in unpack(builder, raw) for x in _widen(builder, dtype, each)])

    return widen


@functools.cache
def narrower(dtype: str) -> Jitted:
    """`narrow(lanes)`: float32 lanes as the raw operands of a tensor core, in TF32 or in 16 bits."""

    @primitive(lambda x: Lanes(*_registers(dtype if dtype in HALVES else "int32", x.count)), None)
    def narrow(builder: Any, lanes: Any) -> Any:
        values = unpack(builder, lanes)
        if dtype in HALVES:
            return pack(builder, _narrow(builder, dtype, values))
        # A tensor core would truncate, which biases every sum.
        return pack(builder, [pure(builder, "cvt.rna.tf32.f32 $0, $1;", [x], I32) for x in values])

    return narrow


@functools.cache
def loader(dtype: str, count: int, width: int) -> Jitted:
    """Fetches and widens."""
    fetch, widen = fetcher(dtype, count, width), widener(dtype)
    return jit(lambda base, index, live: widen(fetch(base, index, live))) if dtype in HALVES else fetch


@functools.cache
def storer(dtype: str, width: int) -> Jitted:
    """`store(base, index, live, lanes)`, the counterpart of `loader`."""

    @primitive(void, int64, int64, int32, None)
    def store(builder: Any, base: Any, index: Any, live: Any, lanes: Any) -> None:
        values = unpack(builder, lanes)
        for lane in range(0, len(values), width):
            raw = _narrow(builder, dtype, values[lane : lane + width])
            suffix, operand = vector(raw[0].type, len(raw), 2)
            text = if_positive(0, f"st.global.{suffix} [$1], {operand};")
            asm(builder, text, _piece(builder, base, index, live, dtype, lane) + raw)

    return store


@primitive(int32, int64, int32)
def load_flag(builder: Any, address: Any, live: Any) -> Any:
    """A step that is not live is skipped."""
    text = f"mov.b32 $0, {SKIP};\n\t" + if_positive(1, "ld.global.u8 $0, [$2];")
    return asm(builder, text, [live, address], [I32])[0]
