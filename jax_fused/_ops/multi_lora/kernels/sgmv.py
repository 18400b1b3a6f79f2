"""Punica's SGMV (Chen et al., 2023): shrinks tokens by their adapter's a, and expands them by b.

A program takes one slot of sorted tokens, and so reads one adapter only, which is what keeps
adapters apart. _gemm/kernels/route.py explains the slots.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._gemm.kernels.mainloop import weight_indices
from jax_fused._gemm.kernels.scheduler import k_range


@triton.jit
def _open_slot(tokens: View, slot_groups: View, slot: tl.tensor, config: Record) -> tl.tuple:
    rows = load(tokens, (slot * config.block_m + tl.arange(0, config.block_m),))
    return rows[:, None], load(slot_groups, (slot,))


@triton.jit
def scale_of(
    adapter_scales: View, adapter: tl.tensor, when: tl.tensor, problem: Record
) -> tl.tensor:
    if adapter_scales is None:
        return problem.scale
    else:
        return load(adapter_scales, (adapter,), when=when)


@triton.jit
def multi_lora_shrink(
    grid: Record,
    tokens: View,
    slot_groups: View,
    x: View,
    a: View,
    parts: View,
    problem: Record,
    config: Record,
) -> None:
    """`x @ a`, as [slots, K splits, a slot's rows, rank]. A slot with no adapter is not written."""
    slot, split, rank_tile = coordinates(grid, tl.program_id(0))
    rows, adapter = _open_slot(tokens, slot_groups, slot, config)
    if (adapter >= 0) & (adapter < a.layout.shape[0]):
        ranks = rank_tile * config.block_r + tl.arange(0, config.block_r)
        first, end = k_range(split, x.layout.shape[1], config)
        acc = tl.zeros([config.block_m, config.block_r], tl.float32)
        for start in range(first, end, config.block_k):
            k_idx = tl.multiple_of(start, config.block_k) + tl.arange(0, config.block_k)
            left = load(x, (rows, k_idx[None, :]), when=rows >= 0, covers=0)
            at = weight_indices(k_idx, ranks, problem)
            acc = dot(left, load(a, (adapter, at[0], at[1])).to(left.dtype), acc, problem.tf32)
        store(parts, (slot, split, tl.arange(0, config.block_m)[:, None], ranks[None, :]), acc)


@triton.jit
def _sum_parts(
    parts: View, slot: tl.tensor, first_rank: tl.tensor, when: tl.tensor, config: Record
) -> tl.tensor:
    """It reads each K split's tile as one flat row, so that the sum crosses no threads."""
    splits = tl.arange(0, triton.next_power_of_2(parts.layout.shape[1]))[:, None]
    flat = tl.arange(0, config.block_m * config.block_k)[None, :]
    rows, ranks = flat // config.block_k, first_rank + flat % config.block_k
    is_read = (ranks < parts.layout.shape[3]) & when
    tiles = load(parts, (slot, splits, rows, ranks), when=is_read, covers=3)
    return tl.sum(tiles, 0).reshape(config.block_m, config.block_k)


@triton.jit
def multi_lora_expand(
    grid: Record,
    tokens: View,
    slot_groups: View,
    parts: View,
    b: View,
    adapter_scales: View,
    base: View,
    bias: View,
    y: View,
    hidden: View,
    problem: Record,
    config: Record,
) -> None:
    """y may lie where any `base` does. The tokens without an adapter get an update of 0."""
    slot, column_tile = coordinates(grid, tl.program_id(0))
    rows, adapter = _open_slot(tokens, slot_groups, slot, config)
    if adapter >= 0:
        columns = column_tile * config.block_n + tl.arange(0, config.block_n)
        is_token, is_adapted = rows >= 0, adapter < b.layout.shape[0]
        if base is not None:
            product = load(base, (rows, columns[None, :]), when=is_token, covers=0)
        scale = scale_of(adapter_scales, adapter, is_adapted, problem)
        acc = tl.zeros([config.block_m, config.block_n], tl.float32)
        if bias is not None:
            acc += load(bias, (columns,)).to(tl.float32)[None, :]
        for start in range(0, parts.layout.shape[3], config.block_k):
            ranks = start + tl.arange(0, config.block_k)
            at = weight_indices(ranks, columns, problem)
            up = load(b, (adapter, at[0], at[1]), when=is_adapted).to(y.data.dtype.element_ty)
            projection = _sum_parts(parts, slot, start, is_adapted, config)
            acc = dot(projection * scale, up, acc, problem.tf32)
            if hidden is not None:
                store(
                    hidden, (rows, ranks[None, :]), projection, when=is_token & (column_tile == 0)
                )
        if base is not None:
            acc += product.to(tl.float32)
            tl.debug_barrier()  # Several threads may read one entry of the base.
        store(y, (rows, columns[None, :]), acc, when=is_token)
