"""FlashAttention-2's forward pass (Dao, 2023): a program for each query block of each head."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.coords import TileCoords
from jax_fused._ops.attention.kernels.masking import (
    MaskInfo,
    band_of,
    block_count,
    load_mask,
    nth_block,
    tile_mask,
    visible_blocks,
)
from jax_fused._ops.attention.kernels.scores import (
    ScoreArgs,
    apply_dropout,
    compute_scores,
)
from jax_fused._ops.attention.kernels.softmax import (
    accumulate_pv,
    init_accs,
    init_softmax,
    saved_sum,
    softmax_step,
    store_output,
)


@triton.jit
def attention_forward(
    grid: Record,
    query: View,
    key: View,
    value: View,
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
    work = tl.program_id(0)
    batch, head, rank, value_split = coordinates(grid, work)
    first = (grid.shape[2] - 1 - rank) * config.block_q  # If causal, the last ones take longest.
    q_idx = first + tl.arange(0, config.block_q)
    features = tl.arange(0, config.head_dim)[None, :]
    value_features = value_split * config.head_dim_v + tl.arange(0, config.head_dim_v)[None, :]
    queries = load(query, (batch, q_idx[:, None], head, features))
    key_head = head // problem.gqa_group
    band = band_of(mask_info, batch, problem)
    blocks = visible_blocks(
        mask_info, band, (batch, head, first), config.block_q, config.block_kv, problem
    )

    softmax = init_softmax(tl.zeros([config.block_q], tl.float32), sinks, head, problem)
    accs = init_accs(softmax, config.head_dim_v, problem)
    for needs_mask in tl.static_range(2 if problem.has_partial_blocks else 1):
        for n in range(block_count(blocks, needs_mask)):
            start = nth_block(mask_info, blocks, n, needs_mask) * config.block_kv
            kv_idx = start + tl.arange(0, config.block_kv)
            in_kv = (batch, (start, tl.arange(0, config.block_kv)[:, None]), key_head)
            coords = TileCoords(batch, head, q_idx[:, None], kv_idx[None, :], start, work)
            keys = load(key, in_kv + (features,))
            qk = dot(queries, tl.trans(keys), None, problem.tf32)
            scores, _ = compute_scores(qk, score_args, coords, problem)
            if needs_mask:
                scores = tl.where(
                    tile_mask(mask_info, band, coords, problem), scores, float("-inf")
                )
            p, rescale, softmax = softmax_step(scores, softmax, problem)
            is_read = load_mask(mask_info, band, batch, kv_idx, problem, needs_mask)
            values = load(value, in_kv + (value_features,), when=is_read)
            p_kept = apply_dropout(p, score_args, coords, problem)
            accs = accumulate_pv(accs, rescale, p, p_kept, values, problem)

    in_out = (batch, q_idx[:, None], head, value_features)
    store_output(out, out_low, in_out, accs, softmax, problem)
    store(row_max, (batch, head, q_idx), softmax.row_max, when=value_split == 0)
    store(row_sum, (batch, head, q_idx), saved_sum(softmax, problem), when=value_split == 0)
