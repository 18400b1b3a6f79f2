"""Attention over a cache, dense or paged, where reading the keys and values is the work.

A tile's rows are a few queries of all the heads that share a kv head, which is then read once. The
keys that it sees are cut into spans, one for each program. A second kernel merges their results.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.blocks import (
    Blocks,
    Sight,
    band_of,
    blocks_seen,
    is_real,
    joint_reach,
    sees,
)
from jax_fused._ops.attention.kernels.scores import Place, Terms, dropped, scores_of
from jax_fused._ops.attention.kernels.softmax import (
    Softmax,
    add_values,
    first_state,
    first_totals,
    low_bits,
    recomputed_weights,
    saved_sum,
    softmax_step,
    store_output,
)


@triton.jit
def _packed_rows(
    first: tl.tensor,
    team: tl.tensor,
    queries: tl.constexpr,
    group: tl.constexpr,
    tiles: tl.constexpr,
) -> tl.tuple:
    """Each row's query and member of the group, and whether it is used. Spare ones are repeats."""
    rows = tl.arange(0, tiles.rows)
    query_at = first + rows // tiles.members
    member = team * tiles.members + rows % tiles.members
    is_used = (rows < tiles.queries * tiles.members) & (query_at < queries) & (member < group)
    return tl.minimum(query_at, queries - 1), tl.minimum(member, group - 1), is_used


@triton.jit
def _share(blocks: Blocks, span: tl.tensor, tiles: tl.constexpr) -> tl.tuple:
    """A span's range of blocks. It follows the traced lengths, and late spans may be empty."""
    each = tl.maximum(tl.cdiv(blocks.stop - blocks.start, tiles.spans), tiles.fewest_blocks)
    start = blocks.start + span * each
    return start, tl.minimum(start + each, blocks.stop)


@triton.jit
def _locate(
    key: View, page_table: View, batch: tl.tensor, key_at: tl.tensor, is_read: tl.tensor
) -> tl.tuple:
    """The first two indices of a block of keys, and which of them are there to be read."""
    if page_table is None:
        return batch, key_at[:, None], is_read
    else:
        page_size: tl.constexpr = key.layout.shape[1]
        page = load(page_table, (batch, key_at // page_size), when=is_read)
        is_there = (page >= 0) & (page < key.layout.shape[0])
        return page[:, None], (key_at % page_size)[:, None], is_read & is_there


@triton.jit
def attention_decode(
    grid: tl.constexpr,
    query: View,
    key: View,
    value: View,
    page_table: View,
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
    """Each result has the span in front."""
    work = tl.program_id(0)
    batch, span, query_tile, key_head, team = coordinates(grid, work)
    first = query_tile * tiles.queries
    query_at, member, is_used = _packed_rows(
        first, team, query.layout.shape[1], problem.group, tiles
    )
    head = key_head * problem.group + member
    features = tl.arange(0, tiles.head)[None, :]
    value_features = tl.arange(0, tiles.value_head)[None, :]
    queries = load(query, (batch, query_at[:, None], head[:, None], features))
    band = band_of(sight, batch, problem)
    first_key, key_stop = joint_reach(band, first, first + tiles.queries - 1)
    blocks = blocks_seen(sight, band, batch, first, tiles.queries, tiles.keys)
    start, stop = _share(blocks, span, tiles)

    state = first_state(tl.zeros([tiles.rows], tl.float32), sinks, head, problem)
    state = Softmax(state.row_max, tl.where(span == 0, state.row_sum, 0.0))  # A sink counts once.
    totals = first_totals(state, tiles.value_head, problem)
    for block in range(start, stop):
        key_at = block * tiles.keys + tl.arange(0, tiles.keys)
        at = Place(batch, head[:, None], query_at[:, None], key_at[None, :], work)
        is_read = (key_at >= first_key) & (key_at < key_stop)
        if sight.column_ids is not None:
            is_read &= is_real(sight.column_ids, band.columns, batch, key_at)
        outer, inner, is_read = _locate(key, page_table, batch, key_at, is_read)
        keys = load(key, (outer, inner, key_head, features), when=is_read[:, None])
        scores, _ = scores_of(dot(queries, tl.trans(keys), None, problem.tf32), terms, at, problem)
        scores = tl.where(sees(sight, band, at, problem), scores, float("-inf"))
        if page_table is not None:
            scores = tl.where(is_read[None, :], scores, float("-inf"))
        weights, rescale, state = softmax_step(scores, state, problem)
        values = load(value, (outer, inner, key_head, value_features), when=is_read[:, None])
        kept = dropped(weights, terms, at, problem)
        totals = add_values(totals, rescale, weights, kept, values, problem)

    in_out = (span, batch, query_at[:, None], head[:, None], value_features)
    store_output(out, out_low, in_out, totals, state, problem, is_used[:, None])
    store(row_max, (span, batch, head, query_at), state.row_max, when=is_used)
    store(row_sum, (span, batch, head, query_at), saved_sum(state, problem), when=is_used)


@triton.jit
def attention_merge(
    grid: tl.constexpr,
    out_parts: View,
    out_low_parts: View,
    row_max_parts: View,
    row_sum_parts: View,
    out: View,
    out_low: View,
    row_max: View,
    row_sum: View,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """A slice of one row for each program. A span weighs as much as its keys together."""
    batch, query_at, head, part = coordinates(grid, tl.program_id(0))
    spans = tl.arange(0, triton.next_power_of_2(out_parts.layout.shape[0]))
    features = part * tiles.merged_features + tl.arange(0, tiles.merged_features)
    in_parts = (spans[:, None], batch, query_at, head, features[None, :])
    outs = load(out_parts, in_parts)
    maxima = load(row_max_parts, (spans, batch, head, query_at))
    sums = load(row_sum_parts, (spans, batch, head, query_at))
    maxima = tl.where(spans < tiles.spans, maxima, float("-inf"))
    maximum = tl.max(maxima, 0)
    weights = recomputed_weights(maxima - maximum, 0.0, problem, clamps=False) * sums
    weight = tl.sum(weights, 0)
    shares = tl.where(weight == 0, 0.0, weights / weight)[:, None]
    mean = tl.sum(outs * shares, 0)
    store(out, (batch, query_at, head, features), mean)
    if out_low is not None:
        precise = mean + tl.sum(load(out_low_parts, in_parts) * shares, 0)
        low = low_bits(precise, mean, out.data.dtype.element_ty, problem)
        store(out_low, (batch, query_at, head, features), low)
    store(row_max, (batch, head, query_at), maximum, when=part == 0)
    store(row_sum, (batch, head, query_at), weight, when=part == 0)
