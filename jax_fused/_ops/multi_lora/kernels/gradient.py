"""The gradient of a or b: for each adapter, a sum over its own tokens, in their order."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._gemm.kernels.mainloop import weight_indices
from jax_fused._ops.multi_lora.kernels.sgmv import scale_of


@triton.jit
def multi_lora_gradient(
    grid: Record,
    tokens: View,
    extents: View,
    adapter_scales: View,
    thin: View,
    wide: View,
    d_weight: View,
    problem: Record,
    config: Record,
) -> None:
    """`(scale * thin).T @ wide`, or its transpose. An adapter without tokens gets 0."""
    adapter, column_tile, rank_tile = coordinates(grid, tl.program_id(0))
    ranks = rank_tile * config.block_m + tl.arange(0, config.block_m)
    columns = column_tile * config.block_n + tl.arange(0, config.block_n)
    first, stop = load(extents, (adapter, 0)), load(extents, (adapter, 1))
    scale = scale_of(adapter_scales, adapter, True, problem)
    acc = tl.zeros([config.block_m, config.block_n], tl.float32)
    for start in range(first, stop, config.block_k):
        at = start + tl.arange(0, config.block_k)
        rows, is_token = (
            load(tokens, (at,), when=at < stop, covers=0)[:, None],
            (at < stop)[:, None],
        )
        left = load(thin, (rows, ranks[None, :]), when=is_token, covers=0) * scale
        right = load(wide, (rows, columns[None, :]), when=is_token, covers=0)
        acc = dot(tl.trans(left), right, acc, problem.tf32)
    in_weight = weight_indices(ranks, columns, problem)
    store(d_weight, (adapter, in_weight[0], in_weight[1]), acc)
