"""Device arithmetic that several kernels share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """NVIDIA only. A value that would round to infinity is cut instead.

    The float addition must come first: where integer arithmetic reads a wgmma accumulator, `ptxas`
    12 may use its initial value.
    """
    assembly: tl.constexpr = """{ .reg .pred p; .reg .f32 size;
        add.f32 $0, $1, 0f00000000; abs.f32 size, $0; setp.lt.f32 p, size, 0f7f7ff000;
        @p add.s32 $0, $0, 0x1000; and.b32 $0, $0, 0xffffe000; }"""
    return tl.inline_asm_elementwise(assembly, "=r,f", [x], tl.float32, True, 1)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, tf32: tl.constexpr) -> tl.tensor:
    """`total + a @ b` in float32, with `a` in `b`'s dtype. `acc` may be None."""
    if tf32:
        # The matrix units would truncate, which doubles the error and biases it.
        return tl.dot(_round_to_tf32(a), _round_to_tf32(b), acc, input_precision="tf32")
    else:
        return tl.dot(a.to(b.dtype), b, acc, input_precision="ieee")


@triton.constexpr_function
def _widening_assembly(is_bfloat16: bool) -> str:
    if is_bfloat16:
        return "{ .reg .b32 t; mov.b32 t, $2; shl.b32 $0, t, 16; and.b32 $1, t, 0xffff0000; }"
    return "{ .reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr, has_ptx: tl.constexpr) -> tl.tensor:
    """To `dtype`, and back to float32. `ptxas` rounds far faster if values come back in pairs."""
    if has_ptx and dtype != tl.float32:
        assembly: tl.constexpr = _widening_assembly(dtype == tl.bfloat16)
        return tl.inline_asm_elementwise(assembly, "=r,=r,r", [x.to(dtype)], tl.float32, True, 2)
    else:
        return x.to(dtype).to(tl.float32)


@triton.jit
def from_e4m3(bits: tl.tensor, dtype: tl.constexpr, is_native: tl.constexpr) -> tl.tensor:
    """Exact, as float16 or float32. The caller casts it to `dtype`."""
    if is_native:  # Triton 3.9 has a slow way from float16 to bfloat16.
        via: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.float32
        return bits.to(tl.float8e4nv, bitcast=True).to(via)
    else:
        # In float16's fields, the same bits are a number 2^8 times smaller, subnormals included.
        magnitude = (bits & 0x7F).to(tl.int32)
        half = (magnitude << 7) | ((bits & 0x80).to(tl.int32) << 8)
        half = tl.where(magnitude == 0x7F, 0x7E00, half)  # NaN.
        return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def e4m3_planes(pairs: tl.tensor, dtype: tl.constexpr, is_native: tl.constexpr) -> tl.tuple:
    """The low bytes of int16 `pairs` and the high ones, in `dtype`. No entry leaves its thread."""
    if is_native and dtype == tl.float16:
        assembly: tl.constexpr = """{ .reg .b32 both; .reg .b16 low, high;
            prmt.b32 both, $2, 0, 0x3120; mov.b32 {low, high}, both;
            cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"""
        return tl.inline_asm_elementwise(
            assembly, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2
        )
    else:
        low, high = pairs.to(tl.uint8), (pairs >> 8).to(tl.uint8)
        return from_e4m3(low, dtype, is_native).to(dtype), from_e4m3(high, dtype, is_native).to(
            dtype
        )


@triton.jit
def float16_scale(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The power of two that, as a divisor, brings x's largest number just under 2^15."""
    # The floor keeps an accumulator that is scaled with a row of zeros within float32.
    largest = tl.maximum(tl.max(tl.abs(x), axis, keep_dims=True), 2.0**-34)
    return (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp2(tl.abs(x) * -LOG2_E)
    return tl.where(x >= 0, 1.0, small) / (1 + small)


@triton.jit
def tanh(x: tl.tensor, is_rough: tl.constexpr) -> tl.tensor:
    """The rough one is a single NVIDIA instruction. On Hopper its error is about 1e-5."""
    if is_rough:
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
        far = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
        square = x * x  # Near 0 the difference above cancels, and the series takes over.
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        return tl.where(square < 1 / 16, x + x * square * series, far)


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """Its left and right columns. In a product's layout, no entry leaves its thread."""
    return tl.split(tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute((0, 2, 1)))


@triton.jit
def split_columns(columns: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """Two terms whose sum is `columns`, the positions across a product's tile of that `width`.

    On NVIDIA's GPUs a thread has one value of the first, and the second is known when compiling.
    So a mask should compare the second. Whole positions would each hold a register across a loop.
    """
    known = columns & ((width - 1) & ~6)  # Bits 1 and 2 come from the thread's number.
    return columns ^ known, known
