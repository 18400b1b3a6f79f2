"""The CTAs of the grouped GEMM that compute an adapter's `hidden = scale * (x @ a)` for the others.

As a launch of its own, that product is memory-bound, and the tensor cores wait for it. Here a few
SMs stream x a little ahead of the rest, which then find it in L2. gemm.py has the warp roles.

`ready` has the flags of `take_role`, and then one for each tile of rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fused._device.compat import Record
from jax_fused._device.sm90.flags import set_flag, wait_flag
from jax_fused._device.sm90.pipeline import (
    allocate_pipeline,
    allocate_tiles,
    producer_load,
    store_tile,
)
from jax_fused._device.sm90.wgmma import accumulator_layout
from jax_fused._device.view import View
from jax_fused._gemm.kernels.sm90_mainloop import finish, k_steps, projectors, start_step
from jax_fused._ops.grouped.kernels.sm90.operands import corner_in_hidden, find_rows_of_x, load_x
from jax_fused._ops.grouped.kernels.tiles import Table, Tile, row_tile_count, tile_at

_STAGES = gl.constexpr(8)


@gluon.jit
def wait_for_hidden(ready: View, tile: Tile, work: gl.tensor, config: Record) -> None:
    wait_flag(ready, 1 + config.projector_ctas + tile.slot, work)


@gluon.jit
def _producer(
    grid: Record,
    cta: gl.tensor,
    table: Table,
    x: View,
    a: View,
    pipelines: gl.tuple,
    problem: Record,
    config: Record,
) -> None:
    state = 0
    for element in range(grid.elements):
        work = element * grid.shape[0]
        row_tiles = row_tile_count(table, work)
        for slot in range(cta, row_tiles, projectors(config)):
            tile = tile_at(table, slot, row_tiles, 1, work, config)
            rows = find_rows_of_x(table.order, tile, work, problem, config)
            for k_idx in range(0, x.layout.shape[1], config.block_k):
                load_x(pipelines[0], state, x, rows, k_idx, work, problem)
                corner = (tile.group, 0, k_idx) if problem.transposed else (tile.group, k_idx, 0)
                producer_load(pipelines[1], state, a, corner, work)
                state += 1


@gluon.jit
def _consumer(
    grid: Record,
    cta: gl.tensor,
    table: Table,
    hidden: View,
    ready: View,
    steps: gl.constexpr,
    pipelines: gl.tuple,
    problem: Record,
    config: Record,
) -> None:
    layout: gl.constexpr = accumulator_layout(config.num_warps, config.block_k)
    staging = allocate_tiles(hidden, 1).index(0)
    state = 0
    for element in range(grid.elements):
        work = element * grid.shape[0]
        row_tiles = row_tile_count(table, work)
        for slot in range(cta, row_tiles, projectors(config)):
            acc = gl.zeros([config.block_m, config.block_k], gl.float32, layout)
            running = start_step(acc, pipelines, state, problem, False)
            tile = tile_at(table, slot, row_tiles, 1, work, config)
            acc, state = finish(running, pipelines, state, steps - 1, problem)
            corner = corner_in_hidden(tile, gl.to_tensor(0), config)
            store_tile(hidden, corner, work, staging, acc * problem.scale)
            set_flag(ready, 1 + config.projector_ctas + slot, work)


@gluon.jit
def project(
    grid: Record,
    cta: gl.tensor,
    table: Table,
    x: View,
    a: View,
    hidden: View,
    ready: View,
    problem: Record,
    config: Record,
) -> None:
    """The rank is at most `block_k`, and x is not gathered: one SM does that too slowly."""
    steps: gl.constexpr = k_steps(x.layout, config.block_k)
    pipelines = (allocate_pipeline(x, _STAGES, 1), allocate_pipeline(a, _STAGES, 1))
    gl.warp_specialize(
        [
            (_consumer, (grid, cta, table, hidden, ready, steps, pipelines, problem, config)),
            (_producer, (grid, cta, table, x, a, pipelines, problem, config)),
        ],
        [1],
        [40],
    )
