"""Adds each token's own update to the base product, one slot of tokens at a time.

A program reads one adapter only, which is what keeps adapters apart. route.py has the slots.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.lora.kernels.few_rows import load_parts
from jax_fused._ops.lora.kernels.order import span_range
from jax_fused._ops.lora.kernels.products import weight_indices


@triton.jit
def _open_slot(tokens: View, adapters: View, slot: tl.tensor, tiles: tl.constexpr) -> tl.tuple:
    rows = load(tokens, (slot * tiles.rows + tl.arange(0, tiles.rows),))
    return rows[:, None], load(adapters, (slot,))


@triton.jit
def scale_of(
    adapter_scales: View, adapter: tl.tensor, when: tl.tensor, problem: tl.constexpr
) -> tl.tensor:
    if adapter_scales is None:
        return problem.scale
    else:
        return load(adapter_scales, (adapter,), when=when)


@triton.jit
def multi_lora_shrink(
    grid: tl.constexpr,
    tokens: View,
    adapters: View,
    x: View,
    a: View,
    parts: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`x @ a`, as [spans, the slots' rows, rank]. It writes nothing for a slot with no adapter."""
    slot, span, rank_tile = coordinates(grid, tl.program_id(0))
    rows, adapter = _open_slot(tokens, adapters, slot, tiles)
    if (adapter >= 0) & (adapter < a.layout.shape[0]):
        ranks = rank_tile * tiles.rank + tl.arange(0, tiles.rank)
        first, end = span_range(span, x.layout.shape[1], tiles)
        total = tl.zeros([tiles.rows, tiles.rank], tl.float32)
        for start in range(first, end, tiles.depth):
            inner = tl.multiple_of(start, tiles.depth) + tl.arange(0, tiles.depth)
            left = load(x, (rows, inner[None, :]), when=rows >= 0)
            at = weight_indices(inner, ranks, problem)
            total = dot(left, load(a, (adapter, at[0], at[1])).to(left.dtype), total, problem.tf32)
        places = slot * tiles.rows + tl.arange(0, tiles.rows)
        store(parts, (span, places[:, None], ranks[None, :]), total)


@triton.jit
def multi_lora_expand(
    grid: tl.constexpr,
    tokens: View,
    adapters: View,
    parts: View,
    b: View,
    adapter_scales: View,
    base: View,
    bias: View,
    y: View,
    hidden: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """y may lie where `base` does. The tokens without an adapter get an update of 0."""
    slot, column_tile = coordinates(grid, tl.program_id(0))
    rows, adapter = _open_slot(tokens, adapters, slot, tiles)
    if adapter >= 0:
        columns = column_tile * tiles.columns + tl.arange(0, tiles.columns)
        is_token, is_adapted = rows >= 0, adapter < b.layout.shape[0]
        product = load(base, (rows, columns[None, :]), when=is_token)
        scale = scale_of(adapter_scales, adapter, is_adapted, problem)
        total = tl.zeros([tiles.rows, tiles.columns], tl.float32)
        if bias is not None:
            total += load(bias, (columns,)).to(tl.float32)[None, :]
        for start in range(0, parts.layout.shape[2], tiles.depth):
            ranks = start + tl.arange(0, tiles.depth)
            at = weight_indices(ranks, columns, problem)
            up = load(b, (adapter, at[0], at[1]), when=is_adapted).to(product.dtype)
            downs = load_parts(parts, slot * tiles.rows, start, tiles.rows, tiles.depth, is_adapted)
            projection = tl.sum(downs, 0).reshape(tiles.rows, tiles.depth)
            total = dot(projection * scale, up, total, problem.tf32)
            if hidden is not None:
                store(
                    hidden, (rows, ranks[None, :]), projection, when=is_token & (column_tile == 0)
                )
        total += product.to(tl.float32)
        tl.debug_barrier()  # Several threads may read one entry of the base.
        store(y, (rows, columns[None, :]), total, when=is_token)
