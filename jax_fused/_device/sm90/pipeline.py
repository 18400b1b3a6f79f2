"""Gluon device code for Hopper: TMA copies, and rings of shared tiles between warp groups.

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


class Ring(NamedTuple):
    """Tiles that one warp fills and others consume in order. A turn counts tiles from 0."""

    tiles: Any
    filled: Any
    consumed: Any


@gluon.constexpr_function
def _with_slots(slots: int, block: Any) -> list[int]:
    return [slots, *block]


@gluon.constexpr_function
def _matrix_shape(block: Any) -> list[int]:
    return list(block)[-2:]


@gluon.jit
def allocate_tiles(view: View, slots: gl.constexpr) -> Any:
    shape: gl.constexpr = _with_slots(slots, view.data.block_type.shape)
    return gl.allocate_shared_memory(view.data.dtype, shape, view.data.layout)


@gluon.jit
def allocate_barriers(slots: gl.constexpr, arrivals: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [slots, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(slots):
        mbarrier.init(barriers.index(slot), count=arrivals)
    return barriers


@gluon.jit
def allocate_ring(view: View, slots: gl.constexpr, consumers: gl.constexpr) -> Ring:
    tiles = allocate_tiles(view, slots)
    return Ring(tiles, allocate_barriers(slots, 1), allocate_barriers(slots, consumers))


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
def slot_and_phase(ring: Ring, turn: gl.tensor) -> gl.tuple:
    slots: gl.constexpr = ring.tiles.shape[0]
    turn = gl.to_tensor(turn).to(gl.uint32)  # Signed division takes more instructions.
    return (turn % slots).to(gl.int32), (turn // slots & 1).to(gl.int32)


@gluon.jit
def fill(ring: Ring, turn: gl.tensor, view: View, at: gl.tuple, work: gl.tensor) -> None:
    """Waits until the turn's slot is free, and starts copying a tile into it."""
    slot, phase = slot_and_phase(ring, turn)
    mbarrier.wait(ring.consumed.index(slot), phase ^ 1)
    filled = ring.filled.index(slot)
    mbarrier.expect(filled, view.data.block_type.nbytes)
    _check_coordinates(view, at)
    at = (vmap_element(view.layout, work),) + at
    tma_load(view.data, at, filled, ring.tiles.index(slot))


@gluon.jit
def acquire(ring: Ring, turn: gl.tensor) -> Any:
    """Waits for the turn's tile, and returns it as a matrix."""
    slot, phase = slot_and_phase(ring, turn)
    mbarrier.wait(ring.filled.index(slot), phase)
    return as_matrix(ring.tiles.index(slot))


@gluon.jit
def release(ring: Ring, turn: gl.tensor, when: gl.tensor = True) -> None:
    mbarrier.arrive(ring.consumed.index(slot_and_phase(ring, turn)[0]), pred=when)


@gluon.jit
def write(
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
