"""Gluon device code for Hopper: TMA copies, and rings of shared tiles between warp groups.

TMA coordinates list an array's other axes in order, then the row, then the column. Reads past the
end give 0 and writes past the end are dropped.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
)

from jax_fused._triton.addressing import check_index, vmap_element
from jax_fused._triton.arguments import Layout, View
from jax_fused._triton.compat import tma_add, tma_load, tma_store

GROUP_ROWS = gl.constexpr(64)  # Of one warp group's products.


class Ring(NamedTuple):
    """Tiles that one warp fills and others consume in order. A turn counts tiles from 0."""

    tiles: Any
    filled: Any
    consumed: Any


@gluon.constexpr_function
def accumulator_layout(warps: int, columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.constexpr_function
def worker_warps(groups: int) -> list[int]:
    """For `warp_specialize`: each math group but the first, and then the loading warp."""
    return [4] * (groups - 1) + [1]


@gluon.constexpr_function
def worker_registers(groups: int, layout: Layout) -> list[int]:
    """For each of their threads. An assert needs 32."""
    if groups == 3:
        return [160, 160, 32]
    return [232, 40] if layout.checked_as else [240, 24]


@gluon.jit
def as_operand(value: gl.tensor, total: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """`value` as the left side, in registers, of a product that is added to `total`."""
    return gl.convert_layout(value.to(dtype), gl.DotOperandLayout(0, total.type.layout, 2))


@gluon.jit
def zeros(columns: gl.constexpr) -> gl.tensor:
    """One warp group's accumulator."""
    return gl.zeros([GROUP_ROWS, columns], gl.float32, accumulator_layout(4, columns))


@gluon.jit
def start_product(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor) -> Any:
    """Starts `left @ right.T`."""
    unused = zeros(right.shape[0])
    return warpgroup_mma(left, right.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.constexpr_function
def _scaling_assembly(count: int) -> str:
    """For `count` results, totals and factors. The first and last lie in a thread's two rows."""
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return (
        f"{{ .reg .pred p; setp.neu.f32 p, ${2 * count}, 1.0; "
        f"setp.neu.or.f32 p, ${3 * count - 1}, 1.0, p; vote.sync.any.pred p, p, -1; "
        f"@!p bra.uni done; {products} done: }}"
    )


@gluon.constexpr_function
def _scaling_constraints(count: int) -> str:
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def scale_rows(
    total: gl.tensor, factors: gl.tensor, mostly_ones: gl.constexpr = False
) -> gl.tensor:
    """With `mostly_ones`, a warp whose factors are all 1 skips the work. That takes assembly."""
    factors = gl.convert_layout(factors, gl.SliceLayout(1, total.type.layout))[:, None]
    if mostly_ones:
        count: gl.constexpr = total.shape[1] // 2  # In one thread.
        assembly: gl.constexpr = _scaling_assembly(count)
        return gl.inline_asm_elementwise(
            assembly, _scaling_constraints(count), [total, factors], gl.float32, True, count
        )
    else:
        return total * factors


@gluon.jit
def computed_here(value: gl.tensor) -> gl.tensor:
    """Stops the compiler from putting off the work that makes a float32 `value`."""
    return gl.inline_asm_elementwise("", "=f,0", [value], gl.float32, False, 1)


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
