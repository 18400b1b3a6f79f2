"""Mamba-2 backward, third part: the paths through a chunk's ends, and the gradients of B and C.

Each program takes one chunk and a block of n through some heads of a group, so the sums over heads
stay in registers.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import across, since_start, steps_as_rows
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed, load_marks
from jax_fused._ops.scan.ssd.kernels.chunk import dot_of_wide_left, narrowed, with_gains


@triton.jit
def _sum_over_n(gradient: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return tl.sum(gradient * factor.to(tl.float32), 1, keep_dims=True)


@triton.jit
def ssd_scan_backward_states(
    grid: Record,
    x: View,
    decays: View,
    B: View,
    C: View,
    marks: View,
    checkpoints: View,
    d_ungated: View,
    gains: View,
    d_checkpoints: View,
    d_overlaps: View,
    d_B: View,
    d_C: View,
    from_start: View,
    to_end: View,
    tf32: tl.constexpr,
    config: Record,
) -> None:
    """`from_start` has the paths to each output, and `to_end` from each input, per unit step."""
    heads = x.layout.shape[3] // grid.shape[3]
    blocks: tl.constexpr = to_end.layout.shape[0] // grid.shape[4]
    is_packed: tl.constexpr = marks is not None
    batch, chunk, group, part, n_block = coordinates(grid, tl.program_id(0))
    steps = tl.arange(0, config.chunk)
    time = (chunk * config.chunk, steps[:, None])
    n = (n_block * config.block_n + tl.arange(0, config.block_n))[None, :]
    by_n, is_real = (batch, time, group, n), load_marks(marks, batch, time) != PADDING
    B_tile, C_tile = load(B, by_n), load(C, by_n)
    pairs = load(d_overlaps, (part, batch, chunk, group, steps[:, None], steps[None, :]))
    zeros = tl.zeros([config.chunk, config.block_n], tl.float32)
    dB_acc = dot_of_wide_left(pairs, C_tile, zeros, tf32)
    dC_acc = dot_of_wide_left(tl.trans(pairs), B_tile, zeros, tf32)

    for item in tl.range(heads * blocks, num_stages=loop_stages(x.layout, config.num_stages)):
        head, block = part * heads + item // blocks, item % blocks
        column = block * config.block_p + tl.arange(0, config.block_p)
        by_column, at = (batch, time, group, head, column[None, :]), (batch, group, head, chunk)
        in_chunk = (batch, chunk, group, head, column[:, None], n)
        by_step = (n_block * blocks + block,) + at + (steps[:, None],)
        state, d_state = load(checkpoints, in_chunk), load(d_checkpoints, in_chunk)
        rows = steps_as_rows(decays, at)

        narrow, factor = narrowed(d_state, B_tile.dtype)
        d_written = dot(load(x, by_column, when=is_real), narrow, None, tf32) * factor
        dB_acc += decayed(d_written, rows.until_end * rows.size, is_packed)
        store(to_end, by_step, decayed(_sum_over_n(d_written, B_tile), rows.until_end, is_packed))
        narrow, factor = narrowed(state, B_tile.dtype)
        d_read = dot(load(d_ungated, by_column, when=is_real), narrow, None, tf32) * factor
        shares = with_gains(since_start(rows), gains, at, 0)
        dC_acc += decayed(d_read, shares, is_packed)
        # A path through the whole chunk passes the same steps as one to its last output.
        through = tl.sum(state.to(tl.float32) * d_state.to(tl.float32))
        through = decayed(through, across(decays, at), is_packed)
        at_last = tl.where(steps[:, None] == config.chunk - 1, through, 0.0)
        to_outputs = decayed(_sum_over_n(d_read, C_tile), shares, is_packed)
        store(from_start, by_step, to_outputs + at_last)

    store(d_B, (part,) + by_n, dB_acc)
    store(d_C, (part,) + by_n, dC_acc)
