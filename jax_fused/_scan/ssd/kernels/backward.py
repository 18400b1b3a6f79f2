"""Mamba-2 backward, first part: the forward kernel's walk, in reverse, with the state's gradient.

It gives the gradients that belong to one head. For the second part it leaves the gradient of the
state after each chunk.
"""

import triton
import triton.language as tl

from jax_fused._scan.kernels.spans import bounds
from jax_fused._scan.kernels.tokens import load_marks, load_or_zero, load_real, without_padding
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
def ssd_scan_backward(
    grid: tl.constexpr,
    x: View,
    decays: View,
    B: View,
    C: View,
    D: View,
    marks: View,
    d_ungated: View,
    d_entering: View,
    d_x: View,
    d_step: View,
    d_D: View,
    d_checkpoints: View,
    d_initial_state: View,
    span_chunks: tl.constexpr,
    tf32: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    batch, span, group, head, block = coordinates(grid, tl.program_id(0))
    first, end = bounds(span, span_chunks, decays.layout.shape[3])
    column = block * tiles.columns + tl.arange(0, tiles.columns)
    n, steps = tl.arange(0, tiles.state)[None, :], tl.arange(0, tiles.chunk)
    in_state = (group, head, column[:, None], n)
    skip = load_or_zero(D, (group, head, column[None, :]))
    d_state = load(d_entering, (batch, span) + in_state)
    d_skip = tl.zeros([tiles.columns], tl.float32)

    for done in range(end - first):
        chunk = end - 1 - done
        store(d_checkpoints, (batch, chunk) + in_state, d_state)
        time = (chunk * tiles.chunk + steps)[:, None]
        by_column, by_n = (batch, time, group, head, column[None, :]), (batch, time, group, n)
        at, mark = (batch, group, head, chunk), load_marks(marks, batch, time)
        d_out = without_padding(load(d_ungated, by_column), mark)
        signal, writer = load_real(x, by_column, mark), load(C, by_n)
        d_skip += tl.sum(d_out.to(tl.float32) * signal, 0)
        since_start, until_end, across = decays_to_ends(decays, at)
        between = decays_between(decays, at, True)
        d_drive = read(d_state, load(B, by_n), writer, d_out, until_end, between, tf32)
        d_state = write(d_state, writer, d_out, across, since_start, tf32)
        d_signal = d_drive * load_steps(decays, at)[:, None]
        store(d_x, by_column, d_signal + d_out.to(tl.float32) * skip)
        store(d_step, (block,) + at + (steps,), tl.sum(d_drive * signal, 1))

    store(d_initial_state, (batch,) + in_state, d_state, when=span == 0)
    if D is not None:
        store(d_D, (batch * grid.shape[1] + span, group, head, column), d_skip)
