"""One step: each program reads and writes some columns of a head's state, once."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, load_broadcast, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import LOG2_E
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.slots import slot_of
from jax_fused._ops.scan.common.kernels.tokens import decay
from jax_fused._ops.scan.delta.kernels.formulas import inverse_norm, squares


@triton.jit
def _normalized(view: View, at: tl.tuple, normalize: tl.constexpr) -> tl.tensor:
    x = load(view, at).to(tl.float32)
    return x * inverse_norm(squares(x, 0)) if normalize else x


@triton.jit
def delta_step(
    grid: Record,
    state: View,
    slots: View,
    query: View,
    key: View,
    value: View,
    g: View,
    beta: View,
    y: View,
    new_state: View,
    scale: tl.tensor,
    normalize: tl.constexpr,
    config: Record,
) -> None:
    batch, group, head, block = coordinates(grid, tl.program_id(0))
    channel = tl.arange(0, config.block_k)[:, None]
    column = (block * config.block_v + tl.arange(0, config.block_v))[None, :]
    slot, is_live = slot_of(slots, batch)
    in_state, at = (slot, group, head, channel, column), (batch, group, head)
    tile = load(state, in_state, when=is_live)
    keys = _normalized(key, (batch, group, channel), normalize)
    queries = _normalized(query, (batch, group, channel), normalize)
    tile *= decay(load_broadcast(g, at + (channel,)).to(tl.float32) * LOG2_E)
    error = load(value, at + (column,)).to(tl.float32) - tl.sum(tile * keys, 0, keep_dims=True)
    tile += keys * (load(beta, at).to(tl.float32) * error)
    out = scale * tl.sum(tile * queries, 0, keep_dims=True)
    store(y, at + (column,), tl.where(is_live, out, 0.0))
    tl.debug_barrier()  # Several threads may read one entry, and the new state takes its place.
    store(new_state, in_state, tile, when=is_live)
