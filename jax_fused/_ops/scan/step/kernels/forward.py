"""One step of either scan: each program reads and writes a tile [rows, n] of the state, once."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, load_broadcast, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import LOG2_E
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.slots import slot_of
from jax_fused._ops.scan.common.kernels.tokens import decay, precise_softplus, silu


@triton.jit
def scan_step(
    grid: Record,
    state: View,
    slots: View,
    x: View,
    dt: View,
    A: View,
    B: View,
    C: View,
    D: View,
    z: View,
    dt_bias: View,
    y: View,
    new_state: View,
    softplus: tl.constexpr,
    lowest: tl.tensor,
    highest: tl.tensor,
    config: Record,
) -> None:
    batch, group, head, block = coordinates(grid, tl.program_id(0))
    n = tl.arange(0, config.block_n)[None, :]
    in_weights = (group, head, (block * config.block_p + tl.arange(0, config.block_p))[:, None])
    by_row, by_n = (batch,) + in_weights, (batch, group, n)
    slot, is_live = slot_of(slots, batch)
    in_state = (slot,) + in_weights + (n,)
    tile = load(state, in_state, when=is_live)
    step = load_broadcast(dt, by_row).to(tl.float32)
    if dt_bias is not None:
        step += load_broadcast(dt_bias, in_weights)
    if softplus:
        step = precise_softplus(step)
    if lowest is not None:
        step = tl.where(step < lowest, lowest, tl.where(step > highest, highest, step))
    x_tile, rates = load(x, by_row).to(tl.float32), load_broadcast(A, in_weights + (n,)) * LOG2_E
    tile = decay(step * rates) * tile + (step * x_tile) * load(B, by_n).to(tl.float32)
    out = tl.sum(tile * load(C, by_n).to(tl.float32), 1, keep_dims=True)
    if D is not None:
        out += load(D, in_weights) * x_tile
    if z is not None:
        out *= silu(load(z, by_row).to(tl.float32))
    store(y, by_row, tl.where(is_live, out, 0.0))
    tl.debug_barrier()  # Several threads may read one entry, and the new state takes its place.
    store(new_state, in_state, tile, when=is_live)
