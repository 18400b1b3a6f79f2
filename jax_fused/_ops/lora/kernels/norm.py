"""DoRA's squared norms, in one pass over w. Each K split gives its own part of them."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._gemm.kernels.scheduler import k_range


@triton.jit
def dora_norm_squares(
    grid: Record,
    w: View,
    a: View,
    b: View,
    parts: View,
    problem: Record,
    config: Record,
) -> None:
    """`|w + a b|^2 = |w|^2 + b . (2 a.T w + a.T a b)` for each column, with the scale in b."""
    split, column_tile = coordinates(grid, tl.program_id(0))
    columns = column_tile * config.block_n + tl.arange(0, config.block_n)
    ranks = tl.arange(0, config.block_r)
    squares = tl.zeros([config.block_k, config.block_n], tl.float32)
    overlap = tl.zeros([config.block_r, config.block_n], tl.float32)
    gram = tl.zeros([config.block_r, config.block_r], tl.float32)
    first, end = k_range(split, w.layout.shape[0], config)
    for start in range(first, end, config.block_k):
        k_idx = tl.multiple_of(start, config.block_k) + tl.arange(0, config.block_k)
        down = load(a, (k_idx[:, None], ranks[None, :]))
        weights = load(w, (k_idx[:, None], columns[None, :]))
        # Summed outside the dot, so that it has ended before w's stage is refilled. Triton would
        # let it run on, but gives a tile that also goes to registers no stage to spare for that.
        overlap += 2 * dot(tl.trans(down), weights, None, False)
        gram = dot(tl.trans(down), down, gram, False)
        squares += weights.to(tl.float32) * weights.to(tl.float32)
    up = load(b, (ranks[:, None], columns[None, :])).to(tl.float32) * problem.scale
    of_update = up * dot(gram, up, overlap, problem.tf32)
    store(parts, (split, columns), tl.sum(squares, 0) + tl.sum(of_update, 0))
