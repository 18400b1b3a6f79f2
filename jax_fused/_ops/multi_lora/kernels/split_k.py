"""A LoRA for each of a few tokens, in the two steps of _gemm/kernels/split_k.py.

As in Punica's BGMV (Chen et al., 2023), each token has its own programs for the update, so nothing
is sorted and adapters stay apart. Those of the first kernel run beside the base's, while w loads.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._gemm.kernels.mainloop import Product, output_scales, weight_indices
from jax_fused._gemm.kernels.scheduler import k_range
from jax_fused._gemm.kernels.split_k import load_parts, store_base_part
from jax_fused._ops.multi_lora.kernels.sgmv import scale_of


@triton.jit
def _column_times(column: tl.tensor, weights: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`column.T @ weights` in float32, of operands that are rounded to `dtype`."""
    return tl.sum(column.to(dtype).to(tl.float32) * weights.to(dtype).to(tl.float32), 0)


@triton.jit
def multi_lora_split_k(
    grid: Record,
    base: Product,
    adapter_ids: View,
    a: View,
    base_parts: View,
    hidden_parts: View,
    row_tiles: tl.constexpr,
    problem: Record,
    config: Record,
) -> None:
    """Parts are [tokens, K splits, columns]. A token without an adapter gets no hidden parts."""
    tile, split = coordinates(grid, tl.program_id(0))
    tokens = base_parts.layout.shape[0]
    column_tiles: tl.constexpr = (base_parts.layout.shape[2] + config.block_n - 1) // config.block_n
    if tile < row_tiles * column_tiles:
        rows = tile % row_tiles * config.block_m + tl.arange(0, config.block_m)
        column_tile = tile // row_tiles
        first, end = k_range(split, base.x.layout.shape[1], config)
        store_base_part(base, base_parts, split, rows, column_tile, first, end, problem, config)
    else:
        tile -= row_tiles * column_tiles
        token, ranks = tile % tokens, tile // tokens * config.block_r + tl.arange(0, config.block_r)
        adapter = load(adapter_ids, (token,))
        if (adapter >= 0) & (adapter < a.layout.shape[0]):
            first, end = k_range(split, base.x.layout.shape[1], config)
            acc = tl.zeros([config.block_r], tl.float32)
            for start in range(first, end, config.token_block_k):
                k_idx = tl.multiple_of(start, config.block_k) + tl.arange(0, config.token_block_k)
                at, is_own = weight_indices(k_idx, ranks, problem), k_idx[:, None] < end
                x = load(base.x, (token, k_idx[:, None]), when=is_own)
                acc += _column_times(x, load(a, (adapter, at[0], at[1]), when=is_own), x.dtype)
            store(hidden_parts, (token, split, ranks), acc)


@triton.jit
def multi_lora_reduce(
    grid: Record,
    base: Product,
    adapter_ids: View,
    base_parts: View,
    hidden_parts: View,
    b: View,
    adapter_scales: View,
    bias: View,
    y: View,
    hidden: View,
    problem: Record,
    config: Record,
) -> None:
    """Of the base, it reads only the scales. The tokens without an adapter get an update of 0."""
    column_tile, token = coordinates(grid, tl.program_id(0))
    columns = column_tile * config.block_n + tl.arange(0, config.block_n)
    adapter = load(adapter_ids, (token,))
    is_adapted = (adapter >= 0) & (adapter < b.layout.shape[0])
    factors = output_scales(base, None, columns, problem)
    parts = load_parts(base_parts, token, column_tile * config.block_n, 1, config.block_n)
    scale = scale_of(adapter_scales, adapter, is_adapted, problem)
    update = tl.zeros([config.block_n], tl.float32)
    if bias is not None:
        update += load(bias, (columns,)).to(tl.float32)
    for start in range(0, hidden_parts.layout.shape[2], config.block_k):
        ranks = start + tl.arange(0, config.block_k)
        at = weight_indices(ranks, columns, problem)
        up = load(b, (adapter, at[0], at[1]), when=is_adapted)
        projection = tl.sum(
            load_parts(hidden_parts, token, start, 1, config.block_k, is_adapted), 0
        )
        update += _column_times(projection[:, None] * scale, up, y.data.dtype.element_ty)
        if hidden is not None:
            store(hidden, (token, ranks), projection, when=column_tile == 0)
    store(y, (token, columns[None, :]), tl.sum(parts, 0)[None, :] * factors + update[None, :])
