"""The two thin products of x under dropout. The mask exists only in registers."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._gemm.kernels.dropout import Noise, apply_dropout
from jax_fused._gemm.kernels.scheduler import k_range


@triton.jit
def lora_dropout_matmul(
    grid: Record,
    x: View,
    thin: View,
    noise: Noise,
    parts: View,
    problem: Record,
    config: Record,
) -> None:
    """`scale * dropout(x) @ thin`, or with x transposed, for each K split of the sum."""
    split, row_tile, column_tile = coordinates(grid, tl.program_id(0))
    rows = row_tile * config.block_m + tl.arange(0, config.block_m)
    columns = column_tile * config.block_n + tl.arange(0, config.block_n)
    acc = tl.zeros([config.block_m, config.block_n], tl.float32)
    first, end = k_range(split, thin.layout.shape[0], config)
    for start in range(first, end, config.block_k):
        k_idx = tl.multiple_of(start, config.block_k) + tl.arange(0, config.block_k)
        if problem.transposed:
            at = (k_idx[None, :], rows[:, None])
        else:
            at = (rows[:, None], k_idx[None, :])
        kept = apply_dropout(load(x, at), noise, at[0], at[1], None, problem)
        acc = dot(kept, load(thin, (k_idx[:, None], columns[None, :])), acc, problem.tf32)
    store(parts, (split, rows[:, None], columns[None, :]), acc * problem.scale)
