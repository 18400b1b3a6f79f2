"""DoRA's squared norms, in one pass over w. Each span of the inputs gives its own part of them."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.lora.kernels.order import span_range


@triton.jit
def dora_norm_squares(
    grid: tl.constexpr,
    w: View,
    a: View,
    b: View,
    parts: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`|w + a b|^2 = |w|^2 + b . (2 a.T w + a.T a b)` for each column, with the scale in b."""
    span, column_tile = coordinates(grid, tl.program_id(0))
    columns = column_tile * tiles.columns + tl.arange(0, tiles.columns)
    ranks = tl.arange(0, tiles.rank)
    squares = tl.zeros([tiles.depth, tiles.columns], tl.float32)
    overlap = tl.zeros([tiles.rank, tiles.columns], tl.float32)
    gram = tl.zeros([tiles.rank, tiles.rank], tl.float32)
    first, end = span_range(span, w.layout.shape[0], tiles)
    for start in range(first, end, tiles.depth):
        inner = tl.multiple_of(start, tiles.depth) + tl.arange(0, tiles.depth)
        down = load(a, (inner[:, None], ranks[None, :]))
        weights = load(w, (inner[:, None], columns[None, :]))
        # Summed outside the dot, so that it has ended before w's stage is refilled. Triton would
        # let it run on, but gives a tile that also goes to registers no stage to spare for that.
        overlap += 2 * dot(tl.trans(down), weights, None, False)
        gram = dot(tl.trans(down), down, gram, False)
        squares += weights.to(tl.float32) * weights.to(tl.float32)
    up = load(b, (ranks[:, None], columns[None, :])).to(tl.float32) * problem.scale
    of_update = up * dot(gram, up, overlap, problem.tf32)
    store(parts, (span, columns), tl.sum(squares, 0) + tl.sum(of_update, 0))
