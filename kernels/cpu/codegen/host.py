"""The processor that code is generated for. Numba's settings (`NUMBA_CPU_NAME`, `NUMBA_CPU_FEATURES`) override it."""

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


def _level2_bytes() -> int:
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")  # such as "1024K"
    return int(size.read_text().strip().removesuffix("K")) << 10 if size.exists() else 1 << 20


L2_BYTES = _level2_bytes()
CORES = os.cpu_count() or 1  # not the affinity mask, which OMP_PROC_BIND narrows to one core for the calling thread
