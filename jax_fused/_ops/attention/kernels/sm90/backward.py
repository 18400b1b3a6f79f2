"""FlashAttention-3's backward pass (Shah et al., 2024): persistent and warp-specialised.

A CTA owns 128 keys, and streams past them the queries of one GQA split: all the query heads of a kv
head, or some of them. Each block of queries takes five matmuls: s, dp, dv, dq and dk. Scores are
[keys, queries], so that p and ds enter their matmuls from registers.

dq needs the ds of all 128 keys, so the warpgroups exchange theirs through shared memory. Each then
computes a 64 x 64 half of the block's dq, and TMA adds it to a float32 array. CTAs reach that array
in no fixed order, so its last bits vary.

Warp roles
    Producer, 1 warp: takes work from the tile scheduler, and loads all five pipelines with TMA.
    Consumers, 2 warpgroups: each owns 64 keys, and accumulates their dk and dv in registers.

Barriers                         arrives                 waits
    pipeline_k.full              TMA                     both consumers
    pipeline_v.full              TMA                     the stage's warpgroup
    pipeline_q, _do, _rows.full  TMA                     both consumers
    pipeline_k, _q, _rows.empty  both consumers          producer. dO shares Q's.
    pipeline_v.empty             the stage's warpgroup   producer
    exchange.stored              both consumers          both consumers
    scheduler.full               producer                both consumers
    scheduler.empty              both consumers          producer

Budget
    Shared memory at head size 128, with two stages: K and V 64 KiB, Q and dO 64, ds 32, staging 32
    and row statistics 2, of 227.
    Registers per thread: 240 for a consumer and 24 for the producer.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from jax_fused._device.addressing import load
from jax_fused._device.compat import Record, reinterpret
from jax_fused._device.sm90.pipeline import (
    Pipeline,
    allocate_barriers,
    allocate_pipeline,
    allocate_tiles,
    as_matrix,
    consumer_release,
    consumer_wait,
    producer_load,
    store_tile,
)
from jax_fused._device.sm90.tile_scheduler import (
    allocate_scheduler,
    consumer_next_work,
    producer_next_work,
)
from jax_fused._device.sm90.wgmma import (
    WGMMA_M,
    as_operand,
    materialize,
    materialize_as,
    scale_rows,
    start_mma,
    worker_registers,
    worker_warps,
    zeros,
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
from jax_fused._ops.attention.visibility import Band

_WARPGROUPS = gl.constexpr(2)


class Arrays(NamedTuple):
    query: Any
    key: Any
    value: Any
    d_out: Any
    rows: Any
    has_maximum: Any  # [B, N]. If False, `rows` has 0 for every maximum.
    ds_log2_scales: Any  # [B, K, S] in float16, where `rows` scales p and so every sum by these.
    sorted_blocks: Any  # [B, blocks of keys], slowest first. None is their own order.
    d_key: Any
    d_value: Any
    d_query: Any  # None if another kernel makes it.
    counter: Any


class SharedStorage(NamedTuple):
    """The kernel's shared memory."""

    pipeline_k: Any
    pipeline_v: Any
    pipeline_q: Any
    pipeline_do: Any  # Released with the queries.
    pipeline_rows: Any
    scheduler: Any
    exchange: Any


class KeyTile(NamedTuple):
    """The warpgroup's 64 keys, as one query head meets them."""

    batch: Any
    head: Any
    kv_idx: Any
    work: Any
    band: Any
    blocks: Any
    has_maximum: Any


class Exchange(NamedTuple):
    """Double-buffers ds between the warpgroups.

    A warpgroup stores a step's ds only when it is done with the step before. So once both have
    stored, the other buffer is free.
    """

    ds: Any
    stored: Any
    staging: Any


@gluon.jit
def _allocate_exchange(dtype: gl.constexpr, queries: gl.constexpr) -> Exchange:
    halves: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    floats: gl.constexpr = gl.NVMMASharedLayout(128, 32, rank=5)
    return Exchange(
        gl.allocate_shared_memory(dtype, [2 * _WARPGROUPS, WGMMA_M, queries], halves),
        allocate_barriers(2, _WARPGROUPS),
        gl.allocate_shared_memory(gl.float32, [_WARPGROUPS, 1, 1, 1, 64, 64], floats),
    )


