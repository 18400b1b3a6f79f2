"""FlashAttention-3's forward pass (Shah et al., 2024): persistent and warp-specialised.

Warp roles
    Producer, 1 warp: takes work from the tile scheduler, and loads Q, K and V with TMA.
    Consumers, 2 or 3 warpgroups: each owns 64 queries, and visits their key blocks from last to
    first. With three, one's softmax overlaps the others' matmuls. With two, each overlaps its own.

Barriers                  arrives                     waits
    pipeline_q.full       TMA                         the stage's warpgroup
    pipeline_q.empty      the stage's warpgroup       producer
    pipeline_k, _v.full   TMA                         every consumer
    pipeline_k, _v.empty  every consumer              producer
    scheduler.full        producer                    every consumer
    scheduler.empty       every consumer              producer

Budget
    Shared memory holds a Q tile and up to two output staging tiles for each warpgroup, and `stages`
    tiles each of K and V. At head size 128 with two warpgroups, that is 32 + 64 + 128 of 227 KiB.
    Wider heads leave no room for staging, so their output is stored from registers. At head size
    512 a work item computes half of the output's features, since a warpgroup holds no more.
    Registers per thread, consumer and producer: 240 and 24 with two warpgroups, else 160 and 32.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
)

from jax_fused._device.addressing import store
from jax_fused._device.compat import Record
from jax_fused._device.sm90.parts import (
    allocate_parts,
    consumer_wait_parts,
    producer_load_parts,
)
from jax_fused._device.sm90.pipeline import (
    allocate_pipeline,
    allocate_tiles,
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
    accumulator_layout,
    scale_rows,
    store_accumulator,
    worker_registers,
    worker_warps,
    zeros,
)
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.masking import (
    MaskInfo,
    band_of,
    block_at,
    blocks_of_group,
    clamp,
    visible_blocks,
)
from jax_fused._ops.attention.kernels.scores import (
    ScoreArgs,
)
from jax_fused._ops.attention.kernels.sm90.mainloop import (
    QueryTile,
    SharedStorage,
    mainloop_overlapped,
    mainloop_serial,
    skip_stages,
)
from jax_fused._ops.attention.kernels.sm90.promotion import (
    MeanBuffer,
)
from jax_fused._ops.attention.kernels.sm90.tile_order import head_and_rank
from jax_fused._ops.attention.kernels.softmax import (
    CONSTANT,
    Softmax,
    init_softmax,
    low_bits,
    normalizer,
    precise_normalizer,
    saved_sum,
)

_CONSTANT_COLUMNS = gl.constexpr(8)  # The fewest that a product may have.


class Arrays(NamedTuple):
    query: Any
    key: Any
    value: Any
    sinks: Any
    out: Any
    out_low: Any
    row_max: Any
    row_sum: Any
    promoted: Any
    counter: Any


@gluon.jit
def _end(query: View) -> gl.tensor:
    """The number of queries, rounded up to whole warpgroups."""
    return (query.layout.shape[1] + (WGMMA_M - 1)) & -WGMMA_M


@gluon.jit
def _work_tile(
    grid: Record,
    work: gl.tensor,
    query: View,
    mask_info: MaskInfo,
    problem: Record,
    config: Record,
) -> gl.tuple:
    """Tiles count back from the last query, so a causal mask makes the ragged one the cheapest.

    A `split` is a head, or at head size 512 the half of one's values.
    """
    batch, split, rank = head_and_rank(grid, problem.order, work)
    first = _end(query) - (rank + 1) * config.warpgroups * WGMMA_M
    band = band_of(mask_info, batch, problem, work)
    at = (batch, split // config.value_splits, first)
    blocks = visible_blocks(
        mask_info, band, at, WGMMA_M, config.block_kv, problem, config.warpgroups, work
    )
    return batch, split, first, band, blocks


@gluon.jit
def _first_row(first: gl.tensor, wg: gl.constexpr, query: View) -> gl.tensor:
    """A warpgroup that would start before row 0 is sent past the end, and so stays idle."""
    first += wg * WGMMA_M
    return gl.where(first < 0, _end(query), first)


@gluon.jit
def _producer(
    grid: Record,
    arrays: Arrays,
    mask_info: MaskInfo,
    smem: SharedStorage,
    problem: Record,
    config: Record,
) -> None:
    """Loads tiles in the order in which the consumers need them."""
    keys_first: gl.constexpr = config.warpgroups == 2  # Overlapped steps need the next keys sooner.
    work, iteration, state = gl.program_id(0), 0, 0
    while work < grid.total:
        batch, split, first, _, blocks = _work_tile(
            grid, work, arrays.query, mask_info, problem, config
        )
        head, column = split // config.value_splits, split % config.value_splits * config.head_dim_v
        key_head = head // problem.gqa_group
        if blocks.start < blocks.stop:
            row = block_at(mask_info, blocks, blocks.stop - 1, work) * config.block_kv
            coords = (batch, key_head, row, 0)
            producer_load_parts(smem.pipeline_k, state, arrays.key, coords, work)
        for wg in gl.static_range(config.warpgroups):
            coords = (batch, head, _first_row(first, wg, arrays.query), 0)
            producer_load_parts(
                smem.pipeline_q, iteration * config.warpgroups + wg, arrays.query, coords, work
            )
        for step in range(blocks.stop - 1, blocks.start - 1, -1):
            own = (
                batch,
                key_head,
                block_at(mask_info, blocks, step, work) * config.block_kv,
                column,
            )
            if not keys_first:
                producer_load(smem.pipeline_v, state, arrays.value, own, work)
            if step > blocks.start:
                before = block_at(mask_info, blocks, step - 1, work) * config.block_kv
                producer_load_parts(
                    smem.pipeline_k, state + 1, arrays.key, (batch, key_head, before, 0), work
                )
            if keys_first:
                producer_load(smem.pipeline_v, state, arrays.value, own, work)
            state += 1
        work = producer_next_work(smem.scheduler, arrays.counter, iteration, work)
        iteration += 1


@gluon.jit
def _store(
    view: View,
    coords: gl.tuple,
    work: gl.tensor,
    smem: SharedStorage,
    tile: gl.constexpr,
    value: gl.tensor,
    waits: gl.constexpr,
) -> None:
    """Through that staging `tile` if there are any, which it `waits` for if it may be busy."""
    if smem.staging is None:
        store_accumulator(view, (coords[0], coords[2], coords[1], coords[3]), work, value)
    else:
        if waits:
            tma.store_wait(0)
        store_tile(view, coords, work, smem.staging.index(tile), value)


@gluon.jit
def _epilogue(
    arrays: Arrays,
    coords: gl.tuple,
    work: gl.tensor,
    smem: SharedStorage,
    accs: gl.tuple,
    softmax: Softmax,
    problem: Record,
    config: Record,
    wg: gl.constexpr,
) -> None:
    mean = scale_rows(accs[0], normalizer(softmax.row_sum, problem))
    _store(arrays.out, coords, work, smem, wg, mean, True)
    if arrays.out_low is not None:
        precise = scale_rows(accs[0], precise_normalizer(accs, problem))
        low = low_bits(precise, mean, arrays.value.data.dtype, problem)
        has_own: gl.constexpr = config.staging_tiles == 2
        _store(
            arrays.out_low, coords, work, smem, wg + has_own * config.warpgroups, low, not has_own
        )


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
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator_layout(4, config.block_kv))
    work, iteration, state = gl.program_id(0), 0, 0
    while work < grid.total:
        batch, split, first, band, loaded = _work_tile(
            grid, work, arrays.query, mask_info, problem, config
        )
        head, column = split // config.value_splits, split % config.value_splits * config.head_dim_v
        first = _first_row(first, wg, arrays.query)
        blocks = blocks_of_group(
            mask_info, loaded, band, batch, first, WGMMA_M, config.block_kv, problem, work
        )
        stop = clamp(blocks.stop, loaded.start, loaded.stop)
        start = loaded.start
        if problem.has_lowest or mask_info.doc_ranges is not None:
            start = clamp(blocks.start, start, stop)
        q_idx = first + gl.arange(0, WGMMA_M, by_row)
        q_state = iteration * config.warpgroups + wg
        rows = QueryTile(batch, head, q_idx, work, band, blocks, q_state, None, None)
        tile = None if smem.staging is None else smem.staging.index(wg)
        buffer = MeanBuffer(tile, arrays.promoted, (batch, split, first // WGMMA_M), work)

        softmax = init_softmax(
            gl.zeros([WGMMA_M], gl.float32, by_row), arrays.sinks, head, problem, work
        )
        accs: gl.tuple = (zeros(config.head_dim_v),)
        if problem.makes_out_low:
            accs = accs + (scale_rows(zeros(_CONSTANT_COLUMNS) + CONSTANT, softmax.row_sum),)
        state = skip_stages(smem, state, loaded.stop - stop)
        queries = consumer_wait_parts(smem.pipeline_q, q_state)
        if config.warpgroups == 2:
            accs, softmax = mainloop_overlapped(
                queries,
                accs,
                softmax,
                rows,
                buffer,
                state,
                smem,
                mask_info,
                score_args,
                problem,
                config,
            )
        else:
            accs, softmax = mainloop_serial(
                queries,
                accs,
                softmax,
                rows,
                buffer,
                state,
                smem,
                mask_info,
                score_args,
                problem,
                config,
            )
        state = skip_stages(smem, state + stop - start, start - loaded.start)

        _epilogue(
            arrays, (batch, head, first, column), work, smem, accs, softmax, problem, config, wg
        )
        has_rows = (first < arrays.query.layout.shape[1]) & (column == 0)
        store(arrays.row_max, (batch, head, q_idx), softmax.row_max, work, has_rows)
        store(arrays.row_sum, (batch, head, q_idx), saved_sum(softmax, problem), work, has_rows)
        work = consumer_next_work(smem.scheduler, iteration)
        iteration += 1
    tma.store_wait(0)


@gluon.jit
def _constants(keys: gl.constexpr, dtype: gl.constexpr) -> Any:
    in_threads: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    swizzle: gl.constexpr = gl.NVMMASharedLayout(min(2 * keys, 128), 16)
    value = gl.full([_CONSTANT_COLUMNS, keys], CONSTANT, dtype, in_threads)
    tile = gl.allocate_shared_memory(dtype, [1, _CONSTANT_COLUMNS, keys], swizzle)
    tile.index(0).store(value)
    fence_async_shared()
    return tile


@gluon.jit
def attention_forward_sm90(
    grid: Record,
    arrays: Arrays,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    problem: Record,
    config: Record,
) -> None:
    staged: gl.constexpr = config.warpgroups * config.staging_tiles
    smem = SharedStorage(
        allocate_parts(arrays.query, config.head_dim, config.warpgroups, 1),  # A stage for each.
        allocate_parts(arrays.key, config.head_dim, config.stages, config.warpgroups),
        allocate_pipeline(arrays.value, config.stages, config.warpgroups),
        allocate_scheduler(config.warpgroups),
        allocate_tiles(arrays.out, staged) if staged > 0 else None,
        _constants(config.block_kv, arrays.value.data.dtype) if problem.makes_out_low else None,
    )
    warps: gl.constexpr = worker_warps(config.warpgroups)
    registers: gl.constexpr = worker_registers(config.warpgroups, arrays.key.layout)
    if config.warpgroups == 2:  # Gluon 3.6 can neither slice nor join such lists.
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
            warps,
            registers,
        )
    else:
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
                (
                    _consumer,
                    (grid, arrays, mask_info, score_args, smem, problem, config, gl.constexpr(2)),
                ),
                (_producer, (grid, arrays, mask_info, smem, problem, config)),
            ],
            warps,
            registers,
        )
