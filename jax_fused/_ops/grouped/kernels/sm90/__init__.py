"""The Gluon kernels for Hopper."""
