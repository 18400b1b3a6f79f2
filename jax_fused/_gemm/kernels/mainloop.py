"""The portable main loop: one tile of `x @ w`, over a range of K."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load, load_words
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._gemm.kernels.formats import byte_planes, decode, of_group, scales_left


class Product(NamedTuple):
    """Each is a `View`, and all but x and w may be None. With `token_scales`, x is int8 too."""

    x: Any
    w: Any
    scales: Any
    input_scales: Any
    token_scales: Any
    zeros: Any


@triton.jit
def zeros(product: Product, shape: tl.constexpr) -> tl.tensor:
    return tl.zeros(shape, tl.float32 if product.token_scales is None else tl.int32)


@triton.jit
def _add_step(acc: tl.tensor, left: tl.tensor, weights: tl.tensor, problem: Record) -> tl.tensor:
    if left.dtype == tl.int8:
        return tl.dot(left, weights, acc, out_dtype=tl.int32)
    else:
        return dot(left, weights, acc, problem.tf32)


@triton.jit
def weight_indices(k_idx: tl.tensor, columns: tl.tensor, problem: Record) -> tl.tuple:
    if problem.transposed:
        return columns[None, :], k_idx[:, None]
    else:
        return k_idx[:, None], columns[None, :]


@triton.jit
def add_product(
    acc: tl.tensor,
    product: Product,
    rows: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    block_k: tl.constexpr,
    w_format: tl.constexpr,
    problem: Record,
    group: tl.tensor = None,
) -> tl.tensor:
    for start in range(first, end, block_k):
        k_idx = tl.multiple_of(start, block_k) + tl.arange(0, block_k)
        at = weight_indices(k_idx, columns, problem)
        stored = load(product.w, of_group(group, at))
        weights = decode(stored, product, at, w_format, problem, group)
        left = load(product.x, (rows[:, None], k_idx[None, :]))
        if product.scales is not None:
            if problem.transposed and scales_left(left.dtype):
                of_outputs = load(product.scales, of_group(group, (k_idx,))).to(tl.float32)
                left = (left.to(tl.float32) * of_outputs[None, :]).to(left.dtype)
        acc = _add_step(acc, left, weights, problem)
    return acc


@triton.jit
def paired_product(
    product: Product,
    rows: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    block_k: tl.constexpr,
    problem: Record,
) -> tl.tensor:
    """For 8-bit columns two at a time, since the matrix loads transpose only 16 bits."""
    even = zeros(product, (rows.shape[0], pairs.shape[0]))
    odd = tl.zeros_like(even)
    for start in range(first, end, block_k):
        k_idx = tl.multiple_of(start, block_k) + tl.arange(0, block_k)
        at = (k_idx[:, None], pairs[None, :])
        left = load(product.x, (rows[:, None], k_idx[None, :]))
        stored = load_words(product.w, (at[0],), at[1], tl.int16)
        low, high = byte_planes(stored, left.dtype, problem)
        even = _add_step(even, left, decode(low, product, at, "dense", problem), problem)
        odd = _add_step(odd, left, decode(high, product, at, "dense", problem), problem)
    return tl.interleave(even, odd)


@triton.jit
def output_scales(
    product: Product, rows: tl.tensor, columns: tl.tensor, problem: Record, group: tl.tensor = None
) -> tl.tensor:
    """What the sums still have to be multiplied by."""
    factors = 1.0
    if product.token_scales is not None:
        factors *= load(product.token_scales, (rows,))[:, None]
    if product.scales is not None:
        if not (problem.transposed or problem.is_block_scaled):
            factors *= load(product.scales, of_group(group, (columns,))).to(tl.float32)[None, :]
    return factors


@triton.jit
def add_whole(
    acc: tl.tensor,
    product: Product,
    rows: tl.tensor,
    columns: tl.tensor,
    block_k: tl.constexpr,
    w_format: tl.constexpr,
    problem: Record,
    group: tl.tensor = None,
) -> tl.tensor:
    """Over all of K, and scaled. With a `group`, w is a stack of matrices."""
    length: tl.constexpr = product.x.layout.shape[1]
    acc = add_product(acc, product, rows, columns, 0, length, block_k, w_format, problem, group)
    return acc.to(tl.float32) * output_scales(product, rows, columns, problem, group)
