"""From a variant to its machine code, by way of the disk cache. A hit does not import Numba."""

import functools
import json
import re
import zlib
from importlib import metadata
from typing import NamedTuple

from cuda.bindings import nvjitlink, nvvm

from ... import cache
from ..plan.geometry import Geometry
from ..plan.planner import STEP_THREADS, Variant

_EMPTY_MODULE = """
target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
!nvvmir.version = !{{!0}}
!0 = !{{i32 {}, i32 {}, i32 {}, i32 {}}}
"""


class Source(NamedTuple):
    """Names one kernel."""

    variant: Variant  # without its geometries: the two passes choose theirs separately
    geometry: Geometry | None
    backward: bool = False
    opening: bool = False  # the first of a step's two kernels, where it has two

    @property
    def threads(self) -> int:
        return self.geometry.threads if self.geometry else STEP_THREADS

    @property
    def tier(self) -> str:
        return self.geometry.tier if self.geometry else "step"

    @property
    def name(self) -> str:
        """As a profiler shows it."""
        words = ["rnnfast", self.variant.cell.kind, self.tier, "backward" if self.backward else "forward"]
        return "_".join(words + ["opening"] * self.opening)


class Binary(NamedTuple):
    cubin: bytes
    ptx: str
    registers: int
    spills: int  # bytes of spill stores and stack frame per thread


def sources(variant: Variant, backward: bool) -> tuple[Source, ...]:
    """The kernels of one pass, in the order in which a step launches them."""
    bare = variant._replace(forward=None, backward=None)
    main = Source(bare, variant.backward if backward else variant.forward, backward)
    return (main,) if variant.cell.reset_after else (main._replace(opening=True), main)


def binary(source: Source, capability: tuple[int, int]) -> Binary:
    """Compiles `source` for a device of this compute capability, unless it is on disk. No GPU is needed."""

    def build() -> bytes:
        cubin, *rest = assemble(to_ptx(source, capability), capability)
        return zlib.compress(json.dumps(rest).encode() + b"\n" + cubin)

    text, cubin = zlib.decompress(cache.fetch("cuda", (source, capability, _compilers()), build)).split(b"\n", 1)
    return Binary(cubin, *json.loads(text))


def to_ptx(source: Source, capability: tuple[int, int]) -> str:
    from ..device import compiler, persistent, step

    variant, geometry, backward, opening = source
    kernel = persistent.kernel(variant, geometry) if geometry else step.kernel(variant, backward, opening)
    return compiler.to_ptx(kernel, source.name, variant.dtype, source.threads, capability)


def assemble(ptx: str, capability: tuple[int, int]) -> Binary:
    from ..device import compiler

    cubin, report = compiler.assemble(ptx, capability)

    def total(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, report)))

    return Binary(cubin, ptx, total(r"Used (\d+) registers"), total(r"(\d+) bytes (?:spill stores|stack frame)"))


@functools.cache
def _compilers() -> tuple[object, ...]:
    """The versions of the compilers that this process loads, from a package or from a toolkit."""
    # nvvm.version() has been 2.0 for years. The release is only in the heading of what NVVM writes.
    program, empty = nvvm.create_program(), _EMPTY_MODULE.format(*nvvm.ir_version()).encode()
    try:
        nvvm.add_module_to_program(program, empty, len(empty), "empty")
        nvvm.compile_program(program, 0, [])
        heading = bytearray(nvvm.get_compiled_result_size(program))
        nvvm.get_compiled_result(program, heading)
    finally:
        nvvm.destroy_program(program)
    return bytes(heading), nvjitlink.version(), metadata.version("numba-cuda")
