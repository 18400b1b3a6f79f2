"""TMA loads and stores, and pipelines of shared-memory tiles between warps, as in CUTLASS.

A pipeline has a `full` and an `empty` mbarrier for each stage. Its state is one integer, the count
of tiles so far, from which the stage and the phase follow.

TMA coordinates list an array's other axes in order, then the row, then the column. Reads past the
end give 0 and writes past the end are dropped.
"""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)

from jax_fused._device.addressing import check_index, locate, vmap_element
from jax_fused._device.compat import cp_async, reinterpret, tma_add, tma_load, tma_store
from jax_fused._device.view import View


class Pipeline(NamedTuple):
    """Tiles that a producer warp loads, and that consumer warpgroups read in order."""

    tiles: Any
    full: Any
    empty: Any


@gluon.constexpr_function
def _with_stages(stages: int, block: Any) -> list[int]:
    return [stages, *block]


@gluon.constexpr_function
def _as_boxes(shape: Any, block: Any) -> list[int]:
    return [math.prod(shape) // math.prod(block), *block]


@gluon.constexpr_function
def _matrix_shape(block: Any) -> list[int]:
    return list(block)[-2:]


@gluon.jit
def allocate_tiles(view: View, stages: gl.constexpr) -> Any:
    shape: gl.constexpr = _with_stages(stages, view.data.block_type.shape)
    return gl.allocate_shared_memory(view.data.dtype, shape, view.data.layout)


@gluon.jit
def allocate_barriers(stages: gl.constexpr, arrivals: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        mbarrier.init(barriers.index(stage), count=arrivals)
    return barriers


@gluon.jit
def allocate_pipeline(view: View, stages: gl.constexpr, consumers: gl.constexpr) -> Pipeline:
    tiles = allocate_tiles(view, stages)
    return Pipeline(tiles, allocate_barriers(stages, 1), allocate_barriers(stages, consumers))


@gluon.jit
def as_matrix(tile: gl.shared_memory_descriptor) -> Any:
    return tile.reshape(_matrix_shape(tile.shape))


@gluon.jit
def _check_coordinates(view: View, at: gl.tuple) -> None:
    name: gl.constexpr = view.layout.checked_as
    if name is not None:
        for axis in gl.static_range(len(at)):
            if axis < len(at) - 2:
                check_index(at[axis], view.data.shape[axis + 1], name, axis, True)
            elif axis == len(at) - 1 or len(at) == len(view.layout.shape):  # Not within a window.
                check_index(at[axis], None, name, axis, True)


@gluon.jit
def stage_and_phase(pipeline: Pipeline, state: gl.tensor) -> gl.tuple:
    stages: gl.constexpr = pipeline.full.shape[0]
    state = gl.to_tensor(state).to(gl.uint32)  # Signed division takes more instructions.
    return (state % stages).to(gl.int32), (state // stages & 1).to(gl.int32)


@gluon.jit
def producer_acquire(pipeline: Pipeline, state: gl.tensor) -> gl.tuple:
    """Waits until the stage is empty, and returns its tile and its `full` barrier."""
    stage, phase = stage_and_phase(pipeline, state)
    mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)
    return pipeline.tiles.index(stage), pipeline.full.index(stage)


@gluon.jit
def start_load(
    view: View,
    at: gl.tuple,
    work: gl.tensor,
    full: gl.base_value,
    memory: gl.base_value,
    nth: gl.tensor,
) -> None:
    """Into the `nth` box that this shared `memory` has room for."""
    _check_coordinates(view, at)
    block: gl.constexpr = view.data.block_type.shape
    if len(memory.shape) != len(block):
        shape: gl.constexpr = _as_boxes(memory.shape, block)
        memory = reinterpret(memory, memory.dtype, shape, view.data.layout).index(nth)
    tma_load(view.data, (vmap_element(view.layout, work),) + at, full, memory)


@gluon.jit
def producer_load(
    pipeline: Pipeline,
    state: gl.tensor,
    view: View,
    at: gl.tuple,
    work: gl.tensor,
    arrivals: gl.constexpr = 1,
) -> None:
    """Starts a TMA load into the stage, once that is empty. `full` waits for so many `arrivals`."""
    tile, full = producer_acquire(pipeline, state)
    mbarrier.expect(full, view.data.block_type.nbytes)
    start_load(view, at, work, full, tile, 0)
    if arrivals > 1:
        mbarrier.arrive(full, count=arrivals - 1)


@gluon.jit
def producer_load_halves(
    pipeline: Pipeline, state: gl.tensor, view: View, corners: gl.tuple, work: gl.tensor
) -> None:
    """Two boxes make up the tile: side by side, or one above the other if it is 128 bytes wide."""
    tile, full = producer_acquire(pipeline, state)
    mbarrier.expect(full, 2 * view.data.block_type.nbytes)
    for half in gl.static_range(2):
        start_load(view, corners[half], work, full, tile, half)


@gluon.jit
def window_of(rows: gl.tuple, height: gl.constexpr) -> gl.tuple:
    """Coordinates at which a windowed matrix gives the rows from a start to a stop, and zeros.

    The zeros come last, except near the top, where no window ends at the stop. The matrix needs
    two windows' height.
    """
    first, stop = rows
    window = gl.where(stop >= height, stop - height, first)
    return window, gl.where(stop >= height, first - window, stop - first - height)


@gluon.jit
def producer_gather(
    pipeline: Pipeline, state: gl.tensor, view: View, at: gl.tuple, work: gl.tensor, when: gl.tensor
) -> None:
    """Loads any rows of a matrix by cp.async, or zeros. Every thread arrives on `full`."""
    tile, full = producer_acquire(pipeline, state)
    pointers, in_range = locate(view, at, work, when, 0)
    cp_async(tile, pointers, in_range & when)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def consumer_wait(pipeline: Pipeline, state: gl.tensor) -> Any:
    """Waits until the stage is full, and returns its tile as a matrix."""
    stage, phase = stage_and_phase(pipeline, state)
    mbarrier.wait(pipeline.full.index(stage), phase)
    return as_matrix(pipeline.tiles.index(stage))


@gluon.jit
def consumer_release(pipeline: Pipeline, state: gl.tensor, when: gl.tensor = True) -> None:
    mbarrier.arrive(pipeline.empty.index(stage_and_phase(pipeline, state)[0]), pred=when)


@gluon.jit
def start_store(view: View, at: gl.tuple, work: gl.tensor, memory: gl.base_value) -> None:
    """Of one box. Its shared `memory` is busy until `tma.store_wait`."""
    _check_coordinates(view, at)
    block: gl.constexpr = view.data.block_type.shape
    if len(memory.shape) != len(block):
        memory = reinterpret(memory, memory.dtype, block, view.data.layout)
    tma_store(view.data, (vmap_element(view.layout, work),) + at, memory)


@gluon.jit
def store_tile(
    view: View,
    at: gl.tuple,
    work: gl.tensor,
    tile: gl.shared_memory_descriptor,
    value: gl.tensor,
    adds: gl.constexpr = False,
) -> None:
    """Starts writing `value` through the shared `tile`, which is busy until `tma.store_wait`.

    With `adds`, it is added atomically to what the array holds.
    """
    as_matrix(tile).store(value.to(tile.dtype))
    fence_async_shared()
    if adds:
        _check_coordinates(view, at)
        tma_add(view.data, (vmap_element(view.layout, work),) + at, tile)
    else:
        start_store(view, at, work, tile)
