"""Kernels in `triton.language`, for every target."""
