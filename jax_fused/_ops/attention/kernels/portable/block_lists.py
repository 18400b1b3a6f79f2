"""Finds the blocks that a mask leaves. ../../block_lists.py says how they are used."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load_broadcast, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.coords import TileCoords
from jax_fused._ops.attention.kernels.masking import (
    CELL,
    MaskInfo,
    band_of,
    blocks_in_band,
    clamp,
    is_partial,
    kept_by_masks,
)

_SOME_KEPT, _SOME_HIDDEN = tl.constexpr(1), tl.constexpr(2)
_BLOCKS_AT_ONCE = tl.constexpr(128)


@triton.jit
def _store_bits(bits: View, at: tl.tuple, idx: tl.tensor, words: tl.tensor) -> None:
    """`words` is [rows, words of a cell], and `at` ends with the cell's place along the columns."""
    own = at[2] * (CELL // 32) + tl.arange(0, CELL // 32)
    store(bits, (at[0], at[1], own[None, :], idx[:, None]), words)


@triton.jit
def _packed(is_kept: tl.tensor) -> tl.tensor:
    bits = is_kept.to(tl.int32).reshape([CELL, CELL // 32, 32])
    return tl.sum(bits << tl.arange(0, 32)[None, None, :], 2)


@triton.jit
def attention_mask_cells(
    grid: Record,
    mask_info: MaskInfo,
    cells: View,
    query_bits: View,
    key_bits: View,
    problem: Record,
    config: Record,
) -> None:
    """A program notes whether its cell has kept and hidden entries, and may pack it both ways."""
    work = tl.program_id(0)
    batch, head, row, column = coordinates(grid, work)
    q_idx, kv_idx = row * CELL + tl.arange(0, CELL), column * CELL + tl.arange(0, CELL)
    coords = TileCoords(batch, head, q_idx[:, None], kv_idx[None, :], column * CELL, work)
    nearest, farthest = (column - row - 1) * CELL + 1, (column - row + 1) * CELL - 1
    flags = work * 0 + _SOME_HIDDEN
    if (farthest >= problem.lowest) & (nearest <= problem.highest):
        is_kept = kept_by_masks(mask_info, coords, problem)
        is_inside = (coords.query < problem.queries) & (coords.key < problem.keys)
        kept = tl.sum((is_kept & is_inside).to(tl.int32))
        rows = tl.minimum(problem.queries - row * CELL, CELL)
        entries = rows * tl.minimum(problem.keys - column * CELL, CELL)
        flags = tl.where(kept > 0, _SOME_KEPT, 0) | tl.where(kept < entries, _SOME_HIDDEN, 0)
        if query_bits is not None:
            by_query = tl.zeros([CELL, CELL // 32], tl.int32) - (flags & _SOME_KEPT)
            by_key = by_query
            if flags == _SOME_KEPT | _SOME_HIDDEN:
                by_query, by_key = _packed(is_kept), _packed(tl.trans(is_kept))
            _store_bits(query_bits, (batch, head, column), q_idx, by_query)
            _store_bits(key_bits, (batch, head, row), kv_idx, by_key)
    store(cells, (batch, head, row, column), flags)


@triton.jit
def _flags_of(
    cells: View, at: tl.tuple, block: tl.tensor, problem: Record, config: Record
) -> tl.tensor:
    """Of all the cells that each block touches. The last cell also stands for any after it."""
    batch, head, first = at
    if cells is None:
        return block * 0 + _SOME_KEPT
    else:
        shape, flags = cells.layout.shape, block * 0
        for i in tl.static_range(config.row_cells):
            for j in tl.static_range(max(config.columns // CELL, 1)):
                row, column = first // CELL + i + block * 0, block * config.columns // CELL + j
                query, key = (column, row) if problem.rows_are_keys else (row, column)
                place = (clamp(query, 0, shape[2] - 1), clamp(key, 0, shape[3] - 1))
                flags |= load_broadcast(cells, (batch, head) + place).to(tl.int32)
        return flags


@triton.jit
def attention_list_blocks(
    grid: Record,
    mask_info: MaskInfo,
    mask_cells: View,
    mod_cells: View,
    lists: View,
    problem: Record,
    config: Record,
) -> None:
    """A program lists what one tile of rows sees: its full blocks, and then its partial ones."""
    batch, head, tile = coordinates(grid, tl.program_id(0))
    first = tile * config.row_cells * CELL - config.shift
    band = band_of(mask_info, batch, problem)
    blocks = blocks_in_band(
        mask_info, band, batch, first, CELL, config.columns, problem, config.row_cells
    )
    count = first * 0
    for lists_partial in tl.static_range(2):
        for start in range(blocks.start, blocks.stop, _BLOCKS_AT_ONCE):
            block = start + tl.arange(0, _BLOCKS_AT_ONCE)
            of_mask = _flags_of(mask_cells, (batch, head, first), block, problem, config)
            of_mod = _flags_of(mod_cells, (batch, head, first), block, problem, config)
            needs_mask = ((of_mask | of_mod) & _SOME_HIDDEN != 0) | is_partial(blocks, block)
            is_seen = (of_mask & of_mod & _SOME_KEPT != 0) & (block < blocks.stop)
            is_listed = is_seen & (needs_mask if lists_partial else needs_mask == 0)
            place = count + tl.cumsum(is_listed.to(tl.int32), 0)
            store(lists, (batch, head, tile, 1 + place), block, when=is_listed)
            count += tl.sum(is_listed.to(tl.int32))
        store(lists, (batch, head, tile, tile * 0 + lists_partial), count)
