"""The GEMM for Hopper: persistent and warp-specialised, with TMA and wgmma.

The low-rank update is only more steps of the main loop: tiles of `hidden` and `b` follow those of
`x` and `w` through the same pipelines. With dropout they go first, so that they are masked alone.
A tile's output is stored while the next tile's first steps run.

The first few CTAs to arrive may be projectors, which compute `hidden = scale * (x @ a)` for
the others. They use the SMs that the waves of tiles leave idle. As a launch of its own, that
product would be memory-bound, and the tensor cores would wait for it.

Warp roles, in both kinds of CTA
    Producer, 1 warp: loads the left and right operands with TMA.
    Consumer, 4 or 8 warps: runs the wgmma main loop and the epilogue, and stores with TMA.

Barriers                  arrives                  waits
    pipelines[i].full     TMA                      consumer
    pipelines[i].empty    consumer                 producer
    ready[row tile]       a projector's consumer   other CTAs' producers, before they load `hidden`

Budget
    Shared memory holds `stages` tiles of each operand, and one staging tile. The largest config
    takes 4 x (16 + 32) + 32 of 227 KiB, and so stores its output in two halves.
    Registers per thread: 40 for the producer. The consumer has the rest.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_fused._device.addressing import is_one
from jax_fused._device.compat import Record
from jax_fused._device.sm90.flags import set_flag, take_role, wait_flag
from jax_fused._device.sm90.pipeline import (
    allocate_pipeline,
    allocate_tiles,
    store_tile,
)
from jax_fused._device.sm90.wgmma import accumulator_layout, materialize_as
from jax_fused._device.view import View
from jax_fused._gemm.kernels.dropout import Noise, apply_dropout
from jax_fused._gemm.kernels.scheduler import tile_origin
from jax_fused._gemm.kernels.sm90_mainloop import (
    advance,
    finish,
    k_steps,
    load_product,
    projectors,
    start_step,
    write_part,
)

_PROJECTION_STAGES = gl.constexpr(8)


@gluon.jit
def _row_tiles(ready: View, config: Record) -> gl.tensor:
    return ready.layout.shape[0] - 1 - config.projector_ctas


@gluon.jit
def _projection_tile(grid: Record, item: gl.tensor, ready: View, config: Record) -> gl.tuple:
    """A work item of its vmap element, and its tile of rows."""
    if is_one(grid.elements):
        return item * 0, item
    else:
        row_tiles = _row_tiles(ready, config)
        return item // row_tiles * grid.shape[0], item % row_tiles


@gluon.jit
def _projection_producer(
    grid: Record,
    cta: gl.tensor,
    x: View,
    a: View,
    ready: View,
    pipelines: gl.tuple,
    problem: Record,
    config: Record,
) -> None:
    state = 0
    for item in range(cta, grid.elements * _row_tiles(ready, config), projectors(config)):
        work, tile = _projection_tile(grid, item, ready, config)
        state = load_product(
            (x, a), pipelines, state, work, tile * config.block_m, 0, problem, config
        )


@gluon.jit
def _projection_consumer(
    grid: Record,
    cta: gl.tensor,
    hidden: View,
    ready: View,
    pipelines: gl.tuple,
    steps: gl.constexpr,
    problem: Record,
    config: Record,
) -> None:
    layout: gl.constexpr = accumulator_layout(config.num_warps, config.block_k)
    staging = allocate_tiles(hidden, 1).index(0)
    state = 0
    for item in range(cta, grid.elements * _row_tiles(ready, config), projectors(config)):
        work, tile = _projection_tile(grid, item, ready, config)
        acc = gl.zeros([config.block_m, config.block_k], gl.float32, layout)
        running = start_step(acc, pipelines, state, problem, False)
        acc, state = finish(running, pipelines, state, steps - 1, problem)
        store_tile(hidden, (tile * config.block_m, 0), work, staging, acc * problem.scale)
        set_flag(ready, tile, work)


@gluon.jit
def _project(
    grid: Record,
    cta: gl.tensor,
    x: View,
    a: View,
    hidden: View,
    ready: View,
    problem: Record,
    config: Record,
) -> None:
    """The rank is at most `block_k`."""
    steps: gl.constexpr = k_steps(x.layout, config.block_k)
    pipelines = (
        allocate_pipeline(x, _PROJECTION_STAGES, 1),
        allocate_pipeline(a, _PROJECTION_STAGES, 1),
    )
    gl.warp_specialize(
        [
            (
                _projection_consumer,
                (grid, cta, hidden, ready, pipelines, steps, problem, config),
            ),
            (_projection_producer, (grid, cta, x, a, ready, pipelines, problem, config)),
        ],
        [1],
        [40],
    )


@gluon.jit
def _tile_range(grid: Record, cta: gl.tensor, config: Record) -> gl.tuple:
    """The range of this CTA's tiles, counted over all vmap elements."""
    count = grid.elements * (grid.shape[0] - config.projector_ctas)
    return cta - projectors(config), count, gl.num_programs(0) - projectors(config)


@gluon.jit
def _work_item(grid: Record, tile: gl.tensor, config: Record) -> gl.tensor:
    """Each element's grid ends with items that are only there to start the projectors."""
    if not is_one(grid.elements):
        tile += tile // (grid.shape[0] - config.projector_ctas) * config.projector_ctas
    return tile


