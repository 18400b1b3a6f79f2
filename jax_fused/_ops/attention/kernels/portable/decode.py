"""Attention over a dense or paged cache: a program for each work item of ../split_kv.py."""

import triton
import triton.language as tl

from jax_fused._device.addressing import is_within, load, load_pairs
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot, e4m3_planes
from jax_fused._device.view import View
from jax_fused._ops.attention import visibility
from jax_fused._ops.attention.kernels.coords import TileCoords
from jax_fused._ops.attention.kernels.masking import (
    MaskInfo,
    block_at,
    is_partial,
    is_real,
    tile_mask,
    union_range,
    visible_blocks,
)
from jax_fused._ops.attention.kernels.scores import ScoreArgs, apply_dropout, compute_scores
from jax_fused._ops.attention.kernels.softmax import (
    accumulate_pv,
    init_accs,
    init_softmax,
    low_bits,
    normalizer,
    precise_normalizer,
    saved_sum,
    softmax_step,
    with_sinks,
)
from jax_fused._ops.attention.kernels.split_kv import (
    Earlier,
    Inputs,
    Parts,
    Plan,
    Results,
    Rows,
    Work,
    blocks_of_rows,
    head_and_column,
    into_float16,
    load_queries,
    planned_work,
    rows_at,
    split_range,
    store_features,
    store_statistic,
    work_on_grid,
)

