"""Mamba-2's SSD scan (Dao and Gu, 2024): a program takes part of a head through a time slice.

With `reverse` it is the first part of the backward pass. x is then the ungated output's gradient,
B and C are swapped, the state is the state's gradient, and y is x's gradient.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import (
    across,
    between,
    since_start,
    steps_as_columns,
    steps_as_rows,
)
from jax_fused._ops.scan.common.kernels.slots import close_slice, open_slice
from jax_fused._ops.scan.common.kernels.time_slices import nth
from jax_fused._ops.scan.common.kernels.tokens import (
    PADDING,
    decayed,
    load_marks,
    load_or_zero,
)
from jax_fused._ops.scan.ssd.kernels.chunk import (
    dot_of_wide_left,
    narrowed,
    update_state,
    with_gains,
)


@triton.jit
def ssd_scan_chunks(
    grid: Record,
    x: View,
    decays: View,
    gains: View,
    B: View,
    C: View,
    D: View,
    marks: View,
    documents: View,
    entering: View,
    y: View,
    final_state: View,
    checkpoints: View,
    reverse: tl.constexpr,
    tf32: tl.constexpr,
    config: Record,
) -> None:
    chunks = decays.layout.shape[3]
    is_packed: tl.constexpr = marks is not None
    batch, time_slice, group, head, block = coordinates(grid, tl.program_id(0))
    column = block * config.block_p + tl.arange(0, config.block_p)
    n = tl.arange(0, config.block_n)[None, :]
    in_state = (group, head, column[:, None], n)
    skip = load_or_zero(D, (group, head, column[None, :]))
    first, end, row, state = open_slice(
        documents, entering, (batch, time_slice), in_state, config.slice_chunks, chunks
    )

    stages: tl.constexpr = loop_stages(x.layout, config.num_stages)
    for done in tl.range(end - first, num_stages=stages, disable_licm=True):  # Hoisting spills.
        chunk = nth(done, first, end, reverse)
        if checkpoints is not None:
            store(checkpoints, (batch, chunk) + in_state, state)
        start, steps = chunk * config.chunk, tl.arange(0, config.chunk)
        at = (batch, group, head, chunk)
        mark = load_marks(marks, batch, (start, steps[:, None]))
        tokens = (start, steps[:, None]) if documents is None else mark - 1
        by_column, is_real = (batch, tokens, group, head, column[None, :]), mark != PADDING
        x_tile = load(x, by_column, when=is_real)
        by_n = (batch, (start, steps[:, None]), group, n)
        B_tile, C_tile = load(B, by_n), load(C, by_n)
        rows, columns = steps_as_rows(decays, at), steps_as_columns(decays, at)

        narrow, factor = narrowed(state, C_tile.dtype)
        out = dot(C_tile, tl.trans(narrow), None, tf32) * factor
        out = decayed(out, rows.until_end * rows.size if reverse else since_start(rows), is_packed)
        shares = between(rows, columns, reverse) * (rows.size if reverse else columns.size)
        shares = with_gains(shares, gains, at, 1)
        weights = decayed(dot(C_tile, tl.trans(B_tile), None, tf32), shares, is_packed)
        out = dot_of_wide_left(weights, x_tile, out, tf32)
        # A second load, since Triton does not prefetch a tile that is also used transposed.
        in_a_row = (start, steps[None, :]) if documents is None else tl.trans(tokens)
        by_time = (batch, in_a_row, group, head, column[:, None])
        transposed = load(x, by_time, when=tl.trans(is_real))
        kept = decayed(state, across(decays, at), is_packed)
        state = update_state(kept, transposed, B_tile, columns, gains, at, reverse, tf32)

        if D is not None:
            out += skip * with_gains(x_tile.to(tl.float32), gains, at, 0)
        store(y, by_column, out, when=True if documents is None else is_real)
    is_last = first == 0 if reverse else end == chunks
    close_slice(documents, final_state, (row,) + in_state, state, first < end, is_last)
