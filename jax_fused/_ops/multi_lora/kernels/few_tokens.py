"""A LoRA for each of a few tokens, in the two steps of ../../kernels/few_rows.py.

Each token has its own programs for the update, so nothing is sorted and adapters stay apart. Those
of the first kernel run beside the base's, while w is on its way.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.view import View
from jax_fused._ops.lora.kernels.few_rows import load_parts, store_base_part
from jax_fused._ops.lora.kernels.order import span_range
from jax_fused._ops.lora.kernels.products import Product, output_scales, weight_indices
from jax_fused._ops.multi_lora.kernels.update import scale_of


@triton.jit
def _column_times(column: tl.tensor, weights: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`column.T @ weights` in float32, of operands that are rounded to `dtype`."""
    return tl.sum(column.to(dtype).to(tl.float32) * weights.to(dtype).to(tl.float32), 0)


@triton.jit
def multi_lora_spans(
    grid: tl.constexpr,
    base: Product,
    adapter_ids: View,
    a: View,
    base_parts: View,
    hidden_parts: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
    token_depth: tl.constexpr,
) -> None:
    """Parts are [spans, tokens, columns]. A token without an adapter gets no hidden parts."""
    tile, span = coordinates(grid, tl.program_id(0))
    tokens: tl.constexpr = base_parts.layout.shape[1]
    row_tiles: tl.constexpr = (tokens + tiles.rows - 1) // tiles.rows
    column_tiles: tl.constexpr = (base_parts.layout.shape[2] + tiles.columns - 1) // tiles.columns
    if tile < row_tiles * column_tiles:
        rows = tile % row_tiles * tiles.rows + tl.arange(0, tiles.rows)
        column_tile = tile // row_tiles
        first, end = span_range(span, base.x.layout.shape[1], tiles)
        store_base_part(base, base_parts, span, rows, column_tile, first, end, problem, tiles)
    else:
        tile -= row_tiles * column_tiles
        token, ranks = tile % tokens, tile // tokens * tiles.rank + tl.arange(0, tiles.rank)
        adapter = load(adapter_ids, (token,))
        if (adapter >= 0) & (adapter < a.layout.shape[0]):
            first, end = span_range(span, base.x.layout.shape[1], tiles)
            total = tl.zeros([tiles.rank], tl.float32)
            for start in range(first, end, token_depth):
                inner = tl.multiple_of(start, tiles.depth) + tl.arange(0, token_depth)
                at, is_own = weight_indices(inner, ranks, problem), inner[:, None] < end
                x = load(base.x, (token, inner[:, None]), when=is_own)
                total += _column_times(x, load(a, (adapter, at[0], at[1]), when=is_own), x.dtype)
            store(hidden_parts, (span, token, ranks), total)


@triton.jit
def multi_lora_sum(
    grid: tl.constexpr,
    base: Product,
    adapter_ids: View,
    base_parts: View,
    hidden_parts: View,
    b: View,
    adapter_scales: View,
    bias: View,
    y: View,
    hidden: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """Of the base, it reads only the scales. The tokens without an adapter get an update of 0."""
    column_tile, token = coordinates(grid, tl.program_id(0))
    columns = column_tile * tiles.columns + tl.arange(0, tiles.columns)
    adapter = load(adapter_ids, (token,))
    is_adapted = (adapter >= 0) & (adapter < b.layout.shape[0])
    factors = output_scales(base, None, columns, problem)
    parts = load_parts(base_parts, token, column_tile * tiles.columns, 1, tiles.columns)
    scale = scale_of(adapter_scales, adapter, is_adapted, problem)
    update = tl.zeros([tiles.columns], tl.float32)
    if bias is not None:
        update += load(bias, (columns,)).to(tl.float32)
    for start in range(0, hidden_parts.layout.shape[2], tiles.depth):
        ranks = start + tl.arange(0, tiles.depth)
        at = weight_indices(ranks, columns, problem)
        up = load(b, (adapter, at[0], at[1]), when=is_adapted)
        projection = tl.sum(load_parts(hidden_parts, token, start, 1, tiles.depth, is_adapted), 0)
        update += _column_times(projection[:, None] * scale, up, y.data.dtype.element_ty)
        if hidden is not None:
            store(hidden, (token, ranks), projection, when=column_tile == 0)
    store(y, (token, columns[None, :]), tl.sum(parts, 0)[None, :] * factors + update[None, :])
