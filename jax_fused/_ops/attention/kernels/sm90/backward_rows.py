"""A backward pass for one side's gradients: dq, or dk, or dv, or both of those.

A CTA owns rows, which are queries or keys, and streams the other side past them as columns. Each
side has a "qk" tile and a "v" tile: Q and dO, or K and V. dq and dk are the same three matmuls,

    s = own_qk @ qk.T        dp = own_v @ v.T        acc += ds @ qk

and dv is s, and `acc += p @ v`. That repeats matmuls which backward.py does once. But a warpgroup
holds one gradient, so wide heads fit, and each gradient has one writer.

Warp roles
    Producer, 1 warp: takes work from the tile scheduler, and loads every pipeline with TMA.
    Consumers, 2 warpgroups: each owns 64 rows, and its softmax overlaps the other's matmuls. At
    head size 512 both own the same rows, and half of the features. They add up their halves of s
    and dp through the streamed tile that the last matmul does not read.

Barriers                      arrives                       waits
    own_qk, own_v.full        TMA                           the rows' owners
    own_qk, own_v.empty       the rows' owners              producer
    qk, v, rows.full          TMA                           both consumers
    qk, v, rows.empty         both consumers                producer
    halves_stored             both consumers                both consumers
    scheduler.full            producer                      both consumers
    scheduler.empty           both consumers                producer

Budget
    Shared memory at head sizes 256 and 512: 128 KiB of owned tiles, two stages of 32 for the tile
    that the last matmul reads, one for the other, and 2 of row statistics, of 227. dv owns half as
    much, which at 512 makes room for steps of 64 columns in the place of 32.
    Registers per thread: 240 for a consumer and 24 for the producer. Accumulators take 128, or 160
    for dk and dv together at 192/128, where p then waits for dp in 16 bits.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from jax_fused._device.addressing import load
from jax_fused._device.compat import Record, reinterpret
from jax_fused._device.sm90.parts import (
    accumulate_parts,
    allocate_parts,
    consumer_wait_parts,
    parts_at,
    producer_load_parts,
    start_mma_parts,
    zeros_for,
)
from jax_fused._device.sm90.pipeline import (
    allocate_barriers,
    allocate_pipeline,
    consumer_release,
    consumer_wait,
    producer_load,
)
from jax_fused._device.sm90.tile_scheduler import (
    allocate_scheduler,
    consumer_next_work,
    producer_next_work,
)
from jax_fused._device.sm90.wgmma import (
    WGMMA_M,
    as_operand,
    materialize_as,
    scale_rows,
    store_accumulator,
    worker_registers,
    worker_warps,
)
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.coords import TileCoords
from jax_fused._ops.attention.kernels.masking import (
    MaskInfo,
    band_of,
    block_at,
    blocks_of_group,
    is_partial,
    tile_mask,
    visible_blocks,
)
from jax_fused._ops.attention.kernels.scores import (
    ScoreArgs,
    apply_dropout,
    compute_ds,
    compute_scores,
)
from jax_fused._ops.attention.kernels.sm90.padding import zero_padding
from jax_fused._ops.attention.kernels.sm90.row_tiles import own_rows, query_statistic
from jax_fused._ops.attention.kernels.sm90.tile_order import head_and_rank
from jax_fused._ops.attention.kernels.softmax import recompute_p


class Arrays(NamedTuple):
    own_qk: Any
    own_v: Any  # None for dv alone.
    qk: Any
    v: Any
    rows: Any
    ds_log2_scales: Any  # [B, K, rows] in float16.
    d_qk: Any  # dq or dk. Either gradient may be None.
    d_value: Any
    counter: Any


class SharedStorage(NamedTuple):
    """The kernel's shared memory."""

    own_qk: Any
    own_v: Any
    qk: Any
    v: Any
    rows: Any  # Where the queries are columns.
    scheduler: Any
    halves_stored: Any


class RowTile(NamedTuple):
    """The warpgroup's 64 rows, as one query head meets them."""

    batch: Any
    head: Any
    idx: Any
    work: Any
    band: Any
    blocks: Any
    statistics: Any  # The three of `rows`, where the rows are queries.
    ds_scale: Any


@gluon.jit
def _own(parts: gl.tuple, config: Record, wg: gl.constexpr) -> gl.tuple:
    """The parts of a tile that this warpgroup multiplies."""
    return (parts[wg],) if config.splits_features else parts


