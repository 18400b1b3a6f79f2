"""The scope of the functions that mods/source.py writes: XLA's primitives, with its edge cases."""

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.numerics import sigmoid, tanh
from jax_fused._device.view import View

__all__ = ["sigmoid"]


@triton.jit
def read(array: View, index: tl.tensor, work: tl.tensor) -> tl.tensor:
    return load(array, (index,), work, covers=0)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1, tl.where(x < 0, -1, 0)).to(x.dtype) + tl.where(x != x, x, 0)


@triton.jit
def square(x: tl.tensor) -> tl.tensor:
    return x * x


@triton.jit
def integer_pow(x: tl.tensor, exponent: tl.constexpr) -> tl.tensor:
    product = tl.cast(1, x.dtype)
    for _ in tl.static_range(exponent if exponent > 0 else -exponent):
        product *= x
    if exponent < 0:
        product = tl.div_rn(1.0, product)
    return product


@triton.jit
def _is_defined(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """LLVM may assume that no division is by 0, or overflows."""
    if x.dtype.is_int_signed():
        return (y != 0) & (y != -1)
    else:
        return y != 0


@triton.jit
def div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    is_defined = _is_defined(x, y)
    return tl.where(is_defined, x // tl.where(is_defined, y, 1), tl.where(y == 0, ~y, -x))


@triton.jit
def rem(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y == 0, x, x % tl.where(_is_defined(x, y), y, 1))


@triton.constexpr_function
def _integer_type(dtype: tl.dtype, is_signed: bool) -> tl.dtype:
    return tl.dtype(f"{'' if is_signed else 'u'}int{dtype.primitive_bitwidth}")


@triton.jit
def _fits(bits: tl.tensor) -> tl.tensor:
    return (bits >= 0) & (bits < bits.dtype.primitive_bitwidth)


@triton.jit
def shift_left(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return tl.where(_fits(bits), x << bits, 0)


@triton.jit
def shift_right_logical(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    unsigned: tl.constexpr = _integer_type(x.dtype, False)
    return tl.where(_fits(bits), (x.to(unsigned) >> bits.to(unsigned)).to(x.dtype), 0)


@triton.jit
def shift_right_arithmetic(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    signed: tl.constexpr = _integer_type(x.dtype, True)
    bits = tl.where(_fits(bits), bits, x.dtype.primitive_bitwidth - 1)
    return (x.to(signed) >> bits.to(signed)).to(x.dtype)


@triton.jit
def to_integer(
    x: tl.tensor, dtype: tl.constexpr, lowest: tl.constexpr, highest: tl.constexpr
) -> tl.tensor:
    """It saturates, and NaN is 0."""
    inside = tl.where(x > float(lowest), x.to(dtype), tl.cast(lowest, dtype))
    return tl.where(x >= float(highest), tl.cast(highest, dtype), tl.where(x == x, inside, 0))


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def _is_odd(x: tl.tensor) -> tl.tensor:
    return tl.floor(x * 0.5) * 2 != x


@triton.jit
def nearest(x: tl.tensor, ties_to_even: tl.constexpr) -> tl.tensor:
    """Otherwise ties go away from 0."""
    below = tl.floor(tl.abs(x))
    rest = tl.abs(x) - below
    rises = (rest > 0.5) | ((rest == 0.5) & _is_odd(below)) if ties_to_even else rest >= 0.5
    size = tl.where(rises, below + 1, below)
    return tl.where(x < 0, -size, size)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Goldberg's (1991): the quotient makes up for what rounding takes from `1 + x`."""
    total = 1 + x
    logarithm = tl.log(total)
    return tl.where(total == 1, x, tl.where(x < 1, logarithm * x / (total - 1), logarithm))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    half = tanh(0.5 * x, False)
    return tl.where(tl.abs(x) < 0.5, 2 * half / (1 - half), tl.exp(x) - 1)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    y = y.to(tl.float32)
    size = tl.exp2(y * tl.log2(tl.abs(x)))
    signed = tl.where(tl.floor(y) == y, tl.where(_is_odd(y), -size, size), float("nan"))
    return tl.where((y == 0) | (x == 1), 1.0, tl.where(x < 0, signed, size))
