"""Compiles, launches and interprets Triton kernels. Knows no op.

`launch` and `arguments` import no Triton; every other module does.
"""
