"""Convolution forward: each program reads a tile of inputs once for each row of the weight."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.tokens import silu
from jax_fused._ops.scan.conv.kernels.window import (
    convolve_window,
    load_inputs,
    load_weights,
    load_window,
    neighbour,
)


@triton.jit
def causal_conv1d_forward(
    grid: Record,
    x: View,
    weight: View,
    bias: View,
    initial_state: View,
    earlier: View,
    y: View,
    final_state: View,
    has_silu: tl.constexpr,
    config: Record,
) -> None:
    width: tl.constexpr = weight.layout.shape[0]
    batch, chunk, block = coordinates(grid, tl.program_id(0))
    time = (chunk * config.block_t + tl.arange(0, config.block_t))[:, None]
    channel = (block * config.block_d + tl.arange(0, config.block_d))[None, :]
    weights, offset = load_weights(weight, bias, channel)
    inputs, is_real = load_window(x, initial_state, earlier, batch, time, channel, width)
    out = convolve_window(inputs, weights, offset)
    if has_silu:
        out = silu(out)
    store(y, (batch, time, channel), tl.where(is_real, out, 0.0))

    if final_state is not None:
        if chunk == 0:
            last_slot = tl.full([1, 1], width + x.layout.shape[1], tl.int32)
            for k in tl.static_range(width - 1):
                kept = neighbour(earlier, batch, last_slot, k + 1 - width)
                row = load_inputs(x, initial_state, batch, kept, channel, width)
                store(final_state, (batch, k, channel), row)
