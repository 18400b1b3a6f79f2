"""What each span does to the state that enters it, or with `reverse` to the state's gradient.

Each input decays in one go to where it leaves the span, so the walk starts from that end.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, store
from jax_fused._device.numerics import LOG2_E
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.time_slices import summarised
from jax_fused._ops.scan.common.kernels.tokens import (
    RESTARTS,
    load_marks,
    load_or_zero,
    load_real,
    silu,
)
from jax_fused._ops.scan.selective.kernels.steps import step_size, unstack


@triton.jit
def _added(total: tl.tensor, entry: tl.tensor, exponent: tl.tensor, passed: tl.tensor) -> tl.tensor:
    return tl.where(passed == 0, total + tl.exp2(exponent) * entry, total)


@triton.jit
def selective_scan_summary(
    grid: tl.constexpr,
    signal: View,
    dt: View,
    A: View,
    writer: View,
    z: View,
    dt_bias: View,
    marks: View,
    sums: View,
    span_decays: View,
    softplus: tl.constexpr,
    reverse: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`signal` and `writer` are x and B, or y's gradient and C."""
    length: tl.constexpr = dt.layout.shape[1]
    batch, index, group, block = coordinates(grid, tl.program_id(0))
    first, end = summarised(index, sums, tiles.span, length, reverse)
    if not reverse and sums.layout.shape[1] * tiles.span > length:
        # Whole tiles, or one would start early.
        end = first + tl.cdiv(end - first, tiles.steps) * tiles.steps
    channel = (block * tiles.channels + tl.arange(0, tiles.channels))[None, :]
    n = tl.arange(0, tiles.state)
    in_state = (group, channel, n[:, None])
    rates = (load(A, in_state) * LOG2_E)[None, :, :]
    bias = load_or_zero(dt_bias, (group, channel))
    total = tl.zeros_like(rates)
    elapsed = tl.zeros([1, 1, tiles.channels], tl.float32)
    passed = tl.zeros([1, 1, 1], tl.float32)  # How many starts of documents.

    for done in tl.range(
        0, end - first, tiles.steps, num_stages=loop_stages(dt.layout, tiles.stages)
    ):
        start = first + done if reverse else end - tiles.steps - done
        time = (start + tl.arange(0, tiles.steps))[:, None]
        by_channel, mark = (batch, time, group, channel), load_marks(marks, batch, time)
        step = step_size(load(dt, by_channel).to(tl.float32) + bias, time, mark, length, softplus)
        drive = load_real(signal, by_channel, mark)
        if not reverse:
            drive *= step
        if z is not None:
            drive *= silu(load_real(z, by_channel, mark))
        entries = load(writer, (batch, time, group, n[None, :]))
        inputs = unstack(drive[:, None, :] * entries[:, :, None])
        steps = unstack(step[:, None, :])
        restarts = unstack(tl.where(mark == RESTARTS, 1.0, 0.0)[:, :, None])
        in_tile = tl.zeros_like(elapsed)  # Apart, so that the long sum is rounded less often.
        for i in tl.static_range(tiles.steps):
            if reverse:
                in_tile += steps[i]
                passed += restarts[i]
                total = _added(total, inputs[i], (elapsed + in_tile) * rates, passed)
            else:
                total = _added(
                    total, inputs[tiles.steps - 1 - i], (elapsed + in_tile) * rates, passed
                )
                in_tile += steps[tiles.steps - 1 - i]
                passed += restarts[tiles.steps - 1 - i]
        elapsed += in_tile

    store(sums, (batch, index) + in_state, tl.sum(total, 0))
    across = tl.where(passed == 0, tl.exp2(elapsed * rates), 0.0)
    store(span_decays, (batch, index) + in_state, tl.sum(across, 0))
