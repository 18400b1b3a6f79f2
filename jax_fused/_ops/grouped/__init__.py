"""The grouped matmul, and the layer of experts that is built from it."""
