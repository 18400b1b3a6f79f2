"""Device code of the grouped matmul and the layer of experts."""
