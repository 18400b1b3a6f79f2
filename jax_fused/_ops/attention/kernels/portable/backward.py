"""FlashAttention-2's backward pass (Dao, 2023): kernels for dq, for dk and dv, and for a bias.

Each recomputes p from the saved row statistics, and from it `ds = p * (dp - delta)`. Each gradient
has one writer, so no atomics are needed.
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, is_one, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.coords import TileCoords
from jax_fused._ops.attention.kernels.masking import (
    MaskInfo,
    band_of,
    block_count,
    blocks_in_band,
    load_mask,
    nth_block,
    tile_mask,
    visible_blocks,
)
from jax_fused._ops.attention.kernels.portable.scatter import (
    Scattered,
    init_row_sums,
    scatter_reads,
    scatter_row_sums,
)
from jax_fused._ops.attention.kernels.scores import (
    ScoreArgs,
    Slopes,
    apply_dropout,
    compute_ds,
    compute_scores,
)
from jax_fused._ops.attention.kernels.softmax import recompute_p
from jax_fused._ops.attention.visibility import Band


@triton.jit
def load_pair(
    qk_side: View,
    v_side: View,
    batch: tl.tensor,
    first: tl.tensor,
    count: tl.constexpr,
    head: tl.tensor,
    config: Record,
    when: tl.tensor = True,
) -> tl.tuple:
    """A block of keys and values, or of queries and the output's cotangents."""
    token = (batch, (first, tl.arange(0, count)[:, None]), head)
    return (
        load(qk_side, token + (tl.arange(0, config.head_dim)[None, :],), when=when),
        load(v_side, token + (tl.arange(0, config.head_dim_v)[None, :],), when=when),
    )


@triton.jit
def load_rows(rows: View, batch: tl.tensor, head: tl.tensor, q_idx: tl.tensor) -> tl.tuple:
    """Each query's maximum, the log2 of its sum, and its delta."""
    found: tl.tuple = ()
    for i in tl.static_range(3):
        found = found + (load(rows, (batch, head, batch * 0 + i, q_idx)),)
    return found


@triton.jit
def load_ds_scales(log2_scales: View, at: tl.tuple) -> tl.tuple:
    """The owned rows' factors for ds, and their reciprocals. ds_scaling.py says why."""
    if log2_scales is None:
        return 1.0, 1.0
    else:
        exponents = load(log2_scales, at)[:, None]
        return tl.exp2(exponents), tl.exp2(-exponents)


@triton.jit
def tile_p_and_ds(
    owned: tl.tuple,
    visited: tl.tuple,
    saved: tl.tuple,
    mask_info: MaskInfo,
    band: Band,
    score_args: ScoreArgs,
    coords: TileCoords,
    problem: Record,
    needs_mask: tl.constexpr,
) -> tl.tuple:
    """A tile's p, ds and `Slopes`, from two of `load_pair` and `load_rows`.

    With padding or a mod the mask comes last, so that no NaN gets past it. That takes registers.
    """
    row_max, log2_sum, delta = saved
    qk = dot(owned[0], tl.trans(visited[0]), None, problem.tf32)
    dp = dot(owned[1], tl.trans(visited[1]), None, problem.tf32)
    scores, slopes = compute_scores(qk, score_args, coords, problem)
    has_padding: tl.constexpr = problem.has_padded_rows or problem.has_padded_columns
    masks_last: tl.constexpr = has_padding or problem.score_mod is not None
    if needs_mask and not masks_last:
        scores = tl.where(tile_mask(mask_info, band, coords, problem), scores, float("-inf"))
    p = recompute_p(scores - row_max, log2_sum, problem, clamps=True)
    ds = compute_ds(p, dp, delta, score_args, coords, problem)
    if needs_mask and masks_last:
        is_seen = tile_mask(mask_info, band, coords, problem)
        p, ds = tl.where(is_seen, p, 0.0), tl.where(is_seen, ds, 0.0)
        if problem.soft_cap is not None or problem.score_mod is not None:
            by_qk, by_bias = tl.where(is_seen, slopes.qk, 0.0), tl.where(is_seen, slopes.bias, 0.0)
            slopes = Slopes(by_qk, by_bias, slopes.captured)
    return p, ds, slopes


