"""The processor that code is generated for. Numba's settings (`NUMBA_CPU_NAME`, `NUMBA_CPU_FEATURES`) override it."""

import contextlib
import os
from pathlib import Path

from llvmlite import binding as llvm
from numba.core import codegen, config

TRIPLE = llvm.get_process_triple()
NAME = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
X86 = TRIPLE.startswith("x86_64")

ENABLED = frozenset(FEATURES.split(","))
VECTOR_BYTES = 64 if "+avx512f" in ENABLED else 32 if "+avx" in ENABLED else 16
REGISTERS = 16 if X86 and VECTOR_BYTES < 64 else 32
LINE_BYTES = 64


def check() -> None:
    """Refuses what would otherwise fail inside LLVM, which ends the process."""
    if not TRIPLE.startswith(("x86_64", "aarch64-", "arm64")):
        raise RuntimeError(f"they are written for x86-64 and 64-bit ARM, but this is {TRIPLE}")
    if config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")


def _level2_bytes() -> int:
    """Only Linux has this file, and not every virtual machine or sandbox fills it in or lets it be read."""
    size = 0
    with contextlib.suppress(OSError, ValueError):
        size = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")) << 10
    return size or 1 << 20


L2_BYTES = _level2_bytes()
CORES = os.cpu_count() or 1  # not the affinity mask, which OMP_PROC_BIND narrows to one core for the calling thread
