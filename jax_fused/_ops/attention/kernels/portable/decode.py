"""Split-KV attention over a dense or paged cache, as in Flash-Decoding (Dao et al., 2023).

GQA is packed: a tile's rows are a few queries of all the heads that share a kv head, so that head
is read once. The keys are split among programs, and a second kernel combines their results.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, divide, is_within, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.coords import TileCoords
from jax_fused._ops.attention.kernels.masking import (
    Blocks,
    MaskInfo,
    band_of,
    block_at,
    is_real,
    tile_mask,
    union_range,
    visible_blocks,
)
from jax_fused._ops.attention.kernels.scores import (
    ScoreArgs,
    apply_dropout,
    compute_scores,
)
from jax_fused._ops.attention.kernels.softmax import (
    Softmax,
    accumulate_pv,
    init_accs,
    init_softmax,
    low_bits,
    recompute_p,
    saved_sum,
    softmax_step,
    store_output,
)


@triton.jit
def _packed_rows(
    first: tl.tensor,
    gqa_split: tl.tensor,
    queries: tl.tensor,
    group: tl.constexpr,
    config: Record,
) -> tl.tuple:
    """Each row's query and head in the GQA group, and whether it is used. Spare rows repeat one."""
    rows = tl.arange(0, config.block_m)
    q_idx = first + rows // config.block_h
    member = gqa_split * config.block_h + rows % config.block_h
    is_used = (rows < config.block_q * config.block_h) & (q_idx < queries) & (member < group)
    return tl.minimum(q_idx, queries - 1), tl.minimum(member, group - 1), is_used


@triton.jit
def _split_range(blocks: Blocks, kv_split: tl.tensor, splits: Record, config: Record) -> tl.tuple:
    """A KV split's range of blocks. It follows the traced lengths, so a late one may be empty."""
    each = divide(blocks.stop - blocks.start + splits.size - 1, splits)[0]
    each = tl.maximum(each, config.min_blocks_per_split)
    start = blocks.start + kv_split * each
    return start, tl.minimum(start + each, blocks.stop)


