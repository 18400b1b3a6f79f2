"""The split-K GEMM, for decoding, where reading w is the work and every launch shows.

The first kernel treats a as more columns of w, and splits K until the GPU is full. The second
reduces the splits in a fixed order, applies b, and runs the epilogue.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, prefetch, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._gemm.kernels.block_scaled import block_scaled_product, per_word
from jax_fused._gemm.kernels.dropout import Noise, apply_dropout
from jax_fused._gemm.kernels.mainloop import (
    Product,
    add_product,
    output_scales,
    paired_product,
    weight_indices,
    zeros,
)
from jax_fused._gemm.kernels.scheduler import k_range


@triton.jit
def _projection(
    x: View,
    a: View,
    noise: Noise,
    rows: tl.tensor,
    ranks: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    problem: Record,
    config: Record,
) -> tl.tensor:
    acc = tl.zeros([config.block_m, config.block_r], tl.float32)
    step: tl.constexpr = min(config.block_k, max(4096 // config.block_r, 128))  # It has to fit.
    for start in range(first, end, step):
        k_idx = tl.multiple_of(start, step) + tl.arange(0, step)
        tokens = load(x, (rows[:, None], k_idx[None, :]))
        if noise.token_noise is not None:
            tokens = apply_dropout(tokens, noise, rows[:, None], k_idx[None, :], None, problem)
        down = load(a, weight_indices(k_idx, ranks, problem)).to(tokens.dtype)
        acc = dot(tokens, down, acc, problem.tf32)
    return acc


@triton.jit
def store_base_part(
    base: Product,
    base_parts: View,
    split: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    problem: Record,
    config: Record,
) -> None:
    """One K split's share of `x @ w`, for a tile of columns."""
    columns = tile * config.block_n + tl.arange(0, config.block_n)
    if problem.is_block_scaled:
        count: tl.constexpr = config.block_n // per_word(problem.w_format)
        words = tile * count + tl.arange(0, count)
        acc = block_scaled_product(base, rows, words, columns, first, end, problem, config)
    elif config.reads_pairs:
        pairs = tile * (config.block_n // 2) + tl.arange(0, config.block_n // 2)
        acc = paired_product(base, rows, pairs, first, end, config.block_k, problem)
    else:
        acc = zeros(base, (config.block_m, config.block_n))
        acc = add_product(
            acc, base, rows, columns, first, end, config.block_k, problem.w_format, problem
        )
    store(base_parts, (rows[:, None], split, columns[None, :]), acc)


@triton.jit
def gemm_split_k(
    grid: Record,
    base: Product,
    unrounded: View,
    a: View,
    b: View,
    epilogue_args: tl.tuple,
    noise: Noise,
    base_parts: View,
    hidden_parts: View,
    epilogue: Record,
    problem: Record,
    config: Record,
) -> None:
    """Parts are [rows, K splits, columns]. `unrounded` is the x for a, beside an int8 one."""
    split, tile, row_tile = coordinates(grid, tl.program_id(0))
    rows = row_tile * config.block_m + tl.arange(0, config.block_m)
    first, end = k_range(split, base.x.layout.shape[1], config)
    base_tiles: tl.constexpr = (base_parts.layout.shape[2] + config.block_n - 1) // config.block_n
    if tile < base_tiles:
        store_base_part(base, base_parts, split, rows, tile, first, end, problem, config)
    elif a is not None:
        ranks = (tile - base_tiles) * config.block_r + tl.arange(0, config.block_r)
        x = base.x if unrounded is None else unrounded
        hidden = _projection(x, a, noise, rows, ranks, first, end, problem, config)
        store(hidden_parts, (rows[:, None], split, ranks[None, :]), hidden)
        # These programs end early, and can spare the next kernel its cache misses.
        if problem.has_ptx and tile == base_tiles:
            prefetch(b, split, grid.shape[0])
            if not problem.is_block_scaled:
                prefetch(base.scales, split, grid.shape[0])
            count: tl.constexpr = epilogue_args.__len__()  # Triton 3.6's `len` fails on a None.
            for i in tl.static_range(count):
                prefetch(epilogue_args[i], split, grid.shape[0])


@triton.jit
def load_parts(
    parts: View,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    when: tl.tensor = True,
) -> tl.tensor:
    """Each K split's tile as one flat row, so that no sum over K splits crosses threads."""
    splits = tl.arange(0, triton.next_power_of_2(parts.layout.shape[1]))[:, None]
    flat = tl.arange(0, height * width)[None, :]
    rows, columns = row + flat // width, column + flat % width
    is_inside = (columns < parts.layout.shape[2]) & when
    if parts.layout.multiples[0] % height != 0:
        is_inside &= rows < parts.layout.shape[0]
    return load(parts, (rows, splits, columns), when=is_inside, covers=0)


@triton.jit
def gemm_reduce(
    grid: Record,
    base: Product,
    base_parts: View,
    hidden_parts: View,
    b: View,
    epilogue_args: tl.tuple,
    noise: Noise,
    y: View,
    hidden: View,
    total: View,
    epilogue: Record,
    problem: Record,
    config: Record,
) -> None:
    """Of the base, it reads only the scales."""
    column_tile, row_tile = coordinates(grid, tl.program_id(0))
    row, column = row_tile * config.block_m, column_tile * config.block_n
    rows, columns = row + tl.arange(0, config.block_m), column + tl.arange(0, config.block_n)
    at = (rows[:, None], columns[None, :])
    dtype: tl.constexpr = y.data.dtype.element_ty
    # Its time is the latency of its loads, so all of them go before any barrier.
    factors = output_scales(base, rows, columns, problem)
    loaded = epilogue.load(epilogue_args, rows, columns, None)
    parts = load_parts(base_parts, row, column, config.block_m, config.block_n)
    update = tl.zeros([config.block_m, config.block_n], tl.float32)
    if b is not None:
        for start in range(0, hidden_parts.layout.shape[2], config.block_k):
            ranks = start + tl.arange(0, config.block_k)
            up = load(b, weight_indices(ranks, columns, problem)).to(dtype)
            downs = load_parts(hidden_parts, row, start, config.block_m, config.block_k)
            projection = tl.sum(downs, 0).reshape(config.block_m, config.block_k) * problem.scale
            update = dot(projection, up, update, problem.tf32)
            if hidden is not None:
                store(hidden, (at[0], ranks[None, :]), projection, when=column_tile == 0)
        if noise.token_noise is not None:
            update = apply_dropout(update, noise, at[0], at[1], None, problem)
    acc = tl.sum(parts, 0).reshape(update.shape).to(tl.float32) * factors + update
    if total is not None:
        store(total, at, acc)
    store(y, at, epilogue.apply(acc, epilogue_args, loaded, epilogue))
