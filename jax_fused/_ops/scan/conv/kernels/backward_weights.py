"""Convolution backward, first part: through the activation, and on to the weight and the bias.

Each program takes a block of channels through a time slice, and computes its outputs again.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.time_slices import slice_bounds
from jax_fused._ops.scan.common.kernels.tokens import through_silu
from jax_fused._ops.scan.conv.kernels.window import convolve_window, load_weights, load_window


@triton.jit
def _plus_products(sums: tl.tuple, tiles: tl.tuple, factor: tl.tensor) -> tl.tuple:
    added: tl.tuple = ()
    for k in tl.static_range(len(sums)):
        added = added + (sums[k] + tiles[k] * factor,)
    return added


@triton.jit
def causal_conv1d_backward_weights(
    grid: Record,
    x: View,
    weight: View,
    bias: View,
    initial_state: View,
    earlier: View,
    d_y: View,
    d_linear: View,
    d_weight: View,
    d_bias: View,
    config: Record,
) -> None:
    """`d_linear` is the gradient before SiLU. Without an activation it is None."""
    width: tl.constexpr = weight.layout.shape[0]
    batch, time_slice, block = coordinates(grid, tl.program_id(0))
    first, end = slice_bounds(time_slice, config.slice_len, x.layout.shape[1])
    channel = (block * config.block_d + tl.arange(0, config.block_d))[None, :]
    weights, offset = load_weights(weight, bias, channel)
    d_offset = tl.zeros([config.block_t, config.block_d], tl.float32)
    d_weights: tl.tuple = ()
    for _ in tl.static_range(width):
        d_weights = d_weights + (d_offset,)

    for start in tl.range(
        first, end, config.block_t, num_stages=loop_stages(x.layout, config.num_stages)
    ):
        time = (start + tl.arange(0, config.block_t))[:, None]
        inputs, is_real = load_window(x, initial_state, earlier, batch, time, channel, width)
        d_out = load(d_y, (batch, time, channel), when=is_real).to(tl.float32)
        if d_linear is not None:
            d_out = through_silu(d_out, convolve_window(inputs, weights, offset))
            store(d_linear, (batch, time, channel), d_out)
        d_weights = _plus_products(d_weights, inputs, d_out)
        d_offset += d_out

    part = batch * grid.shape[1] + time_slice
    for k in tl.static_range(width):
        store(d_weight, (part, k, channel), tl.sum(d_weights[k], 0, keep_dims=True))
    if bias is not None:
        store(d_bias, (part, channel), tl.sum(d_offset, 0, keep_dims=True))
