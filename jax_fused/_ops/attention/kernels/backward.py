"""Portable attention backward. Each gradient has one writer, so no atomics are needed."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.blocks import (
    Sight,
    band_of,
    block_count,
    blocks_seen,
    nth_block,
    readable,
    sees,
)
from jax_fused._ops.attention.kernels.scores import (
    Place,
    Terms,
    distances,
    dropped,
    logit_gradients,
    scores_of,
)
from jax_fused._ops.attention.kernels.softmax import recomputed_weights
from jax_fused._ops.attention.visibility import Band


@triton.jit
def load_pair(
    wide: View,
    valued: View,
    batch: tl.tensor,
    at: tl.tensor,
    head: tl.tensor,
    tiles: tl.constexpr,
    when: tl.tensor = True,
) -> tl.tuple:
    """A block of keys and values, or of queries and the output's cotangents."""
    token = (batch, at[:, None], head)
    return (
        load(wide, token + (tl.arange(0, tiles.head)[None, :],), when=when),
        load(valued, token + (tl.arange(0, tiles.value_head)[None, :],), when=when),
    )


@triton.jit
def load_rows(rows: View, batch: tl.tensor, head: tl.tensor, query_at: tl.tensor) -> tl.tuple:
    """Each query's maximum, the log2 of its sum, and its offset."""
    found: tl.tuple = ()
    for i in tl.static_range(3):
        found = found + (load(rows, (batch, head, batch * 0 + i, query_at)),)
    return found


@triton.jit
def tile_gradients(
    owned: tl.tuple,
    visited: tl.tuple,
    saved: tl.tuple,
    sight: Sight,
    band: Band,
    terms: Terms,
    at: Place,
    problem: tl.constexpr,
    needs_mask: tl.constexpr,
) -> tl.tuple:
    """A tile's weights, d_logits and the cap's slopes, from two of `load_pair` and `load_rows`.

    With padding the mask comes last, so that no NaN gets past it. That takes more registers.
    """
    row_max, log2_sum, row_offset = saved
    products = dot(owned[0], tl.trans(visited[0]), None, problem.tf32)
    d_weights = dot(owned[1], tl.trans(visited[1]), None, problem.tf32)
    scores, cap_slope = scores_of(products, terms, at, problem)
    masks_last: tl.constexpr = problem.has_padded_rows or problem.has_padded_columns
    if needs_mask and not masks_last:
        scores = tl.where(sees(sight, band, at, problem), scores, float("-inf"))
    weights = recomputed_weights(scores - row_max, log2_sum, problem, clamps=True)
    d_logits = logit_gradients(weights, d_weights, row_offset, terms, at, problem)
    if needs_mask and masks_last:
        is_seen = sees(sight, band, at, problem)
        weights, d_logits = tl.where(is_seen, weights, 0.0), tl.where(is_seen, d_logits, 0.0)
        if problem.soft_cap is not None:
            cap_slope = tl.where(is_seen, cap_slope, 0.0)
    return weights, d_logits, cap_slope


