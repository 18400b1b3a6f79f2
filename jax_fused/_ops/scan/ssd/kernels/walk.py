"""Mamba-2's scan: each program carries some columns of one head's state through a span of time.

With `reverse` it is the first part of the backward pass. The signal is then the ungated output's
gradient, the state is the state's gradient, and the output is x's gradient.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, store
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.time_slices import bounds
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed, load_marks, load_or_zero
from jax_fused._ops.scan.ssd.kernels.chunk import (
    across,
    between,
    dot_of_wide_left,
    narrowed,
    since_start,
    steps_as_columns,
    steps_as_rows,
    write,
)


@triton.jit
def ssd_scan_walk(
    grid: tl.constexpr,
    signal: View,
    decays: View,
    writer: View,
    reader: View,
    D: View,
    marks: View,
    entering: View,
    y: View,
    final_state: View,
    checkpoints: View,
    span_chunks: tl.constexpr,
    reverse: tl.constexpr,
    tf32: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    chunks: tl.constexpr = decays.layout.shape[3]
    is_packed: tl.constexpr = marks is not None
    batch, span, group, head, block = coordinates(grid, tl.program_id(0))
    first, end = bounds(span, span_chunks, chunks)
    column = block * tiles.columns + tl.arange(0, tiles.columns)
    n = tl.arange(0, tiles.state)[None, :]
    in_state = (group, head, column[:, None], n)
    skip = load_or_zero(D, (group, head, column[None, :]))
    state = tl.zeros([tiles.columns, tiles.state], tl.float32)
    if entering is not None:
        state = load(entering, (batch, span) + in_state)

    stages: tl.constexpr = loop_stages(signal.layout, tiles.stages)
    for done in tl.range(end - first, num_stages=stages, disable_licm=True):  # Hoisting spills.
        chunk = end - 1 - done if reverse else first + done
        if checkpoints is not None:
            store(checkpoints, (batch, chunk) + in_state, state)
        time, at = chunk * tiles.chunk + tl.arange(0, tiles.chunk), (batch, group, head, chunk)
        by_column = (batch, time[:, None], group, head, column[None, :])
        is_real = load_marks(marks, batch, time[:, None]) != PADDING
        inputs = load(signal, by_column, when=is_real)
        by_n = (batch, time[:, None], group, n)
        writes, reads = load(writer, by_n), load(reader, by_n)
        rows, columns = steps_as_rows(decays, at), steps_as_columns(decays, at)

        narrow, factor = narrowed(state, reads.dtype)
        out = dot(reads, tl.trans(narrow), None, tf32) * factor
        out = decayed(out, rows.until_end * rows.size if reverse else since_start(rows), is_packed)
        shares = between(rows, columns, reverse) * (rows.size if reverse else columns.size)
        weights = decayed(dot(reads, tl.trans(writes), None, tf32), shares, is_packed)
        out = dot_of_wide_left(weights, inputs, out, tf32)
        # A second load, since Triton does not prefetch a tile that is also used transposed.
        by_time = (batch, time[None, :], group, head, column[:, None])
        transposed = load(signal, by_time, when=tl.trans(is_real))
        kept = decayed(state, across(decays, at), is_packed)
        state = write(kept, transposed, writes, columns, reverse, tf32)

        if D is not None:
            out += skip * inputs.to(tl.float32)
        store(y, by_column, out)
    store(final_state, (batch,) + in_state, state, when=first == 0 if reverse else end == chunks)
