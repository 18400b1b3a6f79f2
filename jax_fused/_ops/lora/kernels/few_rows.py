"""The adapted matmul for decoding, where reading w is the work and every launch shows.

The first kernel takes a for more columns of w, and splits the inputs into spans until the GPU is
full. The second adds the spans up in a fixed order, and does all the rest.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, prefetch, store
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.lora.kernels.entries import Epilogue, Noise, dropped, finished, load_epilogue
from jax_fused._ops.lora.kernels.order import span_range
from jax_fused._ops.lora.kernels.products import (
    Product,
    add_product,
    output_scales,
    paired_product,
    weight_indices,
    zeros,
)


@triton.jit
def _projection(
    x: View,
    a: View,
    noise: Noise,
    rows: tl.tensor,
    ranks: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([tiles.rows, tiles.rank], tl.float32)
    for start in range(first, end, tiles.depth):
        inner = tl.multiple_of(start, tiles.depth) + tl.arange(0, tiles.depth)
        tokens = load(x, (rows[:, None], inner[None, :]))
        if noise.token_noise is not None:
            tokens = dropped(tokens, noise, rows[:, None], inner[None, :], None, problem)
        down = load(a, weight_indices(inner, ranks, problem)).to(tokens.dtype)
        total = dot(tokens, down, total, problem.tf32)
    return total


@triton.jit
def store_base_part(
    base: Product,
    base_parts: View,
    span: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """One span's share of `x @ w`, for a tile of columns."""
    columns = tile * tiles.columns + tl.arange(0, tiles.columns)
    if tiles.reads_pairs:
        pairs = tile * (tiles.columns // 2) + tl.arange(0, tiles.columns // 2)
        sums = paired_product(base, rows, pairs, first, end, tiles.depth, problem)
    else:
        sums = zeros(base, (tiles.rows, tiles.columns))
        sums = add_product(sums, base, rows, columns, first, end, tiles.depth, problem)
    store(base_parts, (span, rows[:, None], columns[None, :]), sums)


@triton.jit
def lora_matmul_spans(
    grid: tl.constexpr,
    base: Product,
    unrounded: View,
    a: View,
    b: View,
    epilogue: Epilogue,
    noise: Noise,
    base_parts: View,
    hidden_parts: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """Parts are [spans, rows, columns]. `unrounded` is the x for a, beside an int8 one."""
    span, tile, row_tile = coordinates(grid, tl.program_id(0))
    rows = row_tile * tiles.rows + tl.arange(0, tiles.rows)
    first, end = span_range(span, base.x.layout.shape[1], tiles)
    base_tiles: tl.constexpr = (base_parts.layout.shape[2] + tiles.columns - 1) // tiles.columns
    if tile < base_tiles:
        store_base_part(base, base_parts, span, rows, tile, first, end, problem, tiles)
    elif a is not None:
        ranks = (tile - base_tiles) * tiles.rank + tl.arange(0, tiles.rank)
        x = base.x if unrounded is None else unrounded
        hidden = _projection(x, a, noise, rows, ranks, first, end, problem, tiles)
        store(hidden_parts, (span, rows[:, None], ranks[None, :]), hidden)
        # These programs end early, and can spare the next kernel its cache misses.
        if problem.has_ptx and tile == base_tiles:
            prefetch(b, span, grid.shape[0])
            prefetch(base.scales, span, grid.shape[0])
            prefetch(epilogue.gain, span, grid.shape[0])
            prefetch(epilogue.bias, span, grid.shape[0])


@triton.jit
def load_parts(
    parts: View,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    when: tl.tensor = True,
) -> tl.tensor:
    """Each span's tile as one flat row, so that no sum over spans crosses threads."""
    spans = tl.arange(0, triton.next_power_of_2(parts.layout.shape[0]))[:, None]
    flat = tl.arange(0, height * width)[None, :]
    rows, columns = row + flat // width, column + flat % width
    is_inside = (rows < parts.layout.shape[1]) & (columns < parts.layout.shape[2])
    return load(parts, (spans, rows, columns), when=is_inside & when)


@triton.jit
def lora_matmul_sum(
    grid: tl.constexpr,
    base: Product,
    base_parts: View,
    hidden_parts: View,
    b: View,
    epilogue: Epilogue,
    noise: Noise,
    y: View,
    hidden: View,
    total: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """Of the base, it reads only the scales."""
    column_tile, row_tile = coordinates(grid, tl.program_id(0))
    row, column = row_tile * tiles.rows, column_tile * tiles.columns
    rows, columns = row + tl.arange(0, tiles.rows), column + tl.arange(0, tiles.columns)
    at = (rows[:, None], columns[None, :])
    dtype: tl.constexpr = y.data.dtype.element_ty
    # Its time is the latency of its loads, so all of them go before any barrier.
    factors = output_scales(base, rows, columns, problem)
    terms = load_epilogue(epilogue, columns, None)
    parts = load_parts(base_parts, row, column, tiles.rows, tiles.columns)
    update = tl.zeros([tiles.rows, tiles.columns], tl.float32)
    if b is not None:
        for start in range(0, hidden_parts.layout.shape[2], tiles.depth):
            ranks = start + tl.arange(0, tiles.depth)
            up = load(b, weight_indices(ranks, columns, problem)).to(dtype)
            downs = load_parts(hidden_parts, row, start, tiles.rows, tiles.depth)
            projection = tl.sum(downs, 0).reshape(tiles.rows, tiles.depth) * problem.scale
            update = dot(projection, up, update, problem.tf32)
            if hidden is not None:
                store(hidden, (at[0], ranks[None, :]), projection, when=column_tile == 0)
        if noise.token_noise is not None:
            update = dropped(update, noise, at[0], at[1], None, problem)
    sums = tl.sum(parts, 0).reshape(update.shape).to(tl.float32) * factors + update
    if total is not None:
        store(total, at, sums)
    store(y, at, finished(sums, epilogue, terms, problem))
