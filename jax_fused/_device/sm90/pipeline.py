"""TMA loads and stores, and pipelines of shared-memory tiles between warps, as in CUTLASS.

A pipeline has a `full` and an `empty` mbarrier for each stage. Its state is one integer, the count
of tiles so far, from which the stage and the phase follow.

TMA coordinates list an array's other axes in order, then the row, then the column. Reads past the
end give 0 and writes past the end are dropped.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from jax_fused._device.addressing import check_index, vmap_element
from jax_fused._device.compat import tma_add, tma_load, tma_store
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
            else:
                check_index(at[axis], None, name, axis, True)


@gluon.jit
def stage_and_phase(pipeline: Pipeline, state: gl.tensor) -> gl.tuple:
    stages: gl.constexpr = pipeline.tiles.shape[0]
    state = gl.to_tensor(state).to(gl.uint32)  # Signed division takes more instructions.
    return (state % stages).to(gl.int32), (state // stages & 1).to(gl.int32)


@gluon.jit
def producer_load(
    pipeline: Pipeline, state: gl.tensor, view: View, at: gl.tuple, work: gl.tensor
) -> None:
    """Waits until the stage is empty, and starts a TMA load into it."""
    stage, phase = stage_and_phase(pipeline, state)
    mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)
    full = pipeline.full.index(stage)
    mbarrier.expect(full, view.data.block_type.nbytes)
    _check_coordinates(view, at)
    at = (vmap_element(view.layout, work),) + at
    tma_load(view.data, at, full, pipeline.tiles.index(stage))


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
    _check_coordinates(view, at)
    at = (vmap_element(view.layout, work),) + at
    if adds:
        tma_add(view.data, at, tile)
    else:
        tma_store(view.data, at, tile)
