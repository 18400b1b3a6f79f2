"""The causal depthwise convolution of a Mamba block."""
