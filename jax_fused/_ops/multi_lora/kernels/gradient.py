"""The gradient of a or b: for each adapter, a sum over its own tokens, in their order."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.lora.kernels.products import weight_indices
from jax_fused._ops.multi_lora.kernels.update import scale_of


@triton.jit
def multi_lora_gradient(
    grid: tl.constexpr,
    tokens: View,
    extents: View,
    adapter_scales: View,
    thin: View,
    wide: View,
    sums: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`(scale * thin).T @ wide`, or its transpose. An adapter without tokens gets 0."""
    adapter, column_tile, rank_tile = coordinates(grid, tl.program_id(0))
    ranks = rank_tile * tiles.rows + tl.arange(0, tiles.rows)
    columns = column_tile * tiles.columns + tl.arange(0, tiles.columns)
    first, stop = load(extents, (adapter, 0)), load(extents, (adapter, 1))
    scale = scale_of(adapter_scales, adapter, True, problem)
    total = tl.zeros([tiles.rows, tiles.columns], tl.float32)
    for start in range(first, stop, tiles.depth):
        at = start + tl.arange(0, tiles.depth)
        rows, is_token = load(tokens, (at,), when=at < stop)[:, None], (at < stop)[:, None]
        left = load(thin, (rows, ranks[None, :]), when=is_token) * scale
        right = load(wide, (rows, columns[None, :]), when=is_token)
        total = dot(tl.trans(left), right, total, problem.tf32)
    in_sums = weight_indices(ranks, columns, problem)
    store(sums, (adapter, in_sums[0], in_sums[1]), total)
