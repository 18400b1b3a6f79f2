"""What paged.py and mla.py share: their producers, and both ends of a consumer's work item.

Packed rows are no TMA box, so a consumer loads its own queries, and stores from registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fused._device.addressing import is_one, load
from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import Pipeline
from jax_fused._device.sm90.tile_scheduler import consumer_next_work, producer_next_work
from jax_fused._device.sm90.wgmma import (
    WGMMA_M,
    accumulator_layout,
    for_storing,
    tile_indices,
)
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.masking import Blocks, clamp
from jax_fused._ops.attention.kernels.sm90.pages import cache_of, producer_load_block
from jax_fused._ops.attention.kernels.softmax import Softmax, normalizer, saved_sum, with_sinks
from jax_fused._ops.attention.kernels.split_kv import (
    Inputs,
    Parts,
    Plan,
    Results,
    Rows,
    Work,
    blocks_of_rows,
    head_and_column,
    load_queries,
    planned_work,
    rows_at,
    split_range,
    store_features,
    store_statistic,
)

_COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Part(NamedTuple):
    """Of each block: what one producer loads."""

    pool: Any
    pipeline: Any
    column: Any  # Its first feature. None stands for the work item's share of the values.


@gluon.jit
def work_limit(grid: Record, plan: Plan) -> gl.tensor:
    """Under a vmap, each element's unlisted items lie between, and are done as empty ones."""
    return load(plan.item_count, (0,), 0) if is_one(grid.elements) else grid.total


@gluon.jit
def loaded_blocks(item: Work, problem: Record, config: Record) -> gl.tuple:
    return split_range(blocks_of_rows(item, 0, config.block_m, problem, config), item, config)


@gluon.jit
def producer(
    grid: Record,
    plan: Plan,
    inputs: Inputs,
    part: Part,
    counter: View,
    scheduler: Pipeline,
    problem: Record,
    config: Record,
) -> None:
    """One warp could not start all the boxes of small pages in time, so each part has its own.

    The one that has the `counter` runs the tile scheduler.
    """
    work, iteration, state, limit = gl.program_id(0), 0, 0, work_limit(grid, plan)
    while work < limit:
        item = planned_work(grid, plan, work)
        start, stop = loaded_blocks(item, problem, config)
        cache = cache_of(inputs, item)
        head, value_column = head_and_column(item, config)
        for step in range(stop - 1, start - 1, -1):
            at = (
                head,
                step * config.block_kv,
                value_column if part.column is None else part.column,
            )
            producer_load_block(part.pipeline, state, part.pool, cache, at, work)
            state += 1
        if counter is None:
            work = consumer_next_work(scheduler, iteration)
        else:
            work = producer_next_work(scheduler, counter, iteration, work)
        iteration += 1


@gluon.jit
def own_rows(item: Work, offsets: gl.tensor, problem: Record, config: Record) -> Rows:
    return rows_at(item, offsets, item.sequence.band.rows, problem, config)


@gluon.jit
def by_row(item: Work, wg: gl.constexpr, problem: Record, config: Record) -> Rows:
    """In the layout of the softmax's statistics."""
    layout: gl.constexpr = gl.SliceLayout(1, accumulator_layout(4, config.block_kv))
    return own_rows(item, wg * WGMMA_M + gl.arange(0, WGMMA_M, layout), problem, config)


@gluon.jit
def gather_queries(
    query: View,
    item: Work,
    wg: gl.constexpr,
    first: gl.constexpr,
    width: gl.constexpr,
    problem: Record,
    config: Record,
    work: gl.tensor,
) -> gl.tensor:
    """So many features, from the `first` on."""
    offsets, features = tile_indices(gl.zeros([WGMMA_M, width], gl.int32, _COALESCED))
    rows = own_rows(item, wg * WGMMA_M + offsets, problem, config)
    return load_queries(query, item, rows, first + features, problem, work)


@gluon.jit
def own_blocks(item: Work, wg: gl.constexpr, problem: Record, config: Record) -> Blocks:
    """Those of the `loaded_blocks` that the warpgroup sees."""
    first, end = loaded_blocks(item, problem, config)
    blocks = blocks_of_rows(item, wg * WGMMA_M, WGMMA_M, problem, config)
    stop = clamp(blocks.stop, first, end)
    has_full_blocks = item.sequence.has_holes == 0 if problem.mask_mod is None else False
    full_stop = gl.where(has_full_blocks, blocks.full_stop, 0)
    return Blocks(
        clamp(blocks.start, first, stop), blocks.full_start, full_stop, stop, blocks.listed
    )


@gluon.jit
def close_softmax(
    softmax: Softmax,
    inputs: Inputs,
    results: Results,
    parts: Parts,
    item: Work,
    wg: gl.constexpr,
    problem: Record,
    config: Record,
    work: gl.tensor,
) -> gl.tensor:
    """Stores the rows' statistics, and returns the factors for their sums of weighted values."""
    rows, factors = by_row(item, wg, problem, config), gl.zeros_like(softmax.row_sum) + 1
    if inputs.sinks is not None:
        is_first = item.kv_split == 0
        factors, _, softmax = with_sinks(
            (), softmax, inputs.sinks, rows.head, is_first, problem, work
        )
    if inputs.value_scale is not None:
        factors *= load(inputs.value_scale, (rows.head,), work)
    rows = Rows(rows.query, rows.head, rows.is_used & (head_and_column(item, config)[1] == 0))
    store_statistic(
        results.row_max, parts.row_max_parts, item, rows, softmax.row_max, problem, work
    )
    row_sum = saved_sum(softmax, problem)
    store_statistic(results.row_sum, parts.row_sum_parts, item, rows, row_sum, problem, work)
    return factors * normalizer(softmax.row_sum, problem)


@gluon.jit
def _store(
    whole: View,
    parts: View,
    tile: gl.tensor,
    item: Work,
    corner: gl.tuple,
    problem: Record,
    config: Record,
    work: gl.tensor,
) -> None:
    offsets, features = tile_indices(tile)
    rows = own_rows(item, corner[0] + offsets, problem, config)
    store_features(whole, parts, item, rows, corner[1] + features, tile, problem, work)


@gluon.jit
def store_mean(
    mean: gl.tensor,
    results: Results,
    parts: Parts,
    item: Work,
    corner: gl.tuple,
    problem: Record,
    config: Record,
    work: gl.tensor,
) -> None:
    """`corner` is its first row in the item's tile, and its first feature."""
    if item.sequence.kv_splits > 1:
        _store(None, parts.out_parts, mean, item, corner, problem, config, work)
    else:
        tile = for_storing(mean, results.out.data.dtype.element_ty)
        _store(results.out, None, tile, item, corner, problem, config, work)
