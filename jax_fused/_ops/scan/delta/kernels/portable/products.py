"""Products with more digits than bfloat16 has, for sums that cancel where keys repeat."""

import triton
import triton.language as tl

from jax_fused._device.numerics import dot


@triton.jit
def split(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Terms in `dtype` whose sum is x, to 16 bits or more. The largest is the first."""
    if x.dtype == dtype or dtype == tl.float32:
        return (x.to(dtype),)
    else:
        # Converting there and back is slower. `numerics._round_to_tf32` says why 0 is added.
        bits = (x + 0.0).to(tl.int32, bitcast=True)
        high = (bits + 0x8000 & -0x10000).to(tl.float32, bitcast=True)
        return high.to(dtype), (x - high).to(dtype)


@triton.jit
def dot_of_terms(a: tl.tuple, b: tl.tuple, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b`, for operands that are `split`. `acc` may be None."""
    acc = dot(a[0], b[0], acc, False)
    if len(a) > 1:
        acc = dot(a[1], b[0], acc, False)
    if len(b) > 1:
        acc = dot(a[0], b[1], acc, False)
    return acc


@triton.jit
def precise_dot(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return dot_of_terms(split(a, dtype), split(b, dtype), None)


@triton.jit
def transposed(terms: tl.tuple) -> tl.tuple:
    return (tl.trans(terms[0]),) if len(terms) == 1 else (tl.trans(terms[0]), tl.trans(terms[1]))
