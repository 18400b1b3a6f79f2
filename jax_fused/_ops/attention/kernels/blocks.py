"""Which blocks a program visits, and what it masks in them. ../visibility.py has the rules.

A program owns rows and visits blocks of columns. Either may be the queries: the launch mirrors the
band and swaps the ids where the rows are keys.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load
from jax_fused._device.compat import shared_with_jax
from jax_fused._device.numerics import split_columns
from jax_fused._device.view import View
from jax_fused._ops.attention import visibility
from jax_fused._ops.attention.visibility import Band

_reach = shared_with_jax(visibility.reach)
joint_reach = shared_with_jax(visibility.joint_reach)


class Sight(NamedTuple):
    """The arrays that say who sees whom. Each is a `View` or None."""

    band: Any  # [B, 4], unless it is the constant `problem.band`.
    row_ids: Any
    column_ids: Any
    spans: Any  # From `segments.document_spans`.


class Blocks(NamedTuple):
    """Rows see something in [start, stop), and everything in [solid_start, solid_stop) within."""

    start: Any
    solid_start: Any
    solid_stop: Any
    stop: Any


@triton.jit
def _four(view: View, at: tl.tuple, work: tl.tensor) -> tl.tuple:
    found: tl.tuple = ()
    for i in tl.static_range(4):
        found = found + (load(view, at + (at[0] * 0 + i,), work),)
    return found


@triton.jit
def band_of(sight: Sight, batch: tl.tensor, problem: tl.constexpr, work: tl.tensor = None) -> Band:
    if sight.band is None:
        zero, bounds = batch * 0, problem.band
        return Band(zero + bounds[0], zero + bounds[1], zero + bounds[2], zero + bounds[3])
    else:
        return Band(*_four(sight.band, (batch,), work))


@triton.jit
def blocks_seen(
    sight: Sight,
    band: Band,
    batch: tl.tensor,
    first: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    groups: tl.constexpr = 1,
    work: tl.tensor = None,
) -> Blocks:
    """The blocks of `columns` that `groups` blocks of `rows` see, from row `first` on."""
    last = first + groups * rows - 1
    start, solid_stop = _reach(band, first)
    solid_start, _ = _reach(band, last)
    _, stop = _reach(band, tl.maximum(tl.minimum(last, band.rows - 1), first))
    solid_stop = tl.where(last < band.rows, solid_stop, 0)
    if sight.spans is not None:
        lowest, highest = band.columns, first * 0
        for group in tl.static_range(groups):
            entry = clamp(first // rows + group, 0, sight.spans.layout.shape[1] - 1)
            span = _four(sight.spans, (batch, entry), work)
            lowest, highest = tl.minimum(lowest, span[0]), tl.maximum(highest, span[1])
            solid_start, solid_stop = (
                tl.maximum(solid_start, span[2]),
                tl.minimum(solid_stop, span[3]),
            )
        start, stop = tl.maximum(start, lowest), tl.minimum(stop, highest)
    start = tl.maximum(start, 0)
    stop = tl.where(start < stop, tl.cdiv(tl.maximum(stop, 0), columns), start // columns)
    start //= columns
    solid_start = clamp(tl.cdiv(tl.maximum(solid_start, 0), columns), start, stop)
    return Blocks(
        start, solid_start, clamp(tl.maximum(solid_stop, 0) // columns, solid_start, stop), stop
    )


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def block_count(blocks: Blocks, needs_mask: tl.constexpr) -> tl.tensor:
    solid = blocks.solid_stop - blocks.solid_start
    return blocks.stop - blocks.start - solid if needs_mask else solid


@triton.jit
def nth_block(blocks: Blocks, n: tl.tensor, needs_mask: tl.constexpr) -> tl.tensor:
    """Among the solid blocks, or among those on either side of them."""
    if needs_mask:
        block = blocks.start + n
        return block + tl.where(block < blocks.solid_start, 0, block_count(blocks, False))
    else:
        return blocks.solid_start + n


@triton.jit
def is_partial(blocks: Blocks, block: tl.tensor) -> tl.tensor:
    return (block < blocks.solid_start) | (block >= blocks.solid_stop)


@triton.jit
def is_real(
    ids: View, length: tl.tensor, batch: tl.tensor, at: tl.tensor, work: tl.tensor = None
) -> tl.tensor:
    """Whether the tokens `at` these places are no padding, which only partial blocks have."""
    found = at < length
    if ids is not None:
        found &= load(ids, (batch, at), work) >= 0
    return found


@triton.jit
def readable(
    sight: Sight,
    band: Band,
    batch: tl.tensor,
    column_at: tl.tensor,
    problem: tl.constexpr,
    needs_mask: tl.constexpr,
) -> tl.tensor:
    """The `when` for a block of columns. Padding must read as 0, since 0 times NaN is NaN."""
    if needs_mask and problem.has_padded_columns:
        return is_real(sight.column_ids, band.columns, batch, column_at[:, None])
    else:
        return True


@triton.jit
def sees(
    sight: Sight, band: Band, at: tl.tuple, problem: tl.constexpr, width: tl.constexpr = None
) -> tl.tensor:
    """What the band and the documents leave of a tile. `at` is its `Place`.

    Given the tile's `width`, it needs fewer registers.
    """
    row_at, column_at = (at.key, at.query) if problem.rows_are_keys else (at.query, at.key)
    start, stop = _reach(band, row_at)
    if sight.row_ids is not None:  # As a bound, padding costs nothing for each entry.
        row_ids = load(sight.row_ids, (at.batch, row_at), at.work)
        stop = tl.where(row_ids >= 0, stop, 0)
    compared = column_at
    if width is not None:
        origin, compared = split_columns(column_at, width)
        start, stop = start - origin, stop - origin
    is_seen = compared < stop
    if problem.has_lowest:
        is_seen &= compared >= start
    if sight.row_ids is not None:
        is_seen &= row_ids == load(sight.column_ids, (at.batch, column_at), at.work)
    return is_seen
