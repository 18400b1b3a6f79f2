"""The gradients of one chunk of one head, from the state before it and its gradient after it.

Rows are the steps i that read, and columns the steps j that write. `corrections` are the errors
once the chunk's earlier steps have written: step j adds `beta * outer(key, correction)` to the
state. The gradient of g at a step is the sum over the paths that pass it.

The norms count as constants. ../../launch.py takes care of them, and of the sum over value heads.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import (
    across,
    between,
    since_start,
    steps_as_columns,
    steps_as_rows,
)
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed, load_marks
from jax_fused._ops.scan.delta.kernels.portable.products import (
    dot_of_terms,
    precise_dot,
    split,
    transposed,
)


@triton.jit
def _row_sums(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _passing(paths: tl.tensor, is_joined: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For each step, the sum over the paths that start before it and end at it or later."""
    steps = tl.arange(0, paths.shape[0])
    is_before = tl.where(steps[:, None] < steps[None, :], 1.0, 0.0).to(dtype)
    started = precise_dot(tl.where(is_joined, paths, 0.0), is_before, dtype)
    return tl.sum(tl.where(is_joined, started, 0.0), 0, keep_dims=True)


@triton.jit
def delta_gradients(
    grid: Record,
    query: View,
    key: View,
    decays: View,
    marks: View,
    norms: View,
    solved: View,
    errors: View,
    checkpoints: View,
    d_y: View,
    d_errors: View,
    d_checkpoints: View,
    d_query: View,
    d_key: View,
    d_value: View,
    d_beta: View,
    d_exponent: View,
    d_pairs: View,
    d_reading_query: View,
    d_reading_key: View,
    d_writing_key: View,
    d_kept: View,
    tf32: tl.constexpr,
    config: Record,
) -> None:
    """`d_errors` lacks its factor beta.

    KDA has no `query` and `key` here. It gets the results from `d_pairs` on: the gradients of
    all that its channels' decays enter, for `delta_channel_gradients`.
    """
    dtype: tl.constexpr = d_y.data.dtype.element_ty
    is_packed: tl.constexpr = marks is not None
    size: tl.constexpr = checkpoints.layout.shape[5]
    batch, chunk, group, head = coordinates(grid, tl.program_id(0))
    at, steps = (batch, group, head, chunk), tl.arange(0, config.chunk)
    i, j = steps[:, None], steps[None, :]
    time, column = (chunk * config.chunk, i), tl.arange(0, config.block_v)
    is_real = load_marks(marks, batch, time) != PADDING
    by_column = (batch, time, group, head, column[None, :])
    rows, columns = steps_as_rows(decays, at), steps_as_columns(decays, at)
    query_norm = load(norms, (batch, group, head, chunk, 0, i))
    writer = rows.size * load(norms, (batch, group, head, chunk, 1, i))
    d_out, d_error = load(d_y, by_column, when=is_real), load(d_errors, by_column, when=is_real)
    store(d_value, by_column, rows.size * d_error.to(tl.float32))

    terms: tl.tuple = ()
    for n in tl.static_range(solved.layout.shape[4]):
        terms = terms + (load(solved, (batch, group, head, chunk, n, j, i)),)
    corrections = split(dot_of_terms(terms, (load(errors, by_column),), None), dtype)
    shares = between(rows, columns, False)
    is_joined = shares != 0
    writing = shares * (columns.size * load(norms, (batch, group, head, chunk, 1, j)))
    d_with_queries = dot_of_terms((d_out,), transposed(corrections), None)
    d_with_queries = tl.where(is_joined, d_with_queries * writing * query_norm, 0.0)
    d_with_keys = dot_of_terms((d_error,), transposed(corrections), None)
    store(d_beta, at + (i,), _row_sums(tl.where((i == j) & is_real, d_with_keys, 0.0)))
    d_with_keys = tl.where(is_joined & (j < i), d_with_keys * writing * -writer, 0.0)
    pairs = split(d_with_queries, dtype)
    if key is None:
        parts = pairs + (d_with_keys,)
        for n in tl.static_range(len(parts)):
            store(d_pairs, (batch, group, head, chunk, n, i, j), parts[n])
    else:
        whole = tl.arange(0, max(triton.next_power_of_2(size), 16))[None, :]
        queries = load(query, (batch, time, group, whole), when=is_real)
        keys = load(key, (batch, time, group, whole), when=is_real)
        paths = d_with_queries * dot(queries, tl.trans(keys), None, False)
        paths += d_with_keys * dot(keys, tl.trans(keys), None, False)
        passing = _passing(paths, is_joined, dtype)
        d_with_keys = (d_with_keys + tl.trans(d_with_keys)).to(dtype)

    first_gain = since_start(rows)
    from_start, to_end = tl.zeros_like(writer), tl.zeros_like(writer)
    through = tl.zeros([1, config.block_k], tl.float32)
    stages: tl.constexpr = loop_stages(d_y.layout, config.num_stages)
    for first in tl.range(0, size, config.block_k, num_stages=stages, disable_licm=True):
        channel = first + tl.arange(0, config.block_k)[None, :]
        by_head = (batch, time, group, head, channel)
        in_state = (batch, chunk, group, head, column[:, None], channel)
        state, d_state = load(checkpoints, in_state), load(d_checkpoints, in_state)
        overlap = tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 0, keep_dims=True)
        dq = decayed(dot(d_out, state, None, tf32) * query_norm, first_gain, is_packed)
        reading = decayed(dot(d_error, state, None, tf32) * -writer, first_gain, is_packed)
        dk = decayed(dot(corrections[0], d_state, None, tf32) * writer, rows.until_end, is_packed)
        if key is None:
            store(d_reading_query, by_head, dq)
            store(d_reading_key, by_head, reading)
            store(d_writing_key, by_head, dk)
            store(d_kept, at + (channel,), overlap)
        else:
            query_tile = load(query, (batch, time, group, channel), when=is_real)
            key_tile = load(key, (batch, time, group, channel), when=is_real)
            wide_key = key_tile.to(tl.float32)
            from_start += _row_sums(dq * query_tile.to(tl.float32) + reading * wide_key)
            to_end += _row_sums(dk * wide_key)
            through += overlap
            dk = dot(tl.trans(pairs[0]), query_tile, dk + reading, tf32)
            store(d_key, by_head, dot(d_with_keys, key_tile, dk, tf32))
            store(d_query, by_head, dot_of_terms(pairs, (key_tile,), dq))
    if key is not None:
        passing += tl.sum(tl.where(i >= j, from_start, to_end), 0, keep_dims=True)
        passing += decayed(tl.sum(through), across(decays, at), is_packed)
        store(d_exponent, at + (j,), tl.where(tl.trans(is_real), passing, 0.0))
