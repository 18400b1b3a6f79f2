"""Each group's `left.T @ right` on Hopper: the dense GEMM's main loop, over the group's rows.

A step that a group does not fill must hold no other group's rows, which may be NaN. Both operands
are windowed, so TMA itself pads that step with zeros. An empty group takes one step of them.

Warp roles
    Producer, 1 warp: loads both operands with TMA. To gather one of them it has 4 warps, which load
        that one with cp.async.
    Consumer, 8 warps: runs the wgmma main loop, and stores a tile with TMA while the next one runs.

Barriers                  arrives                            waits
    pipelines[i].full     TMA, or each thread's cp.async     consumer
    pipelines[i].empty    consumer                           producer

Budget
    Shared memory: 4 x (16 + 32) KiB for the stages, and 32 for half a tile of the result, of 227.
    Registers per thread: 56 for the producer, and 224 for the consumer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_fused._device.addressing import coordinates, load
from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import allocate_tiles, producer_load, window_of
from jax_fused._device.sm90.wgmma import accumulator_layout, materialize_as
from jax_fused._device.view import View
from jax_fused._gemm.kernels.sm90_mainloop import advance, finish, start_step, write_part
from jax_fused._ops.grouped.kernels.sm90.operands import (
    allocate_operand,
    gather,
    load_choices,
    producer_warps,
)


@gluon.jit
def _work_tile(grid: Record, edges: View, work: gl.tensor, config: Record) -> gl.tuple:
    """Its corner in `d_w`, its group's first row and stop, and its steps."""
    group, row_tile, column_tile = coordinates(grid, work)
    first, stop = load(edges, (group,), work), load(edges, (group + 1,), work)
    corner = (group, row_tile * config.block_m, column_tile * config.block_n)
    return corner, first, stop, gl.maximum(gl.cdiv(stop - first, config.block_k), 1)


@gluon.jit
def _step_rows(start: gl.tensor, stop: gl.tensor, config: Record) -> gl.tuple:
    return start, gl.minimum(start + config.block_k, stop)


@gluon.jit
def _load_choices(order: View, rows: gl.tuple, work: gl.tensor, config: Record) -> gl.tuple:
    """In the places where the other side's window puts these rows."""
    window, within = window_of(rows, config.block_k)
    return load_choices(order, window + within, rows, config.block_k, work)


@gluon.jit
def _producer(
    grid: Record,
    edges: View,
    order: View,
    sides: gl.tuple,
    pipelines: gl.tuple,
    problem: Record,
    config: Record,
) -> None:
    state = 0
    for work in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        corner, first, stop, steps = _work_tile(grid, edges, work, config)
        if order is not None:
            coming = _load_choices(order, _step_rows(first, stop, config), work, config)
        for step in range(steps):
            start = first + step * config.block_k
            if order is not None:  # A step ahead, so that the gather does not wait for them.
                choices = coming
                following = _step_rows(start + config.block_k, stop, config)
                coming = _load_choices(order, following, work, config)
            window, within = window_of(_step_rows(start, stop, config), config.block_k)
            for side in gl.static_range(2):
                pipeline, column = pipelines[side], corner[1 + side]
                if problem.gathered_side == side:
                    gather(pipeline, state, sides[side], choices, column, work, problem)
                else:
                    producer_load(pipeline, state, sides[side], (window, within, column), work)
            state += 1


@gluon.jit
def _consumer(
    grid: Record, edges: View, d_w: View, pipelines: gl.tuple, problem: Record, config: Record
) -> None:
    layout: gl.constexpr = accumulator_layout(config.num_warps, config.block_n)
    staging = allocate_tiles(d_w, 1).index(0)
    state, zero = 0, gl.to_tensor(0)
    # The first write misses `d_w`.
    done = gl.zeros([config.block_m, config.block_n], staging.dtype, layout)
    done_at, done_work = (zero, gl.to_tensor(d_w.layout.shape[1]), zero), zero
    for work in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        acc = gl.zeros([config.block_m, config.block_n], gl.float32, layout)
        running = start_step(acc, pipelines, state, problem, False)
        corner, _, _, steps = _work_tile(grid, edges, work, config)
        write_part(d_w, done_at, done_work, staging, done, 0)
        between = gl.minimum(steps - 1, 2)
        running, state = advance(running, pipelines, state, between, problem)
        write_part(d_w, done_at, done_work, staging, done, 1)
        acc, state = finish(running, pipelines, state, steps - 1 - between, problem)
        done, done_at, done_work = materialize_as(acc, staging.dtype), corner, work
    for part in gl.static_range(2):
        write_part(d_w, done_at, done_work, staging, done, part)
    tma.store_wait(0)


@gluon.jit
def grouped_weight_gradient_sm90(
    grid: Record,
    edges: View,
    order: View,
    left: View,
    right: View,
    d_w: View,
    problem: Record,
    config: Record,
) -> None:
    dtype: gl.constexpr = d_w.data.dtype
    pipelines = (
        allocate_operand(
            dtype, (config.block_k, config.block_m), config.stages, problem.gathered_side == 0
        ),
        allocate_operand(
            dtype, (config.block_k, config.block_n), config.stages, problem.gathered_side == 1
        ),
    )
    gl.warp_specialize(
        [
            (_consumer, (grid, edges, d_w, pipelines, problem, config)),
            (_producer, (grid, edges, order, (left, right), pipelines, problem, config)),
        ],
        producer_warps(order is not None),
        [56],
    )
