"""One step of the convolution: each program moves a block of channels' window on by one input."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.slots import slot_of
from jax_fused._ops.scan.common.kernels.tokens import silu
from jax_fused._ops.scan.conv.kernels.window import convolve_window, load_weights


@triton.jit
def causal_conv1d_step(
    grid: Record,
    state: View,
    slots: View,
    x: View,
    weight: View,
    bias: View,
    y: View,
    new_state: View,
    has_silu: tl.constexpr,
    config: Record,
) -> None:
    rows: tl.constexpr = state.layout.shape[1]
    batch, block = coordinates(grid, tl.program_id(0))
    channel = block * config.block_d + tl.arange(0, config.block_d)
    slot, is_live = slot_of(slots, batch)
    inputs: tl.tuple = ()
    for k in tl.static_range(rows):
        inputs = inputs + (load(state, (slot, k, channel), when=is_live).to(tl.float32),)
    inputs = inputs + (load(x, (batch, channel)).to(tl.float32),)
    weights, offset = load_weights(weight, bias, channel)
    out = convolve_window(inputs, weights, offset)
    store(y, (batch, channel), tl.where(is_live, silu(out) if has_silu else out, 0.0))
    tl.debug_barrier()  # Several threads may read one entry, and the new state takes its place.
    for k in tl.static_range(rows):
        store(new_state, (slot, k, channel), inputs[k + 1], when=is_live)
