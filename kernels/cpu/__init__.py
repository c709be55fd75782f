"""CPU kernels: explicit SIMD over register tiles, run on the caller's thread pool.

Each folder imports only those after it: `plan`, `stages`, `runtime`, `codegen`.
"""
