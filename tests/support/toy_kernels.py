"""The device code of toy_ops.py, and an epilogue for the GEMM. A program takes one sequence."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, divide, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View


@triton.jit
def _along(view: View, axis: tl.constexpr):
    return tl.arange(0, triton.next_power_of_2(view.layout.shape[axis]))


@triton.jit
def toy_matmul_forward(
    grid: Record, x: View, w: View, bias: View, y: View, squares: View, config: Record
):
    batch = coordinates(grid, tl.program_id(0))[0]
    t, k, n = _along(x, 1)[:, None], _along(w, 0), _along(w, 1)[None, :]
    tile = load(x, (batch, t, k[None, :])).to(tl.float32)
    tile *= tile
    out = tl.sum(tile[:, :, None] * load(w, (k[:, None], n)).to(tl.float32)[None, :, :], 1)
    if bias is not None:
        out += load(bias, (n,)).to(tl.float32)
    store(y, (batch, t, n), out)
    if squares is not None:
        store(squares, (batch, t, k[None, :]), tile)


@triton.jit
def toy_matmul_backward(grid: Record, x: View, w: View, d_y: View, d_x: View, config: Record):
    batch = coordinates(grid, tl.program_id(0))[0]
    t, k, n = _along(x, 1)[:, None], _along(w, 0), _along(w, 1)[None, :]
    weights = load(w, (k[:, None], n)).to(tl.float32)
    d_squares = tl.sum(load(d_y, (batch, t, n)).to(tl.float32)[:, None, :] * weights[None, :, :], 2)
    at = (batch, t, k[None, :])
    store(d_x, at, 2 * load(x, at).to(tl.float32) * d_squares)


@triton.jit
def toy_cumsum_forward(
    grid: Record,
    x: View,
    rate: View,
    factors: View,
    first: View,
    y: View,
    last: View,
    config: Record,
):
    batch = coordinates(grid, tl.program_id(0))[0]
    t, d = _along(x, 1)[:, None], _along(x, 2)[None, :]
    tile = load(x, (batch, t[:, :, None], d[:, :, None], _along(x, 3)[None, None, :]))
    terms = tl.sum(tile.to(tl.float32), 2) * load(rate, (d,)) * load(factors, (batch, t))
    start = load(first, (batch, d)).to(tl.float32)
    store(y, (batch, t, d), start + tl.cumsum(terms, 0))
    tl.debug_barrier()
    store(last, (batch, d), start + tl.sum(terms, 0, keep_dims=True))


@triton.jit
def toy_divide(
    grid: Record, x: View, quotients: View, remainders: View, divisor: Record, config: Record
):
    at = (_along(x, 0),)
    quotient, remainder = divide(load(x, at), divisor)
    store(quotients, at, quotient)
    store(remainders, at, remainder)


class RowsAndColumns(NamedTuple):
    of_rows: Any
    of_columns: Any


@triton.jit
def load_outer(epilogue_args: RowsAndColumns, rows, columns, work):
    of_rows = load(epilogue_args.of_rows, (rows,), work)
    return of_rows[:, None], load(epilogue_args.of_columns, (columns,), work)[None, :]


@triton.jit
def apply_outer(acc, epilogue_args: RowsAndColumns, loaded, epilogue: Record):
    return tl.minimum(acc * loaded[0] + loaded[1], epilogue.ceiling)
