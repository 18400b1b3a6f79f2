"""A matmul with a different LoRA for each token."""
