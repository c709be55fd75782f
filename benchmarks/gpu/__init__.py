"""Tools for work on the CUDA kernels. All but `tune` run without a GPU."""
