"""What the kernels that read a cache share: their work items, their rows and their results.

GQA is packed, so that a kv head is read once: a sequence's row r is its query `r // group` of the
group's head `r % group`. A work item is a tile of those rows, for one kv head and one KV split, as
in Flash-Decoding (Dao et al., 2023). ../launch_split_kv.py says when a plan lists the items.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import float16_scale
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.masking import (
    Blocks,
    MaskInfo,
    band_of,
    blocks_between,
    clamp,
)
from jax_fused._ops.attention.visibility import Band


class Plan(NamedTuple):
    """From portable/plan.py. Without one, both are None."""

    item_count: Any  # [1]
    items: Any  # [at most so many, 11]: the fields of `Work`, flat.


class Sequence(NamedTuple):
    start: Any  # Of its queries, in a ragged batch.
    kv_splits: Any
    has_holes: Any  # Whether it would see a page that does not exist.
    band: Any


class Work(NamedTuple):
    batch: Any
    kv_split: Any
    head_part: Any  # A kv head, or at head size 512 the half of one's values.
    tile: Any
    sequence: Any


class Inputs(NamedTuple):
    query: Any
    key: Any
    value: Any  # None in MLA, whose values are the keys' first features.
    page_table: Any
    sinks: Any
    key_scale: Any  # For each query head.
    value_scale: Any


class Results(NamedTuple):
    out: Any
    out_low: Any
    row_max: Any
    row_sum: Any


class Parts(NamedTuple):
    """The results of each KV split, in float32, with an axis for it after the queries and heads."""

    out_parts: Any
    out_low_parts: Any
    row_max_parts: Any
    row_sum_parts: Any


class Earlier(NamedTuple):
    """What a launch updates in place. No kernel reads it."""

    earlier_out: Any
    earlier_out_low: Any
    earlier_row_max: Any
    earlier_row_sum: Any
    zero: Any  # It becomes the tile scheduler's counter, which spares a launch to clear that.


class Rows(NamedTuple):
    """Spare rows repeat the sequence's last query."""

    query: Any
    head: Any
    is_used: Any


@triton.jit
def planned_work(grid: Record, plan: Plan, work: tl.tensor) -> Work:
    """An item past the plan's end has no KV splits, no rows and no keys."""
    index = coordinates(grid, work)[0]
    is_listed = index < load(plan.item_count, (0,), work)
    x: tl.tuple = ()
    for i in tl.static_range(plan.items.layout.shape[1]):  # No load waits for another.
        x = x + (tl.where(is_listed, load(plan.items, (index, i), work), 0),)
    return Work(x[0], x[1], x[2], x[3], Sequence(x[4], x[5], x[6], Band(x[7], x[8], x[9], x[10])))


@triton.jit
def work_on_grid(grid: Record, mask_info: MaskInfo, problem: Record, work: tl.tensor) -> Work:
    """Heads vary fastest, since their keys lie side by side in memory."""
    batch, kv_split, tile, head_part = coordinates(grid, work)
    zero = batch * 0
    sequence = Sequence(zero, zero + grid.shape[1], zero, band_of(mask_info, batch, problem))
    return Work(batch, kv_split, head_part, tile, sequence)


@triton.jit
def head_and_column(item: Work, config: Record) -> tl.tuple:
    """The kv head, and the first of the values' features."""
    part = item.head_part % config.value_splits
    return item.head_part // config.value_splits, part * config.head_dim_v


@triton.jit
def rows_at(
    item: Work, offsets: tl.tensor, queries: tl.tensor, problem: Record, config: Record
) -> Rows:
    """At these `offsets` in the item's tile, where the sequence has so many `queries`."""
    packed = (item.tile * config.block_m + offsets).to(tl.uint32)
    query = (packed // problem.gqa_group).to(tl.int32)
    member = (packed % problem.gqa_group).to(tl.int32)
    head = head_and_column(item, config)[0] * problem.gqa_group + member
    return Rows(clamp(queries - 1, 0, query), head, query < queries)


@triton.jit
def blocks_of_rows(
    item: Work, offset: tl.constexpr, rows: tl.constexpr, problem: Record, config: Record
) -> Blocks:
    """What so many `rows` see, from this `offset` in the item's tile on, in all KV splits."""
    first = item.tile * config.block_m + offset
    first, last = first // problem.gqa_group, (first + rows - 1) // problem.gqa_group
    return blocks_between(item.sequence.band, item.batch, first, last, config.block_kv)


@triton.jit
def split_range(blocks: Blocks, item: Work, config: Record) -> tl.tuple:
    """The item's share of the `blocks`. A late KV split may have none."""
    splits = tl.maximum(item.sequence.kv_splits, 1).to(tl.uint32)
    each = (((blocks.stop - blocks.start).to(tl.uint32) + splits - 1) // splits).to(tl.int32)
    each = tl.maximum(each, config.min_blocks_per_split)
    start = tl.minimum(blocks.start + item.kv_split * each, blocks.stop)
    return start, tl.minimum(start + each, blocks.stop)


@triton.jit
def token_at(batch: tl.tensor, start: tl.tensor, query: tl.tensor, problem: Record) -> tl.tuple:
    """A query's first two indices."""
    return batch * 0 if problem.is_ragged else batch, start + query


@triton.jit
def load_queries(
    query: View, item: Work, rows: Rows, features: tl.tensor, problem: Record, work: tl.tensor
) -> tl.tensor:
    at = token_at(item.batch, item.sequence.start, rows.query, problem)
    return load(query, at + (rows.head, features), work, rows.is_used)


@triton.jit
def into_float16(queries: tl.tuple) -> tl.tuple:
    """fp8 widens to float16 in one instruction, so bfloat16 queries are scaled into its range.

    Takes and returns the parts of a tile. Also returns the factor for each row's products.
    """
    factors = float16_scale(queries[0].to(tl.float32), 1)
    for i in tl.static_range(1, len(queries)):
        factors = tl.maximum(factors, float16_scale(queries[i].to(tl.float32), 1))
    scaled: tl.tuple = ()
    for i in tl.static_range(len(queries)):
        scaled = scaled + ((queries[i].to(tl.float32) * (1 / factors)).to(tl.float16),)
    return scaled, tl.max(factors, 1)


@triton.jit
def store_features(
    whole: View,
    parts: View,
    item: Work,
    rows: Rows,
    features: tl.tensor,
    value: tl.tensor,
    problem: Record,
    work: tl.tensor,
) -> None:
    """Into the `parts` if the sequence has several KV splits. Either array may be None."""
    is_split = item.sequence.kv_splits > 1
    if whole is not None:
        at = token_at(item.batch, item.sequence.start, rows.query, problem)
        store(whole, at + (rows.head, features), value, work, rows.is_used & ~is_split)
    if parts is not None:
        at = (item.batch, rows.query, rows.head, item.kv_split, features)
        store(parts, at, value, work, rows.is_used & is_split)


@triton.jit
def store_statistic(
    whole: View,
    parts: View,
    item: Work,
    rows: Rows,
    value: tl.tensor,
    problem: Record,
    work: tl.tensor,
) -> None:
    """Likewise for one number of each row."""
    is_split = item.sequence.kv_splits > 1
    if whole is not None:
        outer, token = token_at(item.batch, item.sequence.start, rows.query, problem)
        store(whole, (outer, rows.head, token), value, work, rows.is_used & ~is_split)
    if parts is not None:
        at = (item.batch, rows.head, rows.query, item.kv_split)
        store(parts, at, value, work, rows.is_used & is_split)
