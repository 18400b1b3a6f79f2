"""Gluon kernels for Hopper, for bfloat16 and heads of up to 128."""