@gluon.jit
def _own_state(iteration: gl.tensor, config: Record, wg: gl.constexpr) -> gl.tensor:
    return iteration if config.splits_features else 2 * iteration + wg


@gluon.jit
def _statistic(
    own: RowTile, smem: gl.tuple, state: gl.tensor, which: gl.constexpr, problem: Record
) -> gl.tensor:
    if problem.rows_are_keys:
        return query_statistic(smem.rows, state, which)
    else:
        return own.statistics[which][:, None]


@gluon.jit
def _added_up(
    halves: gl.tuple, spent: gl.tuple, smem: gl.tuple, state: gl.tensor, wg: gl.constexpr
) -> gl.tuple:
    """A warpgroup leaves its `halves` in the part that it has multiplied, and adds the other's."""
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 32)
    mine = reinterpret(spent[wg], gl.float32, [2, WGMMA_M, halves[0].shape[1]], layout)
    others = reinterpret(spent[1 - wg], gl.float32, [2, WGMMA_M, halves[0].shape[1]], layout)
    tl.debug_barrier()  # Every warp's wgmma reads all of the part.
    for i in gl.static_range(len(halves)):
        mine.index(i).store(halves[i])
    tl.debug_barrier()
    mbarrier.arrive(smem.halves_stored.index(0))
    mbarrier.wait(smem.halves_stored.index(0), state & 1)
    sums: gl.tuple = ()
    for i in gl.static_range(len(halves)):
        sums = sums + (halves[i] + others.index(i).load(halves[i].type.layout),)
    fence_async_shared()
    tl.debug_barrier()
    return sums


@gluon.jit
def _weights(
    qk: gl.tensor,
    own: RowTile,
    step: gl.tensor,
    first: gl.tensor,
    state: gl.tensor,
    smem: gl.tuple,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    problem: Record,
    config: Record,
    with_slope: gl.constexpr,
) -> gl.tuple:
    """p, times the logits' slope if asked, and the tile's `TileCoords`."""
    idx = first + gl.arange(0, qk.shape[1], gl.SliceLayout(0, qk.type.layout))
    if problem.rows_are_keys:
        coords = TileCoords(own.batch, own.head, idx[None, :], own.idx[:, None], first, own.work)
        consumer_wait(smem.rows, state)
    else:
        coords = TileCoords(own.batch, own.head, own.idx[:, None], idx[None, :], first, own.work)
    scores, slopes = compute_scores(qk, score_args, coords, problem)
    scores -= _statistic(own, smem, state, 0, problem)
    p = recompute_p(
        scores, _statistic(own, smem, state, 1, problem), problem, config.splits_features
    )
    if with_slope:
        p *= slopes.qk
    if is_partial(own.blocks, step):
        p = gl.where(tile_mask(mask_info, own.band, coords, problem, True), p, 0.0)
    return p, coords


