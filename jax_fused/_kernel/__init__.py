"""Declares, launches, compiles and interprets Triton kernels. Knows no op.

`launch` imports no Triton until a kernel has to be compiled or interpreted.
"""
