"""Combines the results of KV splits. Each is weighted by its share of the softmax sum."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.softmax import low_bits, recompute_p
from jax_fused._ops.attention.kernels.split_kv import (
    Earlier,
    Parts,
    Results,
    token_at,
)


@triton.jit
def attention_combine(
    grid: Record,
    sequences: View,
    parts: Parts,
    earlier: Earlier,
    results: Results,
    problem: Record,
    config: Record,
) -> None:
    """A program takes a slice of one head's features, for every so many queries of a sequence."""
    batch, first, head, part = coordinates(grid, tl.program_id(0))
    start, queries, kv_splits = (
        batch * 0,
        parts.out_parts.layout.shape[1],
        parts.out_parts.layout.shape[3],
    )
    if sequences is not None:
        start, kv_splits = load(sequences, (batch, 0)), load(sequences, (batch, 1))
        queries = load(sequences, (batch, 2))
    splits = tl.arange(0, config.block_splits)
    is_split = splits < kv_splits
    features = part * config.block_v + tl.arange(0, config.block_v)
    for query in range(first, queries, grid.shape[1]):
        in_parts = (batch, query, head, splits[:, None], features[None, :])
        outs = load(parts.out_parts, in_parts, when=is_split[:, None])
        maxima = load(parts.row_max_parts, (batch, head, query, splits), when=is_split)
        sums = load(parts.row_sum_parts, (batch, head, query, splits), when=is_split)
        maxima = tl.where(is_split, maxima, float("-inf"))
        maximum = tl.max(maxima, 0)
        weights = recompute_p(maxima - maximum, 0.0, problem, clamps=False) * sums
        total_weight = tl.sum(weights, 0)
        shares = tl.where(total_weight == 0, 0.0, weights / total_weight)[:, None]
        mean = tl.sum(outs * shares, 0)
        outer, token = token_at(batch, start, query, problem)
        store(results.out, (outer, token, head, features), mean)
        if results.out_low is not None:
            lows = load(parts.out_low_parts, in_parts, when=is_split[:, None])
            precise = mean + tl.sum(lows * shares, 0)
            low = low_bits(precise, mean, results.out.data.dtype.element_ty, problem)
            store(results.out_low, (outer, token, head, features), low)
        store(results.row_max, (outer, head, token), maximum, when=part == 0)
        store(results.row_sum, (outer, head, token), total_weight, when=part == 0)
