"""Users' own kernels. `jax_fused.extend` has the public names."""
