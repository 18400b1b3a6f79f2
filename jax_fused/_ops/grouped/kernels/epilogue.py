"""What both grouped GEMMs do with a tile: the bias, the gated activation, and its rows' places.

Under gating, a tile's left half holds columns of the gate, and its right half the same ones of up.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.grouped.kernels.gating import gated
from jax_fused._ops.grouped.kernels.tiles import Table, Tile


class Outputs(NamedTuple):
    y: Any
    total: Any  # [rows, 2, I] or None: gate and up, by token and choice, for the backward pass.


class Destination(NamedTuple):
    """Where a tile goes."""

    rows: Any  # -1 past the group's end.
    choices: Any  # The same rows before they were sorted.
    column: Any
    work: Any


@triton.constexpr_function
def y_width(block_n: int, gating: str | None) -> int:
    """The columns of y that one tile makes."""
    return block_n if gating is None else block_n // 2


@triton.constexpr_function
def column_tile_count(width: int, block_n: int, gating: str | None) -> int:
    return -(-width // y_width(block_n, gating))


@triton.jit
def columns_of_w(
    tile: Tile,
    offsets: tl.tensor,
    width: tl.constexpr,
    problem: Record,
    config: Record,
    packing: tl.constexpr = 1,
) -> tl.tensor:
    """`width` is that of y. With `packing`, they are the words that hold so many columns each."""
    own: tl.constexpr = y_width(config.block_n, problem.gating) // packing
    if problem.gating is not None:
        offsets = offsets % own + offsets // own * (width // packing)
    return tile.column_tile * own + offsets


@triton.jit
def add_bias(
    acc: tl.tensor, bias: View, tile: Tile, columns: tl.tensor, work: tl.tensor
) -> tl.tensor:
    if bias is not None:
        acc += load(bias, (tile.group, columns), work).to(tl.float32)[None, :]
    return acc


@triton.jit
def destination(
    table: Table, rows: tl.tensor, is_row: tl.tensor, column: tl.tensor, work: tl.tensor
) -> Destination:
    choices = rows
    if table.order is not None:
        choices = load(table.order, (rows,), work, is_row, 0)
    return Destination(tl.where(is_row, rows, -1), choices, column, work)


@triton.jit
def _store_y(
    y: View, to: Destination, offsets: tl.tensor, tile: tl.tensor, problem: Record
) -> None:
    rows = (to.choices if problem.scatters else to.rows)[:, None]
    store(y, (rows, to.column + offsets[None, :]), tile, to.work, to.rows[:, None] >= 0)


@triton.jit
def _store_total(total: View, to: Destination, offsets: tl.tensor, tiles: tl.tuple) -> None:
    if total is not None:
        rows, is_row = to.choices[:, None], to.rows[:, None] >= 0
        for half in tl.static_range(2):
            store(total, (rows, half, to.column + offsets[None, :]), tiles[half], to.work, is_row)


@triton.jit
def write(
    outputs: Outputs, to: Destination, offsets: tl.tensor, tiles: tl.tuple, problem: Record
) -> None:
    """`tiles` are some columns of y, or of the gate and of up, already rounded."""
    if problem.gating is None:
        _store_y(outputs.y, to, offsets, tiles[0], problem)
    else:
        _store_total(outputs.total, to, offsets, tiles)
        _store_y(outputs.y, to, offsets, gated(tiles[0], tiles[1], problem.gating)[0], problem)


@triton.jit
def zero_other_rows(
    outputs: Outputs,
    table: Table,
    programs: tl.tuple,
    offsets: tl.tuple,
    work: tl.tensor,
    problem: Record,
) -> None:
    """Those of no group. Inside a layer, where nothing reads them, y's are left as they are.

    `programs` has this one's index among those that share the work, and their count.
    """
    if table.order is None or outputs.total is not None:
        row_offsets, column_offsets = offsets
        first, stop = load(table.summary, (1,), work), load(table.summary, (2,), work)
        count, height = outputs.y.layout.shape[0] - (stop - first), row_offsets.shape[0]
        zeros = (0 * row_offsets[:, None] + 0 * column_offsets[None, :]).to(tl.float32)
        for block in range(programs[0], tl.cdiv(count, height), programs[1]):
            nth = block * height + row_offsets
            rows = tl.where(nth < first, nth, nth + (stop - first))
            for column in range(0, outputs.y.layout.shape[1], column_offsets.shape[0]):
                to = destination(table, rows, nth < count, column, work)
                if table.order is None:
                    _store_y(outputs.y, to, column_offsets, zeros, problem)
                _store_total(outputs.total, to, column_offsets, (zeros, zeros))
