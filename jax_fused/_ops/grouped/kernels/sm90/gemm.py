"""The grouped GEMM for Hopper: persistent and warp-specialised, on the dense one's main loop.

An adapter's update is only more steps of that loop, and projector.py supplies its left side. TMA
cannot scatter rows, so the consumer stores with masks. It does so a quarter of a tile at a time,
activation included, while the next tile's first steps run.

Warp roles, in both kinds of CTA
    Producer, 1 warp: loads both operands with TMA. To gather the rows of x it has 4 warps, which
        load the left operand with cp.async.
    Consumer, 8 warps: runs the wgmma main loop and the epilogue.

Barriers                  arrives                                waits
    pipelines[i].full     TMA, or each thread's cp.async         consumer
    pipelines[i].empty    consumer                               producer
    ready[row tile]       a projector's consumer                 other CTAs' producers

Budget
    Shared memory: 4 x (16 + 32) KiB for the stages, and 16 to transpose a quarter tile, of 227.
    Registers per thread: 40 for the producer, and 232 for the consumer.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fused._device.compat import Record
from jax_fused._device.numerics import halves
from jax_fused._device.sm90.flags import take_role
from jax_fused._device.sm90.pipeline import Pipeline, producer_load, producer_load_halves
from jax_fused._device.sm90.wgmma import accumulator_layout, materialize_as
from jax_fused._device.view import View
from jax_fused._gemm.kernels.sm90_mainloop import advance, finish, k_steps, projectors, start_step
from jax_fused._ops.grouped.kernels.epilogue import (
    Destination,
    Outputs,
    add_bias,
    column_tile_count,
    columns_of_w,
    destination,
    write,
    y_width,
    zero_other_rows,
)
from jax_fused._ops.grouped.kernels.sm90.operands import (
    GATHERING_WARPS,
    allocate_operand,
    corner_in_hidden,
    find_rows_of_x,
    load_x,
    producer_warps,
)
from jax_fused._ops.grouped.kernels.sm90.projector import project, wait_for_hidden
from jax_fused._ops.grouped.kernels.tiles import Table, Tile, row_tile_count, tile_at

_PARTS = gl.constexpr(4)


class Factors(NamedTuple):
    """Each is a `View` or None. With `a`, there are projectors, and `hidden` is their output."""

    x: Any
    w: Any
    a: Any
    hidden: Any
    ready: Any
    b: Any


@gluon.constexpr_function
def _by_rows(warps: int, columns: int) -> gl.BlockedLayout:
    """Each thread has 16 bytes of a row."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [warps, 1], [1, 0])


@gluon.jit
def _load_weights(
    pipeline: Pipeline,
    state: gl.tensor,
    weights: View,
    tile: Tile,
    k_idx: gl.tensor,
    work: gl.tensor,
    problem: Record,
    config: Record,
) -> None:
    column = tile.column_tile * y_width(config.block_n, problem.gating)
    second = column + (config.block_n if problem.gating is None else weights.layout.shape[2]) // 2
    if problem.transposed:
        corners = ((tile.group, column, k_idx), (tile.group, second, k_idx))
    else:
        corners = ((tile.group, k_idx, column), (tile.group, k_idx, second))
    producer_load_halves(pipeline, state, weights, corners, work)


@gluon.jit
def _producer(
    grid: Record,
    ctas: gl.tuple,
    table: Table,
    factors: Factors,
    column_tiles: gl.constexpr,
    pipelines: gl.tuple,
    problem: Record,
    config: Record,
) -> None:
    left, right = pipelines
    state = 0
    for element in range(grid.elements):
        work = element * grid.shape[0]
        row_tiles = row_tile_count(table, work)
        for item in range(ctas[0], row_tiles * column_tiles, ctas[1]):
            tile = tile_at(table, item, row_tiles, column_tiles, work, config)
            rows = find_rows_of_x(table.order, tile, work, problem, config)
            for k_idx in range(0, factors.x.layout.shape[1], config.block_k):
                _load_weights(right, state, factors.w, tile, k_idx, work, problem, config)
                load_x(left, state, factors.x, rows, k_idx, work, problem)
                state += 1
            if factors.ready is not None:
                wait_for_hidden(factors.ready, tile, work, config)
            if factors.hidden is not None:
                arrivals: gl.constexpr = 32 * GATHERING_WARPS if problem.gathers else 1
                for rank in range(0, factors.hidden.layout.shape[1], config.block_k):
                    _load_weights(right, state, factors.b, tile, rank, work, problem, config)
                    corner = corner_in_hidden(tile, rank, config)
                    producer_load(left, state, factors.hidden, corner, work, arrivals)
                    state += 1


