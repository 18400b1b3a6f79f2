"""MLA's absorbed decoding, after FlashMLA (Li and Liu, 2025). One block serves as K and as V.

A warpgroup cannot hold 64 rows of 512 features, so each of two sums half of them. A block is three
parts with a pipeline each: the rotary features, and both halves of the latent ones.

Warp roles
    Producers, 3 warps: each loads a part, page by page with TMA. The first runs the tile scheduler.
    Leader, 1 warpgroup: makes the scores and their softmax, hands p on, and sums the low half.
    Follower, 1 warpgroup: sums the high half, while the leader goes on to the next scores.

Barriers                  arrives                     waits
    rotary, low.full      TMA                         leader
    rotary, low.empty     leader                      its producer
    high.full             TMA                         leader, follower
    high.empty            follower                    its producer
    handed.full           leader                      follower
    handed.empty          follower                    leader
    scheduler.full        first producer              every other role
    scheduler.empty       every other role            first producer

Budget
    Shared memory holds Q and two stages of 64 keys, which are 72 KiB each, and 8 KiB of p.
    Registers per thread: 232 for a warpgroup, and 40 for a producer.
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

from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import (
    consumer_release,
    consumer_wait,
    producer_acquire,
)
from jax_fused._device.sm90.tile_scheduler import (
    allocate_scheduler,
    consumer_next_work,
)
from jax_fused._device.sm90.wgmma import WGMMA_M, as_operand, scale_rows, start_mma, zeros
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.masking import MaskInfo, is_partial
from jax_fused._ops.attention.kernels.scores import ScoreArgs
from jax_fused._ops.attention.kernels.sm90.mainloop import QueryTile, softmax_block
from jax_fused._ops.attention.kernels.sm90.packed_tiles import (
    Part,
    by_row,
    close_softmax,
    gather_queries,
    loaded_blocks,
    own_blocks,
    producer,
    store_mean,
    work_limit,
)
from jax_fused._ops.attention.kernels.sm90.padding import zero_unseen
from jax_fused._ops.attention.kernels.sm90.pages import (
    allocate_blocks,
    cache_of,
)
from jax_fused._ops.attention.kernels.softmax import init_softmax
from jax_fused._ops.attention.kernels.split_kv import (
    Earlier,
    Inputs,
    Parts,
    Plan,
    Results,
    planned_work,
)


class SharedStorage(NamedTuple):
    queries: Any  # Their three parts.
    rotary: Any
    low: Any
    high: Any
    handed: Any  # Of p. After a work item's last block, it carries the factors alone.
    factors: Any  # For the follower's rows.
    scheduler: Any


@gluon.jit
def _hand_on(smem: SharedStorage, state: gl.tensor, factors: gl.tensor, p: gl.tensor) -> None:
    tile, full = producer_acquire(smem.handed, state)
    smem.factors.store(factors)
    if p is not None:
        tile.store(p)
        fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(full)


@gluon.jit
def _leader(
    grid: Record, arrays: gl.tuple, smem: SharedStorage, problem: Record, config: Record
) -> None:
    plan, inputs, mask_info, score_args, results, parts = arrays
    half: gl.constexpr = config.head_dim_v // 2
    dtype: gl.constexpr = inputs.key.data.dtype
    work, iteration, state, limit = gl.program_id(0), 0, 0, work_limit(grid, plan)
    while work < limit:
        item = planned_work(grid, plan, work)
        for i in gl.static_range(3):
            smem.queries[i].store(
                gather_queries(
                    inputs.query, item, 0, i * half, smem.queries[i].shape[1], problem, config, work
                )
            )
        fence_async_shared()
        tl.debug_barrier()
        start, stop = loaded_blocks(item, problem, config)
        q_idx, head, _ = by_row(item, 0, problem, config)
        blocks, cache = own_blocks(item, 0, problem, config), cache_of(inputs, item)
        band = item.sequence.band
        rows = QueryTile(item.batch, head[:, None], q_idx, work, band, blocks, None, cache, None)
        softmax = init_softmax(gl.zeros_like(rows.q_idx).to(gl.float32), None, rows.head, problem)
        acc = zeros(half)
        for step in range(stop - 1, start - 1, -1):
            first = step * config.block_kv
            qk = start_mma(smem.queries[2], consumer_wait(smem.rotary, state))
            low = consumer_wait(smem.low, state)
            qk = warpgroup_mma(smem.queries[0], low.permute((1, 0)), qk, is_async=True)
            high = consumer_wait(smem.high, state)
            qk = warpgroup_mma(smem.queries[1], high.permute((1, 0)), qk, is_async=True)
            qk = warpgroup_mma_wait(0, deps=[qk])
            consumer_release(smem.rotary, state)
            if is_partial(rows.blocks, step):
                zero_unseen((low, high), first, rows.cache.seen)
            p, rescale, softmax = softmax_block(
                qk, softmax, rows, step, first, mask_info, score_args, dtype, problem
            )
            operand = as_operand(p[0], acc, dtype)
            acc = scale_rows(acc, rescale, mostly_ones=True)
            summing = warpgroup_mma(operand, low, acc, is_async=True)
            _hand_on(smem, state + iteration, rescale, p[0])
            acc = warpgroup_mma_wait(0, deps=[summing, operand])[0]
            consumer_release(smem.low, state)
            state += 1
        gains = close_softmax(softmax, inputs, results, parts, item, 0, problem, config, work)
        _hand_on(smem, state + iteration, gains, None)
        store_mean(scale_rows(acc, gains), results, parts, item, (0, 0), problem, config, work)
        work = consumer_next_work(smem.scheduler, iteration)
        iteration += 1


@gluon.jit
def _follower(
    grid: Record, arrays: gl.tuple, smem: SharedStorage, problem: Record, config: Record
) -> None:
    plan, _, _, _, results, parts = arrays
    half: gl.constexpr = config.head_dim_v // 2
    work, iteration, state, limit = gl.program_id(0), 0, 0, work_limit(grid, plan)
    while work < limit:
        item = planned_work(grid, plan, work)
        start, stop = loaded_blocks(item, problem, config)
        acc = zeros(half)
        layout: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
        for _step in range(start, stop):
            high = consumer_wait(smem.high, state)
            p = consumer_wait(smem.handed, state + iteration)
            acc = scale_rows(acc, smem.factors.load(layout), mostly_ones=True)
            acc = warpgroup_mma_wait(0, deps=[warpgroup_mma(p, high, acc, is_async=True)])
            consumer_release(smem.high, state)
            consumer_release(smem.handed, state + iteration)
            state += 1
        consumer_wait(smem.handed, state + iteration)
        mean = scale_rows(acc, smem.factors.load(layout))
        tl.debug_barrier()
        consumer_release(smem.handed, state + iteration)
        store_mean(mean, results, parts, item, (0, half), problem, config, work)
        work = consumer_next_work(smem.scheduler, iteration)
        iteration += 1


@gluon.jit
def _allocate_queries(dtype: gl.constexpr, width: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(dtype, [WGMMA_M, width], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def attention_mla_sm90(
    grid: Record,
    plan: Plan,
    inputs: Inputs,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    earlier: Earlier,
    results: Results,
    parts: Parts,
    counter: View,
    problem: Record,
    config: Record,
) -> None:
    dtype: gl.constexpr = inputs.key.data.dtype
    half: gl.constexpr = config.head_dim_v // 2
    rotary: gl.constexpr = config.head_dim - config.head_dim_v
    smem = SharedStorage(
        (
            _allocate_queries(dtype, half),
            _allocate_queries(dtype, half),
            _allocate_queries(dtype, rotary),
        ),
        allocate_blocks(dtype, config.block_kv, rotary, config.stages, 1),
        allocate_blocks(dtype, config.block_kv, half, config.stages, 1),
        allocate_blocks(dtype, config.block_kv, half, config.stages, 1),
        allocate_blocks(dtype, WGMMA_M, config.block_kv, 1, 1),
        gl.allocate_shared_memory(gl.float32, [WGMMA_M], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        allocate_scheduler(4),
    )
    arrays = (plan, inputs, mask_info, score_args, results, parts)
    low, high = Part(inputs.key, smem.low, 0), Part(inputs.key, smem.high, half)
    last = Part(inputs.key, smem.rotary, 2 * half)
    gl.warp_specialize(
        [
            (_leader, (grid, arrays, smem, problem, config)),
            (_follower, (grid, arrays, smem, problem, config)),
            (producer, (grid, plan, inputs, last, counter, smem.scheduler, problem, config)),
            (producer, (grid, plan, inputs, low, None, smem.scheduler, problem, config)),
            (producer, (grid, plan, inputs, high, None, smem.scheduler, problem, config)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )
