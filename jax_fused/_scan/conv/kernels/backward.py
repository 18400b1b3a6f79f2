"""Convolution backward: each program takes a block of channels through a span of slots.

An input's gradient comes from the windows that hold it. Their outputs are computed again from its
neighbours on both sides, which costs less than a second pass over memory.
"""

import triton
import triton.language as tl

from jax_fused._scan.conv.kernels.window import (
    is_within,
    load_inputs,
    load_rows,
    load_weights,
    neighbour,
    weighed,
)
from jax_fused._scan.kernels.spans import bounds
from jax_fused._scan.kernels.tokens import through_silu
from jax_fused._triton.addressing import coordinates, store
from jax_fused._triton.arguments import View


@triton.jit
def _store_rows(
    view: View, batch: tl.tensor, row: tl.tensor, channel: tl.tensor, tile: tl.tensor
) -> None:
    store(view, (batch, row, channel), tile, when=is_within(row, view.layout.shape[1]))


@triton.jit
def _plus_products(sums: tl.tuple, tiles: tl.tuple, factor: tl.tensor) -> tl.tuple:
    added: tl.tuple = ()
    for k in tl.static_range(len(sums)):
        added = added + (sums[k] + tiles[k] * factor,)
    return added


@triton.jit
def causal_conv1d_backward(
    grid: tl.constexpr,
    x: View,
    weight: View,
    bias: View,
    initial_state: View,
    earlier: View,
    later: View,
    d_y: View,
    d_final_state: View,
    d_x: View,
    d_weight: View,
    d_bias: View,
    d_initial_state: View,
    has_silu: tl.constexpr,
    span_steps: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    width: tl.constexpr = weight.layout.shape[0]
    first_slot: tl.constexpr = width if initial_state is None else 1
    last_slot: tl.constexpr = width + x.layout.shape[1]  # The final state is its window.
    batch, span, block = coordinates(grid, tl.program_id(0))
    first, end = bounds(span, span_steps, last_slot - first_slot)
    channel = (block * tiles.channels + tl.arange(0, tiles.channels))[None, :]
    weights, offset = load_weights(weight, bias, channel)
    d_offset = tl.zeros([tiles.steps, tiles.channels], tl.float32)
    d_weights: tl.tuple = ()
    for _ in tl.static_range(width):
        d_weights = d_weights + (d_offset,)

    for start in range(first, end, tiles.steps):
        own = (first_slot + start + tl.arange(0, tiles.steps))[:, None]
        inputs: tl.tuple = ()
        for distance in tl.static_range(1 - width, 0):
            slot = neighbour(earlier, batch, own, distance)
            inputs = inputs + (load_inputs(x, initial_state, batch, slot, channel, width),)
        d_input = tl.zeros_like(d_offset)
        for distance in tl.static_range(width):
            slot = neighbour(later, batch, own, distance)
            inputs = inputs + (load_inputs(x, initial_state, batch, slot, channel, width),)
            d_out = load_rows(d_y, batch, slot - width, channel)
            if has_silu:
                d_out = through_silu(d_out, weighed(inputs, distance, weights, offset))
            d_input += weights[width - 1 - distance] * d_out
            if distance == 0:
                d_weights = _plus_products(d_weights, inputs, d_out)
                d_offset += d_out
            elif d_final_state is not None:
                row = tl.where(slot == last_slot, width - 1 - distance, -1)
                d_input += load_rows(d_final_state, batch, row, channel)
        _store_rows(d_x, batch, own - width, channel, d_input)
        if initial_state is not None:
            _store_rows(d_initial_state, batch, own - 1, channel, d_input)

    part = batch * grid.shape[1] + span
    for k in tl.static_range(width):
        store(d_weight, (part, k, channel), tl.sum(d_weights[k], 0, keep_dims=True))
    if bias is not None:
        store(d_bias, (part, channel), tl.sum(d_offset, 0, keep_dims=True))
