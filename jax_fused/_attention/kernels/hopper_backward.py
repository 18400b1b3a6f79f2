"""Attention backward for Hopper: persistent, with five products for each tile of scores.

Each of two math warp groups owns 64 keys, and sums their gradients in registers while one warp
streams queries past. hopper_query_sums.py has the fifth product, for the queries' gradient.

A team is the query heads of one key head, or some of them, that one program sums over.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from jax_fused._attention.kernels import hopper_query_sums as query_sums
from jax_fused._attention.kernels.blocks import Sight, band_of, blocks_seen, is_partial, masked
from jax_fused._attention.kernels.hopper_order import head_and_rank
from jax_fused._attention.kernels.scores import Place, Terms, dropped, logit_gradients, scores_of
from jax_fused._attention.kernels.softmax import recomputed_weights
from jax_fused._triton.addressing import load
from jax_fused._triton.compat import reinterpret
from jax_fused._triton.hopper import (
    GROUP_ROWS,
    Ring,
    accumulator_layout,
    acquire,
    allocate_barriers,
    allocate_ring,
    allocate_tiles,
    as_matrix,
    as_operand,
    fill,
    release,
    start_product,
    worker_registers,
    worker_warps,
    write,
    zeros,
)
from jax_fused._triton.work_queue import allocate_tickets, draw_work, follow_work


class Arrays(NamedTuple):
    query: Any
    key: Any
    value: Any
    d_out: Any
    rows: Any
    has_maximum: Any  # [B, N]. If False, `rows` has 0 for every maximum.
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
    first = rank * tiles.groups * GROUP_ROWS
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
def _saved(shared: Shared, turn: gl.tensor, which: gl.constexpr, tiles: gl.constexpr) -> gl.tensor:
    """One of the three that `rows` holds for each query."""
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    rows = reinterpret(shared.row_ring.tiles, gl.float32, [2 * 4, tiles.columns], plain)
    by_column: gl.constexpr = gl.SliceLayout(0, accumulator_layout(4, tiles.columns))
    return rows.index((turn & 1) * 4 + which).load(by_column)[None, :]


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
    layout: gl.constexpr = accumulator_layout(4, tiles.columns)
    dtype: gl.constexpr = arrays.key.data.dtype
    work, round_, turn = gl.program_id(0), 0, 0
    while work < grid.total:
        batch, team, first, band, loaded = _item(grid, run, work, arrays, sight, problem, tiles)
        first += group * GROUP_ROWS
        blocks = blocks_seen(sight, band, batch, first, GROUP_ROWS, tiles.columns, 1, work)
        key_at = first + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, layout))
        for owner in gl.static_range(tiles.groups):
            acquire(shared.key_ring, round_ * tiles.groups + owner)
        acquire(shared.value_ring, round_ * tiles.groups + group)

        d_keys, d_values = zeros(tiles.head), zeros(tiles.head)
        for head in range(team * members, (team + 1) * members):
            has_maximum = load(arrays.has_maximum, (batch, head), work) != 0
            for block in range(loaded.stop - 1, loaded.start - 1, -1):
                row = block * tiles.columns
                query_at = row + gl.arange(0, tiles.columns, gl.SliceLayout(0, layout))
                at = Place(batch, head, query_at[None, :], key_at[:, None], work)
                zero = (
                    turn >> 31
                )  # Were these addresses seen to be fixed, they would fill registers.
                keys = as_matrix(shared.key_ring.tiles.index(zero + group))
                values = as_matrix(shared.value_ring.tiles.index(zero + group))
                queries = acquire(shared.query_ring, turn)
                products = start_product(keys, queries)
                d_outs = acquire(shared.d_out_ring, turn)
                d_weights = start_product(values, d_outs)

                acquire(shared.row_ring, turn)
                products = warpgroup_mma_wait(1, deps=[products])
                scores, cap_slope = scores_of(products, terms, at, problem)
                if is_partial(blocks, block):
                    scores = masked(scores, sight, band, at, problem)
                if has_maximum:
                    scores -= _saved(shared, turn, 0, tiles)
                weights = recomputed_weights(scores, _saved(shared, turn, 1, tiles), problem, False)
                d_weights, offset = (
                    warpgroup_mma_wait(0, deps=[d_weights]),
                    _saved(shared, turn, 2, tiles),
                )
                d_logits = logit_gradients(
                    weights, d_weights, offset, cap_slope, terms, at, problem
                )

                kept = as_operand(dropped(weights, terms, at, problem), d_values, dtype)
                d_values = warpgroup_mma(kept, d_outs, d_values, is_async=True)
                operand = as_operand(d_logits, d_keys, dtype)
                if arrays.d_query is not None:
                    query_sums.share(shared.exchange, turn, d_logits, group)
                    d_queries = query_sums.start(
                        shared.exchange, turn, shared.key_ring, zero, group
                    )
                d_keys = warpgroup_mma(operand, queries, d_keys, is_async=True)
                release(shared.row_ring, turn)
                if arrays.d_query is not None:
                    d_queries = warpgroup_mma_wait(1, deps=[d_queries])
                    query_sums.add(
                        arrays.d_query,
                        (batch, head, row),
                        work,
                        shared.exchange,
                        d_queries,
                        tiles,
                        group,
                    )
                d_keys, d_values, kept, operand = warpgroup_mma_wait(
                    0, deps=[d_keys, d_values, kept, operand]
                )
                release(shared.query_ring, turn)
                turn += 1

        for owner in gl.static_range(tiles.groups):
            release(shared.key_ring, round_ * tiles.groups + owner)
        release(shared.value_ring, round_ * tiles.groups + group)
        gradients = (d_keys * problem.scale, d_values * problem.dropout_factor)
        _write(
            arrays, (batch, team, first, 0), work, shared.exchange.staging.index(group), gradients
        )
        work = follow_work(shared.tickets, arrays.counter, round_, work)
        round_ += 1
    tma.store_wait(0)


@gluon.jit
def _write(
    arrays: Arrays,
    at: gl.tuple,
    work: gl.tensor,
    memory: gl.shared_memory_descriptor,
    gradients: gl.tuple,
) -> None:
    """Through 16 KiB of `memory`, which holds both gradients at head size 64, and else one."""
    head: gl.constexpr = gradients[0].shape[1]
    tiles = reinterpret(
        memory,
        arrays.d_key.data.dtype,
        [128 // head, 1, 1, 1, GROUP_ROWS, head],
        arrays.d_key.data.layout,
    )
    tma.store_wait(0)
    write(arrays.d_key, at, work, tiles.index(0), gradients[0])
    if head == 128:
        tma.store_wait(0)
    write(arrays.d_value, at, work, tiles.index(128 // head - 1), gradients[1])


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
