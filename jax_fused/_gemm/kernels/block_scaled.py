"""A w with a scale for each group of inputs: its main loop for few rows, and its dequantisation.

Both read it in words, the int16s that hold four 4-bit columns or two 8-bit ones.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import (
    coordinates,
    is_within,
    load,
    load_words,
    loop_stages,
    store,
)
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._gemm.formats import FOUR_BIT
from jax_fused._gemm.kernels import nibbles, pair_table
from jax_fused._gemm.kernels.formats import byte_planes, of_group


class Base(NamedTuple):
    """Each is a `View`, and the last three may be None."""

    w: Any
    scales: Any
    zeros: Any
    input_scales: Any
    group_index: Any


@triton.constexpr_function
def per_word(w_format: str) -> int:
    return 4 if w_format in FOUR_BIT else 2


@triton.constexpr_function
def _group_size(w: Any, scales: Any) -> int:
    return w[len(w) - 2] // scales[len(scales) - 2]


@triton.jit
def _planes(words: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr, problem: Record) -> tl.tuple:
    if per_word(problem.w_format) == 4:
        return nibbles.planes(words, zeros, dtype, problem)
    elif zeros is None:
        return byte_planes(words, dtype, problem)
    else:
        values, points = byte_planes(words, dtype, problem), byte_planes(zeros, dtype, problem)
        return values[0] - points[0], values[1] - points[1]  # At most 255, and so exact.


@triton.jit
def _in_order(planes: tl.tuple) -> tl.tensor:
    """One tile with the columns of all."""
    if len(planes) == 2:
        return tl.interleave(planes[0], planes[1])
    else:
        even, odd = tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3])
        return tl.interleave(even, odd)


@triton.jit
def _as_floats(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:
        return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)


@triton.jit
def _with_nan(scaled: tl.tensor, scales: View) -> tl.tensor:
    """E8M0's 255 stands for NaN, and `_as_floats` has made it infinite."""
    if scales.data.dtype.element_ty == tl.uint8:
        return tl.fma(scaled, 0.0, scaled)
    else:
        return scaled


@triton.constexpr_function
def _integer(bits: int) -> tl.dtype:
    return tl.dtype(f"uint{bits}")


@triton.jit
def _scales(
    view: View, at: tl.tuple, words: tl.tensor, columns: tl.tensor, problem: Record
) -> tl.tensor:
    """Of one group. Triton does not pipeline loads of under 4 bytes, so a word's come as one."""
    dtype: tl.constexpr = view.data.dtype.element_ty
    bits: tl.constexpr = dtype.primitive_bitwidth
    if bits >= 32:
        return load(view, at + (columns[None, :],)).to(tl.float32)
    else:
        together = load_words(view, at, words[None, :], _integer(bits * per_word(problem.w_format)))
        planes: tl.tuple = ()
        for plane in tl.static_range(per_word(problem.w_format)):
            own = (together >> bits * plane).to(_integer(bits)).to(dtype, bitcast=True)
            planes = planes + (_as_floats(own),)
        return _in_order(planes)


@triton.jit
def block_scaled_product(
    product: tl.tuple,
    rows: tl.tensor,
    words: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    problem: Record,
    config: Record,
    group: tl.tensor = None,
) -> tl.tensor:
    """One tile of `x @ w` over a range of whole steps. `words` are those of the `columns`.

    Each slice of a step lies in one group. So the scales multiply its sums, in float32, which for
    few rows are also fewer than the weights.
    """
    w, scales = product.w, product.scales
    dtype: tl.constexpr = product.x.data.dtype.element_ty
    group_size: tl.constexpr = _group_size(w.layout.shape, scales.layout.shape)
    tl.static_assert(product.x.layout.shape[1] % config.block_k == 0)
    tl.static_assert(config.block_k % config.slice_k == 0 and group_size % config.slice_k == 0)
    if config.own_shared_bytes:
        pair_table.fill(dtype, problem, config)
    acc = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    stages: tl.constexpr = loop_stages(w.layout, config.num_stages)
    for step in tl.range(first, end, config.block_k, num_stages=stages):
        for offset in tl.static_range(0, config.block_k, config.slice_k):
            start = tl.multiple_of(step, config.block_k) + offset
            k_idx = start + tl.arange(0, config.slice_k)
            of_scales, zeros = of_group(group, (start // group_size,)), None
            left = load(product.x, (rows[:, None], k_idx[None, :]))
            stored = load_words(w, of_group(group, (k_idx[:, None],)), words[None, :], tl.int16)
            if product.zeros is not None:
                zeros = load_words(product.zeros, of_scales, words[None, :], tl.int16)
            if config.own_shared_bytes:
                planes = pair_table.planes(stored, dtype)
            else:
                planes = _planes(stored, zeros, dtype, problem)
            sums: tl.tuple = ()
            for plane in tl.static_range(len(planes)):
                sums = sums + (dot(left, planes[plane], None, False),)
            acc += _in_order(sums) * _scales(scales, of_scales, words, columns, problem)
    return _with_nan(acc, scales) * (1 / nibbles.unit(problem.w_format, problem.has_ptx))


@triton.jit
def _any_words(view: View, matrix: tl.tensor, rows: tl.tensor, words: tl.tensor) -> tl.tensor:
    if view.layout.shape[2] % 2 == 0:
        return load_words(view, (matrix, rows), words, tl.int16)
    else:
        width: tl.constexpr = view.layout.shape[2]
        low = load(view, (matrix, rows, 2 * words), when=2 * words < width, covers=2)
        high = load(view, (matrix, rows, 2 * words + 1), when=2 * words + 1 < width, covers=2)
        return (low.to(tl.int16) & 255) | high.to(tl.int16) << 8


@triton.jit
def dequantize(grid: Record, base: Base, wide: View, problem: Record, config: Record) -> None:
    """Writes out a stack of matrices, with the bits of `quantized.widened`."""
    matrix, row_tile, column_tile = coordinates(grid, tl.program_id(0))
    count: tl.constexpr = config.block_n // per_word(problem.w_format)
    rows = (row_tile * config.block_k + tl.arange(0, config.block_k))[:, None]
    # A thread then loads the words of the 8 columns that it stores, and no entry changes threads.
    run: tl.constexpr = 8 // per_word(problem.w_format)
    words = tl.max_contiguous(column_tile * count + tl.arange(0, count), run)[None, :]
    columns = (column_tile * config.block_n + tl.arange(0, config.block_n))[None, :]
    group_size: tl.constexpr = _group_size(base.w.layout.shape, base.scales.layout.shape)
    group_count: tl.constexpr = base.scales.layout.shape[1]
    if base.group_index is not None:
        groups = load(base.group_index, (matrix, rows))
        is_known = is_within(groups, group_count)
        groups = tl.where(is_known, groups, 0)
    elif group_size % config.block_k == 0:
        groups = row_tile * config.block_k // group_size
    else:
        groups = tl.minimum(rows // group_size, group_count - 1)
    zeros = None
    if base.zeros is not None:
        zeros = _any_words(base.zeros, matrix, groups, words)
    tile = _in_order(_planes(_any_words(base.w, matrix, rows, words), zeros, tl.float32, problem))
    tile *= _with_nan(_as_floats(load(base.scales, (matrix, groups, columns))), base.scales)
    if base.input_scales is not None:
        tile *= load(base.input_scales, (matrix, rows)).to(tl.float32)
    if base.group_index is not None:
        tile = tl.where(is_known, tile, float("nan"))
    store(wide, (matrix, rows, columns), tile)
