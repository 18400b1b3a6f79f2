"""Gluon device code for Hopper: a math warp group's registers, accumulators and products."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from jax_fused._device.view import Layout

GROUP_ROWS = gl.constexpr(64)  # Of one warp group's products.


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


@gluon.jit
def rounded_here(value: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Likewise for rounding to 16 bits, which frees the registers for the next product."""
    value = value.to(dtype)
    return gl.inline_asm_elementwise("", "=r,0", [value], value.dtype, False, 2)
