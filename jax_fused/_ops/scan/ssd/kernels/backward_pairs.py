"""Mamba-2 backward, second part: the paths from one step's input to an output in the same chunk.

Each program takes one chunk through some heads of a group, so the sum over heads stays in
registers. Rows are the steps where paths start, and columns those where they end.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import between, steps_as_columns, steps_as_rows
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed, load_marks
from jax_fused._ops.scan.ssd.kernels.chunk import narrowed, with_gains


@triton.jit
def _passing(
    paths: tl.tensor, is_apart: tl.tensor, dtype: tl.constexpr, tf32: tl.constexpr
) -> tl.tensor:
    """For each step, the sum over the paths that start before it and end at it or later.

    Differences of running sums would be cheaper, but cancel where a decay is strong.
    `is_apart` is None, or marks the pairs that no path joins, those against time among them.
    """
    time = tl.arange(0, paths.shape[0])
    is_earlier = time[None, :] < time[:, None]
    narrow, factor = narrowed(paths, dtype, 0)
    started = dot(tl.where(is_earlier, 1.0, 0.0), narrow, None, tf32) * factor
    return tl.sum(tl.where(is_earlier if is_apart is None else is_apart, 0.0, started), 1)


@triton.jit
def _sum_over_time(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Of their product. The tensor cores do it without an exchange between warps."""
    column = tl.arange(0, first.shape[1])
    products = dot(tl.trans(first), second, None, False)
    return tl.sum(tl.where(column[:, None] == column[None, :], products, 0.0), 1)


@triton.jit
def ssd_scan_backward_pairs(
    grid: Record,
    x: View,
    decays: View,
    B: View,
    C: View,
    marks: View,
    d_ungated: View,
    gains: View,
    d_overlaps: View,
    d_step: View,
    d_exponent: View,
    d_D: View,
    tf32: tl.constexpr,
    config: Record,
) -> None:
    heads = x.layout.shape[3] // grid.shape[3]
    blocks: tl.constexpr = d_step.layout.shape[0]
    is_packed: tl.constexpr = marks is not None
    batch, chunk, group, part = coordinates(grid, tl.program_id(0))
    steps = tl.arange(0, config.chunk)
    time = (chunk * config.chunk, steps[:, None])
    by_n = (batch, time, group, tl.arange(0, config.block_n)[None, :])
    is_real = load_marks(marks, batch, time) != PADDING
    overlaps = dot(load(B, by_n), tl.trans(load(C, by_n)), None, tf32)
    acc = tl.zeros_like(overlaps)

    for item in tl.range(heads * blocks, num_stages=loop_stages(x.layout, config.num_stages)):
        head, block = part * heads + item // blocks, item % blocks
        column = block * config.block_p + tl.arange(0, config.block_p)
        by_column, at = (batch, time, group, head, column[None, :]), (batch, group, head, chunk)
        x_tile, d_out = load(x, by_column, when=is_real), load(d_ungated, by_column, when=is_real)
        rows, columns = steps_as_rows(decays, at), steps_as_columns(decays, at)
        shares = with_gains(between(rows, columns, True), gains, at, 1)
        pairs = decayed(dot(x_tile, tl.trans(d_out), None, tf32), shares, is_packed)
        acc += pairs * rows.size
        is_apart = shares == 0 if is_packed else None  # Products between documents may overflow.
        paths = tl.where(is_apart, 0.0, pairs * overlaps) if is_packed else pairs * overlaps
        by_step = (block,) + at + (steps,)
        store(d_step, by_step, tl.sum(paths, 1))
        store(d_exponent, by_step, _passing(paths * rows.size, is_apart, x_tile.dtype, tf32))
        if d_D is not None:
            in_chunk = (batch * grid.shape[1] + chunk, group, head, column)
            store(d_D, in_chunk, _sum_over_time(x_tile, d_out))

    store(d_overlaps, (part, batch, chunk, group, steps[:, None], steps[None, :]), acc)
