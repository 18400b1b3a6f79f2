"""One warp group's pass over its blocks of keys in the Hopper forward kernel, from last to first.

`turn` is the first block's place in the rings of keys and values. `state` is the running softmax.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jax_fused._attention.kernels.blocks import Sight, is_partial, masked
from jax_fused._attention.kernels.scores import Place, Terms, dropped, scores_of
from jax_fused._attention.kernels.softmax import softmax_step
from jax_fused._triton.hopper import acquire, release
from jax_fused._triton.warp_groups import as_operand, computed_here, scale_rows, start_product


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
    if tiles.stages_output:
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
    state: gl.tuple,
    rows: Rows,
    block: gl.tensor,
    sight: Sight,
    terms: Terms,
    problem: gl.constexpr,
) -> gl.tuple:
    width: gl.constexpr = products.shape[1]
    key_at = block * width + gl.arange(0, width, gl.SliceLayout(0, products.type.layout))
    at = Place(rows.batch, rows.head, rows.query_at[:, None], key_at[None, :], rows.work)
    scores, _ = scores_of(products, terms, at, problem)
    if sight.row_ids is not None or _band_hides_keys(problem, width):
        if is_partial(rows.blocks, block):
            scores = masked(scores, sight, rows.band, at, problem, saves_registers=True)
    weights, rescale, row_max, row_sum = softmax_step(scores, *state, problem, is_lazy=True)
    return dropped(weights, terms, at, problem), rescale, (row_max, row_sum)


@gluon.jit
def attend_in_series(
    total: gl.tensor,
    state: gl.tuple,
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
    _release_queries(rows, shared, tiles, start == stop)
    for block in range(stop - 1, start - 1, -1):
        started = start_product(queries, acquire(shared.key_ring, turn))
        values = acquire(shared.value_ring, turn)
        products = warpgroup_mma_wait(0, deps=[started])
        release(shared.key_ring, turn)
        _release_queries(rows, shared, tiles, block == start)
        weights, rescale, state = _weigh(products, state, rows, block, sight, terms, problem)
        operand = as_operand(weights, total, values.dtype)
        total = warpgroup_mma(operand, values, scale_rows(total, rescale, mostly_ones=True))
        release(shared.value_ring, turn)
        turn += 1
    return total, state


@gluon.jit
def attend_overlapped(
    total: gl.tensor,
    state: gl.tuple,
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
    if start < stop:
        started = start_product(queries, acquire(shared.key_ring, turn))
        products = warpgroup_mma_wait(0, deps=[started])
        release(shared.key_ring, turn)
        weights, rescale, state = _weigh(products, state, rows, stop - 1, sight, terms, problem)
        for block in range(stop - 2, start - 1, -1):
            operand = as_operand(weights, total, queries.dtype)
            started = start_product(queries, acquire(shared.key_ring, turn + 1))
            summing = warpgroup_mma(operand, acquire(shared.value_ring, turn), total, is_async=True)
            products = warpgroup_mma_wait(1, deps=[started])
            release(shared.key_ring, turn + 1)
            _release_queries(rows, shared, tiles, block == start)
            weights, rescale, state = _weigh(products, state, rows, block, sight, terms, problem)
            # The assembler would move the wait above the softmax. It moves nothing across a branch,
            # and a second acquire has one.
            state = (state[0], computed_here(state[1]))
            acquire(shared.value_ring, turn)
            total, operand = warpgroup_mma_wait(0, deps=[summing, operand])
            release(shared.value_ring, turn)
            total = scale_rows(total, rescale, mostly_ones=True)
            turn += 1
        operand = as_operand(weights, total, queries.dtype)
        total = warpgroup_mma(operand, acquire(shared.value_ring, turn), total)
        release(shared.value_ring, turn)
    _release_queries(rows, shared, tiles, stop - start <= 1)
    return total, state
