"""Scan backward: each program takes a block of channels through a slice, last chunk first.

It recomputes a chunk's states from the checkpoint before it, then carries their gradient back. All
of a chunk's states would not fit in registers, so it takes one slice of n at a time, and the
gradients of the state and of A wait in memory between chunks.

Every array with an n axis has it second to last here, so that a slice of it is contiguous. `BC` has
a chunk of B and one of C in each row: of a shorter row, every thread would fetch a copy.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, prefetch_entries, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import LOG2_E
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.time_slices import slice_bounds
from jax_fused._ops.scan.common.kernels.tokens import (
    RESTARTS,
    load_marks,
    load_or_zero,
    load_real,
    silu,
    softplus_slope,
    through_silu,
    without_padding,
)
from jax_fused._ops.scan.selective.kernels.steps import advance, stack, step_size, unstack


@triton.jit
def _retreat(
    d_state: tl.tensor,
    from_outputs: tl.tuple,
    decays: tl.tuple,
    restarts: tl.tuple,
    first: tl.tensor,
    states: tl.tuple,
) -> tl.tuple:
    """Returns the gradients of the state before the chunk, of each state, and of each exponent."""
    earlier = (first,) + states
    d_states: tl.tuple = ()
    d_exponents: tl.tuple = ()
    for t in tl.static_range(len(decays) - 1, -1, -1):
        d_state += from_outputs[t]
        d_states = (d_state,) + d_states
        d_state = tl.where(restarts[t], 0.0, d_state * decays[t])
        d_exponents = (d_state * earlier[t],) + d_exponents
    return d_state, stack(d_states), stack(d_exponents)


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    pairs = tl.reshape(tile, [2, tile.shape[0] // 2, tile.shape[1]])
    return tl.split(tl.permute(pairs, (1, 2, 0)))


@triton.jit
def _sum_over_channels(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Of both, as rows like BC's. Transposing first lets each thread make one whole sum."""
    both = tl.permute(tl.join(first, second), (2, 1, 3, 0))
    rows = tl.reshape(both, [first.shape[2], first.shape[1] * 2 * first.shape[0]])
    return tl.reshape(tl.sum(rows, 0), [first.shape[1], 2 * first.shape[0]])


