"""Device code for a LoRA per token. Importing a module here imports Triton."""
