"""One warp group's five products for a block of queries, in the Hopper backward kernel.

Scores are [keys, queries], so that weights and d_logits enter their products from registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from jax_fused._device.compat import reinterpret
from jax_fused._device.sm90.pipeline import acquire, as_matrix, release
from jax_fused._device.sm90.wgmma import accumulator_layout, as_operand, start_product
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels import hopper_query_sums as query_sums
from jax_fused._ops.attention.kernels.blocks import Sight, is_partial, sees
from jax_fused._ops.attention.kernels.hopper_padding import zero_padding
from jax_fused._ops.attention.kernels.scores import (
    Place,
    Terms,
    dropped,
    logit_gradients,
    scores_of,
)
from jax_fused._ops.attention.kernels.softmax import recomputed_weights


class Keys(NamedTuple):
    """The group's 64 keys, as one query head meets them."""

    batch: Any
    head: Any
    key_at: Any
    work: Any
    band: Any
    blocks: Any
    has_maximum: Any


@gluon.jit
def _saved(
    shared: gl.tuple, turn: gl.tensor, which: gl.constexpr, tiles: gl.constexpr
) -> gl.tensor:
    """One of the three that `rows` holds for each query. Its ring has two slots of four."""
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    rows = reinterpret(shared.row_ring.tiles, gl.float32, [2 * 4, tiles.columns], plain)
    by_column: gl.constexpr = gl.SliceLayout(0, accumulator_layout(4, tiles.columns))
    return rows.index((turn & 1) * 4 + which).load(by_column)[None, :]


@gluon.jit
def backward_step(
    totals: gl.tuple,
    own: Keys,
    block: gl.tensor,
    turn: gl.tensor,
    d_query: View,
    shared: gl.tuple,
    sight: Sight,
    terms: Terms,
    problem: gl.constexpr,
    tiles: gl.constexpr,
    group: gl.constexpr,
) -> gl.tuple:
    """Returns the `totals` for the keys and values with this block's part added."""
    d_keys, d_values = totals
    zero = turn >> 31  # Addresses that the compiler knew to be fixed would take up registers.
    row = block * tiles.columns
    queries = acquire(shared.query_ring, turn)
    if problem.has_padded_columns:
        if is_partial(own.blocks, block):
            loaded = (queries, acquire(shared.d_out_ring, turn))
            zero_padding(loaded, row, sight.column_ids, own.band.columns, own.batch, own.work)
    products = start_product(as_matrix(shared.key_ring.tiles.index(zero + group)), queries)
    d_outs = acquire(shared.d_out_ring, turn)
    d_weights = start_product(as_matrix(shared.value_ring.tiles.index(zero + group)), d_outs)

    acquire(shared.row_ring, turn)
    products = warpgroup_mma_wait(1, deps=[products])
    query_at = row + gl.arange(0, tiles.columns, gl.SliceLayout(0, products.type.layout))
    at = Place(own.batch, own.head, query_at[None, :], own.key_at[:, None], own.work)
    scores, cap_slope = scores_of(products, terms, at, problem)
    if is_partial(own.blocks, block):
        width: gl.constexpr = None if sight.row_ids is None else tiles.columns
        scores = gl.where(sees(sight, own.band, at, problem, width), scores, float("-inf"))
    if own.has_maximum:
        scores -= _saved(shared, turn, 0, tiles)
    weights = recomputed_weights(scores, _saved(shared, turn, 1, tiles), problem, clamps=False)
    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    offset = _saved(shared, turn, 2, tiles)
    d_logits = logit_gradients(weights, d_weights, offset, terms, at, problem) * cap_slope
    if sight.row_ids is not None:
        if is_partial(own.blocks, block):  # A product between two documents may overflow.
            d_logits = gl.where(weights == 0, 0.0, d_logits)

    kept = as_operand(dropped(weights, terms, at, problem), d_values, d_outs.dtype)
    d_values = warpgroup_mma(kept, d_outs, d_values, is_async=True)
    operand = as_operand(d_logits, d_keys, queries.dtype)
    if d_query is not None:
        query_sums.share(shared.exchange, turn, d_logits, group)
        half = query_sums.start(shared.exchange, turn, shared.key_ring, zero, group)
    d_keys = warpgroup_mma(operand, queries, d_keys, is_async=True)
    release(shared.row_ring, turn)
    if d_query is not None:
        half = warpgroup_mma_wait(1, deps=[half])
        query_sums.add(d_query, at, row, shared.exchange, half, tiles, group)
    d_keys, d_values, _, _ = warpgroup_mma_wait(0, deps=[d_keys, d_values, kept, operand])
    release(shared.query_ring, turn)
    return d_keys, d_values
