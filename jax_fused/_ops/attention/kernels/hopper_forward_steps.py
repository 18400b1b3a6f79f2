"""One warp group's pass over its blocks of keys in the Hopper forward kernel, from last to first.

`turn` is the first block's place in the rings of keys and values. `state` is the running softmax.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jax_fused._device.numerics import rounded
from jax_fused._device.sm90.pipeline import acquire, release
from jax_fused._device.sm90.wgmma import (
    as_operand,
    computed_here,
    rounded_here,
    scale_rows,
    start_product,
)
from jax_fused._ops.attention.kernels.blocks import Sight, is_partial, sees
from jax_fused._ops.attention.kernels.hopper_padding import zero_padding
from jax_fused._ops.attention.kernels.hopper_promotion import Home, promote_if_due, with_promoted
from jax_fused._ops.attention.kernels.scores import Place, Terms, dropped, scores_of
from jax_fused._ops.attention.kernels.softmax import CONSTANT, Softmax, softmax_step


class Rows(NamedTuple):
    """The group's 64 queries."""

    batch: Any
    head: Any
    query_at: Any
    work: Any
    band: Any
    blocks: Any
    query_turn: Any


@gluon.jit
def let_pass(shared: gl.tuple, turn: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Releases blocks that only other groups see. Returns the next turn."""
    for _ in range(count):
        acquire(shared.key_ring, turn)
        release(shared.key_ring, turn)
        acquire(shared.value_ring, turn)
        release(shared.value_ring, turn)
        turn += 1
    return turn


@gluon.jit
def _release_queries(rows: Rows, shared: gl.tuple, tiles: gl.constexpr, when: gl.tensor) -> None:
    if tiles.staging_tiles > 0:
        release(shared.query_ring, rows.query_turn, when)


@gluon.constexpr_function
def _band_hides_keys(problem: Any, width: int) -> bool:
    """Whether it may, in blocks of `width`. Even a mask that never runs slows three groups down."""
    if problem.has_lowest.value or len(problem.band) == 0:
        return True
    _, keys, _, highest = (bound.value for bound in problem.band)
    return highest < keys or keys % width != 0


@gluon.jit
def _weigh(
    products: gl.tensor,
    state: Softmax,
    rows: Rows,
    block: gl.tensor,
    sight: Sight,
    terms: Terms,
    dtype: gl.constexpr,
    problem: gl.constexpr,
) -> gl.tuple:
    """Returns what the block gives each total, the factor for earlier blocks, and the state."""
    width: gl.constexpr = products.shape[1]
    key_at = block * width + gl.arange(0, width, gl.SliceLayout(0, products.type.layout))
    at = Place(rows.batch, rows.head, rows.query_at[:, None], key_at[None, :], rows.work)
    scores, _ = scores_of(products, terms, at, problem)
    if sight.row_ids is not None or _band_hides_keys(problem, width):
        if is_partial(rows.blocks, block):
            scores = gl.where(sees(sight, rows.band, at, problem, width), scores, float("-inf"))
    weights, rescale, state = softmax_step(scores, state, problem, is_lazy=True)
    if terms.query_noise is None:
        operand = rounded_here(weights, dtype)
        return (operand, operand), rescale, state
    else:  # There are no registers for an operand without dropout, so its rows are summed here.
        row_sums = gl.sum(rounded(weights, dtype, True), 1) * CONSTANT
        row_sums = computed_here(row_sums) if problem.makes_out_low else row_sums
        kept = dropped(weights, terms, at, problem)
        # Promotion needs the registers. Without it, rounding late is faster.
        return (rounded_here(kept, dtype) if problem.promotes else kept, row_sums), rescale, state


@gluon.jit
def _start_sums(
    totals: gl.tuple,
    weights: gl.tuple,
    values: gl.shared_memory_descriptor,
    shared: gl.tuple,
    turn: gl.tensor,
) -> gl.tuple:
    """Returns each total, and then the operands, for `_end_sums`. The values' product is last."""
    running: gl.tuple = ()
    if len(totals) == 2:
        if len(weights[1].shape) == 1:
            by_row: gl.constexpr = gl.SliceLayout(1, totals[1].type.layout)
            running = (totals[1] + gl.convert_layout(weights[1], by_row)[:, None],)
        else:
            zero = turn >> 31  # Addresses that the compiler knew to be fixed would take registers.
            constants = shared.constants.index(zero).permute((1, 0))
            left = as_operand(weights[1], totals[1], values.dtype)
            running = (warpgroup_mma(left, constants, totals[1], is_async=True), left)
    operand = as_operand(weights[0], totals[0], values.dtype)
    return (warpgroup_mma(operand, values, totals[0], is_async=True),) + running + (operand,)


@gluon.jit
def _end_sums(running: gl.tuple) -> gl.tuple:
    done = warpgroup_mma_wait(0, deps=running)
    return (done[0],) if len(running) == 2 else (done[0], done[1])


@gluon.jit
def _rescaled(totals: gl.tuple, rescale: gl.tensor) -> gl.tuple:
    total = scale_rows(totals[0], rescale, mostly_ones=True)
    return (total,) if len(totals) == 1 else (total, scale_rows(totals[1], rescale))


@gluon.jit
def _zero_padded_values(
    rows: Rows,
    block: gl.tensor,
    turn: gl.tensor,
    shared: gl.tuple,
    sight: Sight,
    problem: gl.constexpr,
) -> None:
    """Padded keys and queries only reach scores, which the mask replaces."""
    if problem.has_padded_columns:
        if is_partial(rows.blocks, block):
            values = acquire(shared.value_ring, turn)
            first, length = block * values.shape[0], rows.band.columns
            zero_padding((values,), first, sight.column_ids, length, rows.batch, rows.work)


@gluon.jit
def attend_in_series(
    totals: gl.tuple,
    state: Softmax,
    rows: Rows,
    home: Home,
    turn: gl.tensor,
    shared: gl.tuple,
    sight: Sight,
    terms: Terms,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> gl.tuple:
    """Needs few registers. Other groups must keep the tensor cores busy during the softmax."""
    start, stop = rows.blocks.start, rows.blocks.stop
    queries = acquire(shared.query_ring, rows.query_turn)
    dtype: gl.constexpr = queries.dtype
    _release_queries(rows, shared, tiles, start == stop)
    promoted = gl.zeros_like(state.row_sum)
    for block in range(stop - 1, start - 1, -1):
        if problem.promotes:
            totals, promoted = promote_if_due(totals, promoted, home, stop - 1 - block, tiles)
        started = start_product(queries, acquire(shared.key_ring, turn))
        values = acquire(shared.value_ring, turn)
        _zero_padded_values(rows, block, turn, shared, sight, problem)
        products = warpgroup_mma_wait(0, deps=[started])
        release(shared.key_ring, turn)
        _release_queries(rows, shared, tiles, block == start)
        weights, rescale, state = _weigh(products, state, rows, block, sight, terms, dtype, problem)
        totals = _end_sums(_start_sums(_rescaled(totals, rescale), weights, values, shared, turn))
        release(shared.value_ring, turn)
        if problem.promotes:
            promoted *= rescale
        turn += 1
    if problem.promotes:
        totals = with_promoted(totals, promoted, home, stop - start, tiles)
    return totals, state


@gluon.jit
def attend_overlapped(
    totals: gl.tuple,
    state: Softmax,
    rows: Rows,
    home: Home,
    turn: gl.tensor,
    shared: gl.tuple,
    sight: Sight,
    terms: Terms,
    problem: gl.constexpr,
    tiles: gl.constexpr,
) -> gl.tuple:
    """Takes one block's softmax while the tensor cores sum the values of the block before."""
    start, stop = rows.blocks.start, rows.blocks.stop
    queries = acquire(shared.query_ring, rows.query_turn)
    dtype: gl.constexpr = queries.dtype
    if start < stop:
        started = start_product(queries, acquire(shared.key_ring, turn))
        _zero_padded_values(rows, stop - 1, turn, shared, sight, problem)
        products = warpgroup_mma_wait(0, deps=[started])
        release(shared.key_ring, turn)
        weights, rescale, state = _weigh(
            products, state, rows, stop - 1, sight, terms, dtype, problem
        )
        if problem.makes_out_low:  # Only this total may have begun with a sink's weight.
            totals = (totals[0], scale_rows(totals[1], rescale))
        promoted = gl.zeros_like(state.row_sum)
        for block in range(stop - 2, start - 1, -1):
            started = start_product(queries, acquire(shared.key_ring, turn + 1))
            summing = _start_sums(totals, weights, acquire(shared.value_ring, turn), shared, turn)
            _zero_padded_values(rows, block, turn + 1, shared, sight, problem)
            products = warpgroup_mma_wait(1, deps=[started])
            release(shared.key_ring, turn + 1)
            _release_queries(rows, shared, tiles, block == start)
            weights, rescale, state = _weigh(
                products, state, rows, block, sight, terms, dtype, problem
            )
            # The assembler would move the wait above the softmax. It moves nothing across a branch,
            # and a second acquire has one.
            state = Softmax(state.row_max, computed_here(state.row_sum))
            acquire(shared.value_ring, turn)
            totals = _end_sums(summing)
            release(shared.value_ring, turn)
            totals = _rescaled(totals, rescale)
            if problem.promotes:
                totals, promoted = promote_if_due(
                    totals, promoted * rescale, home, stop - 1 - block, tiles
                )
            turn += 1
        totals = _end_sums(
            _start_sums(totals, weights, acquire(shared.value_ring, turn), shared, turn)
        )
        release(shared.value_ring, turn)
        if problem.promotes:
            totals = with_promoted(totals, promoted, home, stop - start, tiles)
    _release_queries(rows, shared, tiles, stop - start <= 1)
    return totals, state
