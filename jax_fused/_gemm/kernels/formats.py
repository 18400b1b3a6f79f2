"""Decodes a tile of w, in registers, from its `WeightFormat` to the dtype of x."""

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.compat import Record
from jax_fused._device.numerics import from_e4m3

# Each puts the low bytes of two int16 into floats' mantissas: fewer instructions than a conversion.
_TO_BFLOAT16 = tl.constexpr(  # (128 + the low 7 bits) - (128 + the sign bit)
    """{ .reg .b32 low, sign, one;
    lop3.b32 low, $1, 0x007F007F, 0x43004300, 0xEA;
    lop3.b32 sign, $1, 0x00800080, 0xC300C300, 0xEA;
    mov.b32 one, 0x3F803F80; fma.rn.bf16x2 $0, low, one, sign; }"""
)
_TO_FLOAT16 = tl.constexpr(  # (1152 + the value) - 1152
    """{ .reg .b32 shifted, offset;
    lop3.b32 shifted, $1, 0x00FF00FF, 0x64806480, 0x6A;
    mov.b32 offset, 0x64806480; sub.f16x2 $0, shifted, offset; }"""
)


@triton.jit
def _two_at_once(assembly: tl.constexpr, pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(assembly, "=r,r", [pairs], dtype.value, True, 2)


@triton.jit
def byte_planes(pairs: tl.tensor, dtype: tl.constexpr, problem: Record) -> tl.tuple:
    """The even columns of 8 bits and the odd ones, in `dtype`."""
    if problem.w_format == "fp8_e4m3":
        even = from_e4m3(pairs.to(tl.uint8), dtype, problem.has_fp8)
        return even.to(dtype), from_e4m3((pairs >> 8).to(tl.uint8), dtype, problem.has_fp8).to(
            dtype
        )
    elif problem.has_ptx and dtype.primitive_bitwidth == 16:
        assembly: tl.constexpr = _TO_BFLOAT16 if dtype == tl.bfloat16 else _TO_FLOAT16
        swapped = _two_at_once("prmt.b32 $0, $1, 0, 0x2301;", pairs, tl.int16)
        return _two_at_once(assembly, pairs, dtype), _two_at_once(assembly, swapped, dtype)
    else:
        return pairs.to(tl.int8).to(dtype), (pairs >> 8).to(tl.int8).to(dtype)


@triton.jit
def of_group(group: tl.tensor, at: tl.tuple) -> tl.tuple:
    """Indices into a weight, or into its scales, which may be one of a stack."""
    if group is None:
        return at
    else:
        return (group,) + at


@triton.constexpr_function
def scales_left(dtype: tl.dtype) -> bool:
    """Whether a backward pass puts w's scales on the cotangent. float16 has too small a range."""
    return dtype != tl.float16


@triton.jit
def decode(
    tile: tl.tensor,
    product: tl.tuple,
    at: tl.tuple,
    w_format: tl.constexpr,
    problem: Record,
    group: tl.tensor = None,
) -> tl.tensor:
    """w's entries `at` these indices, in x's dtype. `output_scales` has the rest."""
    dtype: tl.constexpr = product.x.data.dtype.element_ty
    if w_format == "fp8_e4m3":
        tile = from_e4m3(tile, dtype, problem.has_fp8)
    else:
        tile = tile.to(dtype)  # It is exact, and Triton's way to bfloat16 is its only fast one.
    if product.input_scales is not None:
        of_inputs = load(product.input_scales, of_group(group, (at[0],)))
        tile = tile.to(tl.float32) * of_inputs.to(tl.float32)
    if product.scales is not None:
        if problem.transposed and not scales_left(dtype):
            of_outputs = load(product.scales, of_group(group, (at[1],)))
            tile = tile.to(tl.float32) * of_outputs.to(tl.float32)
    return tile.to(dtype)
