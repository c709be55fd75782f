"""CUDA kernels, and what it takes to choose and launch them. Imports point from `runtime` to `device` to `plan`."""
