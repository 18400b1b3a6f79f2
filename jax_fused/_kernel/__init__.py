"""Declares, launches, compiles and interprets Triton kernels. Knows no op.

`kernel`, `launch`, `arguments` and `barriers` import no Triton; every other module does.
"""
