"""KDA's last gradients: takes those from `delta_gradients` through some channels' own decays.

channel_decays.py has the method. At one level a step either reads or writes, so one product with a
symmetric matrix serves both. The gradient of g at a step is the sum over the paths that pass it.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.running_sums import in_base_two
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed, load_marks
from jax_fused._ops.scan.delta.kernels.formulas import (
    finite,
    is_across,
    is_in_span,
)
from jax_fused._ops.scan.delta.kernels.portable.channel_decays import (
    end_factors,
    factors,
    for_products,
    levels,
)
from jax_fused._ops.scan.delta.kernels.portable.products import dot_of_terms, split


@triton.jit
def _to_steps(
    span: tl.tensor, paths: tl.tensor, acc: tl.tensor, dtype: tl.constexpr, is_packed: tl.constexpr
) -> tl.tensor:
    """Adds each row's paths to the steps that they pass, which are the rows of `span`."""
    return dot(tl.where(span, 1.0, 0.0), finite(paths, is_packed).to(dtype), acc, False)


@triton.jit
def _mirrored(d_pairs: View, at: tl.tuple, term: tl.constexpr, is_own: tl.tensor) -> tl.tensor:
    batch, group, head, chunk = at
    steps = tl.arange(0, is_own.shape[0])
    lower = load(d_pairs, (batch, group, head, chunk, term, steps[:, None], steps[None, :]))
    upper = load(d_pairs, (batch, group, head, chunk, term, steps[None, :], steps[:, None]))
    return tl.where(is_own, lower + upper, 0.0).to(lower.dtype)


@triton.jit
def delta_channel_gradients(
    grid: Record,
    query: View,
    key: View,
    g: View,
    marks: View,
    d_pairs: View,
    d_reading_query: View,
    d_reading_key: View,
    d_writing_key: View,
    d_kept: View,
    kept: View,
    d_query: View,
    d_key: View,
    d_g: View,
    config: Record,
) -> None:
    dtype: tl.constexpr = key.data.dtype.element_ty
    is_packed: tl.constexpr = marks is not None
    terms: tl.constexpr = d_pairs.layout.shape[4] - 1
    batch, chunk, group, head, block = coordinates(grid, tl.program_id(0))
    at, steps = (batch, group, head, chunk), tl.arange(0, config.chunk)
    i, j = steps[:, None], steps[None, :]
    time = (chunk * config.chunk, i)
    channel = (block * config.block_k + tl.arange(0, config.block_k))[None, :]
    by_head, is_real = (
        (batch, time, group, head, channel),
        load_marks(marks, batch, time) != PADDING,
    )
    queries = load(query, (batch, time, group, channel), when=is_real).to(tl.float32)
    keys = load(key, (batch, time, group, channel), when=is_real).to(tl.float32)
    exponents = for_products(in_base_two(load(g, by_head, when=is_real)), dtype)

    from_start, until_end = end_factors(exponents)
    dq = load(d_reading_query, by_head).to(tl.float32) * from_start
    reading = load(d_reading_key, by_head).to(tl.float32) * from_start
    dk = load(d_writing_key, by_head).to(tl.float32) * until_end
    dg = _to_steps(j >= i, dq * queries + reading * keys, None, dtype, is_packed)
    dg = _to_steps(j < i, dk * keys, dg, dtype, is_packed)
    dg += decayed(load(d_kept, at + (channel,)), load(kept, at + (channel,)), is_packed)
    dk += reading
    for term in tl.static_range(terms):
        own = load(d_pairs, (batch, group, head, chunk, term, i, i)).to(tl.float32)
        dq, dk = dq + own * keys, dk + own * queries

    for level in range(levels(config.chunk)):
        half = 1 << level
        decay = factors(is_in_span(i, j, half), exponents)
        is_reader, is_own = i & half != 0, is_across(i, j, half)
        either = tl.where(is_reader, queries, keys)
        pairs: tl.tuple = ()
        for term in tl.static_range(terms):
            pairs = pairs + (_mirrored(d_pairs, at, term, is_own),)
        d_either = dot_of_terms(pairs, split(either * decay, dtype), None) * decay
        of_keys = _mirrored(d_pairs, at, terms, is_own)
        d_keys = dot(of_keys, (keys * decay).to(dtype), None, False) * decay
        dq += tl.where(is_reader, d_either, 0.0)
        dk += tl.where(is_reader, 0.0, d_either) + d_keys
        paths = either * d_either + keys * d_keys
        dg = _to_steps(is_in_span(j, i, half), paths, dg, dtype, is_packed)
    store(d_query, by_head, dq)
    store(d_key, by_head, dk)
    store(d_g, by_head, tl.where(is_real, dg, 0.0))
