"""Device code that the scans share. Importing a module here imports Triton."""
