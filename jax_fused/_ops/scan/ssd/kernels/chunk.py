"""One chunk of time as matrix products. The state is [columns, n], and tiles are [steps, ...].

The state's gradient obeys the scan's own recurrence, backwards in time and with B and C swapped.
So in either direction, the array called B writes to the state, and the one called C reads it.

`decays` is from `running_sums`, and `at` is (batch, group, head, chunk).

Float16 has little range, so whatever is rounded to it is first scaled into it. XLA does
that for the ungated output's gradient, and `gains` then has the factor of each step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.numerics import dot, float16_scale, split_columns
from jax_fused._device.view import View


class Steps(NamedTuple):
    """The fields of `decays`, in order."""

    size: tl.tensor
    coarse: tl.tensor
    fine: tl.tensor
    until_end: tl.tensor


@triton.jit
def _load_fields(decays: View, at: tl.tuple, steps: tl.tensor) -> Steps:
    batch, group, head, chunk = at
    fields: tl.tuple = ()
    for field in tl.static_range(4):
        fields = fields + (load(decays, (batch, group, head, chunk, field, steps)),)
    return Steps(fields[0], fields[1], fields[2], fields[3])


@triton.jit
def steps_as_rows(decays: View, at: tl.tuple) -> Steps:
    """Each is [steps, 1]."""
    return _load_fields(decays, at, tl.arange(0, decays.layout.shape[5])[:, None])


@triton.jit
def steps_as_columns(decays: View, at: tl.tuple) -> Steps:
    """Each is [1, steps]. Of anything smaller than one tile, every thread would fetch a copy."""
    batch, group, head, chunk = at
    steps = tl.arange(0, decays.layout.shape[5])[:, None]
    tile = load(decays, (batch, group, head, chunk, tl.arange(0, 4)[None, :], steps))
    even, odd = tl.split(tl.reshape(tile, [1, steps.shape[0], 2, 2]))
    size, fine = tl.split(even)
    coarse, until_end = tl.split(odd)
    return Steps(size, coarse, fine, until_end)


@triton.jit
def since_start(steps: Steps) -> tl.tensor:
    return tl.exp2(steps.coarse + steps.fine)


@triton.jit
def across(decays: View, at: tl.tuple) -> tl.tensor:
    return since_start(_load_fields(decays, at, decays.layout.shape[5] - 1))


@triton.jit
def between(rows: Steps, columns: Steps, reverse: tl.constexpr) -> tl.tensor:
    """The decay from each column's step to each row's, and 0 against the direction of time."""
    time = tl.arange(0, rows.size.shape[0])
    origin, column_at = split_columns(time[None, :], time.shape[0])
    row_at = time[:, None] - origin
    if reverse:
        late, early, is_in_order = columns, rows, row_at <= column_at
    else:
        late, early, is_in_order = rows, columns, row_at >= column_at
    exponent = (late.coarse - early.coarse) + (late.fine - early.fine)
    return tl.exp2(tl.where(is_in_order, exponent, float("-inf")))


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
