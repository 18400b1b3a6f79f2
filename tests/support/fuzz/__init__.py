"""A seeded differential fuzzer: random calls of every op, against tests/oracles.py in float64."""
