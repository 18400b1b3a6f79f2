"""A consumer warpgroup's pass over its key blocks, in forward.py and in paged.py."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jax_fused._device.compat import Record
from jax_fused._device.numerics import rounded
from jax_fused._device.sm90.parts import consumer_wait_parts, start_mma_parts
from jax_fused._device.sm90.pipeline import consumer_release, consumer_wait
from jax_fused._device.sm90.wgmma import as_operand, materialize, materialize_as, scale_rows
from jax_fused._ops.attention.kernels.coords import TileCoords
from jax_fused._ops.attention.kernels.masking import MaskInfo, block_at, is_partial, tile_mask
from jax_fused._ops.attention.kernels.scores import ScoreArgs, apply_dropout, compute_scores
from jax_fused._ops.attention.kernels.sm90.padding import zero_padding, zero_unseen
from jax_fused._ops.attention.kernels.sm90.pages import without_holes
from jax_fused._ops.attention.kernels.sm90.promotion import (
    MeanBuffer,
    promote_if_due,
    with_promoted,
)
from jax_fused._ops.attention.kernels.softmax import CONSTANT, Softmax, softmax_step


class SharedStorage(NamedTuple):
    """The kernel's shared memory."""

    pipeline_q: Any
    pipeline_k: Any
    pipeline_v: Any
    scheduler: Any
    staging: Any  # A warpgroup's own tiles: for its output, or in paged.py for its queries.
    constants: Any  # For the second of `softmax.init_accs`.


class QueryTile(NamedTuple):
    """The warpgroup's 64 rows."""

    batch: Any
    head: Any
    q_idx: Any
    work: Any
    band: Any
    blocks: Any
    q_state: Any  # None if the warpgroup loads its own queries.
    cache: Any  # A `pages.Cache`, or None.
    factors: Any  # For each row's products with fp8 keys, or None.


