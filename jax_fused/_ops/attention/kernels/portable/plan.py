"""Lists the work items that the traced lengths leave. ../split_kv.py says what an item is.

A sequence's KV splits follow from its own length, so its result does not depend on the others.

Prefills are bound by the tensor cores and decodes by memory. So their items take turns in the list,
and the SMs work on both at once. Decodes, which are short, also fill the list's end.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, is_within, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.masking import (
    MaskInfo,
    band_of,
    blocks_between,
    clamp,
    union_range,
)
from jax_fused._ops.attention.kernels.split_kv import Plan
from jax_fused._ops.attention.visibility import Band

_AT_ONCE = tl.constexpr(128)
_PAGES_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _shares(band: Band, queries: tl.tensor, problem: Record) -> tl.tuple:
    """A sequence's tiles and KV splits. It has no tiles if it is another launch's."""
    blocks = blocks_between(band, queries, queries * 0, queries - 1, problem.block_kv)
    count = blocks.stop - blocks.start
    each = tl.maximum(tl.cdiv(count, problem.kv_splits), problem.min_blocks_per_split)
    splits = tl.where(queries <= problem.split_queries, tl.maximum(tl.cdiv(count, each), 1), 1)
    is_own = (queries >= problem.fewest_queries) & (queries <= problem.most_queries)
    return tl.where(is_own, tl.cdiv(queries * problem.gqa_group, problem.block_m), 0), splits


@triton.jit
def _has_holes(page_table: View, batch: tl.tensor, band: Band, problem: Record) -> tl.tensor:
    missing = tl.zeros([_PAGES_AT_ONCE], tl.int32)
    if page_table is not None:
        start, stop = union_range(band, 0, band.rows - 1)
        start, stop = tl.maximum(start, 0) // problem.page_size, tl.cdiv(stop, problem.page_size)
        for first in range(start, stop, _PAGES_AT_ONCE):
            at = first + tl.arange(0, _PAGES_AT_ONCE)
            pages = load(page_table, (batch, at), when=at < stop, covers=1)
            missing |= tl.where(is_within(pages, problem.pages), 0, 1)
    return tl.max(missing, 0)


@triton.jit
def attention_plan(
    grid: Record,
    mask_info: MaskInfo,
    page_table: View,
    plan: Plan,
    sequences: View,
    zero: View,
    problem: Record,
    config: Record,
) -> None:
    """Each of a sequence's programs reads all the lengths, so that none has to wait for another.

    For combine.py, `sequences` gets each one's start, KV splits, and queries if it has several.
    """
    batch, lane = coordinates(grid, tl.program_id(0))
    zeros = tl.zeros([_AT_ONCE], tl.int32)
    starts, decodes, prefills, earlier_decodes, earlier_prefills = zeros, zeros, zeros, zeros, zeros
    end = batch * 0
    for first in range(0, grid.shape[0], _AT_ONCE):
        at = first + tl.arange(0, _AT_ONCE)
        bands = band_of(mask_info, at, problem)
        queries = tl.where(at < grid.shape[0], problem.queries, 0)
        if problem.is_ragged:  # Queries past the array's end are cut off.
            before = end + tl.cumsum(bands.rows.to(tl.int64), 0) - bands.rows
            before = tl.minimum(before, problem.queries).to(tl.int32)
            queries = tl.minimum(bands.rows, problem.queries - before)
            starts += tl.where(at == batch, before, 0)
            end = tl.max(before + queries, 0)
        tiles, splits = _shares(bands, queries, problem)
        of_decodes, of_prefills = (
            tl.where(tiles == 1, splits, 0),
            tl.where(tiles > 1, tiles * splits, 0),
        )
        decodes += of_decodes
        prefills += of_prefills
        earlier_decodes += tl.where(at < batch, of_decodes, 0)
        earlier_prefills += tl.where(at < batch, of_prefills, 0)

    start, band = tl.sum(starts, 0), band_of(mask_info, batch, problem)
    queries = start * 0 + problem.queries
    if problem.is_ragged:
        queries = tl.minimum(band.rows, queries - start)
        band = Band(queries, band.columns, band.lowest, band.highest)
    tiles, splits = _shares(band, queries, problem)
    has_holes = _has_holes(page_table, batch, band, problem)
    store(sequences, (batch, 0), start, when=lane == 0)
    store(sequences, (batch, 1), splits, when=lane == 0)
    store(sequences, (batch, 2), tl.where((tiles > 0) & (splits > 1), queries, 0), when=lane == 0)

    heads: tl.constexpr = problem.head_parts
    decode_items, prefill_items = tl.sum(decodes, 0) * heads, tl.sum(prefills, 0) * heads
    store(plan.item_count, (0,), decode_items + prefill_items, when=batch + lane == 0)
    if zero is not None:
        store(zero, (0,), batch * 0, when=batch + lane == 0)
    between = (decode_items - decode_items // 4) // tl.maximum(prefill_items, 1)
    earlier = tl.sum(tl.where(tiles > 1, earlier_prefills, earlier_decodes), 0) * heads
    for first in range(lane * _AT_ONCE, splits * heads * tiles, grid.shape[1] * _AT_ONCE):
        own = first + tl.arange(0, _AT_ONCE)
        rank = earlier + own
        passed = tl.where(between > 0, rank // tl.maximum(between, 1) + 1, prefill_items)
        place = tl.where(tiles > 1, rank * (between + 1), rank + clamp(passed, 0, prefill_items))
        # A head's tiles run together and share its keys in L2. The slowest, the last, goes first.
        of_work = (batch, own // tiles // heads, own // tiles % heads, tiles - 1 - own % tiles)
        item = of_work + (
            start,
            splits,
            has_holes,
            band.rows,
            band.columns,
            band.lowest,
            band.highest,
        )
        for i in tl.static_range(len(item)):
            store(plan.items, (place, i), zeros + item[i], when=own < splits * heads * tiles)
