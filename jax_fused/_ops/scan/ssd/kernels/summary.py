"""What each span does to the state that enters it, or with `reverse` to the state's gradient."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.time_slices import summarised
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed, load_marks
from jax_fused._ops.scan.ssd.kernels.chunk import across, steps_as_columns, write


@triton.jit
def ssd_scan_summary(
    grid: tl.constexpr,
    signal: View,
    decays: View,
    writer: View,
    marks: View,
    sums: View,
    span_decays: View,
    span_chunks: tl.constexpr,
    reverse: tl.constexpr,
    tf32: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`signal` and `writer` are x and B, or the ungated output's gradient and C."""
    batch, index, group, head, block = coordinates(grid, tl.program_id(0))
    first, end = summarised(index, sums, span_chunks, decays.layout.shape[3], reverse)
    column = block * tiles.columns + tl.arange(0, tiles.columns)
    n = tl.arange(0, tiles.state)[None, :]
    total = tl.zeros([tiles.columns, tiles.state], tl.float32)
    kept = tl.full([], 1.0, tl.float32)

    for done in range(end - first):
        chunk = end - 1 - done if reverse else first + done
        time, at = chunk * tiles.chunk + tl.arange(0, tiles.chunk), (batch, group, head, chunk)
        is_real = load_marks(marks, batch, time[None, :]) != PADDING
        inputs = load(signal, (batch, time[None, :], group, head, column[:, None]), when=is_real)
        writes, decay = load(writer, (batch, time[:, None], group, n)), across(decays, at)
        total = decayed(total, decay, marks is not None)
        total = write(total, inputs, writes, steps_as_columns(decays, at), reverse, tf32)
        kept *= decay

    store(sums, (batch, index, group, head, column[:, None], n), total)
    store(span_decays, (batch, index, group, head), kept, when=block == 0)
