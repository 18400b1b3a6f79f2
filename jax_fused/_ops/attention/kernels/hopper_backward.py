"""Attention backward for Hopper: persistent, with five products for each tile of scores.

Each of two math warp groups owns 64 keys, and sums their gradients in registers while one warp
streams queries past. hopper_backward_step.py has what it does with each block of them.

A team is the query heads of one key head, or some of them, that one program sums over.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_fused._device.addressing import load
from jax_fused._device.compat import reinterpret
from jax_fused._device.sm90.pipeline import (
    Ring,
    acquire,
    allocate_barriers,
    allocate_ring,
    allocate_tiles,
    fill,
    release,
    write,
)
from jax_fused._device.sm90.tile_scheduler import allocate_tickets, draw_work, follow_work
from jax_fused._device.sm90.wgmma import (
    GROUP_ROWS,
    accumulator_layout,
    worker_registers,
    worker_warps,
    zeros,
)
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels import hopper_query_sums as query_sums
from jax_fused._ops.attention.kernels.blocks import Sight, band_of, blocks_seen
from jax_fused._ops.attention.kernels.hopper_backward_step import Keys, backward_step
from jax_fused._ops.attention.kernels.hopper_order import head_and_rank
from jax_fused._ops.attention.kernels.hopper_padding import zero_padding
from jax_fused._ops.attention.kernels.scores import Terms
from jax_fused._ops.attention.visibility import Band


class Arrays(NamedTuple):
    query: Any
    key: Any
    value: Any
    d_out: Any
    rows: Any
    has_maximum: Any  # [B, N]. If False, `rows` has 0 for every maximum.
    order: Any  # [B, blocks of keys], slowest first. None is their own order.
    d_key: Any
    d_value: Any
    d_query: Any  # None if another kernel makes it.
    counter: Any


class Shared(NamedTuple):
    """What lies in shared memory."""

    key_ring: Any
    value_ring: Any
    query_ring: Any
    d_out_ring: Any  # Released with the queries.
    row_ring: Any
    tickets: Any
    exchange: Any


@gluon.jit
def _item(
    grid: gl.constexpr,
    run: gl.constexpr,
    work: gl.tensor,
    arrays: Arrays,
    sight: Sight,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> gl.tuple:
    batch, team, rank = head_and_rank(grid, work, arrays.d_key.layout.shape[2], run)
    block = rank if arrays.order is None else load(arrays.order, (batch, rank), work)
    first = block * tiles.groups * GROUP_ROWS
    band = band_of(sight, batch, problem, work)
    blocks = blocks_seen(sight, band, batch, first, GROUP_ROWS, tiles.columns, tiles.groups, work)
    return batch, team, first, band, blocks


@gluon.jit
def _load(
    grid: gl.constexpr,
    run: gl.constexpr,
    arrays: Arrays,
    sight: Sight,
    shared: Shared,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    members: gl.constexpr = problem.heads // arrays.d_key.layout.shape[2]
    work, round_, turn = gl.program_id(0), 0, 0
    while work < grid.total:
        batch, team, first, _, blocks = _item(grid, run, work, arrays, sight, problem, tiles)
        for group in gl.static_range(tiles.groups):
            at = (batch, team * members // problem.group, first + group * GROUP_ROWS, 0)
            fill(shared.value_ring, round_ * tiles.groups + group, arrays.value, at, work)
            fill(shared.key_ring, round_ * tiles.groups + group, arrays.key, at, work)
        # A head at a time, so that programs with neighbouring keys meet the same queries in L2.
        for head in range(team * members, (team + 1) * members):
            for block in range(blocks.stop - 1, blocks.start - 1, -1):
                row = block * tiles.columns
                fill(shared.query_ring, turn, arrays.query, (batch, head, row, 0), work)
                fill(shared.d_out_ring, turn, arrays.d_out, (batch, head, row, 0), work)
                fill(shared.row_ring, turn, arrays.rows, (batch, head, 0, row), work)
                turn += 1
        work = draw_work(shared.tickets, arrays.counter, round_, work)
        round_ += 1


@gluon.jit
def _own_keys(first: gl.tensor, band: Band, key: View, tiles: gl.constexpr) -> gl.tuple:
    """A group past the last key still takes every step. It reads as the first, and sees nothing."""
    is_past = first >= key.layout.shape[1]
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator_layout(4, tiles.columns))
    key_at = gl.where(is_past, 0, first) + gl.arange(0, GROUP_ROWS, by_row)
    return key_at, Band(gl.where(is_past, 0, band.rows), band.columns, band.lowest, band.highest)


@gluon.jit
def _await_keys(
    first: gl.tensor,
    batch: gl.tensor,
    band: Band,
    work: gl.tensor,
    round_: gl.tensor,
    key: View,
    sight: Sight,
    shared: Shared,
    problem: gl.constexpr,
    tiles: gl.constexpr,
    group: gl.constexpr,
) -> None:
    """A group multiplies its own values, and for dq every group's keys."""
    for owner in gl.static_range(tiles.groups):
        loaded: gl.tuple = (acquire(shared.key_ring, round_ * tiles.groups + owner),)
        if owner == group:
            loaded = loaded + (acquire(shared.value_ring, round_ * tiles.groups + group),)
        if problem.has_padded_rows:
            start = first + owner * GROUP_ROWS
            if start < key.layout.shape[1]:
                zero_padding(loaded, start, sight.row_ids, band.rows, batch, work)


