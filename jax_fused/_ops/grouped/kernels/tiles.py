"""Cuts each group's rows into tiles, and gives a GEMM's work items their place among them.

No tile holds rows of two groups, which is what keeps the groups apart. For tiles of 4 rows:

    edges     1  7  7  10                          group e has rows edges[e] to edges[e + 1]
    tiles     (0, 1, 5)  (0, 5, 7)  (2, 7, 10)     each one's group, first row and stop
    summary   3  1  10                             their count, and the rows that they cover
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View

_BLOCK = tl.constexpr(256)


class Table(NamedTuple):
    """Each is a `View`. In a layer of experts, `order` has the (token, choice) of each row."""

    tiles: Any
    summary: Any
    order: Any


class Tile(NamedTuple):
    group: Any
    first: Any
    stop: Any
    column_tile: Any
    slot: Any  # In the table.


@triton.jit
def grouped_tiles(grid: Record, edges: View, tiles: View, summary: View, config: Record) -> None:
    """Each group's program counts the tiles before its own, so that none waits for another."""
    group = coordinates(grid, tl.program_id(0))[0]
    counts = tl.zeros([_BLOCK], tl.int32)
    for start in range(0, group, _BLOCK):
        at = start + tl.arange(0, _BLOCK)
        is_earlier = at < group
        sizes = load(edges, (at + 1,), when=is_earlier) - load(edges, (at,), when=is_earlier)
        counts += tl.cdiv(sizes, config.block_m)
    earlier, first, stop = tl.sum(counts), load(edges, (group,)), load(edges, (group + 1,))
    count = tl.cdiv(stop - first, config.block_m)
    for start in range(0, count, _BLOCK):
        at = start + tl.arange(0, _BLOCK)
        rows = first + tl.minimum(at, count - 1) * config.block_m
        fields = (group + 0 * at, rows, tl.minimum(rows + config.block_m, stop))
        for field in tl.static_range(3):
            store(tiles, (earlier + at, field), fields[field], when=at < count)
    if group == grid.shape[0] - 1:
        store(summary, (0,), earlier + count)
        store(summary, (1,), load(edges, (0,)))
        store(summary, (2,), stop)


@triton.jit
def row_tile_count(table: Table, work: tl.tensor) -> tl.tensor:
    return load(table.summary, (0,), work)


@triton.jit
def tile_at(
    table: Table,
    item: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.constexpr,
    work: tl.tensor,
    config: Record,
) -> Tile:
    """`group_m` row tiles go through the columns together, to share each tile of w in L2."""
    per_band: tl.constexpr = config.group_m * column_tiles
    first, within = item // per_band * config.group_m, item % per_band
    height = tl.minimum(row_tiles - first, config.group_m)
    slot = first + within % height
    return Tile(
        load(table.tiles, (slot, 0), work),
        load(table.tiles, (slot, 1), work),
        load(table.tiles, (slot, 2), work),
        within // height,
        slot,
    )