@gluon.jit
def _share_ds(exchange: Exchange, state: gl.tensor, ds: gl.tensor, wg: gl.constexpr) -> None:
    tile = exchange.ds.index((state & 1) * _WARPGROUPS + wg)
    tile.store(ds.to(tile.dtype))
    fence_async_shared()
    mbarrier.arrive(exchange.stored.index(state & 1))


@gluon.jit
def _start_dq(
    exchange: Exchange,
    state: gl.tensor,
    pipeline_k: Pipeline,
    first_stage: gl.tensor,
    wg: gl.constexpr,
) -> Any:
    """A warpgroup takes half of the queries at head size 64, and else half of the features."""
    mbarrier.wait(exchange.stored.index(state & 1), state >> 1 & 1)
    acc = zeros(64)
    for owner in gl.static_range(_WARPGROUPS):
        ds = exchange.ds.index((state & 1) * _WARPGROUPS + owner)
        keys = as_matrix(pipeline_k.tiles.index(first_stage + owner))
        if keys.shape[1] == 64:
            ds = ds.slice(64 * wg, 64, 1)
        else:
            keys = keys.slice(64 * wg, 64, 1)
        acc = warpgroup_mma(ds.permute((1, 0)), keys, acc, use_acc=owner > 0, is_async=True)
    return acc


@gluon.jit
def _in_thread_order(half: gl.tensor) -> gl.tensor:
    """Puts a thread's 8 of every 32 columns side by side, for stores without bank conflicts."""
    return half.reshape([64, 2, 4, 4, 2]).permute([0, 1, 3, 2, 4]).reshape([64, 64])


@gluon.jit
def _add_dq(
    d_query: View,
    coords: TileCoords,
    row: gl.tensor,
    exchange: Exchange,
    half: gl.tensor,
    config: Record,
    wg: gl.constexpr,
) -> None:
    down: gl.constexpr = 64 * wg if config.head_dim == 64 else 0
    corner = (coords.batch, coords.head, row + down, 64 * wg - down)
    tma.store_wait(0)
    store_tile(
        d_query, corner, coords.work, exchange.staging.index(wg), _in_thread_order(half), True
    )


@gluon.jit
def _backward_step(
    accs: gl.tuple,
    own: KeyTile,
    step: gl.tensor,
    state: gl.tensor,
    d_query: View,
    smem: gl.tuple,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    problem: Record,
    config: Record,
    wg: gl.constexpr,
) -> gl.tuple:
    """Returns dk and dv with this block of queries added."""
    dk, dv = accs
    zero = state >> 31  # Addresses that the compiler knew to be fixed would take up registers.
    row = block_at(mask_info, own.blocks, step, own.work) * config.block_q
    queries = consumer_wait(smem.pipeline_q, state)
    if problem.has_padded_columns:
        if is_partial(own.blocks, step):
            loaded = (queries, consumer_wait(smem.pipeline_do, state))
            zero_padding(loaded, row, mask_info.column_ids, own.band.columns, own.batch, own.work)
    qk = start_mma(as_matrix(smem.pipeline_k.tiles.index(zero + wg)), queries)
    do = consumer_wait(smem.pipeline_do, state)
    values = as_matrix(smem.pipeline_v.tiles.index(zero + wg))
    if not problem.has_dense_bias:  # Its loads need dp's registers first.
        dp = start_mma(values, do)

    consumer_wait(smem.pipeline_rows, state)
    qk = warpgroup_mma_wait(0 if problem.has_dense_bias else 1, deps=[qk])
    q_idx = row + gl.arange(0, config.block_q, gl.SliceLayout(0, qk.type.layout))
    coords = TileCoords(own.batch, own.head, q_idx[None, :], own.kv_idx[:, None], row, own.work)
    scores, slopes = compute_scores(qk, score_args, coords, problem)
    slope = slopes.qk
    has_slopes: gl.constexpr = len(slope.shape) > 0
    if has_slopes:
        slope = tl.broadcast(slope, scores)[0]
    if problem.has_dense_bias:
        scores, dp = materialize(scores), start_mma(values, do)
    if is_partial(own.blocks, step):
        is_seen = tile_mask(mask_info, own.band, coords, problem, mask_info.row_ids is not None)
        scores = gl.where(is_seen, scores, float("-inf"))
        if has_slopes and problem.score_mod is not None:  # It may be NaN where it is hidden.
            slope = gl.where(is_seen, slope, 0.0)
    if own.has_maximum:
        scores -= query_statistic(smem.pipeline_rows, state, 0)
    p = recompute_p(scores, query_statistic(smem.pipeline_rows, state, 1), problem, clamps=False)
    weights = p * slope
    if has_slopes:  # There are no registers for p, the slopes and dp together.
        weights, p = materialize(weights), materialize_as(p, do.dtype)
    dp = warpgroup_mma_wait(0, deps=[dp])
    delta = query_statistic(smem.pipeline_rows, state, 2)
    ds = compute_ds(weights, dp, delta, score_args, coords, problem)
    if mask_info.row_ids is not None:
        if is_partial(own.blocks, step):  # A product between two documents may overflow.
            ds = gl.where(p == 0, 0.0, ds)

    p_kept = as_operand(apply_dropout(p, score_args, coords, problem), dv, do.dtype)
    dv = warpgroup_mma(p_kept, do, dv, is_async=True)
    operand = as_operand(ds, dk, queries.dtype)
    if d_query is not None:
        _share_ds(smem.exchange, state, ds, wg)
        half = _start_dq(smem.exchange, state, smem.pipeline_k, zero, wg)
    dk = warpgroup_mma(operand, queries, dk, is_async=True)
    consumer_release(smem.pipeline_rows, state)
    if d_query is not None:
        half = warpgroup_mma_wait(1, deps=[half])
        _add_dq(d_query, coords, row, smem.exchange, half, config, wg)
    dk, dv, _, _ = warpgroup_mma_wait(0, deps=[dk, dv, p_kept, operand])
    consumer_release(smem.pipeline_q, state)
    return dk, dv


