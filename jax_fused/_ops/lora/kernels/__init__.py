"""Device code for LoRA. Importing a module here imports Triton."""
