"""What each slice does to the state that enters it, or with `reverse` to the state's gradient."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import across, steps_as_columns
from jax_fused._ops.scan.common.kernels.time_slices import nth, summarised_slice
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed, load_marks
from jax_fused._ops.scan.ssd.kernels.chunk import update_state


@triton.jit
def ssd_scan_summary(
    grid: Record,
    x: View,
    decays: View,
    gains: View,
    B: View,
    marks: View,
    sums: View,
    slice_decays: View,
    reverse: tl.tensor,
    tf32: tl.constexpr,
    config: Record,
) -> None:
    """With `reverse`, x is the ungated output's gradient, and B is C."""
    batch, index, group, head, block = coordinates(grid, tl.program_id(0))
    first, end = summarised_slice(index, sums, config.slice_chunks, decays.layout.shape[3], reverse)
    column = block * config.block_p + tl.arange(0, config.block_p)
    n = tl.arange(0, config.block_n)[None, :]
    acc = tl.zeros([config.block_p, config.block_n], tl.float32)
    kept = tl.full([], 1.0, tl.float32)

    for done in range(end - first):
        chunk = nth(done, first, end, reverse)
        start, steps = chunk * config.chunk, tl.arange(0, config.chunk)
        at = (batch, group, head, chunk)
        is_real = load_marks(marks, batch, (start, steps[None, :])) != PADDING
        x_tile = load(
            x, (batch, (start, steps[None, :]), group, head, column[:, None]), when=is_real
        )
        B_tile, decay = load(B, (batch, (start, steps[:, None]), group, n)), across(decays, at)
        acc = decayed(acc, decay, marks is not None)
        columns = steps_as_columns(decays, at)
        acc = update_state(acc, x_tile, B_tile, columns, gains, at, reverse, tf32)
        kept *= decay

    store(sums, (batch, index, group, head, column[:, None], n), acc)
    store(slice_decays, (batch, index, group, head), kept, when=block == 0)
