"""Which blocks a program visits, and what it masks in them. ../visibility.py has the rules.

A program owns rows and visits blocks of columns. Either may be the queries: the launch mirrors the
band and swaps the ids where the rows are keys.

The band and the documents leave a range of blocks. A mask or `mask_mod` leaves any, so
../block_lists.py lists them. Kernels count in steps, and `block_at` gives each step's block.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load, load_broadcast
from jax_fused._device.compat import Record, shared_with_jax
from jax_fused._device.numerics import split_columns
from jax_fused._device.view import View
from jax_fused._ops.attention import visibility
from jax_fused._ops.attention.kernels.coords import TileCoords, global_indices
from jax_fused._ops.attention.visibility import Band

CELL = tl.constexpr(visibility.CELL)

_column_range = shared_with_jax(visibility.column_range)
union_range = shared_with_jax(visibility.union_range)


class MaskInfo(NamedTuple):
    """The arrays that say which keys each query sees. Each is a `View` or None."""

    band: Any  # [B, 4], unless all sequences share `problem.band`.
    row_ids: Any
    column_ids: Any
    doc_ranges: Any  # From `segments.document_ranges`.
    block_lists: Any  # [B, heads, tiles, 2 + blocks]: how many are full, how many in all, which.
    mask: Any
    mask_bits: Any  # [B, N, words of 32 columns, rows], in the place of `mask`.
    mask_floats: Any  # What `mask_mod` closes over.
    mask_ints: Any
    batch_index: Any  # These four are for `global_indices`.
    head_index: Any
    query_offset: Any
    key_offset: Any


class Blocks(NamedTuple):
    """Rows see something at steps [start, stop), and everything at [full_start, full_stop)."""

    start: Any
    full_start: Any
    full_stop: Any
    stop: Any
    listed: Any  # The first three indices of their list, if they have one.


@triton.jit
def _load_four(view: View, coords: tl.tuple, work: tl.tensor) -> tl.tuple:
    found: tl.tuple = ()
    for i in tl.static_range(4):
        found = found + (load(view, coords + (coords[0] * 0 + i,), work),)
    return found


@triton.jit
def band_of(mask_info: MaskInfo, batch: tl.tensor, problem: Record, work: tl.tensor = None) -> Band:
    if mask_info.band is None:
        zero, bounds = batch * 0, problem.band
        return Band(zero + bounds[0], zero + bounds[1], zero + bounds[2], zero + bounds[3])
    else:
        return Band(*_load_four(mask_info.band, (batch,), work))


@triton.jit
def blocks_in_band(
    mask_info: MaskInfo,
    band: Band,
    batch: tl.tensor,
    first: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    problem: Record,
    groups: tl.constexpr = 1,
    work: tl.tensor = None,
) -> Blocks:
    """The blocks of `columns` that `groups` blocks of `rows` see, from row `first` on."""
    last = first + groups * rows - 1
    start, full_stop = _column_range(band, first)
    full_start, _ = _column_range(band, last)
    if not problem.has_lowest:  # As constants, they take no registers.
        start, full_start = first * 0, first * 0
    _, stop = _column_range(band, tl.maximum(tl.minimum(last, band.rows - 1), first))
    full_stop = tl.where(last < band.rows, full_stop, 0)
    if mask_info.doc_ranges is not None:
        lowest, highest = band.columns, first * 0
        for group in tl.static_range(groups):
            entry = clamp(first // rows + group, 0, mask_info.doc_ranges.layout.shape[1] - 1)
            ranges = _load_four(mask_info.doc_ranges, (batch, entry), work)
            lowest, highest = tl.minimum(lowest, ranges[0]), tl.maximum(highest, ranges[1])
            full_start, full_stop = (
                tl.maximum(full_start, ranges[2]),
                tl.minimum(full_stop, ranges[3]),
            )
        start, stop = tl.maximum(start, lowest), tl.minimum(stop, highest)
    return _as_blocks((start, full_start, full_stop, stop), columns, batch)


@triton.jit
def blocks_between(
    band: Band, batch: tl.tensor, first: tl.tensor, last: tl.tensor, columns: tl.constexpr
) -> Blocks:
    """For the rows from `first` to `last` that the band has. Later ones need no mask."""
    start, full_stop = _column_range(band, first)
    full_start, stop = _column_range(band, tl.maximum(tl.minimum(last, band.rows - 1), first))
    return _as_blocks((start, full_start, full_stop, stop), columns, batch)


@triton.jit
def _as_blocks(edges: tl.tuple, columns: tl.constexpr, batch: tl.tensor) -> Blocks:
    """From the first four fields of `Blocks`, counted in columns."""
    start, full_start, full_stop, stop = edges
    start = tl.maximum(start, 0)
    stop = tl.where(start < stop, tl.cdiv(tl.maximum(stop, 0), columns), start // columns)
    start //= columns
    full_start = clamp(tl.cdiv(tl.maximum(full_start, 0), columns), start, stop)
    full_stop = clamp(tl.maximum(full_stop, 0) // columns, full_start, stop)
    return Blocks(start, full_start, full_stop, stop, (batch, batch, batch))


@triton.jit
def visible_blocks(
    mask_info: MaskInfo,
    band: Band,
    at: tl.tuple,
    rows: tl.constexpr,
    columns: tl.constexpr,
    problem: Record,
    groups: tl.constexpr = 1,
    work: tl.tensor = None,
) -> Blocks:
    """As `blocks_in_band`, less what a mask hides. `at` is the batch, a head and the first row.

    The head is a kv head where the rows are keys, or those of a whole GQA group.
    """
    batch, head, first = at
    if mask_info.block_lists is None:
        return blocks_in_band(mask_info, band, batch, first, rows, columns, problem, groups, work)
    else:
        height: tl.constexpr = max(groups * rows, CELL)
        listed = (batch, head, (first + height - CELL) // height)  # Tiles may start before row 0.
        full = load_broadcast(mask_info.block_lists, listed + (first * 0,), work)
        count = load_broadcast(mask_info.block_lists, listed + (first * 0 + 1,), work)
        return Blocks(first * 0, first * 0, full, count, listed)


@triton.jit
def blocks_of_group(
    mask_info: MaskInfo,
    whole: Blocks,
    band: Band,
    batch: tl.tensor,
    first: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    problem: Record,
    work: tl.tensor,
) -> Blocks:
    """For one of the groups of rows that together see the `whole`."""
    if mask_info.block_lists is None:
        return blocks_in_band(mask_info, band, batch, first, rows, columns, problem, 1, work)
    else:
        stop = tl.where(first < band.rows, whole.stop, 0)
        return Blocks(
            whole.start, whole.start, tl.minimum(whole.full_stop, stop), stop, whole.listed
        )


@triton.jit
def block_at(
    mask_info: MaskInfo, blocks: Blocks, step: tl.tensor, work: tl.tensor = None
) -> tl.tensor:
    if mask_info.block_lists is None:
        return step
    else:
        block = load_broadcast(mask_info.block_lists, blocks.listed + (2 + step,), work)
        tl.assume(block >= 0)
        return block


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def block_count(blocks: Blocks, needs_mask: tl.constexpr) -> tl.tensor:
    full = blocks.full_stop - blocks.full_start
    return blocks.stop - blocks.start - full if needs_mask else full


@triton.jit
def nth_block(
    mask_info: MaskInfo, blocks: Blocks, n: tl.tensor, needs_mask: tl.constexpr
) -> tl.tensor:
    """Among the full blocks, or among those on either side of them."""
    if needs_mask:
        step = blocks.start + n
        step += tl.where(step < blocks.full_start, 0, block_count(blocks, False))
    else:
        step = blocks.full_start + n
    return block_at(mask_info, blocks, step)


@triton.jit
def is_partial(blocks: Blocks, step: tl.tensor) -> tl.tensor:
    return (step < blocks.full_start) | (step >= blocks.full_stop)


@triton.jit
def is_real(
    ids: View, length: tl.tensor, batch: tl.tensor, idx: tl.tensor, work: tl.tensor = None
) -> tl.tensor:
    """Whether the tokens at `idx` are no padding, which only partial blocks have."""
    found = idx < length
    if ids is not None:
        found &= load(ids, (batch, idx), work) >= 0
    return found


@triton.jit
def load_mask(
    mask_info: MaskInfo,
    band: Band,
    batch: tl.tensor,
    col_idx: tl.tensor,
    problem: Record,
    needs_mask: tl.constexpr,
) -> tl.tensor:
    """The `when` for a block of columns. Padding must read as 0, since 0 times NaN is NaN."""
    if needs_mask and problem.has_padded_columns:
        return is_real(mask_info.column_ids, band.columns, batch, col_idx[:, None])
    else:
        return True


@triton.jit
def _unpacked(bits: View, coords: TileCoords, row_idx: tl.tensor, col_idx: tl.tensor) -> tl.tensor:
    """With `split_columns`, the compiler knows each entry's word and bit."""
    width: tl.constexpr = col_idx.numel.value
    origin, known = split_columns(col_idx, width)
    at, first = (coords.batch, coords.head), coords.first_column // 32
    words = load_broadcast(bits, at + (first, row_idx), coords.work)
    for i in tl.static_range(1, width // 32):
        later = load_broadcast(bits, at + (first + i, row_idx), coords.work)
        words = tl.where(known >= 32 * i, later, words)
    return (words >> (origin & 31)) & (1 << (known & 31)) != 0


@triton.jit
def kept_by_masks(mask_info: MaskInfo, coords: TileCoords, problem: Record) -> tl.tensor:
    """By `mask` and `mask_mod`. It has only the axes that they vary along."""
    is_kept = coords.work >= 0
    if mask_info.mask is not None:
        at = (coords.batch, coords.head, coords.query, coords.key)
        is_kept &= load_broadcast(mask_info.mask, at, coords.work) != 0
    if problem.mask_mod is not None:
        batch, head, query, key = global_indices(mask_info, coords, problem)
        floats, ints = mask_info.mask_floats, mask_info.mask_ints
        is_kept &= problem.mask_mod(floats, ints, coords.work, False, batch, head, query, key)[0]
    return is_kept


@triton.jit
def tile_mask(
    mask_info: MaskInfo,
    band: Band,
    coords: TileCoords,
    problem: Record,
    splits_columns: tl.constexpr = False,
) -> tl.tensor:
    """Which scores of a tile are seen. If it `splits_columns`, it needs fewer registers."""
    row_idx, col_idx = (
        (coords.key, coords.query) if problem.rows_are_keys else (coords.query, coords.key)
    )
    start, stop = _column_range(band, row_idx)
    if mask_info.row_ids is not None:  # As a bound, padding costs nothing for each entry.
        row_ids = load(mask_info.row_ids, (coords.batch, row_idx), coords.work)
        stop = tl.where(row_ids >= 0, stop, 0)
    checks_stop: tl.constexpr = problem.has_highest or not problem.has_lowest
    if not checks_stop:  # A row then sees all from its start on, or nothing.
        start = tl.where(stop > 0, start, band.columns)
    compared = col_idx
    if splits_columns:
        origin, compared = split_columns(col_idx, col_idx.numel.value)
        start, stop = start - origin, stop - origin
    is_seen = compared < stop if checks_stop else compared >= start
    if problem.has_lowest and checks_stop:
        is_seen &= compared >= start
    if mask_info.row_ids is not None:
        at = (coords.first_column, col_idx - coords.first_column) if splits_columns else col_idx
        is_seen &= row_ids == load(mask_info.column_ids, (coords.batch, at), coords.work)
    if mask_info.mask_bits is not None:
        is_seen &= _unpacked(mask_info.mask_bits, coords, row_idx, col_idx)
    if mask_info.mask is not None or problem.mask_mod is not None:
        is_seen &= kept_by_masks(mask_info, coords, problem)
    return is_seen
