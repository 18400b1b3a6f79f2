"""Adds a tile's terms to the gradient of `score_floats`. ../../fixed_point.py has the method."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import address, load
from jax_fused._ops.attention.kernels.masking import clamp

_MOST = tl.constexpr(4.0)  # Correcting delta may take a term a little past its bound.


class Scattered(NamedTuple):
    """The first pass has only `found_bounds`, and the second only the others."""

    found_bounds: Any
    bounds: Any
    sums: Any


@triton.jit
def _add(
    scattered: Scattered, index: tl.tensor, terms: tl.tensor, row: tl.tensor, unit: tl.tensor
) -> None:
    if scattered.sums is None:
        bits = terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        rises = bits > load(scattered.found_bounds, (index,), covers=0)  # It spares most atomics.
        place = address(scattered.found_bounds, (index,), None)
        tl.atomic_max(place, bits, mask=rises, sem="relaxed")
    else:
        exponents = clamp(load(scattered.bounds, (index,), covers=0) >> 23, 1, 253)
        scaled = clamp(terms * (254 - exponents << 23).to(tl.float32, bitcast=True), -_MOST, _MOST)
        fixed = tl.floor(scaled * unit + 0.5).to(tl.int64)
        place = address(
            scattered.sums,
            (row % scattered.sums.layout.shape[0], index, tl.program_id(0) * 0),
            None,
        )
        tl.atomic_add(place.to(tl.pointer_type(tl.int64)), fixed, mask=fixed != 0, sem="relaxed")


@triton.constexpr_function
def _is_by_row(shape: Any) -> bool:
    """Whether an index of this shape is the same for all keys."""
    return len(shape) == 0 or shape[1] == 1


@triton.jit
def _scatter(scattered: Scattered, index: tl.tensor, terms: tl.tensor, unit: tl.tensor) -> None:
    """Terms that share an entry along a whole row or column are first summed as floats."""
    row = tl.arange(0, terms.shape[0])[:, None]
    if index.shape[0] == 1:
        _add(scattered, index, tl.sum(terms, 0, keep_dims=True), tl.program_id(0), unit)
    else:
        lowest = tl.min(index, 1, keep_dims=True)
        if tl.max(index - lowest) == 0:  # As in T5's farthest buckets, which have most scores.
            _add(scattered, lowest, tl.sum(terms, 1, keep_dims=True), row, unit)
        else:
            _add(scattered, index, terms, row, unit)


@triton.jit
def init_row_sums(captured: tl.tuple, rows: tl.constexpr) -> tl.tuple:
    """`captured` is that of `Slopes`. A read that is the same for all keys is summed by row."""
    row_sums: tl.tuple = ()
    for _ in tl.static_range(len(captured) // 2):
        row_sums = row_sums + (tl.zeros([rows], tl.float32),)
    return row_sums


@triton.jit
def scatter_reads(
    scattered: Scattered,
    captured: tl.tuple,
    ds: tl.tensor,
    is_seen: tl.tensor,
    has_query: tl.tensor,
    row_sums: tl.tuple,
    unit: tl.tensor,
) -> tl.tuple:
    """Returns the new `row_sums`. In the first pass, `ds` is a bound on the logits' gradient.

    A slope may be NaN where a pair is hidden, or a row is past the last query.
    """
    added: tl.tuple = ()
    for i in tl.static_range(len(row_sums)):
        terms = tl.where(is_seen, ds * captured[2 * i + 2], 0.0)
        if scattered.sums is None:
            terms = tl.abs(terms)
        if _is_by_row(captured[2 * i + 1].shape):
            added = added + (row_sums[i] + tl.where(has_query, tl.sum(terms, 1), 0.0),)
        else:
            _scatter(scattered, captured[2 * i + 1], tl.where(has_query[:, None], terms, 0.0), unit)
            added = added + (row_sums[i],)
    return added


@triton.jit
def scatter_row_sums(
    scattered: Scattered, captured: tl.tuple, row_sums: tl.tuple, unit: tl.tensor
) -> None:
    """`captured` may be of any of the rows' tiles."""
    for i in tl.static_range(len(row_sums)):
        if _is_by_row(captured[2 * i + 1].shape):
            row = tl.arange(0, row_sums[i].shape[0])[:, None]
            _add(scattered, captured[2 * i + 1] + row * 0, row_sums[i][:, None], row, unit)