@triton.jit
def attention_backward_query(
    grid: Record,
    query: View,
    key: View,
    value: View,
    d_out: View,
    rows: View,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    ds_log2_scales: View,
    right_sums: View,
    d_query: View,
    d_logit_sums: View,
    scattered: Scattered,
    unit: tl.tensor,
    problem: Record,
    config: Record,
) -> None:
    """Any output may be None. `scattered` and its `unit` are for the gradient of `score_floats`.

    Given the `right_sums` of ds, it takes the effect of delta's error out of `d_query`.
    """
    work = tl.program_id(0)
    batch, head, rank = coordinates(grid, work)
    first = (grid.shape[2] - 1 - rank) * config.block_q
    q_idx = first + tl.arange(0, config.block_q)
    owned = load_pair(query, d_out, batch, first, config.block_q, head, config)
    saved = load_rows(rows, batch, head, q_idx[:, None])
    band = band_of(mask_info, batch, problem)
    blocks = visible_blocks(
        mask_info, band, (batch, head, first), config.block_q, config.block_kv, problem
    )

    dq = tl.zeros([config.block_q, config.head_dim], tl.float32)
    ds_sum = tl.zeros([config.block_q], tl.float32)
    mean_keys, key_head = dq, head // problem.gqa_group
    ds_scale, dq_scale = load_ds_scales(ds_log2_scales, (batch, key_head, q_idx))
    scatters: tl.constexpr = scattered.found_bounds is not None or scattered.sums is not None
    if scatters:
        any_keys = tl.arange(0, config.block_kv)[None, :]
        any_tile = TileCoords(batch, head, q_idx[:, None], any_keys, first * 0, work)
        any_scores = tl.zeros([config.block_q, config.block_kv], tl.float32)
        reads = compute_scores(any_scores, score_args, any_tile, problem)[1].captured
        row_sums = init_row_sums(reads, config.block_q)
    for needs_mask in tl.static_range(2 if problem.has_partial_blocks else 1):
        for n in range(block_count(blocks, needs_mask)):
            start = nth_block(mask_info, blocks, n, needs_mask) * config.block_kv
            kv_idx = start + tl.arange(0, config.block_kv)
            coords = TileCoords(batch, head, q_idx[:, None], kv_idx[None, :], start, work)
            is_read = load_mask(mask_info, band, batch, kv_idx, problem, needs_mask)
            visited = load_pair(
                key, value, batch, start, config.block_kv, key_head, config, is_read
            )
            p, ds, slopes = tile_p_and_ds(
                owned, visited, saved, mask_info, band, score_args, coords, problem, needs_mask
            )
            if d_query is not None:
                dq = dot(ds * slopes.qk * ds_scale, visited[0], dq, problem.tf32)
            if d_logit_sums is not None:
                ds_sum += tl.sum(ds, 1)
            if right_sums is not None:
                mean_keys = dot(p * slopes.qk, visited[0], mean_keys, problem.tf32)
            if scatters:
                if scattered.sums is None:  # It must hold when delta is corrected.
                    ds = tl.abs(ds) + p * tl.abs(saved[2])
                is_seen, has_query = p != 0 if needs_mask else True, q_idx < query.layout.shape[1]
                row_sums = scatter_reads(
                    scattered, slopes.captured, ds, is_seen, has_query, row_sums, unit
                )
    if scatters:
        scatter_row_sums(scattered, reads, row_sums, unit)
    if right_sums is not None:
        excess = ds_sum - load(right_sums, (batch, head, q_idx))
        dq -= excess[:, None] * mean_keys
    if d_query is not None:
        features = tl.arange(0, config.head_dim)[None, :]
        store(d_query, (batch, q_idx[:, None], head, features), dq * dq_scale * problem.scale)
    if d_logit_sums is not None:
        store(d_logit_sums, (batch, head, q_idx), ds_sum)


