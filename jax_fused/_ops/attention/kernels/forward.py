"""Portable attention forward: one program for each block of queries of each head."""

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
from jax_fused._ops.attention.kernels.scores import Place, Terms, dropped, scores_of
from jax_fused._ops.attention.kernels.softmax import (
    add_values,
    first_state,
    first_totals,
    saved_sum,
    softmax_step,
    store_output,
)


@triton.jit
def attention_forward(
    grid: tl.constexpr,
    query: View,
    key: View,
    value: View,
    sinks: View,
    sight: Sight,
    terms: Terms,
    out: View,
    out_low: View,
    row_max: View,
    row_sum: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    work = tl.program_id(0)
    batch, head, rank = coordinates(grid, work)
    first = (grid.shape[2] - 1 - rank) * tiles.queries  # If causal, the last ones take longest.
    query_at = first + tl.arange(0, tiles.queries)
    features = tl.arange(0, tiles.head)[None, :]
    value_features = tl.arange(0, tiles.value_head)[None, :]
    queries = load(query, (batch, query_at[:, None], head, features))
    key_head = head // problem.group
    band = band_of(sight, batch, problem)
    blocks = blocks_seen(sight, band, batch, first, tiles.queries, tiles.keys)

    state = first_state(tl.zeros([tiles.queries], tl.float32), sinks, head, problem)
    totals = first_totals(state, tiles.value_head, problem)
    for needs_mask in tl.static_range(2):
        for n in range(block_count(blocks, needs_mask)):
            key_at = nth_block(blocks, n, needs_mask) * tiles.keys + tl.arange(0, tiles.keys)
            at = Place(batch, head, query_at[:, None], key_at[None, :], work)
            keys = load(key, (batch, key_at[:, None], key_head, features))
            products = dot(queries, tl.trans(keys), None, problem.tf32)
            scores, _ = scores_of(products, terms, at, problem)
            if needs_mask:
                scores = tl.where(sees(sight, band, at, problem), scores, float("-inf"))
            weights, rescale, state = softmax_step(scores, state, problem)
            is_read = readable(sight, band, batch, key_at, problem, needs_mask)
            values = load(value, (batch, key_at[:, None], key_head, value_features), when=is_read)
            kept = dropped(weights, terms, at, problem)
            totals = add_values(totals, rescale, weights, kept, values, problem)

    in_out = (batch, query_at[:, None], head, value_features)
    store_output(out, out_low, in_out, totals, state, problem)
    store(row_max, (batch, head, query_at), state.row_max)
    store(row_sum, (batch, head, query_at), saved_sum(state, problem))
