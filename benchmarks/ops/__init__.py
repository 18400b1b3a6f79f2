"""The benchmarks of single ops, and their cases."""
