"""The arithmetic of a register tile for each format of frozen weights, and what quantising a row needs.

In int8 a 32-bit lane holds four consecutive terms of a sum. Every processor computes the very same integers, given that
no pair of weights exceeds `PAIR_LIMIT`: AVX2 adds each pair of products in 16 bits, and would saturate.
"""

import functools
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import cgutils, types

from . import compiler
from .host import ENABLED, LINE_BYTES, VECTOR_BYTES, X86
from .tiles import PANEL, Terms
from .vector import I32, I64, Emitter, RowsType, VectorType, prefetch, primitive

PAIR_LIMIT = 128  # on |a + b|, so that 255 * a + 255 * b fits
LOWEST = 0 if X86 else -128  # of a row's 256 levels. x86 multiplies unsigned bytes by signed ones, and ARM two signed
AHEAD = 4096  # bytes. Fetching weights this early saves a fifth of a step once they overflow the last cache
ROUNDING = 1.5 * 2**23  # adding this leaves a float32's nearest integer in its low bits

_I8, _I16 = ir.IntType(8), ir.IntType(16)
_BITS = 8 * VECTOR_BYTES
_BYTES, _WORDS, _SUMS = (ir.VectorType(kind, _BITS // kind.width) for kind in (_I8, _I16, I32))
_PROBE = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @probe(<16 x i8> %bytes) {
  %wide = sext <16 x i8> %bytes to <16 x i32>
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %wide)
  ret i32 %sum
}
"""


@functools.cache
def dot_instruction() -> str:
    """The one that multiplies bytes, or "" for plain 16-bit arithmetic."""
    if not X86:  # LLVM leaves ARM's out of the host's features, but knows from the processor's name that it is there
        return "sdot" if "sdot" in compiler.machine().emit_assembly(llvm.parse_assembly(_PROBE)) else ""
    vnni, plain = ("+avx512vnni", "+avx512bw") if VECTOR_BYTES == 64 else ("+avxvnni", "+avx2")
    return "vpdpbusd" if vnni in ENABLED else "vpmaddubsw" if plain in ENABLED else ""


class Float32(Terms):
    lane_bytes = 4

    def ways(self, rows: int, vectors: int) -> int:
        """Those of a whole panel, so that a sum's order does not depend on where a team divides the units."""
        return super().ways(rows, PANEL)

    def right(self, b: Any, k: Any, vector: int) -> Any:
        e, start = self.e, vector * self.e.lanes * self.lane_bytes
        if self.lane_bytes == 4 and start % LINE_BYTES == 0:  # with 16 bits it would cost more than it saves
            prefetch(e, b, k, I64((start + AHEAD) // 4))
        bits = ir.VectorType(ir.IntType(8 * self.lane_bytes), e.lanes)
        return self.widened(e.read(e.pointer(b, k, I64(start // 4)), of=bits))

    def widened(self, bits: Any) -> Any:
        return self.e.bitcast(bits, self.e.type)


class BFloat16(Float32):
    lane_bytes = 2

    def widened(self, bits: Any) -> Any:
        return super().widened(self.e.shl(self.e.zext(bits, _SUMS), _SUMS(16)))


class Float16(Float32):
    lane_bytes = 2

    def widened(self, bits: Any) -> Any:
        e = self.e
        if not X86 or ENABLED & {"+f16c", "+avx512f"}:
            return e.fpext(e.bitcast(bits, ir.VectorType(ir.HalfType(), e.lanes)), e.type)
        # Here LLVM would call a library that is not loaded. The weights are finite, so this will do instead.
        bits = e.and_(e.shl(e.sext(bits, _SUMS), _SUMS(13)), _SUMS(~0x70000000))
        return e.fmul(e.bitcast(bits, e.type), e.type(2.0**112))


class Int8(Float32):
    """A tile takes three more arguments: its rows' step and zero, its columns' scales, and their sums of weights."""

    @classmethod
    def spare(cls) -> int:
        return {"vpmaddubsw": 2, "": 4}.get(dot_instruction(), 0)

    def add_product(self, left: Any, right: Any, total: Any) -> Any:
        e, instruction, sums = self.e, dot_instruction(), self.e.bitcast(total, _SUMS)
        if instruction == "vpdpbusd":
            sums = self._call(f"x86.avx512.vpdpbusd.{_BITS}", _SUMS, sums, *self._as(_SUMS, left, right))
        elif instruction == "sdot":
            sums = self._call("aarch64.neon.sdot.v4i32.v16i8", _SUMS, sums, *self._as(_BYTES, left, right))
        elif instruction == "vpmaddubsw":
            names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if _BITS == 512 else _AVX2
            pairs = self._call(f"x86.{names[0]}", _WORDS, *self._as(_BYTES, left, right))
            sums = e.add(sums, self._call(f"x86.{names[1]}", _SUMS, pairs, _WORDS(1)))
        else:
            sums = e.add(sums, self._plain(*self._as(_WORDS, left, right)))
        return e.bitcast(sums, e.type)

    def _plain(self, left: Any, right: Any) -> Any:
        e, eight = self.e, _WORDS(8)
        widen = e.ashr if LOWEST else e.lshr
        even = e.mul(widen(e.shl(left, eight), eight), e.ashr(e.shl(right, eight), eight))
        pairs = e.add(even, e.mul(widen(left, eight), e.ashr(right, eight)))
        return e.add(*(e.sext(e.shuffle(pairs, pairs, list(range(n, 2 * e.lanes, 2))), _SUMS) for n in range(2)))

    def add(self, total: Any, other: Any) -> Any:
        return self.e.bitcast(self.e.add(*self._as(_SUMS, total, other)), self.e.type)

    def result(self, total: Any, r: Any, column: Any) -> Any:
        e, (factors, scales, sums) = self.e, self.more
        step, zero = (e.splat(e.read(e.pointer(factors, r, I64(n)), of=e.type.element)) for n in range(2))
        scale, weights = (e.read(e.pointer(row, I64(0), column)) for row in (scales, sums))
        centred = e.intrinsic("fmuladd", e.type, e.fneg(zero), weights, e.sitofp(e.bitcast(total, _SUMS), e.type))
        return e.fmul(e.fmul(centred, scale), step)

    def _as(self, kind: Any, *values: Any) -> list[Any]:
        return [self.e.bitcast(value, kind) for value in values]

    def _call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.e.call(cgutils.get_or_insert_function(self.e.module, kind, f"llvm.{name}"), args)


_AVX2 = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
TERMS: dict[str, type[Float32]] = {"float32": Float32, "float16": Float16, "bfloat16": BFloat16, "int8": Int8}


@primitive(VectorType)
def larger(e: Emitter, x: Any, y: Any) -> Any:
    """Per lane, and y where either is NaN."""
    return e.select(e.fcmp_ordered(">", x, y), x, y)


@primitive(VectorType)
def largest(e: Emitter, x: Any) -> Any:
    """Of the lanes, in every lane."""
    for bit in range(e.lanes.bit_length() - 1):
        x = larger(e, x, e.shuffle(x, x, [lane ^ (1 << bit) for lane in range(e.lanes)]))
    return x


@primitive(RowsType)
def bytes_on(e: Emitter, rows: Any, count: Any) -> Any:
    """The rows that start some bytes further on."""
    return e.insert_value(rows, e.add(e.extract_value(rows, 0), count), 0)


@primitive(types.none)
def store_levels(e: Emitter, rows: Any, r: Any, x: Any) -> None:
    """Stores a byte per lane: the level nearest to x."""
    low, high = e.type(float(LOWEST)), e.type(LOWEST + 255.0)
    x = larger(e, x, low)
    rounded = e.fadd(e.select(e.fcmp_ordered("<", x, high), x, high), e.type(ROUNDING))
    e.write(e.pointer(rows, r, I64(0)), e.trunc(e.bitcast(rounded, _SUMS), ir.VectorType(_I8, e.lanes)))
