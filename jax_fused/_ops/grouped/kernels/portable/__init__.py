"""The kernels that every target runs."""