@gluon.jit
def _work_tile(
    grid: Record,
    work: gl.tensor,
    arrays: Arrays,
    mask_info: MaskInfo,
    problem: Record,
    config: Record,
) -> gl.tuple:
    batch, gqa_split, rank = head_and_rank(grid, problem.order, work)
    block = (
        rank if arrays.sorted_blocks is None else load(arrays.sorted_blocks, (batch, rank), work)
    )
    first = block * config.warpgroups * WGMMA_M
    band = band_of(mask_info, batch, problem, work)
    at = (batch, gqa_split * problem.order.split_heads // problem.gqa_group, first)
    blocks = visible_blocks(
        mask_info, band, at, WGMMA_M, config.block_q, problem, config.warpgroups, work
    )
    return batch, gqa_split, first, band, blocks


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
        batch, gqa_split, first, _, blocks = _work_tile(
            grid, work, arrays, mask_info, problem, config
        )
        for wg in gl.static_range(config.warpgroups):
            coords = (batch, gqa_split * split_heads // problem.gqa_group, first + wg * WGMMA_M, 0)
            producer_load(
                smem.pipeline_v, iteration * config.warpgroups + wg, arrays.value, coords, work
            )
            producer_load(
                smem.pipeline_k, iteration * config.warpgroups + wg, arrays.key, coords, work
            )
        # A head at a time, so that CTAs with neighbouring keys meet the same queries in L2.
        for head in range(gqa_split * split_heads, (gqa_split + 1) * split_heads):
            for step in range(blocks.stop - 1, blocks.start - 1, -1):
                row = block_at(mask_info, blocks, step, work) * config.block_q
                producer_load(smem.pipeline_q, state, arrays.query, (batch, head, row, 0), work)
                producer_load(smem.pipeline_do, state, arrays.d_out, (batch, head, row, 0), work)
                producer_load(smem.pipeline_rows, state, arrays.rows, (batch, head, 0, row), work)
                state += 1
        work = producer_next_work(smem.scheduler, arrays.counter, iteration, work)
        iteration += 1


@gluon.jit
def _wait_keys(
    first: gl.tensor,
    batch: gl.tensor,
    band: Band,
    work: gl.tensor,
    iteration: gl.tensor,
    key: View,
    mask_info: MaskInfo,
    smem: SharedStorage,
    problem: Record,
    config: Record,
    wg: gl.constexpr,
) -> None:
    """A warpgroup multiplies its own values, and for dq every warpgroup's keys."""
    for owner in gl.static_range(config.warpgroups):
        loaded: gl.tuple = (consumer_wait(smem.pipeline_k, iteration * config.warpgroups + owner),)
        if owner == wg:
            loaded = loaded + (consumer_wait(smem.pipeline_v, iteration * config.warpgroups + wg),)
        if problem.has_padded_rows:
            start = first + owner * WGMMA_M
            if start < key.layout.shape[1]:
                zero_padding(loaded, start, mask_info.row_ids, band.rows, batch, work)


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
        batch, gqa_split, first, band, loaded = _work_tile(
            grid, work, arrays, mask_info, problem, config
        )
        _wait_keys(
            first, batch, band, work, iteration, arrays.key, mask_info, smem, problem, config, wg
        )
        first += wg * WGMMA_M
        blocks = blocks_of_group(
            mask_info, loaded, band, batch, first, WGMMA_M, config.block_q, problem, work
        )
        kv_idx, band = own_rows(first, band, arrays.key, config.block_q)

        accs = (zeros(config.head_dim), zeros(config.head_dim))
        for head in range(gqa_split * split_heads, (gqa_split + 1) * split_heads):
            has_maximum = load(arrays.has_maximum, (batch, head), work) != 0
            keys = KeyTile(batch, head, kv_idx, work, band, blocks, has_maximum)
            for step in range(loaded.stop - 1, loaded.start - 1, -1):
                accs = _backward_step(
                    accs,
                    keys,
                    step,
                    state,
                    arrays.d_query,
                    smem,
                    mask_info,
                    score_args,
                    problem,
                    config,
                    wg,
                )
                state += 1

        for owner in gl.static_range(config.warpgroups):
            consumer_release(smem.pipeline_k, iteration * config.warpgroups + owner)
        consumer_release(smem.pipeline_v, iteration * config.warpgroups + wg)
        if arrays.ds_log2_scales is not None:
            at = (batch, gqa_split * split_heads // problem.gqa_group, kv_idx)
            factors = gl.exp2(-load(arrays.ds_log2_scales, at, work))
            accs = (scale_rows(accs[0], factors), scale_rows(accs[1], factors))
        accs = (accs[0] * problem.scale, accs[1] * problem.dropout_factor)
        _epilogue(arrays, (batch, gqa_split, first, 0), work, smem.exchange.staging.index(wg), accs)
        work = consumer_next_work(smem.scheduler, iteration)
        iteration += 1
    tma.store_wait(0)


@gluon.jit
def _epilogue(
    arrays: Arrays, coords: gl.tuple, work: gl.tensor, memory: gl.base_value, accs: gl.tuple
) -> None:
    """Through 16 KiB of `memory`, which holds both gradients at head size 64, and else one."""
    head: gl.constexpr = accs[0].shape[1]
    like = arrays.d_key.data
    staging = reinterpret(memory, like.dtype, [128 // head, 1, 1, 1, WGMMA_M, head], like.layout)
    tma.store_wait(0)
    store_tile(arrays.d_key, coords, work, staging.index(0), accs[0])
    if head == 128:
        tma.store_wait(0)
    store_tile(arrays.d_value, coords, work, staging.index(128 // head - 1), accs[1])


@gluon.jit
def attention_backward_sm90(
    grid: Record,
    arrays: Arrays,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    problem: Record,
    config: Record,
) -> None:
    gl.static_assert(config.warpgroups == 2)
    queries = allocate_pipeline(arrays.query, config.stages, config.warpgroups)
    do = allocate_tiles(arrays.d_out, config.stages)
    smem = SharedStorage(
        allocate_pipeline(arrays.key, config.warpgroups, config.warpgroups),
        allocate_pipeline(arrays.value, config.warpgroups, 1),
        queries,
        Pipeline(do, allocate_barriers(config.stages, 1), queries.empty),
        allocate_pipeline(arrays.rows, 2, config.warpgroups),
        allocate_scheduler(config.warpgroups),
        _allocate_exchange(arrays.key.data.dtype, config.block_q),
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
        worker_warps(config.warpgroups),
        worker_registers(config.warpgroups, arrays.key.layout),
    )