@gluon.jit
def skip_stages(smem: gl.tuple, state: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Releases blocks that only other warpgroups see. Returns the next state."""
    for _ in range(count):
        consumer_wait_parts(smem.pipeline_k, state)
        consumer_release(smem.pipeline_k, state)
        consumer_wait(smem.pipeline_v, state)
        consumer_release(smem.pipeline_v, state)
        state += 1
    return state


@gluon.jit
def _release_queries(smem: gl.tuple, rows: QueryTile, when: gl.tensor) -> None:
    if rows.q_state is not None:
        consumer_release(smem.pipeline_q, rows.q_state, when)


@gluon.jit
def softmax_block(
    qk: gl.tensor,
    softmax: Softmax,
    rows: QueryTile,
    step: gl.tensor,
    first: gl.tensor,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    dtype: gl.constexpr,
    problem: Record,
) -> gl.tuple:
    """Returns p for each accumulator, the factor for earlier blocks, and the softmax."""
    kv_idx = first + gl.arange(0, qk.shape[1], gl.SliceLayout(0, qk.type.layout))
    coords = TileCoords(
        rows.batch, rows.head, rows.q_idx[:, None], kv_idx[None, :], first, rows.work
    )
    if rows.factors is not None:
        qk *= rows.factors[:, None]
    scores, _ = compute_scores(qk, score_args, coords, problem)
    if problem.has_partial_blocks:
        if is_partial(rows.blocks, step):
            is_seen = tile_mask(mask_info, rows.band, coords, problem, True)
            if rows.cache is not None:
                is_seen = without_holes(is_seen, rows.cache, coords)
            scores = gl.where(is_seen, scores, float("-inf"))
    p, rescale, softmax = softmax_step(scores, softmax, problem, is_lazy=True)
    if score_args.query_noise is None:
        operand = materialize_as(p, dtype)
        return (operand, operand), rescale, softmax
    else:  # There are no registers for an operand without dropout, so its rows are summed here.
        row_sums = gl.sum(rounded(p, dtype, True), 1) * CONSTANT
        row_sums = materialize(row_sums) if problem.makes_out_low else row_sums
        p_kept = apply_dropout(p, score_args, coords, problem)
        # Promotion needs the registers. Without it, rounding late is faster.
        return (
            (materialize_as(p_kept, dtype) if problem.promotes else p_kept, row_sums),
            rescale,
            softmax,
        )


@gluon.jit
def _start_pv(
    accs: gl.tuple,
    p: gl.tuple,
    values: gl.shared_memory_descriptor,
    smem: gl.tuple,
    state: gl.tensor,
) -> gl.tuple:
    """Returns each accumulator, then the operands, for `_wait_pv`. `p @ v` starts last."""
    running: gl.tuple = ()
    if len(accs) == 2:
        if len(p[1].shape) == 1:
            by_row: gl.constexpr = gl.SliceLayout(1, accs[1].type.layout)
            running = (accs[1] + gl.convert_layout(p[1], by_row)[:, None],)
        else:
            zero = state >> 31  # Addresses that the compiler knew to be fixed would take registers.
            constants = smem.constants.index(zero).permute((1, 0))
            left = as_operand(p[1], accs[1], values.dtype)
            running = (warpgroup_mma(left, constants, accs[1], is_async=True), left)
    operand = as_operand(p[0], accs[0], values.dtype)
    return (warpgroup_mma(operand, values, accs[0], is_async=True),) + running + (operand,)


@gluon.jit
def _wait_pv(running: gl.tuple) -> gl.tuple:
    done = warpgroup_mma_wait(0, deps=running)
    return (done[0],) if len(running) == 2 else (done[0], done[1])


@gluon.jit
def _rescaled(accs: gl.tuple, rescale: gl.tensor) -> gl.tuple:
    acc = scale_rows(accs[0], rescale, mostly_ones=True)
    return (acc,) if len(accs) == 1 else (acc, scale_rows(accs[1], rescale))


@gluon.jit
def _zero_padded_values(
    rows: QueryTile,
    step: gl.tensor,
    first: gl.tensor,
    state: gl.tensor,
    smem: gl.tuple,
    mask_info: MaskInfo,
    problem: Record,
) -> None:
    """Padded keys and queries only reach scores, which the mask replaces."""
    if rows.cache is not None:
        if is_partial(rows.blocks, step):
            zero_unseen((consumer_wait(smem.pipeline_v, state),), first, rows.cache.seen)
    elif problem.has_padded_columns:
        if is_partial(rows.blocks, step):
            values, length = consumer_wait(smem.pipeline_v, state), rows.band.columns
            zero_padding((values,), first, mask_info.column_ids, length, rows.batch, rows.work)


@gluon.jit
def mainloop_serial(
    queries: gl.tuple,
    accs: gl.tuple,
    softmax: Softmax,
    rows: QueryTile,
    buffer: MeanBuffer,
    state: gl.tensor,
    smem: gl.tuple,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    problem: Record,
    config: Record,
) -> gl.tuple:
    """Needs few registers. Other warpgroups must keep the tensor cores busy during the softmax."""
    start, stop = rows.blocks.start, rows.blocks.stop
    dtype: gl.constexpr = queries[0].dtype
    _release_queries(smem, rows, start == stop)
    promoted = gl.zeros_like(softmax.row_sum)
    for step in range(stop - 1, start - 1, -1):
        first = block_at(mask_info, rows.blocks, step, rows.work) * config.block_kv
        if problem.promotes:
            accs, promoted = promote_if_due(accs, promoted, buffer, stop - 1 - step, problem)
        started = start_mma_parts(queries, consumer_wait_parts(smem.pipeline_k, state))
        values = consumer_wait(smem.pipeline_v, state)
        _zero_padded_values(rows, step, first, state, smem, mask_info, problem)
        qk = warpgroup_mma_wait(0, deps=[started])
        consumer_release(smem.pipeline_k, state)
        _release_queries(smem, rows, step == start)
        p, rescale, softmax = softmax_block(
            qk, softmax, rows, step, first, mask_info, score_args, dtype, problem
        )
        accs = _wait_pv(_start_pv(_rescaled(accs, rescale), p, values, smem, state))
        consumer_release(smem.pipeline_v, state)
        if problem.promotes:
            promoted *= rescale
        state += 1
    if problem.promotes:
        accs = with_promoted(accs, promoted, buffer, stop - start, problem)
    return accs, softmax


@gluon.jit
def mainloop_overlapped(
    queries: gl.tuple,
    accs: gl.tuple,
    softmax: Softmax,
    rows: QueryTile,
    buffer: MeanBuffer,
    state: gl.tensor,
    smem: gl.tuple,
    mask_info: MaskInfo,
    score_args: ScoreArgs,
    problem: Record,
    config: Record,
) -> gl.tuple:
    """Takes one block's softmax while the tensor cores sum the values of the block before."""
    start, stop = rows.blocks.start, rows.blocks.stop
    dtype: gl.constexpr = queries[0].dtype
    if start < stop:
        first = block_at(mask_info, rows.blocks, stop - 1, rows.work) * config.block_kv
        started = start_mma_parts(queries, consumer_wait_parts(smem.pipeline_k, state))
        _zero_padded_values(rows, stop - 1, first, state, smem, mask_info, problem)
        qk = warpgroup_mma_wait(0, deps=[started])
        consumer_release(smem.pipeline_k, state)
        p, rescale, softmax = softmax_block(
            qk, softmax, rows, stop - 1, first, mask_info, score_args, dtype, problem
        )
        if problem.makes_out_low:  # Only this accumulator may have begun with a sink's weight.
            accs = (accs[0], scale_rows(accs[1], rescale))
        promoted = gl.zeros_like(softmax.row_sum)
        for step in range(stop - 2, start - 1, -1):
            first = block_at(mask_info, rows.blocks, step, rows.work) * config.block_kv
            started = start_mma_parts(queries, consumer_wait_parts(smem.pipeline_k, state + 1))
            summing = _start_pv(accs, p, consumer_wait(smem.pipeline_v, state), smem, state)
            _zero_padded_values(rows, step, first, state + 1, smem, mask_info, problem)
            qk = warpgroup_mma_wait(1, deps=[started])
            consumer_release(smem.pipeline_k, state + 1)
            _release_queries(smem, rows, step == start)
            p, rescale, softmax = softmax_block(
                qk, softmax, rows, step, first, mask_info, score_args, dtype, problem
            )
            # The assembler would move the wait above the softmax. It moves nothing across a branch,
            # and a second wait has one.
            softmax = Softmax(softmax.row_max, materialize(softmax.row_sum))
            consumer_wait(smem.pipeline_v, state)
            accs = _wait_pv(summing)
            consumer_release(smem.pipeline_v, state)
            accs = _rescaled(accs, rescale)
            if problem.promotes:
                accs, promoted = promote_if_due(
                    accs, promoted * rescale, buffer, stop - 1 - step, problem
                )
            state += 1
        accs = _wait_pv(_start_pv(accs, p, consumer_wait(smem.pipeline_v, state), smem, state))
        consumer_release(smem.pipeline_v, state)
        if problem.promotes:
            accs = with_promoted(accs, promoted, buffer, stop - start, problem)
    _release_queries(smem, rows, stop - start <= 1)
    return accs, softmax
