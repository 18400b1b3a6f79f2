"""The ops of state-space models and linear attention, each in its folder.

selective   Mamba's scan
ssd         Mamba-2's scan
step        one step of either, for decoding
delta       the gated delta rule and KDA, and their step
conv        the causal convolution before them, and its step
common      what they share
"""
