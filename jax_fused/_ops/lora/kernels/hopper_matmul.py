"""The adapted matmul for Hopper: persistent, with one warp that loads and groups that compute.

The update is only more steps of the base matmul: tiles of `hidden` and `b` follow those of `x` and
`w` through the same rings. With noise they go first, so that the update is masked alone.
Given `a`, the first few programs to arrive compute `hidden` for the others.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_fused._device.sm90.flags import arrival, await_flag
from jax_fused._device.sm90.pipeline import allocate_ring, allocate_tiles, write
from jax_fused._device.sm90.wgmma import accumulator_layout, rounded_here
from jax_fused._device.view import View
from jax_fused._ops.lora.kernels.entries import Epilogue, Noise, dropped, finished, load_epilogue
from jax_fused._ops.lora.kernels.hopper_products import (
    advance,
    finish,
    load_product,
    start_step,
    steps_of,
)
from jax_fused._ops.lora.kernels.hopper_projection import project, projectors
from jax_fused._ops.lora.kernels.order import tile_origin


@gluon.jit
def _share(grid: gl.constexpr, program: gl.tensor, tiles: gl.constexpr) -> gl.tuple:
    """The range of this program's tiles, counted over all vmap elements."""
    count: gl.constexpr = grid.total // grid.shape[0] * (grid.shape[0] - tiles.projectors)
    return program - projectors(tiles), count, gl.num_programs(0) - projectors(tiles)


@gluon.jit
def _work_item(grid: gl.constexpr, tile: gl.tensor, tiles: gl.constexpr) -> gl.tensor:
    """Each element's grid ends with items that are only there to start the projectors."""
    return tile + tile // (grid.shape[0] - tiles.projectors) * tiles.projectors


@gluon.jit
def _load(
    grid: gl.constexpr,
    program: gl.tensor,
    products: gl.tuple,
    ready: View,
    rings: gl.tuple,
    output: gl.constexpr,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    turn = 0
    first, count, stride = _share(grid, program, tiles)
    for tile in range(first, count, stride):
        work = _work_item(grid, tile, tiles)
        row, column = tile_origin(grid, work, output, tiles)
        for product in gl.static_range(len(products)):
            if ready is not None and product == 1:
                await_flag(ready, row // tiles.rows, work)
            turn = load_product(products[product], rings, turn, work, row, column, problem, tiles)


@gluon.jit
def _write_part(
    y: View,
    at: gl.tuple,
    staging: gl.shared_memory_descriptor,
    tile: gl.tensor,
    part: gl.constexpr,
) -> None:
    """`at` is a row, a column and a work item. Half a staging tile leaves room for more loads."""
    width: gl.constexpr = staging.shape[2]
    if width < tile.shape[1]:
        tile = gl.split(tile.reshape([tile.shape[0], 2, width]).permute((0, 2, 1)))[part]
    tma.store_wait(0)
    write(y, (at[0], at[1] + part * width), at[2], staging, tile)


@gluon.jit
def _compute(
    grid: gl.constexpr,
    program: gl.tensor,
    epilogue: Epilogue,
    noise: Noise,
    y: View,
    total: View,
    rings: gl.tuple,
    masked_steps: gl.constexpr,
    steps: gl.constexpr,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    layout: gl.constexpr = accumulator_layout(tiles.warps, tiles.columns)
    staging = allocate_tiles(y, 1).index(0)
    turn = 0
    first, count, stride = _share(grid, program, tiles)
    # A tile is written while the next one's first steps run. The first write misses y.
    done = gl.zeros([tiles.rows, tiles.columns], staging.dtype, layout)
    done_at = (gl.to_tensor(y.layout.shape[0]), gl.to_tensor(0), gl.to_tensor(0))
    first_steps: gl.constexpr = masked_steps if masked_steps > 0 else steps
    between: gl.constexpr = min(tiles.output_parts, first_steps) - 1
    for tile in range(first, count, stride):
        work = _work_item(grid, tile, tiles)
        row, column = tile_origin(grid, work, y.layout, tiles)
        sums = gl.zeros([tiles.rows, tiles.columns], gl.float32, layout)
        running = start_step(sums, rings, turn, problem, False)
        _write_part(y, done_at, staging, done, 0)
        if tiles.output_parts == 2:
            running, turn = advance(running, rings, turn, between, problem)
            _write_part(y, done_at, staging, done, 1)
        sums, turn = finish(running, rings, turn, first_steps - 1 - between, problem)
        columns = column + gl.arange(0, tiles.columns, gl.SliceLayout(0, layout))
        if masked_steps > 0:
            tokens = row + gl.arange(0, tiles.rows, gl.SliceLayout(1, layout))
            sums = dropped(sums, noise, tokens[:, None], columns[None, :], work, problem)
            running = start_step(sums, rings, turn, problem, True)
            sums, turn = finish(running, rings, turn, steps - masked_steps - 1, problem)
        done_at = (row, column, work)
        if total is not None:
            for part in gl.static_range(tiles.output_parts):
                _write_part(total, done_at, staging, sums.to(staging.dtype), part)
        sums = finished(sums, epilogue, load_epilogue(epilogue, columns, work), problem)
        done = rounded_here(sums, staging.dtype)
    for part in gl.static_range(tiles.output_parts):
        _write_part(y, done_at, staging, done, part)
    tma.store_wait(0)


@gluon.jit
def _multiply_tiles(
    grid: gl.constexpr,
    program: gl.tensor,
    x: View,
    w: View,
    hidden: View,
    ready: View,
    b: View,
    epilogue: Epilogue,
    noise: Noise,
    y: View,
    total: View,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    update_steps: gl.constexpr = 0 if hidden is None else steps_of(hidden.layout, tiles.depth)
    masked_steps: gl.constexpr = 0 if noise.token_noise is None else update_steps
    steps: gl.constexpr = steps_of(x.layout, tiles.depth) + update_steps
    if hidden is None:
        products = ((x, w),)
    elif masked_steps > 0:
        products = ((hidden, b), (x, w))
    else:
        products = ((x, w), (hidden, b))
    rings = (allocate_ring(x, tiles.stages, 1), allocate_ring(w, tiles.stages, 1))
    gl.warp_specialize(
        [
            (
                _compute,
                (
                    grid,
                    program,
                    epilogue,
                    noise,
                    y,
                    total,
                    rings,
                    masked_steps,
                    steps,
                    problem,
                    tiles,
                ),
            ),
            (_load, (grid, program, products, ready, rings, y.layout, problem, tiles)),
        ],
        [1],
        [40],
    )


@gluon.jit
def lora_matmul_hopper(
    grid: gl.constexpr,
    x: View,
    w: View,
    a: View,
    hidden: View,
    ready: View,
    b: View,
    epilogue: Epilogue,
    noise: Noise,
    y: View,
    total: View,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    """With `a`, `hidden` is an output, and `ready` has a flag for each tile of it, and one more."""
    program = gl.program_id(0) if a is None else arrival(ready)
    if a is not None and program < projectors(tiles):
        project(grid, program, x, a, hidden, ready, problem, tiles)
    else:
        _multiply_tiles(
            grid, program, x, w, hidden, ready, b, epilogue, noise, y, total, problem, tiles
        )
