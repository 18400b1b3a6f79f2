"""A consumer warpgroup's register budget, accumulators and wgmma operands."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jax_fused._device.addressing import store
from jax_fused._device.view import Layout, View

WGMMA_M = gl.constexpr(64)  # The rows of one warpgroup's wgmma.


@gluon.constexpr_function
def accumulator_layout(warps: int, columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.constexpr_function
def worker_warps(warpgroups: int) -> list[int]:
    """For `warp_specialize`: each consumer warpgroup but the first, then the producer warp."""
    return [4] * (warpgroups - 1) + [1]


@gluon.constexpr_function
def worker_registers(warpgroups: int, layout: Layout) -> list[int]:
    """Registers per thread, for each of `worker_warps`. A bounds check's assert needs 32."""
    if warpgroups == 3:
        return [160, 160, 32]
    return [232, 40] if layout.checked_as else [240, 24]


@gluon.jit
def as_operand(value: gl.tensor, acc: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """`value` as the left side, in registers, of a wgmma that is added to `acc`."""
    return gl.convert_layout(value.to(dtype), gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def zeros(columns: gl.constexpr) -> gl.tensor:
    """One warpgroup's accumulator."""
    return gl.zeros([WGMMA_M, columns], gl.float32, accumulator_layout(4, columns))


@gluon.jit
def start_mma(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor) -> Any:
    """Starts `left @ right.T`."""
    unused = zeros(right.shape[0])
    return warpgroup_mma(left, right.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.constexpr_function
def _scaling_assembly(count: int) -> str:
    """For `count` entries and their factors. The first and last lie in a thread's two rows."""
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
def scale_rows(acc: gl.tensor, factors: gl.tensor, mostly_ones: gl.constexpr = False) -> gl.tensor:
    """With `mostly_ones`, a warp whose factors are all 1 skips the work. That takes assembly."""
    factors = gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]
    if mostly_ones:
        count: gl.constexpr = acc.shape[1] // 2  # In one thread.
        assembly: gl.constexpr = _scaling_assembly(count)
        return gl.inline_asm_elementwise(
            assembly, _scaling_constraints(count), [acc, factors], gl.float32, True, count
        )
    else:
        return acc * factors


@gluon.jit
def materialize(value: gl.tensor) -> gl.tensor:
    """Stops the compiler from putting off the work that makes a float32 `value`."""
    return gl.inline_asm_elementwise("", "=f,0", [value], gl.float32, False, 1)


@gluon.jit
def materialize_as(value: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Likewise for rounding to 16 bits, which frees the registers for the next wgmma."""
    value = value.to(dtype)
    return gl.inline_asm_elementwise("", "=r,0", [value], value.dtype, False, 2)


@gluon.constexpr_function
def _adjacent_layout(columns: int, adjacent: int) -> Any:
    """An accumulator's, but for a thread's columns: 4 or 8 are adjacent, where it has 2."""
    lanes = [8, 4] if adjacent == 4 else [8, 16]
    own = [[0, 2**i] for i in range(columns.bit_length() - 1) if 2**i not in lanes]
    bases = [[0, lane] for lane in lanes] + [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*own, [8, 0]], bases, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def for_storing(acc: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """In 16 bits. Two rounds of shuffles give each thread 16 adjacent bytes.

    Triton would do one by shared memory.
    """
    tile = gl.convert_layout(acc.to(dtype), _adjacent_layout(acc.shape[1], 4))
    return gl.convert_layout(materialize_as(tile, dtype), _adjacent_layout(acc.shape[1], 8))


@gluon.jit
def tile_indices(tile: gl.tensor) -> gl.tuple:
    """Its rows as a column, and its columns as a row."""
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))[:, None]
    return rows, gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]


@gluon.jit
def store_accumulator(view: View, at: gl.tuple, work: gl.tensor, acc: gl.tensor) -> None:
    """To [batch, rows, head, columns], with no shared memory. It may lie past the end."""
    tile = for_storing(acc, view.data.dtype.element_ty)
    rows, columns = tile_indices(tile)
    is_inside = (at[1] < view.layout.shape[1]) & (at[3] < view.layout.shape[3])
    store(view, (at[0], (at[1], rows), at[2], at[3] + columns), tile, work, is_inside)
