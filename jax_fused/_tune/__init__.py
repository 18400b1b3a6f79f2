"""`jax_fused.tune`."""
