"""Device code that knows no op. Every module but `view` imports Triton."""