@gluon.jit
def _step(
    accs: gl.tuple,
    own: RowTile,
    step: gl.tensor,
    state: gl.tensor,
    arrays: Arrays,
    smem: gl.tuple,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    problem: Record,
    config: Record,
    wg: gl.constexpr,
) -> gl.tuple:
    """Adds a block of columns. `accs` has the parts of `d_qk`, and then those of dv."""
    makes_ds: gl.constexpr = arrays.d_qk is not None
    makes_dv: gl.constexpr = arrays.d_value is not None
    first = block_at(mask_info, own.blocks, step, own.work) * config.block_kv
    # Addresses that the compiler knew to be fixed would take up registers.
    stage = (state >> 31) + (0 if config.splits_features else wg)
    every_qk = consumer_wait_parts(smem.qk, state)
    qk_tile = _own(every_qk, config, wg)
    if problem.has_padded_columns:
        if is_partial(own.blocks, step):  # Only the last matmul would pass on a NaN.
            read = qk_tile if makes_ds else ()
            if makes_dv:
                read = read + _own(consumer_wait_parts(smem.v, state), config, wg)
            zero_padding(read, first, mask_info.column_ids, own.band.columns, own.batch, own.work)
    qk = start_mma_parts(_own(parts_at(smem.own_qk, stage), config, wg), qk_tile)

    if makes_dv:
        qk = warpgroup_mma_wait(0, deps=[qk])
        if config.splits_features:
            qk = _added_up((qk,), every_qk, smem, state, wg)[0]
        if not makes_ds:
            consumer_release(smem.qk, state)
        p, coords = _weights(
            qk, own, step, first, state, smem, mask_info, score_args, problem, config, False
        )
        v_tile = _own(consumer_wait_parts(smem.v, state), config, wg)
        if makes_ds:
            operand = as_operand(materialize_as(p, v_tile[0].dtype), accs[1][0], v_tile[0].dtype)
            dv = warpgroup_mma(operand, v_tile[0], accs[1][0], is_async=True)
            dp = start_mma_parts(parts_at(smem.own_v, stage), v_tile)
            dv, dp, operand = warpgroup_mma_wait(0, deps=[dv, dp, operand])
            accs, p = (accs[0], (dv,)), gl.convert_layout(operand, dp.type.layout).to(gl.float32)
        else:
            p_kept = apply_dropout(p, score_args, coords, problem)
            accs = (accumulate_parts(accs[0], p_kept, v_tile),)
        consumer_release(smem.v, state)
    else:
        every_v = consumer_wait_parts(smem.v, state)
        v_tile = _own(every_v, config, wg)
        dp = start_mma_parts(_own(parts_at(smem.own_v, stage), config, wg), v_tile)
        if config.splits_features:
            qk, dp = _added_up(warpgroup_mma_wait(0, deps=[qk, dp]), every_v, smem, state, wg)
            consumer_release(smem.v, state)
        else:
            qk = warpgroup_mma_wait(len(v_tile), deps=[qk])
        p, coords = _weights(
            qk, own, step, first, state, smem, mask_info, score_args, problem, config, True
        )
        if not config.splits_features:
            dp = warpgroup_mma_wait(0, deps=[dp])
            consumer_release(smem.v, state)

    if makes_ds:
        ds = compute_ds(
            p, dp, _statistic(own, smem, state, 2, problem), score_args, coords, problem
        )
        if problem.has_padded_rows or problem.has_padded_columns:
            if is_partial(own.blocks, step):  # dp may be NaN, or overflow between two documents.
                ds = gl.where(p == 0, 0.0, ds)
        if arrays.ds_log2_scales is not None:
            ds *= own.ds_scale[:, None]
        summed = accumulate_parts(accs[0], ds, qk_tile)
        accs = (summed, accs[1]) if makes_dv else (summed,)
        consumer_release(smem.qk, state)
    if problem.rows_are_keys:
        consumer_release(smem.rows, state)
    return accs


@gluon.jit
def _work_tile(
    grid: Record, work: gl.tensor, mask_info: MaskInfo, problem: Record, config: Record
) -> gl.tuple:
    """`split` is a GQA split of a kv head, or a query head. The slowest tiles rank first."""
    batch, split, rank = head_and_rank(grid, problem.order, work)
    groups: gl.constexpr = 1 if config.splits_features else 2
    if problem.rows_are_keys:
        head, tile = split * problem.order.split_heads // problem.gqa_group, rank
    else:
        head, tile = split, grid.shape[2] - 1 - rank
    at, band = (batch, head, tile * groups * WGMMA_M), band_of(mask_info, batch, problem, work)
    blocks = visible_blocks(mask_info, band, at, WGMMA_M, config.block_kv, problem, groups, work)
    return at, split, band, blocks


@gluon.jit
def _producer(
    grid: Record,
    arrays: Arrays,
    mask_info: MaskInfo,
    smem: SharedStorage,
    problem: Record,
    config: Record,
) -> None:
    split_heads = problem.order.split_heads
    work, iteration, state = gl.program_id(0), 0, 0
    while work < grid.total:
        at, split, _, blocks = _work_tile(grid, work, mask_info, problem, config)
        for wg in gl.static_range(1 if config.splits_features else 2):
            corner, own_state = (
                (at[0], at[1], at[2] + wg * WGMMA_M, 0),
                _own_state(iteration, config, wg),
            )
            producer_load_parts(smem.own_qk, own_state, arrays.own_qk, corner, work)
            if arrays.own_v is not None:
                producer_load_parts(smem.own_v, own_state, arrays.own_v, corner, work)
        for head in range(split * split_heads, (split + 1) * split_heads):
            for step in range(blocks.stop - 1, blocks.start - 1, -1):
                first = block_at(mask_info, blocks, step, work) * config.block_kv
                corner = (
                    at[0],
                    head if problem.rows_are_keys else head // problem.gqa_group,
                    first,
                    0,
                )
                producer_load_parts(smem.qk, state, arrays.qk, corner, work)
                if problem.rows_are_keys:
                    producer_load(smem.rows, state, arrays.rows, (at[0], head, 0, first), work)
                producer_load_parts(smem.v, state, arrays.v, corner, work)
                state += 1
        work = producer_next_work(smem.scheduler, arrays.counter, iteration, work)
        iteration += 1


