"""Stand-ins for cublasGemmEx and cublasGemmStridedBatchedEx, over host memory. They read arguments as documented."""

import ctypes
import inspect
from ctypes import c_int, c_longlong, c_void_p

import numpy as np

from . import formats, host

HANDLE = 0x7F00_0000_0B1A5  # wider than 32 bits, as a real one is
SUCCESS, NOT_INITIALIZED, INVALID_VALUE, EXECUTION_FAILED, NOT_SUPPORTED = 0, 1, 7, 13, 15
DATA_TYPES = {0: "f32", 1: "f64", 2: "f16", 14: "bf16"}  # cudaDataType's CUDA_R_*
# Each cublasComputeType_t, with the data types that it is documented for.
COMPUTE_TYPES = {
    68: ("32F", {0, 2, 14}),
    69: ("32F_PEDANTIC", {0, 2, 14}),
    70: ("64F", {1}),
    77: ("32F_FAST_TF32", {0}),
}

calls = []  # the compute type of each product so far


def to_tf32(values):
    """Rounds float32 to 11 significant bits, ties away from zero."""
    rounded = ((np.ascontiguousarray(values).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.where(np.isnan(values), values, rounded)


def _matrix(address, rows, columns, leading, dtype, allocations):
    """A column-major matrix in place, or None if it is not inside one live tensor."""
    size = ((columns - 1) * leading + rows) * dtype.itemsize
    if not any(a.start <= address and address + size <= a.start + a.size for a in allocations):
        return None
    memory = (ctypes.c_char * size).from_address(address)
    return np.ndarray((rows, columns), dtype, memory, strides=(dtype.itemsize, leading * dtype.itemsize))


def _gemm(
    handle, transa, transb, m, n, k, alpha, a, atype, lda, b, btype, ldb, beta, c, ctype, ldc, compute, algorithm
):
    if handle != HANDLE:
        return NOT_INITIALIZED
    name, data_types = COMPUTE_TYPES.get(compute, (None, ()))
    if not atype == btype == ctype in data_types or algorithm != -1:
        return NOT_SUPPORTED
    layouts = [(a, *((k, m) if transa else (m, k)), lda), (b, *((n, k) if transb else (k, n)), ldb), (c, m, n, ldc)]
    if {transa, transb} - {0, 1} or min(m, n, k) < 1 or any(leading < rows for _, rows, _, leading in layouts):
        return INVALID_VALUE
    kind, allocations = DATA_TYPES[atype], host.allocations()
    a, b, c = matrices = [_matrix(*layout, formats.DTYPES[kind], allocations) for layout in layouts]
    if any(matrix is None for matrix in matrices):
        return EXECUTION_FAILED
    dtype = np.dtype("f8" if kind == "f64" else "f4")
    alpha, beta = (np.frombuffer(ctypes.string_at(scalar, dtype.itemsize), dtype)[0] for scalar in (alpha, beta))
    if name == "32F_FAST_TF32":
        a, b = to_tf32(a), to_tf32(b)
    with np.errstate(all="ignore"):
        a, b = formats.widen(a, kind), formats.widen(b, kind)
        total = alpha * ((a.T if transa else a) @ (b.T if transb else b))
        c[...] = formats.narrow(total + beta * formats.widen(c, kind) if beta else total, kind)
    calls.append(name)
    return SUCCESS


def _batched(
    handle, transa, transb, m, n, k, alpha, a, atype, lda, stridea, b, btype, ldb, strideb, beta, c, ctype, ldc,
    stridec, count, compute, algorithm,
):  # fmt: skip
    size = formats.DTYPES[DATA_TYPES[atype]].itemsize
    for i in range(count):
        factors = (a + i * stridea * size, atype, lda, b + i * strideb * size, btype, ldb)
        out = (c + i * stridec * size, ctype, ldc)
        if status := _gemm(handle, transa, transb, m, n, k, alpha, *factors, beta, *out, compute, algorithm):
            return status
    return SUCCESS


_C_TYPES = dict.fromkeys(("handle", "alpha", "a", "b", "beta", "c"), c_void_p)
_C_TYPES |= dict.fromkeys(("stridea", "strideb", "stridec"), c_longlong)
_FUNCTIONS = {
    name: ctypes.CFUNCTYPE(c_int, *(_C_TYPES.get(each, c_int) for each in inspect.signature(body).parameters))(body)
    for name, body in {"cublasGemmEx": _gemm, "cublasGemmStridedBatchedEx": _batched}.items()
}


def address(name):
    return ctypes.cast(_FUNCTIONS[name], c_void_p).value
