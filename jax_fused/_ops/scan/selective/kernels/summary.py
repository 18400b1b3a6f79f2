"""What each slice does to the state that enters it, or with `reverse` to the state's gradient.

Each input decays in one go to where it leaves the slice, so the walk starts from that end.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import LOG2_E
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.time_slices import summarised_slice
from jax_fused._ops.scan.common.kernels.tokens import (
    RESTARTS,
    load_marks,
    load_or_zero,
    load_real,
    silu,
)
from jax_fused._ops.scan.selective.kernels.steps import step_size, unstack


@triton.jit
def _added(acc: tl.tensor, entry: tl.tensor, exponent: tl.tensor, passed: tl.tensor) -> tl.tensor:
    return tl.where(passed == 0, acc + tl.exp2(exponent) * entry, acc)


@triton.jit
def selective_scan_summary(
    grid: Record,
    x: View,
    dt: View,
    A: View,
    B: View,
    z: View,
    dt_bias: View,
    marks: View,
    sums: View,
    slice_decays: View,
    softplus: tl.constexpr,
    reverse: tl.constexpr,
    config: Record,
) -> None:
    """With `reverse`, x is y's gradient, and B is C."""
    length = dt.layout.shape[1]
    batch, index, group, block = coordinates(grid, tl.program_id(0))
    first, end = summarised_slice(index, sums, config.slice_len, length, reverse)
    if not reverse:  # Whole tiles, or one would start early.
        end = first + tl.cdiv(end - first, config.block_t) * config.block_t
    channel = (block * config.block_d + tl.arange(0, config.block_d))[None, :]
    n = tl.arange(0, config.block_n)
    in_state = (group, channel, n[:, None])
    rates = (load(A, in_state) * LOG2_E)[None, :, :]
    bias = load_or_zero(dt_bias, (group, channel))
    acc = tl.zeros_like(rates)
    elapsed = tl.zeros([1, 1, config.block_d], tl.float32)
    passed = tl.zeros([1, 1, 1], tl.float32)  # How many starts of documents.

    for done in tl.range(
        0, end - first, config.block_t, num_stages=loop_stages(dt.layout, config.num_stages)
    ):
        start = first + done if reverse else end - config.block_t - done
        rows = (start, tl.arange(0, config.block_t)[:, None])
        time = rows[0] + rows[1]
        by_channel, mark = (batch, rows, group, channel), load_marks(marks, batch, rows)
        step = step_size(load(dt, by_channel).to(tl.float32) + bias, time, mark, dt, softplus)
        drive = load_real(x, by_channel, mark)
        if not reverse:
            drive *= step
        if z is not None:
            drive *= silu(load_real(z, by_channel, mark))
        B_tile = load(B, (batch, rows, group, n[None, :]))
        inputs = unstack(drive[:, None, :] * B_tile[:, :, None])
        steps = unstack(step[:, None, :])
        restarts = unstack(tl.where(mark == RESTARTS, 1.0, 0.0)[:, :, None])
        in_tile = tl.zeros_like(elapsed)  # Apart, so that the long sum is rounded less often.
        for i in tl.static_range(config.block_t):
            if reverse:
                in_tile += steps[i]
                passed += restarts[i]
                acc = _added(acc, inputs[i], (elapsed + in_tile) * rates, passed)
            else:
                acc = _added(
                    acc, inputs[config.block_t - 1 - i], (elapsed + in_tile) * rates, passed
                )
                in_tile += steps[config.block_t - 1 - i]
                passed += restarts[config.block_t - 1 - i]
        elapsed += in_tile

    store(sums, (batch, index) + in_state, tl.sum(acc, 0))
    across = tl.where(passed == 0, tl.exp2(elapsed * rates), 0.0)
    store(slice_decays, (batch, index) + in_state, tl.sum(across, 0))
