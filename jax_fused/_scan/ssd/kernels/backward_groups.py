"""Mamba-2 backward, second part: the gradients of B, C and each step's exponent.

Each program takes one chunk and a block of n through the heads of a group, so the sums over heads
stay in registers.
"""

import triton
import triton.language as tl

from jax_fused._scan.kernels.tokens import PADDING, load_marks
from jax_fused._scan.ssd.kernels.chunk import decays_between, decays_to_ends, load_steps
from jax_fused._triton.addressing import coordinates, load, store
from jax_fused._triton.arguments import View
from jax_fused._triton.numerics import dot


@triton.jit
def _passing(
    pairs: tl.tensor,
    from_start: tl.tensor,
    to_end: tl.tensor,
    dtype: tl.constexpr,
    tf32: tl.constexpr,
) -> tl.tensor:
    """For each step, the sum over the paths that start before it and end at it or later.

    `pairs` has the paths from column to row, and the others those from the chunk's start and to its
    end. Differences of running sums would be cheaper, but cancel where a decay is strong.
    """
    time = tl.arange(0, pairs.shape[0])
    is_earlier = time[:, None] < time[None, :]
    ending = dot(pairs, tl.where(is_earlier, 1.0, 0.0).to(dtype), None, tf32) + from_start[:, None]
    return tl.sum(tl.where(is_earlier, to_end[:, None], ending), 0)


@triton.jit
def ssd_scan_backward_groups(
    grid: tl.constexpr,
    x: View,
    decays: View,
    B: View,
    C: View,
    marks: View,
    checkpoints: View,
    d_ungated: View,
    d_checkpoints: View,
    d_B: View,
    d_C: View,
    d_exponent: View,
    tf32: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    heads: tl.constexpr = x.layout.shape[3] // grid.shape[3]
    blocks: tl.constexpr = d_exponent.layout.shape[0] // grid.shape[4]
    batch, chunk, group, part, n_block = coordinates(grid, tl.program_id(0))
    steps = tl.arange(0, tiles.chunk)
    time = (chunk * tiles.chunk + steps)[:, None]
    n = (n_block * tiles.state + tl.arange(0, tiles.state))[None, :]
    by_n, is_real = (batch, time, group, n), load_marks(marks, batch, time) != PADDING
    writer, reader = load(B, by_n), load(C, by_n)
    overlaps = dot(reader, tl.trans(writer), None, tf32)
    d_overlaps = tl.zeros_like(overlaps)
    d_writer = tl.zeros([tiles.chunk, tiles.state], tl.float32)
    d_reader = tl.zeros_like(d_writer)

    for item in range(heads * blocks):
        head, block = part * heads + item // blocks, item % blocks
        column = block * tiles.columns + tl.arange(0, tiles.columns)
        by_column, at = (batch, time, group, head, column[None, :]), (batch, group, head, chunk)
        in_chunk = (batch, chunk, group, head, column[:, None], n)
        signal, d_out = load(x, by_column, when=is_real), load(d_ungated, by_column, when=is_real)
        state, d_state = load(checkpoints, in_chunk), load(d_checkpoints, in_chunk)
        step = load_steps(decays, at)
        since_start, until_end, across = decays_to_ends(decays, at)

        d_read = dot(d_out, state, None, tf32) * since_start[:, None]
        d_reader += d_read
        from_start = tl.sum(d_read * reader.to(tl.float32), 1)
        d_written = dot(signal, d_state, None, tf32) * (until_end * step)[:, None]
        d_writer += d_written
        to_end = tl.sum(d_written * writer.to(tl.float32), 1)
        between = decays_between(decays, at, False) * step[None, :]
        d_overlap = dot(d_out, tl.trans(signal), None, tf32) * between
        d_overlaps += d_overlap
        passing = _passing(d_overlap * overlaps, from_start, to_end, signal.dtype, tf32)
        passing += across * tl.sum(state.to(tl.float32) * d_state.to(tl.float32))
        store(d_exponent, (n_block * blocks + block,) + at + (steps,), passing)

    store(d_C, (part,) + by_n, dot(d_overlaps, writer, d_reader, tf32))
    # Triton before 3.7.1 has miscompiled a transposed sum as the left operand, on Hopper.
    from_overlaps = dot(tl.trans(reader), d_overlaps.to(reader.dtype), None, tf32)
    store(d_B, (part,) + by_n, d_writer + tl.trans(from_overlaps))
