"""One tile of a product on Hopper: one warp fills two rings, and a math group empties them."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jax_fused._device.sm90.pipeline import acquire, fill, release
from jax_fused._device.view import Layout


@gluon.constexpr_function
def steps_of(left: Layout, depth: int) -> int:
    return (left.shape[1] + depth - 1) // depth


@gluon.jit
def load_product(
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
def start_step(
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
def advance(
    running: gl.base_value,
    rings: gl.tuple,
    turn: gl.tensor,
    steps: gl.constexpr,
    problem: gl.constexpr,
) -> gl.tuple:
    """Starts more steps. Before and after, the step of `turn` is the one that is running."""
    for _ in range(steps):
        running = start_step(running, rings, turn + 1, problem, True)
        warpgroup_mma_wait(1, deps=[running])
        release(rings[0], turn)
        release(rings[1], turn)
        turn += 1
    return running, turn


@gluon.jit
def finish(
    running: gl.base_value,
    rings: gl.tuple,
    turn: gl.tensor,
    steps: gl.constexpr,
    problem: gl.constexpr,
) -> gl.tuple:
    """The sums after so many more steps, and the next product's turn."""
    running, turn = advance(running, rings, turn, steps, problem)
    total = warpgroup_mma_wait(0, deps=[running])
    release(rings[0], turn)
    release(rings[1], turn)
    return total, turn + 1
