"""Convolution backward, second part: each input's gradient, from the windows that hold it."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, is_within, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.scan.conv.kernels.window import load_rows, neighbour


@triton.jit
def _store_rows(
    view: View, batch: tl.tensor, row: tl.tensor, channel: tl.tensor, tile: tl.tensor
) -> None:
    store(view, (batch, row, channel), tile, when=is_within(row, view.layout.shape[1]))


@triton.jit
def causal_conv1d_backward_inputs(
    grid: Record,
    weight: View,
    later: View,
    d_linear: View,
    d_final_state: View,
    d_x: View,
    d_initial_state: View,
    config: Record,
) -> None:
    width: tl.constexpr = weight.layout.shape[0]
    first_slot: tl.constexpr = width if d_initial_state is None else 1
    last_slot = width + d_x.layout.shape[1]  # The final state is its window.
    batch, chunk, block = coordinates(grid, tl.program_id(0))
    own = (first_slot + chunk * config.block_t + tl.arange(0, config.block_t))[:, None]
    channel = (block * config.block_d + tl.arange(0, config.block_d))[None, :]
    d_input = tl.zeros([config.block_t, config.block_d], tl.float32)
    for distance in tl.static_range(width):
        slot = neighbour(later, batch, own, distance)
        d_out = load_rows(d_linear, batch, slot - width, channel)
        d_input += load(weight, (width - 1 - distance, channel)).to(tl.float32) * d_out
        if d_final_state is not None and distance > 0:
            row = tl.where(slot == last_slot, width - 1 - distance, -1)
            d_input += load_rows(d_final_state, batch, row, channel)
    _store_rows(d_x, batch, own - width, channel, d_input)
    if d_initial_state is not None:
        _store_rows(d_initial_state, batch, own - 1, channel, d_input)
