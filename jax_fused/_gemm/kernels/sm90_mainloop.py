"""The main loop of a Hopper GEMM: TMA loads and wgmma steps over two pipelines, and the store.

One step is always running. So a consumer can do other work between two of them, such as to store
the tile before, and the tensor cores do not wait.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from jax_fused._device.compat import Record
from jax_fused._device.numerics import halves
from jax_fused._device.sm90.pipeline import (
    consumer_release,
    consumer_wait,
    producer_load,
    store_tile,
)
from jax_fused._device.view import Layout, View


@gluon.constexpr_function
def k_steps(left: Layout, block_k: int) -> int:
    return (left.shape[1] + block_k - 1) // block_k


@gluon.jit
def projectors(config: Record) -> gl.tensor:
    """How many CTAs project. A MIG slice may run far fewer than were planned."""
    return gl.minimum(config.projector_ctas, gl.num_programs(0) // 2)


@gluon.jit
def load_product(
    factors: gl.tuple,
    pipelines: gl.tuple,
    state: gl.tensor,
    work: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    problem: Record,
    config: Record,
) -> gl.tensor:
    for k_idx in range(0, factors[0].layout.shape[1], config.block_k):
        producer_load(pipelines[0], state, factors[0], (row, k_idx), work)
        if problem.transposed:
            producer_load(pipelines[1], state, factors[1], (column, k_idx), work)
        else:
            producer_load(pipelines[1], state, factors[1], (k_idx, column), work)
        state += 1
    return state


@gluon.jit
def start_step(
    acc: gl.base_value,
    pipelines: gl.tuple,
    state: gl.tensor,
    problem: Record,
    adds: gl.constexpr,
) -> Any:
    left, right = consumer_wait(pipelines[0], state), consumer_wait(pipelines[1], state)
    if problem.transposes_x:
        left = left.permute((1, 0))
    if problem.transposed:
        right = right.permute((1, 0))
    return warpgroup_mma(left, right, acc, use_acc=adds, is_async=True)


@gluon.jit
def advance(
    running: gl.base_value,
    pipelines: gl.tuple,
    state: gl.tensor,
    steps: gl.tensor,
    problem: Record,
) -> gl.tuple:
    """Starts more steps. Before and after, the step at `state` is the one that is running."""
    for _ in range(steps):
        running = start_step(running, pipelines, state + 1, problem, True)
        warpgroup_mma_wait(1, deps=[running])
        consumer_release(pipelines[0], state)
        consumer_release(pipelines[1], state)
        state += 1
    return running, state


@gluon.jit
def finish(
    running: gl.base_value,
    pipelines: gl.tuple,
    state: gl.tensor,
    steps: gl.tensor,
    problem: Record,
) -> gl.tuple:
    """The accumulator after so many more steps, and the next product's pipeline state."""
    running, state = advance(running, pipelines, state, steps, problem)
    acc = warpgroup_mma_wait(0, deps=[running])
    consumer_release(pipelines[0], state)
    consumer_release(pipelines[1], state)
    return acc, state + 1


@gluon.jit
def write_part(
    y: View,
    corner: gl.tuple,
    work: gl.tensor,
    staging: gl.shared_memory_descriptor,
    tile: gl.tensor,
    part: gl.constexpr,
    adds: gl.constexpr = False,
) -> None:
    """Half a staging tile leaves room for more loads."""
    last: gl.constexpr = len(corner) - 1
    width: gl.constexpr = staging.shape[last + 1]
    if width < tile.shape[1]:
        tile = halves(tile)[part]
    tma.store_wait(0)
    store_tile(y, corner[:last] + (corner[last] + part * width,), work, staging, tile, adds)
