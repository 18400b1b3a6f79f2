"""Takes some columns of a head's state across the summaries of its time slices, in float32."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.time_slices import nth


@triton.jit
def delta_chain_slices(
    grid: Record,
    first: View,
    summaries: View,
    is_open: View,
    entering: View,
    reverse: tl.tensor,
    config: Record,
) -> None:
    """`reverse` is 0 or 1. A transition may not fit in shared memory, so it comes in blocks."""
    count = summaries.layout.shape[1]
    size: tl.constexpr = summaries.layout.shape[4]
    width: tl.constexpr = summaries.layout.shape[5] - size
    batch, group, head, block = coordinates(grid, tl.program_id(0))
    rows = tl.arange(0, max(triton.next_power_of_2(size), config.block_k))[:, None]
    column = (block * config.block_v + tl.arange(0, config.block_v))[None, :]
    state = load(first, (batch, group, head, rows, column))
    store(entering, (batch, count * reverse, group, head, rows, column), state)
    for done in range(count):
        index = nth(done, 0, count, reverse)
        at = (batch, index, group, head)
        rank = tl.where(load(is_open, at) != 0, size, 0)  # Another document's state may be NaN.
        state = load(summaries, at + (rows, column), when=column < width)
        tl.debug_barrier()  # Other threads wrote the last state.
        for start in range(0, size, config.block_k):
            inner = start + tl.arange(0, config.block_k)
            is_inside = inner < rank
            transition = load(
                summaries, at + (rows, width + inner[None, :]), when=is_inside[None, :]
            )
            last = (batch, index + reverse, group, head, inner[:, None], column)
            state = dot(transition, load(entering, last, when=is_inside[:, None]), state, False)
        store(entering, (batch, index + 1 - reverse, group, head, rows, column), state)
