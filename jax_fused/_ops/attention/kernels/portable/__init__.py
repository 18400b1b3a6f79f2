"""Kernels in `triton.language`, which every target and the interpreter run."""
