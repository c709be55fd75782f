"""From a variant to its machine code, by way of the disk cache. A hit does not import Numba."""

import functools
import json
import re
import zlib
from importlib import metadata
from typing import NamedTuple

from cuda.bindings import nvjitlink, nvvm

from ... import cache
from ..plan.arguments import SUM_THREADS, Arguments, Sums
from ..plan.forward import Variant, forward
from ..plan.geometry import Geometry
from ..plan.phases import THREADS, phases
from ..plan.planner import Plan

INPUT_NORMS = -1

_EMPTY_MODULE = """
target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
!nvvmir.version = !{{!0}}
!0 = !{{i32 {}, i32 {}, i32 {}, i32 {}}}
"""


class Source(NamedTuple):
    """Names one kernel of a layer."""

    variant: Variant
    geometry: Geometry | None = None
    backward: bool = False
    phase: int = 0  # of the step tier, or INPUT_NORMS

    @property
    def dtype(self) -> str:
        return self.variant.dtype

    @property
    def threads(self) -> int:
        return self.geometry.threads if self.geometry else THREADS

    @property
    def tier(self) -> str:
        return Plan(self.variant, self.geometry).tier

    @property
    def by_unit(self) -> bool:
        """Whether no unit needs another's values inside the time loop."""
        return not forward(self.variant).feeds

    @property
    def name(self) -> str:
        """As a profiler shows it."""
        cell = re.sub(r"\W", "_", self.variant.cell.name, flags=re.ASCII)
        job = "norm" if self.phase == INPUT_NORMS else self.tier
        words = ["rnnfast", cell, job, "backward" if self.backward else "forward"]
        return "_".join(words + [str(self.phase + 1)] * (self.phase > 0))


class Summation(NamedTuple):
    """Names the kernel that finishes the gradients of any cell's biases, gains and vectors."""

    dtype: str
    name: str = "rnnfast_sums"
    threads: int = SUM_THREADS


class Binary(NamedTuple):
    cubin: bytes
    ptx: str
    registers: int
    spills: int  # bytes of spill stores and stack frame per thread


def sources(plan: Plan, backward: bool) -> tuple[Source, ...]:
    """The kernels of one pass, in the order in which a step launches them."""
    geometry = plan.backward if backward else plan.forward
    count = 1 if geometry else len(phases(plan.variant, backward))
    return tuple(Source(plan.variant, geometry, backward, phase) for phase in range(count))


def binary(source: Source | Summation, capability: tuple[int, int]) -> Binary:
    """Compiles `source` for a device of this compute capability, unless it is on disk. No GPU is needed."""

    def build() -> bytes:
        cubin, *rest = assemble(to_ptx(source, capability), capability)
        return zlib.compress(json.dumps(rest).encode() + b"\n" + cubin)

    text, cubin = zlib.decompress(cache.fetch("cuda", (source, capability, _compilers()), build)).split(b"\n", 1)
    return Binary(cubin, *json.loads(text))


def to_ptx(source: Source | Summation, capability: tuple[int, int]) -> str:
    from ..device import compiler, persistent, rows, scan, step

    if isinstance(source, Summation):
        return compiler.to_ptx(
            rows.summation(source.dtype), source.name, Sums(), source.dtype, source.threads, capability
        )
    if source.geometry:
        kernel = persistent.kernel(source.variant, source.geometry)
    elif source.phase == INPUT_NORMS:
        kernel = step.input_norms(source.variant, source.backward)
    elif source.by_unit:
        kernel = scan.kernel(source.variant, source.backward)
    else:
        kernel = step.kernel(source.variant, source.backward, source.phase)
    arguments = Arguments.blank(source.variant)
    return compiler.to_ptx(kernel, source.name, arguments, source.dtype, source.threads, capability)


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
