"""`hidden = scale * (x @ a)` on the few processors that the matmul's waves of tiles leave idle.

As a launch of its own it would be bound by memory, and the matrix units would wait for it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fused._device.sm90.flags import raise_flag
from jax_fused._device.sm90.pipeline import allocate_ring, allocate_tiles, write
from jax_fused._device.sm90.wgmma import accumulator_layout
from jax_fused._device.view import View
from jax_fused._ops.lora.kernels.hopper_products import finish, load_product, start_step, steps_of

_STAGES = gl.constexpr(8)


@gluon.jit
def projectors(tiles: gl.constexpr) -> gl.tensor:
    """How many programs do this. A slice of a GPU may run far fewer than were planned."""
    return gl.minimum(tiles.projectors, gl.num_programs(0) // 2)


@gluon.jit
def _place(grid: gl.constexpr, item: gl.tensor, ready: View) -> gl.tuple:
    """A work item of its vmap element, and its tile of rows."""
    row_tiles: gl.constexpr = ready.layout.size - 1
    return item // row_tiles * grid.shape[0], item % row_tiles


@gluon.jit
def _load(
    grid: gl.constexpr,
    program: gl.tensor,
    x: View,
    a: View,
    ready: View,
    rings: gl.tuple,
    count: gl.constexpr,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    turn = 0
    for item in range(program, count, projectors(tiles)):
        work, tile = _place(grid, item, ready)
        turn = load_product((x, a), rings, turn, work, tile * tiles.rows, 0, problem, tiles)


@gluon.jit
def _compute(
    grid: gl.constexpr,
    program: gl.tensor,
    hidden: View,
    ready: View,
    rings: gl.tuple,
    count: gl.constexpr,
    steps: gl.constexpr,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    layout: gl.constexpr = accumulator_layout(tiles.warps, tiles.depth)
    staging = allocate_tiles(hidden, 1).index(0)
    turn = 0
    for item in range(program, count, projectors(tiles)):
        work, tile = _place(grid, item, ready)
        sums = gl.zeros([tiles.rows, tiles.depth], gl.float32, layout)
        running = start_step(sums, rings, turn, problem, False)
        sums, turn = finish(running, rings, turn, steps - 1, problem)
        write(hidden, (tile * tiles.rows, 0), work, staging, sums * problem.scale)
        raise_flag(ready, tile, work)


@gluon.jit
def project(
    grid: gl.constexpr,
    program: gl.tensor,
    x: View,
    a: View,
    hidden: View,
    ready: View,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> None:
    """The rank is at most the depth of one step."""
    count: gl.constexpr = grid.total // grid.shape[0] * (ready.layout.size - 1)
    steps: gl.constexpr = steps_of(x.layout, tiles.depth)
    rings = (allocate_ring(x, _STAGES, 1), allocate_ring(a, _STAGES, 1))
    gl.warp_specialize(
        [
            (_compute, (grid, program, hidden, ready, rings, count, steps, problem, tiles)),
            (_load, (grid, program, x, a, ready, rings, count, problem, tiles)),
        ],
        [1],
        [40],
    )
