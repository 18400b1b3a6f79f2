"""Device code for attention. Importing a module here imports Triton."""
