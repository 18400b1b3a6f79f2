"""The portable GEMM of the logits, and the kernel that turns its exps into their gradient."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._gemm.kernels.mainloop import Product, add_whole
from jax_fused._gemm.kernels.scheduler import tile_origin
from jax_fused._ops.cross_entropy.kernels.softmax import Addends, Statistics, tile_softmax


@triton.jit
def cross_entropy_logits(
    grid: Record,
    x: View,
    w: View,
    hidden: View,
    b: View,
    addends: Addends,
    labels: View,
    statistics: Statistics,
    exps: View,
    problem: Record,
    config: Record,
) -> None:
    work = tl.program_id(0)
    row, column = tile_origin(grid, work, (x.layout.shape[0], problem.words), problem, config)
    rows, offsets = row + tl.arange(0, config.block_m), tl.arange(0, config.block_n)
    columns = column + offsets
    acc = tl.zeros([config.block_m, config.block_n], tl.float32)
    base = Product(x, w, None, None, None, None)
    acc = add_whole(acc, base, rows, columns, config.block_k, "dense", problem)
    if hidden is not None:
        update = Product(hidden, b, None, None, None, None)
        acc = add_whole(acc, update, rows, columns, 16, "dense", problem)
    own = load(labels, (rows,))
    tile = tile_softmax(acc, addends, statistics, own, rows, column, offsets, work, problem)
    if exps is not None:
        store(exps, (rows[:, None], columns[None, :]), tile)


@triton.jit
def cross_entropy_normalize(
    grid: Record,
    exps: View,
    factors: View,
    labels: View,
    d_label: View,
    d_logits: View,
    config: Record,
) -> None:
    """`factors` has one for each tile's row. The label's entry is given whole."""
    row_tile, column_tile = coordinates(grid, tl.program_id(0))
    rows = (row_tile * config.block_m + tl.arange(0, config.block_m))[:, None]
    columns = (column_tile * config.block_n + tl.arange(0, config.block_n))[None, :]
    tile = load(exps, (rows, columns)).to(tl.float32) * load(factors, (column_tile, rows))
    is_label = columns == load(labels, (rows,))
    store(d_logits, (rows, columns), tl.where(is_label, load(d_label, (rows,)), tile))
