"""Mamba's scan (Gu and Dao, 2023): a program takes some channels through a time slice."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import LOG2_E
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.slots import close_slice, open_slice
from jax_fused._ops.scan.common.kernels.tokens import (
    CONTINUES,
    PADDING,
    load_marks,
    load_or_zero,
    load_real,
    silu,
    without_padding,
)
from jax_fused._ops.scan.selective.configs import CHUNK
from jax_fused._ops.scan.selective.kernels.steps import advance, stack, step_size

_CHUNK = tl.constexpr(CHUNK)


@triton.jit
def selective_scan_forward(
    grid: Record,
    x: View,
    dt: View,
    A: View,
    B: View,
    C: View,
    D: View,
    z: View,
    dt_bias: View,
    marks: View,
    documents: View,
    entering: View,
    y: View,
    final_state: View,
    checkpoints: View,
    ungated: View,
    softplus: tl.constexpr,
    config: Record,
) -> None:
    length = x.layout.shape[1]
    batch, time_slice, group, block = coordinates(grid, tl.program_id(0))
    channel = (block * config.block_d + tl.arange(0, config.block_d))[None, :]
    n = tl.arange(0, config.block_n)
    in_state = (group, channel, n[:, None])
    rates = (load(A, in_state) * LOG2_E)[None, :, :]
    bias, skip = load_or_zero(dt_bias, (group, channel)), load_or_zero(D, (group, channel))
    first, end, row, state = open_slice(
        documents, entering, (batch, time_slice), in_state, config.slice_len, length
    )
    state = state[None, :, :]

    for start in tl.range(
        first, end, config.block_t, num_stages=loop_stages(x.layout, config.num_stages)
    ):
        if checkpoints is not None:
            if start % _CHUNK.value == 0:
                chunk = start // _CHUNK.value
                store(checkpoints, (batch, chunk, group, n[:, None], channel), tl.sum(state, 0))
        rows = (start, tl.arange(0, config.block_t)[:, None])
        time = rows[0] + rows[1]
        mark = load_marks(marks, batch, rows)
        tokens, is_own = rows, True
        if documents is not None:  # Padding reads the first token, and writes nothing.
            tokens, is_own = tl.maximum(mark - 1, 0), mark != PADDING
            mark = tl.minimum(mark, CONTINUES)
        by_channel, by_n = (batch, tokens, group, channel), (batch, rows, group, n[None, :])
        x_tile = load_real(x, by_channel, mark)
        step = step_size(load(dt, by_channel).to(tl.float32) + bias, time, mark, B, softplus)
        states, _, _ = advance(state, rates, step, mark, x_tile, load(B, by_n))
        state = states[config.block_t - 1]
        out = tl.sum(stack(states) * load(C, by_n)[:, :, None], 1)
        if D is not None:
            out += skip * x_tile
        if ungated is not None:
            store(ungated, by_channel, out)
        if z is not None:
            out *= silu(load(z, by_channel).to(tl.float32))
        store(y, by_channel, without_padding(out, mark), when=is_own)
    at = (row,) + in_state
    close_slice(documents, final_state, at, tl.sum(state, 0), first < end, end == length)
