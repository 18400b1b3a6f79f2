"""LoRA matmul for Hopper: persistent, with one warp that loads and groups that compute.

The update is only more steps of the base matmul: tiles of `hidden` and `b` follow those of `x` and
`w` through the same rings.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from jax_fused._lora.kernels.order import tile_origin
from jax_fused._triton.addressing import load
from jax_fused._triton.arguments import View
from jax_fused._triton.hopper import acquire, allocate_ring, allocate_tiles, fill, release, write
from jax_fused._triton.warp_groups import accumulator_layout


@gluon.jit
def _load(
    grid: gl.constexpr,
    products: gl.tuple,
    rings: gl.tuple,
    output: gl.constexpr,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    turn = 0
    for work in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        row, column = tile_origin(grid, work, output, tiles)
        for product in gl.static_range(len(products)):
            turn = _load_product(products[product], rings, turn, work, row, column, problem, tiles)


@gluon.jit
def _load_product(
    factors: gl.tuple,
    rings: gl.tuple,
    turn: gl.tensor,
    work: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> gl.tensor:
    for inner in range(0, factors[0].layout.shape[1], tiles.depth):
        fill(rings[0], turn, factors[0], (row, inner), work)
        if problem.transposed:
            fill(rings[1], turn, factors[1], (column, inner), work)
        else:
            fill(rings[1], turn, factors[1], (inner, column), work)
        turn += 1
    return turn


@gluon.jit
def _start_step(
    total: gl.base_value,
    rings: gl.tuple,
    turn: gl.tensor,
    problem: gl.constexpr,
    adds: gl.constexpr,
) -> Any:
    left, right = acquire(rings[0], turn), acquire(rings[1], turn)
    if problem.transposed:
        right = right.permute((1, 0))
    return warpgroup_mma(left, right, total, use_acc=adds, is_async=True)


@gluon.jit
def _write_tile(
    y: View,
    at: gl.tuple,
    work: gl.tensor,
    staging: gl.shared_memory_descriptor,
    total: gl.tensor,
    parts: gl.constexpr,
) -> None:
    """Half a staging tile leaves room for one more stage of loads."""
    if parts == 1:
        tma.store_wait(0)
        write(y, at, work, staging, total)
    else:
        width: gl.constexpr = total.shape[1] // 2
        left, right = gl.split(total.reshape([total.shape[0], 2, width]).permute((0, 2, 1)))
        _write_tile(y, at, work, staging, left, parts // 2)
        _write_tile(y, (at[0], at[1] + width), work, staging, right, parts // 2)


@gluon.jit
def _compute(
    grid: gl.constexpr,
    bias: View,
    y: View,
    rings: gl.tuple,
    steps: gl.constexpr,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    layout: gl.constexpr = accumulator_layout(tiles.warps, tiles.columns)
    staging = allocate_tiles(y, 1).index(0)
    turn = 0
    for work in range(gl.program_id(0), grid.total, gl.num_programs(0)):
        row, column = tile_origin(grid, work, y.layout, tiles)
        unused = gl.zeros([tiles.rows, tiles.columns], gl.float32, layout)
        running = _start_step(unused, rings, turn, problem, False)
        for _ in range(steps - 1):
            running = _start_step(running, rings, turn + 1, problem, True)
            warpgroup_mma_wait(1, deps=[running])
            release(rings[0], turn)
            release(rings[1], turn)
            turn += 1
        total = warpgroup_mma_wait(0, deps=[running])
        release(rings[0], turn)
        release(rings[1], turn)
        turn += 1
        if bias is not None:
            columns = column + gl.arange(0, tiles.columns, gl.SliceLayout(0, layout))
            total += load(bias, (columns,), work).to(gl.float32)[None, :]
        _write_tile(y, (row, column), work, staging, total.to(staging.dtype), tiles.output_parts)
    tma.store_wait(0)


@gluon.jit
def lora_matmul_hopper(
    grid: gl.constexpr,
    x: View,
    w: View,
    hidden: View,
    b: View,
    bias: View,
    y: View,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    base_steps: gl.constexpr = (x.layout.shape[1] + tiles.depth - 1) // tiles.depth
    steps: gl.constexpr = base_steps + (hidden.layout.shape[1] + tiles.depth - 1) // tiles.depth
    rings = (allocate_ring(x, tiles.stages, 1), allocate_ring(w, tiles.stages, 1))
    gl.warp_specialize(
        [
            (_compute, (grid, bias, y, rings, steps, problem, tiles)),
            (_load, (grid, ((x, w), (hidden, b)), rings, y.layout, problem, tiles)),
        ],
        [1],
        [40],
    )