_DECODING_QUERIES = tl.constexpr(visibility.DECODING_QUERIES)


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
        page = load(page_table, (batch, kv_idx // page_size), when=is_read, covers=1, other=-1)
        return page[:, None], (kv_idx % page_size)[:, None], is_within(page, key.layout.shape[0])


@triton.jit
def _planes(first: tl.tensor, count: tl.constexpr, inputs: Inputs) -> tl.tuple:
    """So many features, as the columns of each tile that `_load_planes` returns.

    Tensor cores cannot take bytes transposed, so fp8 is read in pairs: even features and odd ones.
    """
    if inputs.key_scale is None:
        return (first + tl.arange(0, count)[None, :],)
    else:
        even = first + 2 * tl.arange(0, count // 2)[None, :]
        return even, even + 1


@triton.jit
def _load_planes(
    view: View,
    at: tl.tuple,
    first: tl.tensor,
    count: tl.constexpr,
    is_read: tl.tensor,
    dtype: tl.constexpr,
    problem: Record,
) -> tl.tuple:
    if view.data.dtype.element_ty == tl.uint8:
        pairs = load_pairs(
            view, at, first // 2 + tl.arange(0, count // 2)[None, :], is_read[:, None]
        )
        return e4m3_planes(pairs, dtype, problem.has_fp8 and problem.has_ptx)
    else:
        at = at + (first + tl.arange(0, count)[None, :],)
        return (load(view, at, when=is_read[:, None], covers=0 if len(at[0].shape) else 1),)


@triton.jit
def _attend(
    item: Work,
    inputs: Inputs,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    results: Results,
    parts: Parts,
    problem: Record,
    config: Record,
) -> None:
    work, batch, band = tl.program_id(0), item.batch, item.sequence.band
    count = band.rows if problem.is_ragged else inputs.query.layout.shape[1]
    rows = rows_at(item, tl.arange(0, config.block_m), count, problem, config)
    as_column = Rows(rows.query[:, None], rows.head[:, None], rows.is_used[:, None])
    key_head, column = head_and_column(item, config)
    # In MLA, the keys are two tiles, of which the first is the values.
    width: tl.constexpr = config.head_dim_v if inputs.value is None else config.head_dim
    features = _planes(0, width, inputs)
    if width < config.head_dim:
        features = features + _planes(width, config.head_dim - width, inputs)
    value_features = column + tl.arange(0, config.head_dim_v)[None, :]
    queries: tl.tuple = ()
    for i in tl.static_range(len(features)):
        own = as_column
        if inputs.key_scale is not None:  # A plane reaches further than its length.
            own = Rows(
                own.query, own.head, own.is_used & (features[i] < inputs.query.layout.shape[3])
            )
        queries = queries + (load_queries(inputs.query, item, own, features[i], problem, work),)
    if inputs.key_scale is not None:
        factors = load(inputs.key_scale, (rows.head,))
        if queries[0].dtype == tl.bfloat16:
            queries, undoing = into_float16(queries)
            factors *= undoing
    dtype: tl.constexpr = queries[0].dtype

    first_key, key_stop = union_range(band, 0, count - 1)
    if inputs.page_table is None:
        at = (batch, key_head, batch * 0)
        blocks = visible_blocks(mask_info, band, at, _DECODING_QUERIES, config.block_kv, problem)
    else:
        blocks = blocks_of_rows(item, 0, config.block_m, problem, config)
    start, stop = split_range(blocks, item, config)
    softmax = init_softmax(tl.zeros([config.block_m], tl.float32), None, rows.head, problem)
    accs = init_accs(softmax, config.head_dim_v // (1 if inputs.key_scale is None else 2), problem)
    of_odd = accs
    for step in range(start, stop):
        first = block_at(mask_info, blocks, step) * config.block_kv
        kv_idx = first + tl.arange(0, config.block_kv)
        coords = TileCoords(batch, as_column.head, as_column.query, kv_idx[None, :], first, work)
        is_read = (kv_idx >= first_key) & (kv_idx < key_stop)
        if mask_info.column_ids is not None:
            is_read &= is_real(mask_info.column_ids, band.columns, batch, kv_idx)
        outer, inner, is_read = _locate(inputs.key, inputs.page_table, batch, kv_idx, is_read)
        in_cache = (outer, inner, key_head)
        keys = _load_planes(inputs.key, in_cache, 0, width, is_read, dtype, problem)
        if width < config.head_dim:
            rest: tl.constexpr = config.head_dim - width
            keys = keys + _load_planes(inputs.key, in_cache, width, rest, is_read, dtype, problem)
        qk = dot(queries[0], tl.trans(keys[0]), None, problem.tf32)
        for i in tl.static_range(1, len(keys)):
            qk = dot(queries[i], tl.trans(keys[i]), qk, problem.tf32)
        if inputs.key_scale is not None:
            qk *= factors[:, None]
        scores, _ = compute_scores(qk, score_args, coords, problem)
        if inputs.page_table is None or problem.mask_mod is not None or is_partial(blocks, step):
            scores = tl.where(tile_mask(mask_info, band, coords, problem), scores, float("-inf"))
        if inputs.page_table is not None:
            scores = tl.where(is_read[None, :], scores, float("-inf"))
        p, rescale, softmax = softmax_step(scores, softmax, problem)
        if inputs.value is None:
            values = keys
        else:
            values = _load_planes(
                inputs.value, in_cache, column, config.head_dim_v, is_read, dtype, problem
            )
        p_kept = apply_dropout(p, score_args, coords, problem)
        accs = accumulate_pv(accs, rescale, p, p_kept, values[0], problem)
        if inputs.key_scale is not None:
            of_odd = accumulate_pv(of_odd, rescale, p, p_kept, values[1], problem)

    acc = accs[0] if inputs.key_scale is None else tl.interleave(accs[0], of_odd[0])
    if inputs.sinks is not None:
        is_first = item.kv_split == 0
        rescale, accs, softmax = with_sinks(
            accs, softmax, inputs.sinks, rows.head, is_first, problem
        )
        acc *= rescale[:, None]
    if inputs.value_scale is not None:
        acc *= load(inputs.value_scale, (as_column.head,))
    mean = acc * normalizer(softmax.row_sum, problem)[:, None]
    store_features(
        results.out, parts.out_parts, item, as_column, value_features, mean, problem, work
    )
    if problem.makes_out_low:
        precise = acc * precise_normalizer(accs, problem)[:, None]
        low = low_bits(precise, mean, dtype, problem)
        store_features(results.out_low, None, item, as_column, value_features, low, problem, work)
        low = precise - mean
        store_features(
            None, parts.out_low_parts, item, as_column, value_features, low, problem, work
        )
    rows = Rows(rows.query, rows.head, rows.is_used & (column == 0))
    store_statistic(
        results.row_max, parts.row_max_parts, item, rows, softmax.row_max, problem, work
    )
    row_sum = saved_sum(softmax, problem)
    store_statistic(results.row_sum, parts.row_sum_parts, item, rows, row_sum, problem, work)


@triton.jit
def attention_decode(
    grid: Record,
    plan: Plan,
    inputs: Inputs,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    earlier: Earlier,
    results: Results,
    parts: Parts,
    problem: Record,
    config: Record,
) -> None:
    if plan.items is None:
        item = work_on_grid(grid, mask_info, problem, tl.program_id(0))
        _attend(item, inputs, mask_info, score_args, results, parts, problem, config)
    else:
        item = planned_work(grid, plan, tl.program_id(0))
        if item.sequence.kv_splits > 0:
            _attend(item, inputs, mask_info, score_args, results, parts, problem, config)
