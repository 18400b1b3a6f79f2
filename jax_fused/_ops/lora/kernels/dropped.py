"""The two thin products of x under dropout. The mask exists only in registers."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.lora.kernels.entries import Noise, dropped
from jax_fused._ops.lora.kernels.order import span_range


@triton.jit
def lora_matmul_dropped(
    grid: tl.constexpr,
    x: View,
    thin: View,
    noise: Noise,
    parts: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`scale * dropout(x) @ thin`, or with x transposed, for each span of the sum."""
    span, row_tile, column_tile = coordinates(grid, tl.program_id(0))
    rows = row_tile * tiles.rows + tl.arange(0, tiles.rows)
    columns = column_tile * tiles.columns + tl.arange(0, tiles.columns)
    total = tl.zeros([tiles.rows, tiles.columns], tl.float32)
    first, end = span_range(span, thin.layout.shape[0], tiles)
    for start in range(first, end, tiles.depth):
        inner = tl.multiple_of(start, tiles.depth) + tl.arange(0, tiles.depth)
        if problem.transposed:
            at = (inner[None, :], rows[:, None])
        else:
            at = (rows[:, None], inner[None, :])
        kept = dropped(load(x, at), noise, at[0], at[1], None, problem)
        total = dot(kept, load(thin, (inner[:, None], columns[None, :])), total, problem.tf32)
    store(parts, (span, rows[:, None], columns[None, :]), total * problem.scale)
