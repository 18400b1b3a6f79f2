"""Reads a model's safetensors folder, quantised or not, without PyTorch."""

from jax_fused.checkpoints._checkpoint import Checkpoint, load

__all__ = ["Checkpoint", "load"]
