"""What the portable kernels and Hopper's compute alike, entry by entry."""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import store
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import Steps, since_start
from jax_fused._ops.scan.common.kernels.tokens import decayed
from jax_fused._ops.scan.delta.options import NORM_EPSILON

_EPSILON = tl.constexpr(NORM_EPSILON)
LARGEST = tl.constexpr(1.5e38)  # Two such numbers have a finite sum.
_LEAST_BETA = tl.constexpr(2.0**-60)


class Gains(NamedTuple):
    """The fields of `gains`, in order: a scan's factors for each step. A fourth is not used."""

    query: tl.tensor
    key: tl.tensor
    until_end: tl.tensor


@triton.jit
def squares(tile: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    wide = tile.to(tl.float32)
    return tl.sum(wide * wide, axis, keep_dims=True)


@triton.jit
def inverse_norm(squared: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squared + _EPSILON)


@triton.jit
def nonzero_beta(beta: tl.tensor) -> tl.tensor:
    """Beside the identity, the least one counts as 0. A backward pass can still divide by it."""
    return tl.where(tl.abs(beta) < _LEAST_BETA, _LEAST_BETA, beta)


@triton.jit
def finite(x: tl.tensor, has_documents: tl.constexpr) -> tl.tensor:
    """Zeros for what has overflowed, which a sum over time would take to other documents.

    The caller must have another result that shows the overflow.
    """
    return tl.where(tl.abs(x) < LARGEST, x, 0.0) if has_documents else x


@triton.jit
def reach_of(shares: tl.tensor) -> tl.tensor:
    """From the decays between each row's step and later ones."""
    return tl.sum((shares != 0).to(tl.int32), 1, keep_dims=True)


@triton.jit
def within_reach(x: tl.tensor, j: tl.tensor, i: tl.tensor, reach: tl.tensor) -> tl.tensor:
    """Restores the zeros between documents, where an overflow in one may have left NaN.

    `reach` is None without documents, and otherwise how many steps from j on are in that of j.
    """
    if reach is not None:
        x = tl.where((i - j).to(tl.uint32) < reach.to(tl.uint32), x, 0.0)
    return x


@triton.jit
def is_across(rows: tl.tensor, columns: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Whether the two lie in different halves of one block, which has `2 * half` steps."""
    return (rows ^ columns) & -half == half


@triton.jit
def is_in_span(row: tl.tensor, step: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Whether a step's decay lies between a row and the middle of its block."""
    middle = row & -half | half
    start, stop = tl.minimum(row + 1, middle), tl.maximum(row + 1, middle)
    return (step - start).to(tl.uint32) < (stop - start).to(tl.uint32)


@triton.jit
def gains_of(rows: Steps, norms: tl.tuple, is_real: tl.tensor, reverse: tl.constexpr) -> Gains:
    """`norms` are the query's factor and the key's. In reverse, the key's gain includes beta."""
    decay = tl.where(is_real, since_start(rows), 0.0)
    key = decayed(norms[1] * rows.size if reverse else norms[1], decay, True)
    return Gains(decayed(norms[0], decay, True), key, rows.until_end)


@triton.jit
def store_fields(view: View, at: tl.tuple, steps: tl.tensor, fields: tl.tuple) -> None:
    batch, group, head, chunk = at
    for n in tl.static_range(len(fields)):
        store(view, (batch, group, head, chunk, n, steps), fields[n])