@triton.jit
def _locate(
    key: View, page_table: View, batch: tl.tensor, kv_idx: tl.tensor, is_read: tl.tensor
) -> tl.tuple:
    """The first two indices of a block of keys, and which of them are there to be read."""
    if page_table is None:
        return batch, kv_idx[:, None], is_read
    else:
        page_size: tl.constexpr = key.layout.shape[1]
        kv_idx = kv_idx.to(tl.uint32)  # Signed division takes more instructions.
        page = load(page_table, (batch, kv_idx // page_size), when=is_read, covers=1)
        is_there = is_within(page, key.layout.shape[0])
        return page[:, None], (kv_idx % page_size)[:, None], is_read & is_there


@triton.jit
def attention_decode(
    grid: Record,
    query: View,
    key: View,
    value: View,
    page_table: View,
    sinks: View,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    out: View,
    out_low: View,
    row_max: View,
    row_sum: View,
    problem: Record,
    config: Record,
) -> None:
    """Each result has an axis of KV splits, after those of the queries and the heads."""
    work = tl.program_id(0)
    batch, kv_split, query_tile, key_head, gqa_split, value_split = coordinates(grid, work)
    first = query_tile * config.block_q
    q_idx, member, is_used = _packed_rows(
        first, gqa_split, query.layout.shape[1], problem.gqa_group, config
    )
    head = key_head * problem.gqa_group + member
    features = tl.arange(0, config.head_dim)[None, :]
    value_features = value_split * config.head_dim_v + tl.arange(0, config.head_dim_v)[None, :]
    queries = load(query, (batch, q_idx[:, None], head[:, None], features))
    band = band_of(mask_info, batch, problem)
    first_key, key_stop = union_range(band, first, first + config.block_q - 1)
    blocks = visible_blocks(
        mask_info, band, (batch, key_head, first), config.block_q, config.block_kv, problem
    )
    start, stop = _split_range(blocks, kv_split, grid.divisors[1], config)

    softmax = init_softmax(tl.zeros([config.block_m], tl.float32), sinks, head, problem)
    softmax = Softmax(
        softmax.row_max, tl.where(kv_split == 0, softmax.row_sum, 0.0)
    )  # A sink counts once.
    accs = init_accs(softmax, config.head_dim_v, problem)
    covers: tl.constexpr = 1 if page_table is None else 0
    for step in range(start, stop):
        column = block_at(mask_info, blocks, step) * config.block_kv
        kv_idx = column + tl.arange(0, config.block_kv)
        coords = TileCoords(batch, head[:, None], q_idx[:, None], kv_idx[None, :], column, work)
        is_read = (kv_idx >= first_key) & (kv_idx < key_stop)
        if mask_info.column_ids is not None:
            is_read &= is_real(mask_info.column_ids, band.columns, batch, kv_idx)
        outer, inner, is_read = _locate(key, page_table, batch, kv_idx, is_read)
        keys = load(key, (outer, inner, key_head, features), when=is_read[:, None], covers=covers)
        scores, _ = compute_scores(
            dot(queries, tl.trans(keys), None, problem.tf32), score_args, coords, problem
        )
        scores = tl.where(tile_mask(mask_info, band, coords, problem), scores, float("-inf"))
        if page_table is not None:
            scores = tl.where(is_read[None, :], scores, float("-inf"))
        p, rescale, softmax = softmax_step(scores, softmax, problem)
        values = load(
            value, (outer, inner, key_head, value_features), when=is_read[:, None], covers=covers
        )
        p_kept = apply_dropout(p, score_args, coords, problem)
        accs = accumulate_pv(accs, rescale, p, p_kept, values, problem)

    in_out = (batch, q_idx[:, None], head[:, None], kv_split, value_features)
    store_output(out, out_low, in_out, accs, softmax, problem, is_used[:, None])
    is_used &= value_split == 0
    store(row_max, (batch, head, q_idx, kv_split), softmax.row_max, when=is_used)
    store(row_sum, (batch, head, q_idx, kv_split), saved_sum(softmax, problem), when=is_used)


@triton.jit
def attention_combine(
    grid: Record,
    out_parts: View,
    out_low_parts: View,
    row_max_parts: View,
    row_sum_parts: View,
    out: View,
    out_low: View,
    row_max: View,
    row_sum: View,
    problem: Record,
    config: Record,
) -> None:
    """A program takes a slice of one row.

    Each KV split is weighted by its share of the softmax sum.
    """
    batch, q_idx, head, part = coordinates(grid, tl.program_id(0))
    splits = tl.arange(0, config.block_splits)
    features = part * config.block_v + tl.arange(0, config.block_v)
    in_parts = (batch, q_idx, head, splits[:, None], features[None, :])
    outs = load(out_parts, in_parts)
    maxima = load(row_max_parts, (batch, head, q_idx, splits))
    sums = load(row_sum_parts, (batch, head, q_idx, splits))
    maxima = tl.where(splits < out_parts.layout.shape[3], maxima, float("-inf"))
    maximum = tl.max(maxima, 0)
    weights = recompute_p(maxima - maximum, 0.0, problem, clamps=False) * sums
    total_weight = tl.sum(weights, 0)
    shares = tl.where(total_weight == 0, 0.0, weights / total_weight)[:, None]
    mean = tl.sum(outs * shares, 0)
    store(out, (batch, q_idx, head, features), mean)
    if out_low is not None:
        precise = mean + tl.sum(load(out_low_parts, in_parts) * shares, 0)
        low = low_bits(precise, mean, out.data.dtype.element_ty, problem)
        store(out_low, (batch, q_idx, head, features), low)
    store(row_max, (batch, head, q_idx), maximum, when=part == 0)
    store(row_sum, (batch, head, q_idx), total_weight, when=part == 0)