@gluon.jit
def _store(
    gradient: View,
    at: gl.tuple,
    work: gl.tensor,
    parts: gl.tuple,
    factors: gl.tensor,
    config: Record,
    wg: gl.constexpr,
) -> None:
    column = wg * parts[0].shape[1] if config.splits_features else 0
    for part in gl.static_range(len(parts)):
        store_accumulator(gradient, at + (column,), work, scale_rows(parts[part], factors))
        column += parts[part].shape[1]


@gluon.jit
def _consumer(
    grid: Record,
    arrays: Arrays,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    smem: SharedStorage,
    problem: Record,
    config: Record,
    wg: gl.constexpr,
) -> None:
    split_heads = problem.order.split_heads
    work, iteration, state = gl.program_id(0), 0, 0
    while work < grid.total:
        at, split, band, loaded = _work_tile(grid, work, mask_info, problem, config)
        batch, first = at[0], at[2] + (0 if config.splits_features else wg * WGMMA_M)
        blocks = blocks_of_group(
            mask_info, loaded, band, batch, first, WGMMA_M, config.block_kv, problem, work
        )
        idx, band = own_rows(first, band, arrays.own_qk, config.block_kv)
        ones = gl.full_like(idx, 1, dtype=gl.float32)
        statistics: gl.tuple = (ones,)
        ds_scale = ones
        if not problem.rows_are_keys:
            statistics = ()
            for i in gl.static_range(3):
                statistics = statistics + (
                    load(arrays.rows, (batch, split, batch * 0 + i, idx), work),
                )
        if arrays.ds_log2_scales is not None:
            key_head = split * split_heads // problem.gqa_group
            ds_scale = gl.exp2(load(arrays.ds_log2_scales, (batch, key_head, idx), work))

        own_state = _own_state(iteration, config, wg)
        accs: gl.tuple = ()
        consumer_wait_parts(smem.own_qk, own_state)
        if arrays.d_qk is not None:
            consumer_wait_parts(smem.own_v, own_state)
            accs = accs + (zeros_for(_own(smem.qk.tiles, config, wg)),)
        if arrays.d_value is not None:
            accs = accs + (zeros_for(_own(smem.v.tiles, config, wg)),)
        for head in range(split * split_heads, (split + 1) * split_heads):
            own = RowTile(batch, head, idx, work, band, blocks, statistics, ds_scale)
            for step in range(loaded.stop - 1, loaded.start - 1, -1):
                accs = _step(
                    accs, own, step, state, arrays, smem, mask_info, score_args, problem, config, wg
                )
                state += 1
        consumer_release(smem.own_qk, own_state)

        corner = (batch, first, split)
        if arrays.d_qk is not None:
            consumer_release(smem.own_v, own_state)
            _store(arrays.d_qk, corner, work, accs[0], problem.scale / ds_scale, config, wg)
        if arrays.d_value is not None:
            dv = accs[len(accs) - 1]
            _store(arrays.d_value, corner, work, dv, ones * problem.dropout_factor, config, wg)
        work = consumer_next_work(smem.scheduler, iteration)
        iteration += 1


@gluon.jit
def attention_backward_rows_sm90(
    grid: Record,
    arrays: Arrays,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    problem: Record,
    config: Record,
) -> None:
    owners: gl.constexpr = 2 if config.splits_features else 1
    smem = SharedStorage(
        allocate_parts(arrays.own_qk, config.head_dim, 2 // owners, owners),
        None
        if arrays.own_v is None
        else allocate_parts(arrays.own_v, config.head_dim_v, 2 // owners, owners),
        allocate_parts(arrays.qk, config.head_dim, config.stages, 2),
        allocate_parts(arrays.v, config.head_dim_v, config.stages_v, 2),
        allocate_pipeline(arrays.rows, 2, 2) if problem.rows_are_keys else None,
        allocate_scheduler(2),
        allocate_barriers(1, 2),
    )
    gl.warp_specialize(
        [
            (
                _consumer,
                (grid, arrays, mask_info, score_args, smem, problem, config, gl.constexpr(0)),
            ),
            (
                _consumer,
                (grid, arrays, mask_info, score_args, smem, problem, config, gl.constexpr(1)),
            ),
            (_producer, (grid, arrays, mask_info, smem, problem, config)),
        ],
        worker_warps(2),
        worker_registers(2, arrays.qk.layout),
    )
