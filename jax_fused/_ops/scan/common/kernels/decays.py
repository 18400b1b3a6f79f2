"""The decay between any two steps of a chunk, from the running sums of ../decays.py.

`at` is (batch, group, head, chunk).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.numerics import split_columns
from jax_fused._device.view import View


class Steps(NamedTuple):
    """The fields of `decays`, in order."""

    size: tl.tensor
    coarse: tl.tensor
    fine: tl.tensor
    until_end: tl.tensor


@triton.jit
def load_steps(decays: View, at: tl.tuple, steps: tl.tensor) -> Steps:
    batch, group, head, chunk = at
    fields: tl.tuple = ()
    for field in tl.static_range(4):
        fields = fields + (load(decays, (batch, group, head, chunk, field, steps)),)
    return Steps(fields[0], fields[1], fields[2], fields[3])


@triton.jit
def steps_as_rows(decays: View, at: tl.tuple) -> Steps:
    """Each is [steps, 1]."""
    return load_steps(decays, at, tl.arange(0, decays.layout.shape[5])[:, None])


@triton.jit
def four_rows(fields: View, at: tl.tuple) -> tl.tuple:
    """Each is [1, steps]. Of anything smaller than one tile, every thread would fetch a copy."""
    batch, group, head, chunk = at
    steps = tl.arange(0, fields.layout.shape[5])[:, None]
    tile = load(fields, (batch, group, head, chunk, tl.arange(0, 4)[None, :], steps))
    even, odd = tl.split(tl.reshape(tile, [1, steps.shape[0], 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def steps_as_columns(decays: View, at: tl.tuple) -> Steps:
    size, coarse, fine, until_end = four_rows(decays, at)
    return Steps(size, coarse, fine, until_end)


@triton.jit
def since_start(steps: Steps) -> tl.tensor:
    return tl.exp2(steps.coarse + steps.fine)


@triton.jit
def across(decays: View, at: tl.tuple) -> tl.tensor:
    return since_start(load_steps(decays, at, decays.layout.shape[5] - 1))


@triton.jit
def decay_between(late: Steps, early: Steps, is_in_order: tl.tensor) -> tl.tensor:
    exponent = (late.coarse - early.coarse) + (late.fine - early.fine)
    return tl.exp2(tl.where(is_in_order, exponent, float("-inf")))


@triton.jit
def between(rows: Steps, columns: Steps, reverse: tl.constexpr) -> tl.tensor:
    """The decay from each column's step to each row's, and 0 against the direction of time."""
    time = tl.arange(0, rows.size.shape[0])
    origin, column_at = split_columns(time[None, :], time.shape[0])
    row_at = time[:, None] - origin
    if reverse:
        return decay_between(columns, rows, row_at <= column_at)
    else:
        return decay_between(rows, columns, row_at >= column_at)