@gluon.jit
def _compute(
    grid: gl.constexpr,
    run: gl.constexpr,
    arrays: Arrays,
    sight: Sight,
    terms: Terms,
    shared: Shared,
    problem: gl.constexpr,
    tiles: gl.constexpr,
    group: gl.constexpr,
) -> None:
    members: gl.constexpr = problem.heads // arrays.d_key.layout.shape[2]
    work, round_, turn = gl.program_id(0), 0, 0
    while work < grid.total:
        batch, team, first, band, loaded = _item(grid, run, work, arrays, sight, problem, tiles)
        _await_keys(
            first, batch, band, work, round_, arrays.key, sight, shared, problem, tiles, group
        )
        first += group * GROUP_ROWS
        blocks = blocks_seen(sight, band, batch, first, GROUP_ROWS, tiles.columns, 1, work)
        key_at, band = _own_keys(first, band, arrays.key, tiles)

        totals = (zeros(tiles.head), zeros(tiles.head))
        for head in range(team * members, (team + 1) * members):
            has_maximum = load(arrays.has_maximum, (batch, head), work) != 0
            keys = Keys(batch, head, key_at, work, band, blocks, has_maximum)
            for block in range(loaded.stop - 1, loaded.start - 1, -1):
                totals = backward_step(
                    totals,
                    keys,
                    block,
                    turn,
                    arrays.d_query,
                    shared,
                    sight,
                    terms,
                    problem,
                    tiles,
                    group,
                )
                turn += 1

        for owner in gl.static_range(tiles.groups):
            release(shared.key_ring, round_ * tiles.groups + owner)
        release(shared.value_ring, round_ * tiles.groups + group)
        totals = (totals[0] * problem.scale, totals[1] * problem.dropout_factor)
        _write(arrays, (batch, team, first, 0), work, shared.exchange.staging.index(group), totals)
        work = follow_work(shared.tickets, arrays.counter, round_, work)
        round_ += 1
    tma.store_wait(0)


@gluon.jit
def _write(
    arrays: Arrays, at: gl.tuple, work: gl.tensor, memory: gl.base_value, totals: gl.tuple
) -> None:
    """Through 16 KiB of `memory`, which holds both gradients at head size 64, and else one."""
    head: gl.constexpr = totals[0].shape[1]
    like = arrays.d_key.data
    tiles = reinterpret(memory, like.dtype, [128 // head, 1, 1, 1, GROUP_ROWS, head], like.layout)
    tma.store_wait(0)
    write(arrays.d_key, at, work, tiles.index(0), totals[0])
    if head == 128:
        tma.store_wait(0)
    write(arrays.d_value, at, work, tiles.index(128 // head - 1), totals[1])


@gluon.jit
def attention_backward_hopper(
    grid: gl.constexpr,
    arrays: Arrays,
    sight: Sight,
    terms: Terms,
    run: gl.constexpr,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    gl.static_assert(tiles.groups == 2)
    queries = allocate_ring(arrays.query, tiles.stages, tiles.groups)
    d_outs = allocate_tiles(arrays.d_out, tiles.stages)
    shared = Shared(
        allocate_ring(arrays.key, tiles.groups, tiles.groups),
        allocate_ring(arrays.value, tiles.groups, 1),
        queries,
        Ring(d_outs, allocate_barriers(tiles.stages, 1), queries.consumed),
        allocate_ring(arrays.rows, 2, tiles.groups),
        allocate_tickets(tiles.groups),
        query_sums.allocate(arrays.key.data.dtype, tiles.columns),
    )
    gl.warp_specialize(
        [
            (_compute, (grid, run, arrays, sight, terms, shared, problem, tiles, gl.constexpr(0))),
            (_compute, (grid, run, arrays, sight, terms, shared, problem, tiles, gl.constexpr(1))),
            (_load, (grid, run, arrays, sight, shared, problem, tiles)),
        ],
        worker_warps(tiles.groups),
        worker_registers(tiles.groups, arrays.key.layout),
    )
