"""What every benchmark shares: checking, timing, the results file, and the docs made from it."""
