"""Loads a block of a pool's keys with TMA, as one box for each page and 128 bytes of features."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jax_fused._device.addressing import is_within, load
from jax_fused._device.numerics import split_columns
from jax_fused._device.sm90.pipeline import (
    Pipeline,
    allocate_barriers,
    producer_acquire,
    start_load,
)
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.coords import TileCoords
from jax_fused._ops.attention.kernels.masking import union_range
from jax_fused._ops.attention.kernels.split_kv import Inputs, Work


class Cache(NamedTuple):
    """One sequence's."""

    pool: Any
    page_table: Any
    batch: Any
    seen: Any  # The start and the stop of the keys that any query sees.
    has_holes: Any


@gluon.jit
def cache_of(inputs: Inputs, item: Work) -> Cache:
    seen = union_range(item.sequence.band, 0, item.sequence.band.rows - 1)
    return Cache(inputs.key, inputs.page_table, item.batch, seen, item.sequence.has_holes)


@gluon.jit
def allocate_blocks(
    dtype: gl.constexpr,
    rows: gl.constexpr,
    columns: gl.constexpr,
    stages: gl.constexpr,
    consumers: gl.constexpr,
) -> Pipeline:
    bits: gl.constexpr = dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMASharedLayout(min(columns * bits // 8, 128), bits)
    tiles = gl.allocate_shared_memory(dtype, [stages, rows, columns], layout)
    return Pipeline(tiles, allocate_barriers(stages, 1), allocate_barriers(stages, consumers))


@gluon.jit
def _page_of(cache: Cache, first: gl.tensor, work: gl.tensor) -> gl.tuple:
    """For the box from that key on: its page, and whether that exists and is seen."""
    rows: gl.constexpr = cache.pool.data.block_type.shape[-2]
    is_seen = (first + rows > cache.seen[0]) & (first < cache.seen[1])
    entry = (first.to(gl.uint32) // cache.pool.layout.shape[1]).to(gl.int32)
    page = load(cache.page_table, (cache.batch, entry), work, is_seen)
    return page, is_seen & is_within(page, cache.pool.layout.shape[0])


@gluon.jit
def producer_load_block(
    pipeline: Pipeline, state: gl.tensor, pool: View, cache: Cache, at: gl.tuple, work: gl.tensor
) -> None:
    """`at` is the head, the first key and the first feature. A box past its page reads as zeros."""
    head, first, column = at
    page_size: gl.constexpr = pool.layout.shape[1]
    rows: gl.constexpr = pool.data.block_type.shape[-2]
    width: gl.constexpr = pool.data.block_type.shape[-1]
    boxes: gl.constexpr = pipeline.tiles.shape[1] // rows
    page, is_there = _page_of(cache, first, work)
    tile, full = producer_acquire(pipeline, state)
    mbarrier.expect(full, boxes * tile.shape[1] // width * pool.data.block_type.nbytes)
    # The flag's half is 0. It keeps the loop from being unrolled, which makes fp8 4% slower.
    for box in range(boxes + cache.has_holes // 2):
        row = ((first + box * rows).to(gl.uint32) % page_size).to(gl.int32)
        corner = (gl.where(is_there, page, 0), head, gl.where(is_there, row, page_size))
        page, is_there = _page_of(cache, first + (box + 1) * rows, work)
        for part in gl.static_range(tile.shape[1] // width):
            start_load(
                pool, corner + (column + part * width,), work, full, tile, part * boxes + box
            )
        if boxes > 1:  # Boxes that start in one burst slow the consumers by 8%.
            gl.inline_asm_elementwise("nanosleep.u32 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def without_holes(is_seen: gl.tensor, cache: Cache, coords: TileCoords) -> gl.tensor:
    """Hides the keys of pages that do not exist."""
    rows: gl.constexpr = cache.pool.data.block_type.shape[-2]
    keys: gl.constexpr = coords.key.shape[1]
    holes = cache.has_holes * 0
    for box in range(gl.where(cache.has_holes != 0, keys // rows, 0)):
        is_there = _page_of(cache, coords.first_column + box * rows, coords.work)[1]
        holes |= gl.where(is_there, 0, 1 << box)
    return is_seen & (holes & (1 << split_columns(coords.key, keys)[1] // rows) == 0)
