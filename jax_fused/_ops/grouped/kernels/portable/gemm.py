"""The portable grouped GEMM: a program computes one tile of one group's `x @ w + hidden @ b`."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load
from jax_fused._device.compat import Record
from jax_fused._device.numerics import halves
from jax_fused._device.view import View
from jax_fused._gemm.kernels.block_scaled import block_scaled_product, per_word
from jax_fused._gemm.kernels.mainloop import Product, add_whole
from jax_fused._ops.grouped.kernels.epilogue import (
    Outputs,
    add_bias,
    column_tile_count,
    columns_of_w,
    destination,
    write,
    y_width,
    zero_other_rows,
)
from jax_fused._ops.grouped.kernels.tiles import Table, row_tile_count, tile_at


@triton.jit
def _compute_tile(
    grid: Record,
    table: Table,
    base: Product,
    scale: tl.tensor,
    hidden: View,
    b: View,
    bias: View,
    outputs: Outputs,
    problem: Record,
    config: Record,
) -> None:
    """The grid has room for any sizes of the groups, so some programs have no tile."""
    work = tl.program_id(0)
    item, row_tiles = coordinates(grid, work)[0], row_tile_count(table, work)
    width: tl.constexpr = outputs.y.layout.shape[1]
    column_tiles: tl.constexpr = column_tile_count(width, config.block_n, problem.gating)
    row_offsets = tl.arange(0, config.block_m)
    column_offsets = tl.arange(0, y_width(config.block_n, problem.gating))
    if item < row_tiles * column_tiles:
        tile = tile_at(table, item, row_tiles, column_tiles, work, config)
        rows = tl.minimum(tile.first + row_offsets, tile.stop - 1)  # So that loads need no mask.
        of_x = load(table.order, (rows,)) // problem.choices if problem.gathers else rows
        columns = columns_of_w(tile, tl.arange(0, config.block_n), width, problem, config)
        if problem.is_block_scaled:
            packing: tl.constexpr = per_word(problem.w_format)
            words = tl.arange(0, config.block_n // packing)
            words = columns_of_w(tile, words, width, problem, config, packing)
            length: tl.constexpr = base.x.layout.shape[1]
            acc = block_scaled_product(
                base, of_x, words, columns, 0, length, problem, config, tile.group
            )
        else:
            acc = tl.zeros([config.block_m, config.block_n], tl.float32)
            acc = scale * add_whole(
                acc, base, of_x, columns, config.block_k, problem.w_format, problem, tile.group
            )
        if hidden is not None:
            update = Product(hidden, b, None, None, None, None)
            acc = add_whole(acc, update, rows, columns, 16, "dense", problem, tile.group)
        done = add_bias(acc, bias, tile, columns, work).to(outputs.y.data.dtype.element_ty)
        column = tile.column_tile * column_offsets.shape[0]
        to = destination(table, rows, tile.first + row_offsets < tile.stop, column, work)
        tiles = (done,) if problem.gating is None else halves(done)
        write(outputs, to, column_offsets, tiles, problem)
    offsets = (row_offsets, column_offsets)
    zero_other_rows(outputs, table, (item, grid.shape[0]), offsets, work, problem)


@triton.jit
def grouped_gemm(
    grid: Record,
    table: Table,
    base: Product,
    hidden: View,
    b: View,
    bias: View,
    outputs: Outputs,
    problem: Record,
    config: Record,
) -> None:
    _compute_tile(grid, table, base, 1.0, hidden, b, bias, outputs, problem, config)


@triton.jit
def grouped_projection(
    grid: Record, table: Table, base: Product, outputs: Outputs, problem: Record, config: Record
) -> None:
    """An adapter's `hidden = scale * (x @ a)`."""
    _compute_tile(grid, table, base, problem.scale, None, None, None, outputs, problem, config)
