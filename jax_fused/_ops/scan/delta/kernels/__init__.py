"""Device code. Importing a module here imports Triton."""