@triton.jit
def _prefetch_chunk(
    by_time: tl.tuple,
    checkpoints: View,
    batch: tl.tensor,
    chunk: tl.tensor,
    group: tl.tensor,
    block: tl.tensor,
    config: Record,
) -> None:
    """A thread takes half a row."""
    chunk, channels = tl.maximum(chunk, 0), checkpoints.layout.shape[4]
    rows = tl.arange(0, 2 * config.block_t) // 2
    halves = block * 2 + tl.arange(0, 2 * config.block_t) % 2
    channel = tl.minimum(halves * (config.block_d // 2), channels - 1)
    time = tl.minimum(chunk * config.block_t + rows, by_time[0].layout.shape[1] - 1)
    for i in tl.static_range(5):
        prefetch_entries(by_time[i], (batch, time, group, channel))
    n = tl.minimum(rows, checkpoints.layout.shape[3] - 1)
    prefetch_entries(checkpoints, (batch, chunk, group, n, channel))


@triton.jit
def selective_scan_backward(
    grid: Record,
    x: View,
    dt: View,
    A: View,
    BC: View,
    D: View,
    z: View,
    dt_bias: View,
    marks: View,
    checkpoints: View,
    ungated: View,
    d_y: View,
    d_entering: View,
    d_x: View,
    d_dt: View,
    d_A: View,
    d_BC: View,
    d_D: View,
    d_z: View,
    d_dt_bias: View,
    d_state: View,
    softplus: tl.constexpr,
    has_ptx: tl.constexpr,
    config: Record,
) -> None:
    length = x.layout.shape[1]
    state_size: tl.constexpr = A.layout.shape[1]
    batch, time_slice, group, block = coordinates(grid, tl.program_id(0))
    first_chunk, end = slice_bounds(
        time_slice, config.slice_len // config.block_t, checkpoints.layout.shape[1]
    )
    part = batch * grid.shape[1] + time_slice
    # Hiding the alignment keeps all of a channel's steps in one thread, from load to store.
    channel = tl.multiple_of(block * config.block_d + tl.arange(0, config.block_d), 1)[None, :]
    in_row = tl.arange(0, 2 * config.block_t)
    bias, skip = load_or_zero(dt_bias, (group, channel)), load_or_zero(D, (group, channel))
    d_D_sum = tl.zeros([config.block_d], tl.float32)
    d_bias_sum = tl.zeros([config.block_d], tl.float32)
    for start in range(0, state_size, config.block_n):
        in_state = (group, (start + tl.arange(0, config.block_n))[:, None], channel)
        store(
            d_state,
            (batch, time_slice) + in_state,
            load(d_entering, (batch, time_slice) + in_state),
        )
        store(d_A, (part,) + in_state, tl.zeros([config.block_n, config.block_d], tl.float32))

    for done in tl.range(end - first_chunk, num_stages=1):  # A prefetch would read stale gradients.
        chunk = end - 1 - done
        rows = (chunk * config.block_t, tl.arange(0, config.block_t)[:, None])
        time = rows[0] + rows[1]
        by_channel, mark = (batch, rows, group, channel), load_marks(marks, batch, rows)
        if has_ptx:  # This loop is not pipelined, so its loads should at least hit L2.
            _prefetch_chunk(
                (x, dt, d_y, z, ungated), checkpoints, batch, chunk - 1, group, block, config
            )
        x_tile = load_real(x, by_channel, mark)
        step = step_size(load(dt, by_channel).to(tl.float32) + bias, time, mark, dt, softplus)
        d_out = load(d_y, by_channel).to(tl.float32)
        if z is not None:
            gate = load(z, by_channel).to(tl.float32)
            d_gate = through_silu(d_out * load(ungated, by_channel).to(tl.float32), gate)
            store(d_z, by_channel, without_padding(d_gate, mark))
            d_out *= silu(gate)
        d_out = without_padding(d_out, mark)
        d_D_sum += tl.sum(d_out * x_tile, 0)

        d_drive_parts = tl.zeros([config.block_t, config.block_n, config.block_d], tl.float32)
        d_step_parts = tl.zeros_like(d_drive_parts)
        tl.debug_barrier()  # Other threads may have written what this one reads next.
        for start in tl.range(
            0,
            state_size,
            config.block_n,
            num_stages=loop_stages(x.layout, config.state_loop_stages),
        ):
            n = start + tl.arange(0, config.block_n)
            in_state, in_chunk = (group, n[:, None], channel), (batch, chunk, group)
            in_span, in_part = (batch, time_slice) + in_state, (part,) + in_state
            rates = load(A, in_state)[None, :, :]
            B_tile, C_tile = _halves(load(BC, in_chunk + (n[None, :], in_row[:, None])))
            C_tile = C_tile[:, :, None]
            first = load(checkpoints, (batch, chunk) + in_state)[None, :, :]
            states, decays, restarts = advance(first, rates * LOG2_E, step, mark, x_tile, B_tile)

            d_last = load(d_state, in_span)[None, :, :]
            from_outputs = unstack(d_out[:, None, :] * C_tile)
            d_first, d_states, d_exponents = _retreat(
                d_last, from_outputs, decays, restarts, first, states
            )
            d_B, d_C = d_states * (step * x_tile)[:, None, :], stack(states) * d_out[:, None, :]
            in_block = (block,) + in_chunk + (n[:, None], in_row[None, :])
            store(d_BC, in_block, _sum_over_channels(d_B, d_C))
            store(d_state, in_span, tl.sum(d_first, 0))
            store(d_A, in_part, load(d_A, in_part) + tl.sum(d_exponents * step[:, None, :], 0))
            d_drive_parts += d_states * B_tile[:, :, None]
            d_step_parts += d_exponents * rates

        d_drive = tl.sum(d_drive_parts, 1)
        store(d_x, by_channel, d_drive * step + d_out * skip)
        d_step = d_drive * x_tile + tl.where(mark == RESTARTS, 0.0, tl.sum(d_step_parts, 1))
        if softplus:  # The slope is 0 at padding and past the end, as the step is.
            d_step *= softplus_slope(step)
        else:
            d_step = without_padding(tl.where(time < length, d_step, 0.0), mark)
        store(d_dt, by_channel, d_step)
        d_bias_sum += tl.sum(d_step, 0)

    if D is not None:
        store(d_D, (part, group, channel), d_D_sum[None, :])
    if dt_bias is not None:
        store(d_dt_bias, (part, group, channel), d_bias_sum[None, :])
