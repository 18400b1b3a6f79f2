"""The forward pass over pages, read in place: forward.py's main loop on a plan's work items.

Warp roles
    Producers, 2 warps: load K and V, page by page with TMA. K's runs the tile scheduler.
    Consumers, 2 warpgroups: each owns 64 packed rows. In a decode, the second has none.
    Converter, 2 warps, for fp8 alone: widens each block to float16, as wgmma reads shared memory.

Barriers                  arrives                     waits
    pipeline_k, _v.full   TMA, or the converter       every consumer
    pipeline_k, _v.empty  every consumer              its producer, or the converter
    fp8 pipelines' full   TMA                         converter
    fp8 pipelines' empty  converter                   its producer
    scheduler.full        K's producer                every other role
    scheduler.empty       every other role            K's producer

Budget
    Shared memory holds a Q tile for each warpgroup, and `stages` tiles each of K and V. At head
    size 128 that is 32 + 192 of 227 KiB. With fp8, the bytes' own stages take the place of one.
    Registers per thread: 232 for a consumer, and 40 for the others.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from jax_fused._device.addressing import load
from jax_fused._device.compat import Record
from jax_fused._device.numerics import from_e4m3
from jax_fused._device.sm90.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    producer_acquire,
)
from jax_fused._device.sm90.tile_scheduler import (
    allocate_scheduler,
    consumer_next_work,
)
from jax_fused._device.sm90.wgmma import WGMMA_M, scale_rows, zeros
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.masking import MaskInfo
from jax_fused._ops.attention.kernels.scores import ScoreArgs
from jax_fused._ops.attention.kernels.sm90.mainloop import (
    QueryTile,
    SharedStorage,
    mainloop_overlapped,
    skip_stages,
)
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
    head_and_column,
    into_float16,
    planned_work,
)

_CONVERTED_AT_ONCE = gl.constexpr(2048)  # Their bytes take 8 registers in each thread.


class Pipelines(NamedTuple):
    k: Any
    v: Any


@gluon.jit
def _convert(narrow: Pipeline, wide: Pipeline, state: gl.tensor) -> None:
    source = consumer_wait(narrow, state)
    target, full = producer_acquire(wide, state)
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [2, 1], [1, 0])
    keys: gl.constexpr = source.shape[0]
    rows: gl.constexpr = max(_CONVERTED_AT_ONCE // source.shape[1], 16)
    following = source.slice(0, rows, 0).load(layout)
    for first in gl.static_range(0, keys, rows):
        bits = following
        if first + rows < keys:  # The compiler would not move a load above a store.
            following = source.slice(first + rows, rows, 0).load(layout)
        target.slice(first, rows, 0).store(from_e4m3(bits, gl.float16, True))
    fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(full)
    consumer_release(narrow, state)


@gluon.jit
def _converter(
    grid: Record,
    plan: Plan,
    narrow: Pipelines,
    wide: Pipelines,
    scheduler: Pipeline,
    problem: Record,
    config: Record,
) -> None:
    work, iteration, state, limit = gl.program_id(0), 0, 0, work_limit(grid, plan)
    while work < limit:
        start, stop = loaded_blocks(planned_work(grid, plan, work), problem, config)
        for _ in range(start, stop):
            _convert(narrow.k, wide.k, state)
            _convert(narrow.v, wide.v, state)
            state += 1
        work = consumer_next_work(scheduler, iteration)
        iteration += 1


@gluon.jit
def _consumer(
    grid: Record,
    arrays: gl.tuple,
    smem: SharedStorage,
    problem: Record,
    config: Record,
    wg: gl.constexpr,
) -> None:
    plan, inputs, mask_info, score_args, results, parts = arrays
    queries = smem.staging.index(wg)
    work, iteration, state, limit = gl.program_id(0), 0, 0, work_limit(grid, plan)
    while work < limit:
        item = planned_work(grid, plan, work)
        q_idx, head, _ = by_row(item, wg, problem, config)
        tile = gather_queries(inputs.query, item, wg, 0, config.head_dim, problem, config, work)
        loaded = loaded_blocks(item, problem, config)
        factors = None
        if inputs.key_scale is not None:
            factors = load(inputs.key_scale, (head,), work)
            if tile.dtype == gl.bfloat16:
                scaled, undoing = into_float16((tile,))
                tile, factors = scaled[0], factors * gl.convert_layout(undoing, head.type.layout)
        queries.store(tile)
        fence_async_shared()
        tl.debug_barrier()

        blocks, cache = own_blocks(item, wg, problem, config), cache_of(inputs, item)
        band = item.sequence.band
        rows = QueryTile(item.batch, head[:, None], q_idx, work, band, blocks, None, cache, factors)
        softmax = init_softmax(gl.zeros_like(head).to(gl.float32), None, head, problem)
        start, stop = rows.blocks.start, rows.blocks.stop
        state = skip_stages(smem, state, loaded[1] - stop)
        accs: gl.tuple = (zeros(config.head_dim_v),)
        accs, softmax = mainloop_overlapped(
            (queries,),
            accs,
            softmax,
            rows,
            None,
            state,
            smem,
            mask_info,
            score_args,
            problem,
            config,
        )
        state = skip_stages(smem, state + stop - start, start - loaded[0])

        gains = close_softmax(softmax, inputs, results, parts, item, wg, problem, config, work)
        corner = (wg * WGMMA_M, head_and_column(item, config)[1])
        store_mean(scale_rows(accs[0], gains), results, parts, item, corner, problem, config, work)
        work = consumer_next_work(smem.scheduler, iteration)
        iteration += 1


@gluon.jit
def _allocate(
    dtype: gl.constexpr, stages: gl.constexpr, consumers: gl.constexpr, config: Record
) -> Pipelines:
    return Pipelines(
        allocate_blocks(dtype, config.block_kv, config.head_dim, stages, consumers),
        allocate_blocks(dtype, config.block_kv, config.head_dim_v, stages, consumers),
    )


@gluon.jit
def attention_paged_sm90(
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
    is_fp8: gl.constexpr = inputs.key_scale is not None
    dtype: gl.constexpr = gl.float16 if is_fp8 else inputs.key.data.dtype
    wide = _allocate(dtype, config.stages, 2, config)
    scheduler = allocate_scheduler(4 if is_fp8 else 3)
    queries = gl.allocate_shared_memory(
        dtype, [2, WGMMA_M, config.head_dim], gl.NVMMASharedLayout(128, 16)
    )
    keys = Pipeline((wide.k.tiles,), wide.k.full, wide.k.empty)
    smem = SharedStorage(None, keys, wide.v, scheduler, queries, None)
    arrays = (plan, inputs, mask_info, score_args, results, parts)
    loaded = _allocate(gl.uint8, config.fp8_stages, 1, config) if is_fp8 else wide
    of_keys, of_values = Part(inputs.key, loaded.k, 0), Part(inputs.value, loaded.v, None)
    if is_fp8:  # Gluon 3.6 can neither slice nor join such lists.
        gl.warp_specialize(
            [
                (_consumer, (grid, arrays, smem, problem, config, gl.constexpr(0))),
                (_consumer, (grid, arrays, smem, problem, config, gl.constexpr(1))),
                (_converter, (grid, plan, loaded, wide, scheduler, problem, config)),
                (producer, (grid, plan, inputs, of_keys, counter, scheduler, problem, config)),
                (producer, (grid, plan, inputs, of_values, None, scheduler, problem, config)),
            ],
            [4, 2, 1, 1],
            [232, 40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (grid, arrays, smem, problem, config, gl.constexpr(0))),
                (_consumer, (grid, arrays, smem, problem, config, gl.constexpr(1))),
                (producer, (grid, plan, inputs, of_keys, counter, scheduler, problem, config)),
                (producer, (grid, plan, inputs, of_values, None, scheduler, problem, config)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
