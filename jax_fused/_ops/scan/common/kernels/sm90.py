"""What the scans' Gluon kernels share: tiles of 64 by 64 in shared memory, and their products.

TMA sees every array with four axes. ../tma.py has them.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from jax_fused._device.addressing import load
from jax_fused._device.compat import Record, reinterpret
from jax_fused._device.numerics import split_columns
from jax_fused._device.sm90.pipeline import allocate_tiles, start_load, start_store
from jax_fused._device.sm90.rows import ROW_LAYOUT, keep_rows
from jax_fused._device.sm90.wgmma import accumulator_layout, zeros
from jax_fused._device.view import View
from jax_fused._ops.scan.common import tma
from jax_fused._ops.scan.common.kernels.decays import Steps
from jax_fused._ops.scan.common.kernels.running_sums import Boundaries
from jax_fused._ops.scan.common.kernels.tokens import CONTINUES, PADDING

TILE = gl.constexpr(tma.TILE)
TILE_BYTES = gl.constexpr(2 * tma.TILE**2)
LAYOUT = gl.constexpr(accumulator_layout(4, 64))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def allocate(count: gl.constexpr, dtype: gl.constexpr = gl.bfloat16) -> Any:
    return gl.allocate_shared_memory(dtype, [count, TILE, TILE], _SWIZZLED)


@gluon.jit
def allocate_stacks(stacks: gl.constexpr, count: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(gl.bfloat16, [stacks, count * TILE, TILE], _SWIZZLED)


@gluon.jit
def stack_at(stacks: gl.shared_memory_descriptor, n: gl.tensor) -> Any:
    shape: gl.constexpr = [stacks.shape[1] // TILE, TILE, TILE]
    return reinterpret(stacks.index(n), gl.bfloat16, shape, _SWIZZLED)


@gluon.jit
def side_by_side(tiles: gl.shared_memory_descriptor) -> Any:
    return reinterpret(tiles, gl.bfloat16, [TILE, tiles.shape[0] * TILE], _SWIZZLED)


@gluon.jit
def allocate_stages(views: gl.tuple, stages: gl.constexpr) -> gl.tuple:
    """So many boxes of each array."""
    tiles: gl.tuple = ()
    for n in gl.static_range(len(views)):
        tiles = tiles + (allocate_tiles(views[n], stages),)
    return tiles


@gluon.constexpr_function
def _box_bytes(views_type: Any) -> int:
    return sum(x.types[0].block_type.nbytes for x in views_type.types)


@gluon.jit
def expect_boxes(full: gl.shared_memory_descriptor, views: gl.tuple) -> None:
    """One of each array."""
    mbarrier.expect(full, _box_bytes(views.type))


@gluon.jit
def widened(tile: gl.shared_memory_descriptor) -> gl.tensor:
    return tile.load(LAYOUT).to(gl.float32)


@gluon.jit
def fields_of(box: gl.shared_memory_descriptor, size: gl.constexpr = TILE) -> Any:
    """A box of one row, as a stack of runs of `size` numbers."""
    return reinterpret(box, gl.float32, [box.shape[-1] // size, size], _PLAIN)


@gluon.jit
def field(
    box: gl.shared_memory_descriptor,
    n: gl.constexpr,
    axis: gl.constexpr,
    layout: gl.constexpr,
    size: gl.constexpr = TILE,
) -> gl.tensor:
    """The n-th of `fields_of`, along that axis of a matrix."""
    return gl.expand_dims(
        fields_of(box, size).index(n).load(gl.SliceLayout(1 - axis, layout)), 1 - axis
    )


@gluon.jit
def steps_along(
    decays: gl.shared_memory_descriptor, axis: gl.constexpr, layout: gl.constexpr
) -> Steps:
    size, coarse = field(decays, 0, axis, layout), field(decays, 1, axis, layout)
    return Steps(size, coarse, field(decays, 2, axis, layout), field(decays, 3, axis, layout))


@gluon.jit
def entry(box: gl.shared_memory_descriptor, n: gl.constexpr, step: gl.constexpr) -> gl.tensor:
    """One number of the n-th of `fields_of`, as a scalar."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.sum(fields_of(box, 1).index(n * TILE + step).load(layout), 0)


