"""The ops of state-space models. Each folder has one, and the modules here serve several.

selective   Mamba's scan
ssd         Mamba-2's scan
step        one step of either, for decoding
conv        the causal convolution before them, and its step
"""
