"""Solves one chunk of one head, apart from the state. ../../reference.py has the method.

Rows are the steps j that write, and columns the steps i that read. So the inverse is the left
operand of both its products, and stays in registers.

The decay that a head's channels share, the norms and the scale are one number for each step. They
multiply the products, whose operands stay as they were given.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import (
    across,
    between,
    steps_as_columns,
    steps_as_rows,
)
from jax_fused._ops.scan.common.kernels.running_sums import in_base_two
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed, load_marks
from jax_fused._ops.scan.delta.kernels.formulas import (
    gains_of,
    inverse_norm,
    nonzero_beta,
    reach_of,
    squares,
    store_fields,
    within_reach,
)
from jax_fused._ops.scan.delta.kernels.portable.channel_decays import (
    across_chunk,
    add_overlaps,
    end_factors,
    for_products,
)
from jax_fused._ops.scan.delta.kernels.portable.inverse import inverse
from jax_fused._ops.scan.delta.kernels.portable.products import dot_of_terms, precise_dot, split


@triton.jit
def delta_prepare(
    grid: Record,
    query: View,
    key: View,
    g: View,
    decays: View,
    marks: View,
    weights: View,
    writers: View,
    gains: View,
    kept: View,
    decayed_query: View,
    decayed_key: View,
    norms: View,
    solved: View,
    scale: tl.tensor,
    normalize: tl.constexpr,
    config: Record,
) -> None:
    """g is KDA's, which also gets its queries and keys decayed since the chunk's start.

    A backward pass asks for `norms` and `solved`. Its `weights` and `writers` lack their factor
    beta, so that beta has a gradient at 0.
    """
    dtype: tl.constexpr = key.data.dtype.element_ty
    is_packed: tl.constexpr = marks is not None
    batch, chunk, group, head = coordinates(grid, tl.program_id(0))
    at, steps = (batch, group, head, chunk), tl.arange(0, config.chunk)
    j, i = steps[:, None], steps[None, :]
    time = (chunk * config.chunk, j)
    is_real = load_marks(marks, batch, time) != PADDING
    rows, columns = steps_as_rows(decays, at), steps_as_columns(decays, at)

    with_queries = tl.zeros([config.chunk, config.chunk], tl.float32)
    with_keys = tl.zeros_like(with_queries)
    query_squares, key_squares = tl.zeros_like(rows.size), tl.zeros_like(rows.size)
    for first in range(0, key.layout.shape[3], config.block_k):
        channel = first + tl.arange(0, config.block_k)[None, :]
        query_tile = load(query, (batch, time, group, channel), when=is_real)
        key_tile = load(key, (batch, time, group, channel), when=is_real)
        query_squares += squares(query_tile, 1)
        key_squares += squares(key_tile, 1)
        if g is None:
            with_queries = dot(key_tile, tl.trans(query_tile), with_queries, False)
            with_keys = dot(key_tile, tl.trans(key_tile), with_keys, False)
        else:
            g_tile = load(g, (batch, time, group, head, channel), when=is_real)
            exponents = for_products(in_base_two(g_tile), dtype)
            with_queries, with_keys = add_overlaps(
                with_queries, with_keys, query_tile, key_tile, exponents
            )
    key_norm = inverse_norm(key_squares) if normalize else tl.full(j.shape, 1.0, tl.float32)
    query_norm = scale * (inverse_norm(query_squares) if normalize else key_norm)
    store_fields(gains, at, j, gains_of(rows, (query_norm, key_norm), is_real, norms is not None))
    if norms is not None:
        store_fields(norms, at, j, (query_norm, key_norm))

    shares = between(rows, columns, True)
    reach = reach_of(shares) if is_packed else None
    shares *= key_norm
    with_queries = within_reach(with_queries * shares * tl.trans(query_norm), j, i, reach)
    beta = nonzero_beta(columns.size)
    upper = within_reach(with_keys * shares * (tl.trans(key_norm) * beta), j, i, reach)
    inverted = inverse(tl.where(j < i, upper, 0.0), reach, dtype)
    if solved is None:
        inverted = within_reach(inverted * rows.size, j, i, reach)
    else:
        of_errors = tl.where(j < i, inverted * rows.size * (1 / beta), inverted)
        terms = split(of_errors, dtype)
        for n in tl.static_range(len(terms)):
            store(solved, (batch, group, head, chunk, n, j, i), terms[n])
    found = precise_dot(inverted, with_queries, dtype)
    store(weights, at + (j, i), within_reach(found, j, i, reach))

    to_end = split(decayed(inverted, columns.until_end * tl.trans(key_norm), is_packed), dtype)
    for first in range(0, key.layout.shape[3], config.block_k):
        channel = first + tl.arange(0, config.block_k)[None, :]
        by_head = (batch, time, group, head, channel)
        key_tile = load(key, (batch, time, group, channel), when=is_real)
        if g is None:
            store(writers, by_head, dot_of_terms(to_end, (key_tile,), None))
            store(kept, at + (channel,), across(decays, at).broadcast_to(channel.shape))
        else:
            exponents = in_base_two(load(g, by_head, when=is_real))
            store(kept, at + (channel,), across(decays, at) * across_chunk(exponents))
            from_start, until_end = end_factors(for_products(exponents, dtype))
            query_tile = load(query, (batch, time, group, channel), when=is_real)
            store(decayed_query, by_head, query_tile.to(tl.float32) * from_start)
            store(decayed_key, by_head, key_tile.to(tl.float32) * from_start)
            decayed_keys = split(key_tile.to(tl.float32) * until_end, dtype)
            store(writers, by_head, dot_of_terms(to_end, decayed_keys, None))
