"""Device code for the GEMM. Importing a module here imports Triton."""
