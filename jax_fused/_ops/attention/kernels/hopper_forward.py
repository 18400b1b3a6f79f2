"""Attention forward for Hopper: persistent, with one warp that loads and groups that compute.

Each math warp group owns 64 queries. hopper_forward_steps.py has its pass over their keys.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from jax_fused._device.addressing import store
from jax_fused._device.sm90.pipeline import allocate_ring, allocate_tiles, fill, release, write
from jax_fused._device.sm90.tile_scheduler import allocate_tickets, draw_work, follow_work
from jax_fused._device.sm90.wgmma import (
    GROUP_ROWS,
    accumulator_layout,
    scale_rows,
    worker_registers,
    worker_warps,
    zeros,
)
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.blocks import Sight, band_of, blocks_seen, clamp
from jax_fused._ops.attention.kernels.hopper_forward_steps import (
    Rows,
    attend_in_series,
    attend_overlapped,
    let_pass,
)
from jax_fused._ops.attention.kernels.hopper_order import head_and_rank
from jax_fused._ops.attention.kernels.hopper_promotion import Home
from jax_fused._ops.attention.kernels.scores import Terms
from jax_fused._ops.attention.kernels.softmax import (
    CONSTANT,
    Softmax,
    first_state,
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


class Shared(NamedTuple):
    """What lies in shared memory."""

    query_ring: Any
    key_ring: Any
    value_ring: Any
    tickets: Any
    staging: Any
    constants: Any  # For the second of `softmax.first_totals`.


@gluon.constexpr_function
def _end(layout: Any) -> int:
    """Of the queries, in whole groups."""
    return -(-layout.shape[1] // 64) * 64


@gluon.jit
def _item(
    grid: gl.constexpr,
    work: gl.tensor,
    query: View,
    sight: Sight,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> gl.tuple:
    """Tiles count back from the end: if causal, the slowest is first and the ragged one quick."""
    batch, head, rank = head_and_rank(grid, work, problem.heads, 1)
    first = _end(query.layout) - (rank + 1) * tiles.groups * GROUP_ROWS
    band = band_of(sight, batch, problem, work)
    blocks = blocks_seen(sight, band, batch, first, GROUP_ROWS, tiles.columns, tiles.groups, work)
    return batch, head, first, band, blocks


@gluon.jit
def _first_row(first: gl.tensor, group: gl.constexpr, query: View) -> gl.tensor:
    """A group that would start before row 0 is sent past the end, where it finds nothing to do."""
    first += group * GROUP_ROWS
    return gl.where(first < 0, _end(query.layout), first)


@gluon.jit
def _load(
    grid: gl.constexpr,
    arrays: Arrays,
    sight: Sight,
    shared: Shared,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    """Tiles are asked for in the order in which they are needed."""
    keys_first: gl.constexpr = tiles.groups == 2  # Overlapped steps need the next keys sooner.
    work, round_, turn = gl.program_id(0), 0, 0
    while work < grid.total:
        batch, head, first, _, blocks = _item(grid, work, arrays.query, sight, problem, tiles)
        key_head = head // problem.group
        if blocks.start < blocks.stop:
            at = (batch, key_head, (blocks.stop - 1) * tiles.columns, 0)
            fill(shared.key_ring, turn, arrays.key, at, work)
        for group in gl.static_range(tiles.groups):
            at = (batch, head, _first_row(first, group, arrays.query), 0)
            fill(shared.query_ring, round_ * tiles.groups + group, arrays.query, at, work)
        for block in range(blocks.stop - 1, blocks.start - 1, -1):
            row = block * tiles.columns
            if not keys_first:
                fill(shared.value_ring, turn, arrays.value, (batch, key_head, row, 0), work)
            if block > blocks.start:
                before = (batch, key_head, row - tiles.columns, 0)
                fill(shared.key_ring, turn + 1, arrays.key, before, work)
            if keys_first:
                fill(shared.value_ring, turn, arrays.value, (batch, key_head, row, 0), work)
            turn += 1
        work = draw_work(shared.tickets, arrays.counter, round_, work)
        round_ += 1


@gluon.jit
def _write(
    arrays: Arrays,
    at: gl.tuple,
    work: gl.tensor,
    shared: Shared,
    totals: gl.tuple,
    state: Softmax,
    problem: gl.constexpr,
    tiles: gl.constexpr,
    group: gl.constexpr,
) -> None:
    mean = scale_rows(totals[0], normalizer(state.row_sum, problem))
    tma.store_wait(0)
    write(arrays.out, at, work, shared.staging.index(group), mean)
    if arrays.out_low is not None:
        precise = scale_rows(totals[0], precise_normalizer(totals, problem))
        low = low_bits(precise, mean, shared.staging.dtype, problem)
        if tiles.staging_tiles == 2:
            write(arrays.out_low, at, work, shared.staging.index(tiles.groups + group), low)
        else:
            tma.store_wait(0)
            write(arrays.out_low, at, work, shared.staging.index(group), low)


@gluon.jit
def _compute(
    grid: gl.constexpr,
    arrays: Arrays,
    sight: Sight,
    terms: Terms,
    shared: Shared,
    problem: gl.constexpr,
    tiles: gl.constexpr,
    group: gl.constexpr,
) -> None:
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator_layout(4, tiles.columns))
    work, round_, turn = gl.program_id(0), 0, 0
    while work < grid.total:
        batch, head, first, band, loaded = _item(grid, work, arrays.query, sight, problem, tiles)
        first = _first_row(first, group, arrays.query)
        blocks = blocks_seen(sight, band, batch, first, GROUP_ROWS, tiles.columns, 1, work)
        stop = clamp(blocks.stop, loaded.start, loaded.stop)
        start = clamp(blocks.start, loaded.start, stop)
        query_at = first + gl.arange(0, GROUP_ROWS, by_row)
        rows = Rows(batch, head, query_at, work, band, blocks, round_ * tiles.groups + group)
        in_promoted = (batch, head, first // GROUP_ROWS)
        home = Home(shared.staging.index(group), arrays.promoted, in_promoted, work)

        state = first_state(
            gl.zeros([GROUP_ROWS], gl.float32, by_row), arrays.sinks, head, problem, work
        )
        totals: gl.tuple = (zeros(tiles.value_head),)
        if problem.makes_out_low:
            totals = totals + (scale_rows(zeros(_CONSTANT_COLUMNS) + CONSTANT, state.row_sum),)
        turn = let_pass(shared, turn, loaded.stop - stop)
        if tiles.groups == 2:
            totals, state = attend_overlapped(
                totals, state, rows, home, turn, shared, sight, terms, problem, tiles
            )
        else:
            totals, state = attend_in_series(
                totals, state, rows, home, turn, shared, sight, terms, problem, tiles
            )
        turn = let_pass(shared, turn + stop - start, start - loaded.start)

        _write(arrays, (batch, head, first, 0), work, shared, totals, state, problem, tiles, group)
        if tiles.staging_tiles == 0:
            tma.store_wait(0)
            release(shared.query_ring, rows.query_turn)
        has_rows = first < arrays.query.layout.shape[1]
        store(arrays.row_max, (batch, head, query_at), state.row_max, work, has_rows)
        store(arrays.row_sum, (batch, head, query_at), saved_sum(state, problem), work, has_rows)
        work = follow_work(shared.tickets, arrays.counter, round_, work)
        round_ += 1
    tma.store_wait(0)


@gluon.jit
def _constants(keys: gl.constexpr, dtype: gl.constexpr) -> Any:
    in_threads: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    value = gl.full([_CONSTANT_COLUMNS, keys], CONSTANT, dtype, in_threads)
    tile = gl.allocate_shared_memory(
        dtype, [1, _CONSTANT_COLUMNS, keys], gl.NVMMASharedLayout(128, 16)
    )
    tile.index(0).store(value)
    fence_async_shared()
    return tile


@gluon.jit
def attention_forward_hopper(
    grid: gl.constexpr,
    arrays: Arrays,
    sight: Sight,
    terms: Terms,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    queries = allocate_ring(arrays.query, tiles.groups, 1)  # Each group has its own slot.
    staged: gl.constexpr = tiles.groups * tiles.staging_tiles
    shared = Shared(
        queries,
        allocate_ring(arrays.key, tiles.stages, tiles.groups),
        allocate_ring(arrays.value, tiles.stages, tiles.groups),
        allocate_tickets(tiles.groups),
        allocate_tiles(arrays.out, staged) if staged > 0 else queries.tiles,
        _constants(tiles.columns, queries.tiles.dtype) if problem.makes_out_low else None,
    )
    warps: gl.constexpr = worker_warps(tiles.groups)
    registers: gl.constexpr = worker_registers(tiles.groups, arrays.key.layout)
    if tiles.groups == 2:  # Gluon 3.6 can neither slice nor join such lists.
        gl.warp_specialize(
            [
                (_compute, (grid, arrays, sight, terms, shared, problem, tiles, gl.constexpr(0))),
                (_compute, (grid, arrays, sight, terms, shared, problem, tiles, gl.constexpr(1))),
                (_load, (grid, arrays, sight, shared, problem, tiles)),
            ],
            warps,
            registers,
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (grid, arrays, sight, terms, shared, problem, tiles, gl.constexpr(0))),
                (_compute, (grid, arrays, sight, terms, shared, problem, tiles, gl.constexpr(1))),
                (_compute, (grid, arrays, sight, terms, shared, problem, tiles, gl.constexpr(2))),
                (_load, (grid, arrays, sight, shared, problem, tiles)),
            ],
            warps,
            registers,
        )
