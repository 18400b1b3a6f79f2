"""Mamba-2 forward: each program carries some columns of one head's state through a span of time."""

import triton
import triton.language as tl

from jax_fused._scan.kernels.spans import bounds
from jax_fused._scan.kernels.tokens import load_marks, load_or_zero, silu, without_padding
from jax_fused._scan.ssd.kernels.chunk import (
    decays_between,
    decays_to_ends,
    load_steps,
    read,
    write,
)
from jax_fused._triton.addressing import coordinates, load, store
from jax_fused._triton.arguments import View


@triton.jit
def ssd_scan_forward(
    grid: tl.constexpr,
    x: View,
    decays: View,
    B: View,
    C: View,
    D: View,
    z: View,
    marks: View,
    entering: View,
    y: View,
    final_state: View,
    checkpoints: View,
    ungated: View,
    span_chunks: tl.constexpr,
    tf32: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    chunks: tl.constexpr = decays.layout.shape[3]
    batch, span, group, head, block = coordinates(grid, tl.program_id(0))
    first, end = bounds(span, span_chunks, chunks)
    column = block * tiles.columns + tl.arange(0, tiles.columns)
    n = tl.arange(0, tiles.state)[None, :]
    in_state = (group, head, column[:, None], n)
    skip = load_or_zero(D, (group, head, column[None, :]))
    state = tl.zeros([tiles.columns, tiles.state], tl.float32)
    if entering is not None:
        state = load(entering, (batch, span) + in_state)

    for chunk in range(first, end):
        if checkpoints is not None:
            store(checkpoints, (batch, chunk) + in_state, state)
        time = (chunk * tiles.chunk + tl.arange(0, tiles.chunk))[:, None]
        by_column, by_n = (batch, time, group, head, column[None, :]), (batch, time, group, n)
        at, mark = (batch, group, head, chunk), load_marks(marks, batch, time)
        signal, writer = without_padding(load(x, by_column), mark), load(B, by_n)
        step = load_steps(decays, at)
        since_start, until_end, across = decays_to_ends(decays, at)
        between = decays_between(decays, at, False) * step[None, :]
        out = read(state, load(C, by_n), writer, signal, since_start, between, tf32)
        state = write(state, writer, signal, across, until_end * step, tf32)
        if D is not None:
            out += skip * signal.to(tl.float32)
        if ungated is not None:
            store(ungated, by_column, out)
        if z is not None:
            out *= silu(load(z, by_column).to(tl.float32))
        store(y, by_column, without_padding(out, mark))
    store(final_state, (batch,) + in_state, state, when=end == chunks)