@gluon.jit
def _write_part(
    outputs: Outputs,
    to: Destination,
    done: gl.tensor,
    part: gl.constexpr,
    layout: gl.constexpr,
    problem: Record,
) -> None:
    tiles: gl.tuple = ()
    sides = (done,) if problem.gating is None else halves(done)
    for side in gl.static_range(len(sides)):
        quarter = halves(halves(sides[side])[part // 2])[part % 2]
        tiles = tiles + (gl.convert_layout(quarter, layout),)
    width: gl.constexpr = tiles[0].shape[1]
    rows, column = to.rows, to.column + part * width
    if outputs.y.layout.shape[1] % (_PARTS * width) != 0:  # A store must start in range.
        rows = gl.where(column < outputs.y.layout.shape[1], rows, -1)
    offsets = gl.arange(0, width, gl.SliceLayout(0, layout))
    write(outputs, Destination(rows, to.choices, column, to.work), offsets, tiles, problem)


@gluon.jit
def _consumer(
    grid: Record,
    ctas: gl.tuple,
    table: Table,
    bias: View,
    outputs: Outputs,
    steps: gl.constexpr,
    pipelines: gl.tuple,
    problem: Record,
    config: Record,
) -> None:
    width: gl.constexpr = outputs.y.layout.shape[1]
    own_width: gl.constexpr = y_width(config.block_n, problem.gating)
    column_tiles: gl.constexpr = column_tile_count(width, config.block_n, problem.gating)
    layout: gl.constexpr = accumulator_layout(config.num_warps, config.block_n)
    stored: gl.constexpr = _by_rows(config.num_warps, own_width // _PARTS)
    row_offsets = gl.arange(0, config.block_m, gl.SliceLayout(1, stored))
    # The first write has no rows.
    done = gl.zeros([config.block_m, config.block_n], pipelines[0].tiles.dtype, layout)
    to = Destination(0 * row_offsets - 1, 0 * row_offsets - 1, gl.to_tensor(0), gl.to_tensor(0))
    state = 0
    for element in range(grid.elements):
        work = element * grid.shape[0]
        row_tiles = row_tile_count(table, work)
        for item in range(ctas[0], row_tiles * column_tiles, ctas[1]):
            acc = gl.zeros([config.block_m, config.block_n], gl.float32, layout)
            running = start_step(acc, pipelines, state, problem, False)
            tile = tile_at(table, item, row_tiles, column_tiles, work, config)
            for part in gl.static_range(_PARTS):
                if part > 0 and part < steps:
                    running, state = advance(running, pipelines, state, 1, problem)
                _write_part(outputs, to, done, part, stored, problem)
            rows = tile.first + row_offsets
            to = destination(table, rows, rows < tile.stop, tile.column_tile * own_width, work)
            acc, state = finish(running, pipelines, state, max(steps - _PARTS, 0), problem)
            offsets = gl.arange(0, config.block_n, gl.SliceLayout(0, layout))
            columns = columns_of_w(tile, offsets, width, problem, config)
            done = materialize_as(add_bias(acc, bias, tile, columns, work), done.dtype)
    for part in gl.static_range(_PARTS):
        _write_part(outputs, to, done, part, stored, problem)
    within = (row_offsets, gl.arange(0, own_width // _PARTS, gl.SliceLayout(0, stored)))
    for element in range(grid.elements):
        zero_other_rows(outputs, table, ctas, within, element * grid.shape[0], problem)


@gluon.jit
def _multiply_tiles(
    grid: Record,
    ctas: gl.tuple,
    table: Table,
    factors: Factors,
    bias: View,
    outputs: Outputs,
    problem: Record,
    config: Record,
) -> None:
    """`ctas` has this one's index among those that multiply, and their count."""
    update_steps: gl.constexpr = (
        0 if factors.hidden is None else k_steps(factors.hidden.layout, config.block_k)
    )
    steps: gl.constexpr = k_steps(factors.x.layout, config.block_k) + update_steps
    width: gl.constexpr = outputs.y.layout.shape[1]
    column_tiles: gl.constexpr = column_tile_count(width, config.block_n, problem.gating)
    dtype: gl.constexpr = factors.w.data.dtype
    left = allocate_operand(dtype, (config.block_m, config.block_k), config.stages, problem.gathers)
    if problem.transposed:
        right = allocate_operand(dtype, (config.block_n, config.block_k), config.stages, False)
    else:
        right = allocate_operand(dtype, (config.block_k, config.block_n), config.stages, False)
    gl.warp_specialize(
        [
            (_consumer, (grid, ctas, table, bias, outputs, steps, (left, right), problem, config)),
            (_producer, (grid, ctas, table, factors, column_tiles, (left, right), problem, config)),
        ],
        producer_warps(problem.gathers),
        [40],
    )


@gluon.jit
def grouped_gemm_sm90(
    grid: Record,
    table: Table,
    factors: Factors,
    bias: View,
    outputs: Outputs,
    problem: Record,
    config: Record,
) -> None:
    cta, others = gl.program_id(0), 0
    if factors.a is not None:
        others = projectors(config)
        cta = take_role(factors.ready, 0, others)
    if factors.a is not None and cta < others:
        project(
            grid, cta, table, factors.x, factors.a, factors.hidden, factors.ready, problem, config
        )
    else:
        ctas = (cta - others, gl.num_programs(0) - others)
        _multiply_tiles(grid, ctas, table, factors, bias, outputs, problem, config)
