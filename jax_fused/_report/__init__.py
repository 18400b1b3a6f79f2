"""What `python -m jax_fused` finds out and prints."""
