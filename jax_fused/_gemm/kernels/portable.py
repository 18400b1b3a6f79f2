"""The portable GEMM: `x @ w` and `hidden @ b` in one accumulator, then the epilogue."""

import triton
import triton.language as tl

from jax_fused._device.addressing import store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._gemm.kernels.dropout import Noise, apply_dropout
from jax_fused._gemm.kernels.mainloop import Product, add_whole, zeros
from jax_fused._gemm.kernels.scheduler import tile_origin


@triton.jit
def gemm(
    grid: Record,
    base: Product,
    hidden: View,
    b: View,
    epilogue_args: tl.tuple,
    noise: Noise,
    y: View,
    total: View,
    epilogue: Record,
    problem: Record,
    config: Record,
) -> None:
    """With noise it is a backward pass, where the update goes first so that it is masked alone."""
    row, column = tile_origin(grid, tl.program_id(0), y.layout.shape, problem, config)
    rows = row + tl.arange(0, config.block_m)
    columns = column + tl.arange(0, config.block_n)
    update = Product(hidden, b, None, None, None, None)
    acc = zeros(base, (config.block_m, config.block_n))
    if noise.token_noise is not None:
        acc = add_whole(acc, update, rows, columns, 16, "dense", problem)
        acc = apply_dropout(acc, noise, rows[:, None], columns[None, :], None, problem)
    acc = add_whole(acc, base, rows, columns, config.block_k, problem.w_format, problem)
    if hidden is not None and noise.token_noise is None:
        acc = add_whole(acc, update, rows, columns, 16, "dense", problem)
    if total is not None:
        store(total, (rows[:, None], columns[None, :]), acc)
    loaded = epilogue.load(epilogue_args, rows, columns, None)
    acc = epilogue.apply(acc, epilogue_args, loaded, epilogue)
    store(y, (rows[:, None], columns[None, :]), acc)