@gluon.jit
def decay_across(decays: gl.shared_memory_descriptor) -> gl.tensor:
    """That of the whole chunk."""
    return gl.exp2(entry(decays, 1, TILE - 1) + entry(decays, 2, TILE - 1))


@gluon.jit
def boundaries_of(box: gl.shared_memory_descriptor) -> Boundaries:
    """With a column for each of the first two fields, and a scalar for the others."""
    is_real, reach = field(box, 0, 0, LAYOUT) != 0, field(box, 1, 0, LAYOUT).to(gl.int32)
    return Boundaries(is_real, reach, entry(box, 2, 0) != 0, entry(box, 3, 0) != 0)


@gluon.jit
def viewed_as(tile: gl.shared_memory_descriptor, dtype: gl.constexpr) -> Any:
    return reinterpret(tile, dtype, [TILE, TILE], _SWIZZLED)


@gluon.jit
def indices(columns: gl.constexpr = TILE) -> gl.tuple:
    """An accumulator's rows as a column, and its columns as a row."""
    layout: gl.constexpr = accumulator_layout(4, columns)
    rows = gl.arange(0, TILE, gl.SliceLayout(1, layout))[:, None]
    return rows, gl.arange(0, columns, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def relative_indices(columns: gl.constexpr = TILE) -> gl.tuple:
    """`indices`, both less the part of a column that depends on the thread.

    Only two numbers then take registers.
    """
    row, column = indices(columns)
    origin, known = split_columns(column, columns)
    return row + opaque(0) - origin, known


@gluon.jit
def as_row(x: gl.tensor) -> gl.tensor:
    """From one number for each row of an accumulator to one for each column."""
    return gl.convert_layout(x.reshape([TILE]), gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def merged_head(grid: Record, group: gl.tensor, head: gl.tensor) -> gl.tensor:
    return group * grid.shape[3] + head


@gluon.jit
def opaque(n: gl.tensor) -> gl.tensor:
    """An index that LLVM cannot see. It would keep, and spill, all that follows from a known one:
    the descriptors of a tile, or the masks of a loop.
    """
    return gl.inline_asm_elementwise("", "=r,0", [gl.to_tensor(n)], gl.int32, False, 1)


@gluon.jit
def nth_tile(at: gl.tuple, n: gl.tensor) -> gl.tuple:
    """The coordinates of a tile in the rows `at`."""
    return at + (gl.to_tensor(n * TILE),)


@gluon.jit
def start_tile_load(
    view: View, at: gl.tuple, full: gl.shared_memory_descriptor, tile: gl.shared_memory_descriptor
) -> None:
    start_load(view, at, gl.program_id(0), full, tile, 0)


@gluon.jit
def fence_and_sync() -> None:
    """Shows what every thread has stored in shared memory to wgmma and to TMA."""
    fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def start_tile_store(view: View, at: gl.tuple, tile: gl.shared_memory_descriptor) -> None:
    """After `fence_and_sync`. The tile is busy until `tma.store_wait`."""
    start_store(view, at, gl.program_id(0), tile)


@gluon.jit
def chunk_marks(marks: View, batch: gl.tensor, start: gl.tensor) -> gl.tensor:
    """Each warp has them all, and reduces them without a barrier."""
    layout: gl.constexpr = gl.BlockedLayout([2], [32], [gl.num_warps()], [0])
    return load(marks, (batch, (start, gl.arange(0, TILE, layout))))


@gluon.jit
def has_padding(mark: gl.tensor) -> gl.tensor:
    return gl.min(mark, 0) == PADDING


@gluon.jit
def is_mixed(mark: gl.tensor) -> gl.tensor:
    """Whether a chunk has padding or a restart. Any other needs no selections between documents."""
    return gl.max(mark ^ CONTINUES, 0) != 0


@gluon.jit
def unstacked(tiles: gl.shared_memory_descriptor) -> gl.tuple:
    each: gl.tuple = ()
    for n in gl.static_range(gl.constexpr(tiles.shape[0])):
        each = each + (tiles.index(n),)
    return each


@gluon.jit
def zero_padding(tiles: gl.tuple, marks: View, batch: gl.tensor, start: gl.tensor) -> None:
    """In tiles with a row for each step. A weight of 0 would not hide a NaN."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    steps = gl.arange(0, TILE, gl.SliceLayout(1, layout))
    keep_rows(tiles, 0, load(marks, (batch, (start, steps))) != PADDING)
    fence_and_sync()


@gluon.jit
def zero_padding_within(
    tiles: gl.shared_memory_descriptor, boundaries: gl.shared_memory_descriptor
) -> None:
    """The same for a stack of tiles, in a loop that takes few instructions."""
    is_real = fields_of(boundaries).index(0).load(gl.SliceLayout(1, ROW_LAYOUT)) != 0
    for n in range(tiles.shape[0]):
        keep_rows((tiles.index(n),), 0, is_real)
    fence_and_sync()


@gluon.jit
def split(x: gl.tensor) -> gl.tuple:
    """Two bfloat16 terms whose sum is x, to 16 bits."""
    assembly: gl.constexpr = """{ .reg .b32 both, a, b;
        cvt.rn.bf16x2.f32 both, $3, $2; shl.b32 a, both, 16; and.b32 b, both, 0xffff0000;
        sub.f32 a, $2, a; sub.f32 b, $3, b; cvt.rn.bf16x2.f32 $1, b, a; mov.b32 $0, both; }"""
    return gl.inline_asm_elementwise(
        assembly, "=r,=r,f,f", [x], (gl.bfloat16, gl.bfloat16), True, 2
    )


@gluon.jit
def operand(x: gl.tensor, columns: gl.constexpr = TILE) -> gl.tensor:
    """x as the left side, in registers, of a product with so many columns."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, accumulator_layout(4, columns), 2))


@gluon.jit
def ones_where(condition: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """A left operand that sums some rows of the right one."""
    return operand(gl.where(condition, 1.0, 0.0).to(dtype))


@gluon.jit
def split_operand(x: gl.tensor, columns: gl.constexpr = TILE) -> gl.tuple:
    high, low = split(x)
    return operand(high, columns), operand(low, columns)


@gluon.jit
def store_terms(
    x: gl.tensor, high: gl.shared_memory_descriptor, low: gl.shared_memory_descriptor
) -> None:
    first, second = split(x)
    high.store(first)
    low.store(second)


@gluon.jit
def mma(a: gl.base_value, b: gl.base_value, acc: gl.base_value = None) -> Any:
    """Starts `acc + a @ b`."""
    if acc is None:
        return warpgroup_mma(a, b, zeros(b.shape[1]), use_acc=False, is_async=True)
    else:
        return warpgroup_mma(a, b, acc, is_async=True)


@gluon.jit
def mma_of_terms(a: gl.tuple, b: gl.tuple, acc: gl.base_value = None) -> Any:
    """The same where either is split. The product of two second terms is too small to count."""
    acc = mma(a[0], b[0], acc)
    if len(a) > 1:
        acc = mma(a[1], b[0], acc)
    if len(b) > 1:
        acc = mma(a[0], b[1], acc)
    return acc


@gluon.jit
def sum_of_products(
    left: gl.shared_memory_descriptor,
    right: gl.shared_memory_descriptor,
    acc: gl.base_value,
    transposes: gl.constexpr,
) -> Any:
    """Starts `acc + left @ right`, where each is a stack of tiles along the summed axis."""
    for n in gl.static_range(gl.constexpr(left.shape[0])):
        tile = right.index(opaque(n))
        acc = mma(left.index(opaque(n)), tile.permute((1, 0)) if transposes else tile, acc)
    return acc


@gluon.jit
def wait_for_mma(acc: gl.base_value, operands: gl.tuple = None) -> gl.tensor:
    """Waits for all products. Their `operands` in registers must live until then."""
    if operands is None:
        return warpgroup_mma_wait(0, deps=[acc])
    else:
        return warpgroup_mma_wait(0, deps=(acc,) + operands)[0]