@triton.jit
def attention_backward_query(
    grid: tl.constexpr,
    query: View,
    key: View,
    value: View,
    d_out: View,
    rows: View,
    sight: Sight,
    terms: Terms,
    right_sums: View,
    d_query: View,
    d_slopes: View,
    d_logit_sums: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`d_slopes` gets each query's part of its ALiBi slope's gradient. Any output may be None.

    Given the `right_sums` of the d_logits, it takes the effect of delta's error out of `d_query`.
    """
    work = tl.program_id(0)
    batch, head, rank = coordinates(grid, work)
    first = (grid.shape[2] - 1 - rank) * tiles.queries
    query_at = first + tl.arange(0, tiles.queries)
    owned = load_pair(query, d_out, batch, query_at, head, tiles)
    saved = load_rows(rows, batch, head, query_at[:, None])
    band = band_of(sight, batch, problem)
    blocks = blocks_seen(sight, band, batch, first, tiles.queries, tiles.keys)

    d_queries = tl.zeros([tiles.queries, tiles.head], tl.float32)
    d_slope = tl.zeros([tiles.queries], tl.float32)
    d_logit_sum, mean_keys = d_slope, d_queries
    for needs_mask in tl.static_range(2):
        for n in range(block_count(blocks, needs_mask)):
            key_at = nth_block(blocks, n, needs_mask) * tiles.keys + tl.arange(0, tiles.keys)
            at = Place(batch, head, query_at[:, None], key_at[None, :], work)
            is_read = readable(sight, band, batch, key_at, problem, needs_mask)
            visited = load_pair(key, value, batch, key_at, head // problem.group, tiles, is_read)
            weights, d_logits, cap_slope = tile_gradients(
                owned, visited, saved, sight, band, terms, at, problem, needs_mask
            )
            if d_query is not None:
                d_queries = dot(d_logits * cap_slope, visited[0], d_queries, problem.tf32)
            if d_logit_sums is not None:
                d_logit_sum += tl.sum(d_logits, 1)
            if right_sums is not None:
                mean_keys = dot(weights * cap_slope, visited[0], mean_keys, problem.tf32)
            if d_slopes is not None:
                d_slope -= tl.sum(d_logits * distances(terms, at, problem), 1)
    if right_sums is not None:
        excess = d_logit_sum - load(right_sums, (batch, head, query_at))
        d_queries -= excess[:, None] * mean_keys
    if d_query is not None:
        features = tl.arange(0, tiles.head)[None, :]
        store(d_query, (batch, query_at[:, None], head, features), d_queries * problem.scale)
    if d_logit_sums is not None:
        store(d_logit_sums, (batch, head, query_at), d_logit_sum)
    if d_slopes is not None:
        store(d_slopes, (batch, head, query_at), d_slope)


@triton.jit
def attention_backward_key_value(
    grid: tl.constexpr,
    query: View,
    key: View,
    value: View,
    d_out: View,
    rows: View,
    sight: Sight,
    terms: Terms,
    d_key: View,
    d_value: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """Scores are [keys, queries] here, so that no tile in registers is transposed."""
    work = tl.program_id(0)
    batch, key_head, key_block = coordinates(grid, work)
    key_at = key_block * tiles.keys + tl.arange(0, tiles.keys)
    owned = load_pair(key, value, batch, key_at, key_head, tiles)
    band = band_of(sight, batch, problem)
    blocks = blocks_seen(sight, band, batch, key_block * tiles.keys, tiles.keys, tiles.queries)

    d_keys = tl.zeros([tiles.keys, tiles.head], tl.float32)
    d_values = tl.zeros([tiles.keys, tiles.value_head], tl.float32)
    for needs_mask in tl.static_range(2):
        steps = block_count(blocks, needs_mask) * problem.group
        for step in tl.range(steps, num_stages=tiles.masked_stages if needs_mask else None):
            head = key_head * problem.group + step % problem.group
            first = nth_block(blocks, step // problem.group, needs_mask) * tiles.queries
            query_at = first + tl.arange(0, tiles.queries)
            at = Place(batch, head, query_at[None, :], key_at[:, None], work)
            is_read = readable(sight, band, batch, query_at, problem, needs_mask)
            visited = load_pair(query, d_out, batch, query_at, head, tiles, is_read)
            saved = load_rows(rows, batch, head, at.query)
            weights, d_logits, cap_slope = tile_gradients(
                owned, visited, saved, sight, band, terms, at, problem, needs_mask
            )
            d_values = dot(dropped(weights, terms, at, problem), visited[1], d_values, problem.tf32)
            d_keys = dot(d_logits * cap_slope, visited[0], d_keys, problem.tf32)
    in_keys = (batch, key_at[:, None], key_head)
    if d_key is not None:  # The compiler drops the work for a gradient that is not stored.
        store(d_key, in_keys + (tl.arange(0, tiles.head)[None, :],), d_keys * problem.scale)
    if d_value is not None:
        d_values *= problem.dropout_factor
        store(d_value, in_keys + (tl.arange(0, tiles.value_head)[None, :],), d_values)
