"""The ops of state-space models, each in its folder.

selective   Mamba's scan
ssd         Mamba-2's scan
step        one step of either, for decoding
conv        the causal convolution before them, and its step
common      what they share
"""
