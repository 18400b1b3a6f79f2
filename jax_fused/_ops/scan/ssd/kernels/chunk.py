"""One chunk of time as matrix products. The state is [columns, n], and tiles are [steps, ...].

The state's gradient obeys the scan's own recurrence, backwards in time and with B and C swapped.
So in either direction, the array called B writes to the state, and the one called C reads it.

Float16 has little range, so whatever is rounded to it is first scaled into it. XLA does
that for the ungated output's gradient, and `gains` then has the factor of each step.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.numerics import dot, float16_scale
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import Steps, since_start


@triton.jit
def with_gains(value: tl.tensor, gains: View, at: tl.tuple, axis: tl.constexpr) -> tl.tensor:
    """`value` times the gain of each step, where steps run along `axis`."""
    if gains is not None:
        value *= load(gains, at + (tl.expand_dims(tl.arange(0, value.shape[axis]), 1 - axis),))
    return value


@triton.jit
def dot_of_wide_left(a: tl.tensor, b: tl.tensor, acc: tl.tensor, tf32: tl.constexpr) -> tl.tensor:
    """`dot`, where the float32 `a` may leave the range of b's dtype. Each row has its own scale."""
    if b.dtype == tl.float16:
        scale = float16_scale(a, 1)
        return dot(a * (1 / scale), b, acc * (1 / scale), tf32) * scale
    else:
        return dot(a, b, acc, tf32)


@triton.jit
def narrowed(b: tl.tensor, dtype: tl.constexpr, axis: tl.constexpr = None) -> tl.tuple:
    """A right operand in `dtype`, and the factor for its product. `axis` may be the summed one."""
    if dtype == tl.float16:
        scale = float16_scale(b, axis)
        return (b * (1 / scale)).to(dtype), scale
    else:
        return b.to(dtype), 1.0


@triton.jit
def update_state(
    kept: tl.tensor,
    x: tl.tensor,
    B: tl.tensor,
    columns: Steps,
    gains: View,
    at: tl.tuple,
    reverse: tl.tensor,
    tf32: tl.constexpr,
) -> tl.tensor:
    """The state after the chunk: what is `kept` of it, and shares of `x` [columns, steps]."""
    shares = tl.where(reverse != 0, since_start(columns), columns.until_end * columns.size)
    return dot_of_wide_left(x.to(tl.float32) * with_gains(shares, gains, at, 1), B, kept, tf32)
