"""Builds, loads and launches kernels. Numba is imported only when one is missing from the disk cache."""