@triton.jit
def attention_backward_key_value(
    grid: Record,
    query: View,
    key: View,
    value: View,
    d_out: View,
    rows: View,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    ds_log2_scales: View,
    d_key: View,
    d_value: View,
    problem: Record,
    config: Record,
) -> None:
    """Scores are [keys, queries] here, so that no tile in registers is transposed."""
    work = tl.program_id(0)
    batch, key_head, key_block = coordinates(grid, work)
    start = key_block * config.block_kv
    kv_idx = start + tl.arange(0, config.block_kv)
    owned = load_pair(key, value, batch, start, config.block_kv, key_head, config)
    band = band_of(mask_info, batch, problem)
    blocks = visible_blocks(
        mask_info, band, (batch, key_head, start), config.block_kv, config.block_q, problem
    )

    dk = tl.zeros([config.block_kv, config.head_dim], tl.float32)
    dv = tl.zeros([config.block_kv, config.head_dim_v], tl.float32)
    ds_scale, dk_scale = load_ds_scales(ds_log2_scales, (batch, key_head, kv_idx))
    for needs_mask in tl.static_range(2 if problem.has_partial_blocks else 1):
        steps = block_count(blocks, needs_mask) * problem.gqa_group
        for step in tl.range(steps, num_stages=config.masked_stages if needs_mask else None):
            head = key_head * problem.gqa_group + step % problem.gqa_group
            first = (
                nth_block(mask_info, blocks, step // problem.gqa_group, needs_mask) * config.block_q
            )
            q_idx = first + tl.arange(0, config.block_q)
            coords = TileCoords(batch, head, q_idx[None, :], kv_idx[:, None], first, work)
            is_read = load_mask(mask_info, band, batch, q_idx, problem, needs_mask)
            visited = load_pair(query, d_out, batch, first, config.block_q, head, config, is_read)
            saved = load_rows(rows, batch, head, coords.query)
            p, ds, slopes = tile_p_and_ds(
                owned, visited, saved, mask_info, band, score_args, coords, problem, needs_mask
            )
            dv = dot(apply_dropout(p, score_args, coords, problem), visited[1], dv, problem.tf32)
            dk = dot(ds * slopes.qk * ds_scale, visited[0], dk, problem.tf32)
    in_keys = (batch, kv_idx[:, None], key_head)
    if d_key is not None:  # The compiler drops the work for a gradient that is not stored.
        dk = dk * dk_scale * problem.scale
        store(d_key, in_keys + (tl.arange(0, config.head_dim)[None, :],), dk)
    if d_value is not None:
        dv *= problem.dropout_factor
        store(d_value, in_keys + (tl.arange(0, config.head_dim_v)[None, :],), dv)


@triton.jit
def attention_backward_bias(
    grid: Record,
    query: View,
    key: View,
    value: View,
    d_out: View,
    rows: View,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    d_bias: View,
    steps: Record,
    problem: Record,
    config: Record,
) -> None:
    """A program sums the tiles that share its part of the bias, which may be broadcast.

    `grid` and `steps` both run over batch, heads, blocks of queries and blocks of keys.
    """
    work = tl.program_id(0)
    part = coordinates(grid, work)
    acc = tl.zeros([config.block_q, config.block_kv], tl.float32)
    for step in range(steps.total):
        within = coordinates(steps, step + work * 0)
        batch, head = part[0] * steps.shape[0] + within[0], part[1] * steps.shape[1] + within[1]
        first, block = (part[2] + within[2]) * config.block_q, part[3] + within[3]
        band = band_of(mask_info, batch, problem)
        blocks = blocks_in_band(
            mask_info, band, batch, first, config.block_q, config.block_kv, problem
        )
        if (blocks.start <= block) & (block < blocks.stop):
            q_idx = first + tl.arange(0, config.block_q)
            start, key_head = block * config.block_kv, head // problem.gqa_group
            kv_idx = start + tl.arange(0, config.block_kv)
            coords = TileCoords(batch, head, q_idx[:, None], kv_idx[None, :], start, work)
            owned = load_pair(query, d_out, batch, first, config.block_q, head, config)
            visited = load_pair(key, value, batch, start, config.block_kv, key_head, config)
            saved = load_rows(rows, batch, head, coords.query)
            _, ds, slopes = tile_p_and_ds(
                owned, visited, saved, mask_info, band, score_args, coords, problem, True
            )
            acc += ds * slopes.bias

    if is_one(d_bias.layout.shape[2]):
        acc = tl.sum(acc, 0, keep_dims=True)
    if is_one(d_bias.layout.shape[3]):
        acc = tl.sum(acc, 1, keep_dims=True)
    in_queries = part[2] * config.block_q + tl.arange(0, acc.shape[0])[:, None]
    in_keys = part[3] * config.block_kv + tl.arange(0, acc.shape[1])[None, :]
    store(d_bias, (part[0], part[1], in_queries, in_keys), acc)