@gluon.jit
def _producer(
    grid: Record,
    cta: gl.tensor,
    products: gl.tuple,
    ready: View,
    pipelines: gl.tuple,
    output: Record,
    problem: Record,
    config: Record,
) -> None:
    state = 0
    first, count, stride = _tile_range(grid, cta, config)
    for tile in range(first, count, stride):
        work = _work_item(grid, tile, config)
        row, column = tile_origin(grid, work, output.shape, problem, config)
        for product in gl.static_range(len(products)):
            if ready is not None and product == 1:
                if config.projector_ctas > 0:
                    wait_flag(ready, row // config.block_m, work)
            state = load_product(
                products[product], pipelines, state, work, row, column, problem, config
            )


@gluon.jit
def _consumer(
    grid: Record,
    cta: gl.tensor,
    epilogue_args: gl.tuple,
    noise: Noise,
    y: View,
    total: View,
    pipelines: gl.tuple,
    masked_steps: gl.constexpr,
    steps: gl.constexpr,
    epilogue: Record,
    problem: Record,
    config: Record,
) -> None:
    layout: gl.constexpr = accumulator_layout(config.num_warps, config.block_n)
    staging = allocate_tiles(y, 1).index(0)
    state = 0
    first, count, stride = _tile_range(grid, cta, config)
    # A tile is written while the next one's first steps run. The first write misses y.
    done = gl.zeros([config.block_m, config.block_n], staging.dtype, layout)
    done_at, done_work = (gl.to_tensor(y.layout.shape[0]), gl.to_tensor(0)), gl.to_tensor(0)
    first_steps: gl.constexpr = masked_steps if masked_steps > 0 else steps
    between: gl.constexpr = min(config.epilogue_subtiles, first_steps) - 1
    for tile in range(first, count, stride):
        work = _work_item(grid, tile, config)
        row, column = tile_origin(grid, work, y.layout.shape, problem, config)
        acc = gl.zeros([config.block_m, config.block_n], gl.float32, layout)
        running = start_step(acc, pipelines, state, problem, False)
        write_part(y, done_at, done_work, staging, done, 0, problem.adds)
        if config.epilogue_subtiles == 2:
            running, state = advance(running, pipelines, state, between, problem)
            write_part(y, done_at, done_work, staging, done, 1, problem.adds)
        acc, state = finish(running, pipelines, state, first_steps - 1 - between, problem)
        columns = column + gl.arange(0, config.block_n, gl.SliceLayout(0, layout))
        rows = row + gl.arange(0, config.block_m, gl.SliceLayout(1, layout))
        if masked_steps > 0:
            acc = apply_dropout(acc, noise, rows[:, None], columns[None, :], work, problem)
            running = start_step(acc, pipelines, state, problem, True)
            acc, state = finish(running, pipelines, state, steps - masked_steps - 1, problem)
        done_at, done_work = (row, column), work
        if total is not None:
            for part in gl.static_range(config.epilogue_subtiles):
                write_part(total, done_at, work, staging, acc.to(staging.dtype), part)
        loaded = epilogue.load(epilogue_args, rows, columns, work)
        acc = epilogue.apply(acc, epilogue_args, loaded, epilogue)
        done = materialize_as(acc, staging.dtype)
    for part in gl.static_range(config.epilogue_subtiles):
        write_part(y, done_at, done_work, staging, done, part, problem.adds)
    tma.store_wait(0)


@gluon.jit
def _multiply_tiles(
    grid: Record,
    cta: gl.tensor,
    x: View,
    w: View,
    hidden: View,
    ready: View,
    b: View,
    epilogue_args: gl.tuple,
    noise: Noise,
    y: View,
    total: View,
    epilogue: Record,
    problem: Record,
    config: Record,
) -> None:
    update_steps: gl.constexpr = 0 if hidden is None else k_steps(hidden.layout, config.block_k)
    masked_steps: gl.constexpr = 0 if noise.token_noise is None else update_steps
    steps: gl.constexpr = k_steps(x.layout, config.block_k) + update_steps
    if hidden is None:
        products = ((x, w),)
    elif masked_steps > 0:
        products = ((hidden, b), (x, w))
    else:
        products = ((x, w), (hidden, b))
    pipelines = (allocate_pipeline(x, config.stages, 1), allocate_pipeline(w, config.stages, 1))
    gl.warp_specialize(
        [
            (
                _consumer,
                (
                    grid,
                    cta,
                    epilogue_args,
                    noise,
                    y,
                    total,
                    pipelines,
                    masked_steps,
                    steps,
                    epilogue,
                    problem,
                    config,
                ),
            ),
            (_producer, (grid, cta, products, ready, pipelines, y.layout, problem, config)),
        ],
        [1],
        [40],
    )


@gluon.jit
def gemm_sm90(
    grid: Record,
    x: View,
    w: View,
    a: View,
    hidden: View,
    ready: View,
    b: View,
    epilogue_args: gl.tuple,
    noise: Noise,
    addend: View,
    y: View,
    total: View,
    epilogue: Record,
    problem: Record,
    config: Record,
) -> None:
    """With projectors, `hidden` is an output, and `ready` has each row tile's flag, then roles.

    y takes the place of any `addend`. TMA adds to each entry once, so every run has the same bits.
    """
    cta = gl.program_id(0)
    if a is not None:
        if config.projector_ctas > 0:
            cta = take_role(ready, _row_tiles(ready, config), projectors(config))
    if a is not None and cta < projectors(config):
        _project(grid, cta, x, a, hidden, ready, problem, config)
    else:
        _multiply_tiles(
            grid,
            cta,
            x,
            w,
            hidden,
            ready,
            b,
            epilogue_args,
            noise,
            y,
            total,
            epilogue,
            problem,
            config,
        )
