"""The benchmarks of whole models."""
