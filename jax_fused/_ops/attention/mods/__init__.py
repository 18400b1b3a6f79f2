"""`score_mod` and `mask_mod`: from a user's function to one that XLA and every kernel can run."""
