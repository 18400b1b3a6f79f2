"""The portable adapted matmul: `x @ w` and `hidden @ b` in one accumulator."""

import triton
import triton.language as tl

from jax_fused._device.addressing import store
from jax_fused._device.view import View
from jax_fused._ops.lora.kernels.entries import Epilogue, Noise, dropped, finished, load_epilogue
from jax_fused._ops.lora.kernels.order import tile_origin
from jax_fused._ops.lora.kernels.products import Product, add_product, output_scales, zeros


@triton.jit
def _add_whole(
    total: tl.tensor,
    product: Product,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.constexpr,
    problem: tl.constexpr,
) -> tl.tensor:
    total = add_product(total, product, rows, columns, 0, product.x.layout.shape[1], depth, problem)
    return total.to(tl.float32) * output_scales(product, rows, columns, problem)


@triton.jit
def lora_matmul(
    grid: tl.constexpr,
    base: Product,
    hidden: View,
    b: View,
    epilogue: Epilogue,
    noise: Noise,
    y: View,
    total: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """With noise it is a backward pass, where the update goes first so that it is masked alone."""
    row, column = tile_origin(grid, tl.program_id(0), y.layout, tiles)
    rows = row + tl.arange(0, tiles.rows)
    columns = column + tl.arange(0, tiles.columns)
    update = Product(hidden, b, None, None, None)
    sums = zeros(base, (tiles.rows, tiles.columns))
    if noise.token_noise is not None:
        sums = _add_whole(sums, update, rows, columns, 16, problem)
        sums = dropped(sums, noise, rows[:, None], columns[None, :], None, problem)
    sums = _add_whole(sums, base, rows, columns, tiles.depth, problem)
    if hidden is not None and noise.token_noise is None:
        sums = _add_whole(sums, update, rows, columns, 16, problem)
    if total is not None:
        store(total, (rows[:, None], columns[None, :]), sums)
    sums = finished(sums, epilogue, load_epilogue(epilogue, columns, None), problem)
    store(y, (rows[:, None], columns[None, :]), sums)
