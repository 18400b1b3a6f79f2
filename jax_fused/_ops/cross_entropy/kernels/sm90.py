"""The GEMM of the logits for Hopper: persistent and warp-specialised, with TMA and wgmma.

Its main loop is that of _gemm/kernels/sm90.py. A tile's exps are stored while the next tile's first
steps run.

Warp roles
    Producer, 1 warp: loads the tiles of x and w, and then of `hidden` and b, with TMA.
    Consumer, 8 warps: runs the wgmma main loop and the tile's softmax, and stores with TMA.

Barriers                  arrives     waits
    pipelines[i].full     TMA         consumer
    pipelines[i].empty    consumer    producer

Budget
    Shared memory: 4 stages x (16 + 32) KiB, and with exps 32 KiB to stage half a tile.
    Registers per thread: 40 for the producer. The consumer has the rest.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_fused._device.addressing import load
from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import allocate_pipeline, allocate_tiles
from jax_fused._device.sm90.wgmma import accumulator_layout, materialize_as
from jax_fused._device.view import View
from jax_fused._gemm.kernels.scheduler import tile_origin
from jax_fused._gemm.kernels.sm90_mainloop import (
    advance,
    finish,
    k_steps,
    load_product,
    start_step,
    write_part,
)
from jax_fused._ops.cross_entropy.kernels.softmax import Addends, Statistics, tile_softmax


@gluon.jit
def _producer(
    grid: Record, products: gl.tuple, pipelines: gl.tuple, problem: Record, config: Record
) -> None:
    state = 0
    tokens = products[0][0].layout.shape[0]
    for work in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        row, column = tile_origin(grid, work, (tokens, problem.words), problem, config)
        for i in gl.static_range(len(products)):
            state = load_product(products[i], pipelines, state, work, row, column, problem, config)


@gluon.jit
def _consumer(
    grid: Record,
    addends: Addends,
    labels: View,
    statistics: Statistics,
    exps: View,
    pipelines: gl.tuple,
    steps: gl.constexpr,
    problem: Record,
    config: Record,
) -> None:
    layout: gl.constexpr = accumulator_layout(config.num_warps, config.block_n)
    between: gl.constexpr = min(2, steps) - 1
    state, tokens = 0, labels.layout.shape[0]
    if exps is not None:  # The first write misses the array.
        staging = allocate_tiles(exps, 1).index(0)
        done = gl.zeros([config.block_m, config.block_n], staging.dtype, layout)
        done_at, done_work = (gl.to_tensor(tokens), gl.to_tensor(0)), gl.to_tensor(0)
    for work in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        row, column = tile_origin(grid, work, (tokens, problem.words), problem, config)
        acc = gl.zeros([config.block_m, config.block_n], gl.float32, layout)
        running = start_step(acc, pipelines, state, problem, False)
        if exps is not None:
            write_part(exps, done_at, done_work, staging, done, 0)
        running, state = advance(running, pipelines, state, between, problem)
        if exps is not None:
            write_part(exps, done_at, done_work, staging, done, 1)
        rows = row + gl.arange(0, config.block_m, gl.SliceLayout(1, layout))
        own = load(labels, (rows,), work)  # Early, so that the main loop hides it.
        acc, state = finish(running, pipelines, state, steps - 1 - between, problem)
        offsets = gl.arange(0, config.block_n, gl.SliceLayout(0, layout))
        acc = tile_softmax(acc, addends, statistics, own, rows, column, offsets, work, problem)
        if exps is not None:
            done, done_at, done_work = materialize_as(acc, staging.dtype), (row, column), work
    if exps is not None:
        for part in gl.static_range(2):
            write_part(exps, done_at, done_work, staging, done, part)
        tma.store_wait(0)


@gluon.jit
def cross_entropy_logits_sm90(
    grid: Record,
    x: View,
    w: View,
    hidden: View,
    b: View,
    addends: Addends,
    labels: View,
    statistics: Statistics,
    exps: View,
    problem: Record,
    config: Record,
) -> None:
    update_steps: gl.constexpr = 0 if hidden is None else k_steps(hidden.layout, config.block_k)
    steps: gl.constexpr = k_steps(x.layout, config.block_k) + update_steps
    if hidden is None:
        products = ((x, w),)
    else:
        products = ((x, w), (hidden, b))
    pipelines = (allocate_pipeline(x, config.stages, 1), allocate_pipeline(w, config.stages, 1))
    gl.warp_specialize(
        [
            (
                _consumer,
                (grid, addends, labels, statistics, exps, pipelines, steps, problem, config),
            ),
            (_producer, (grid, products, pipelines, problem, config)),
        ],
        [1],
        [40],
    )
