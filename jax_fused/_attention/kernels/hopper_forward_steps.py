"""One warp group's pass over its blocks of keys in the Hopper forward kernel, from last to first.

`turn` is the first block's place in the rings of keys and values. `state` is the running softmax.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jax_fused._attention.kernels.blocks import Sight, is_partial, sees
from jax_fused._attention.kernels.hopper_padding import zero_padding
from jax_fused._attention.kernels.scores import Place, Terms, dropped, scores_of
from jax_fused._attention.kernels.softmax import Softmax, softmax_step
from jax_fused._triton.hopper import acquire, release
from jax_fused._triton.warp_groups import (
    as_operand,
    computed_here,
    rounded_here,
    scale_rows,
    start_product,
)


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
    width: gl.constexpr = products.shape[1]
    key_at = block * width + gl.arange(0, width, gl.SliceLayout(0, products.type.layout))
    at = Place(rows.batch, rows.head, rows.query_at[:, None], key_at[None, :], rows.work)
    scores, _ = scores_of(products, terms, at, problem)
    if sight.row_ids is not None or _band_hides_keys(problem, width):
        if is_partial(rows.blocks, block):
            scores = gl.where(sees(sight, rows.band, at, problem, width), scores, float("-inf"))
    weights, rescale, state = softmax_step(scores, state, dtype, problem, is_lazy=True)
    return rounded_here(dropped(weights, terms, at, problem), dtype), rescale, state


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
    total: gl.tensor,
    state: Softmax,
    rows: Rows,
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
    for block in range(stop - 1, start - 1, -1):
        started = start_product(queries, acquire(shared.key_ring, turn))
        values = acquire(shared.value_ring, turn)
        _zero_padded_values(rows, block, turn, shared, sight, problem)
        products = warpgroup_mma_wait(0, deps=[started])
        release(shared.key_ring, turn)
        _release_queries(rows, shared, tiles, block == start)
        weights, rescale, state = _weigh(products, state, rows, block, sight, terms, dtype, problem)
        operand = as_operand(weights, total, dtype)
        total = warpgroup_mma(operand, values, scale_rows(total, rescale, mostly_ones=True))
        release(shared.value_ring, turn)
        turn += 1
    return total, state


@gluon.jit
def attend_overlapped(
    total: gl.tensor,
    state: Softmax,
    rows: Rows,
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
        for block in range(stop - 2, start - 1, -1):
            operand = as_operand(weights, total, dtype)
            started = start_product(queries, acquire(shared.key_ring, turn + 1))
            summing = warpgroup_mma(operand, acquire(shared.value_ring, turn), total, is_async=True)
            _zero_padded_values(rows, block, turn + 1, shared, sight, problem)
            products = warpgroup_mma_wait(1, deps=[started])
            release(shared.key_ring, turn + 1)
            _release_queries(rows, shared, tiles, block == start)
            weights, rescale, state = _weigh(
                products, state, rows, block, sight, terms, dtype, problem
            )
            # The assembler would move the wait above the softmax. It moves nothing across a branch,
            # and a second acquire has one.
            rounded_sum = state.rounded_sum
            if problem.sums_rounded_weights:
                rounded_sum = computed_here(rounded_sum)
            state = Softmax(state.row_max, computed_here(state.row_sum), rounded_sum)
            acquire(shared.value_ring, turn)
            total, operand = warpgroup_mma_wait(0, deps=[summing, operand])
            release(shared.value_ring, turn)
            total = scale_rows(total, rescale, mostly_ones=True)
            turn += 1
        operand = as_operand(weights, total, dtype)
        total = warpgroup_mma(operand, acquire(shared.value_ring, turn), total)
        release(shared.value_ring, turn)
    _release_queries(rows, shared, tiles, stop - start <= 1)
    return total, state
