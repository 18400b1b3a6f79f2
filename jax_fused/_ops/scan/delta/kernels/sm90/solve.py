"""One warpgroup solves a chunk in shared memory, as ../portable/prepare.py does.

Rows are the steps j that write, and columns the steps i that read.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from jax_fused._device.sm90.wgmma import materialize, materialize_as
from jax_fused._ops.scan.common.kernels.decays import decay_between
from jax_fused._ops.scan.common.kernels.sm90 import (
    LAYOUT,
    TILE,
    TILE_BYTES,
    as_row,
    boundaries_of,
    fence_and_sync,
    indices,
    mma_of_terms,
    opaque,
    relative_indices,
    split,
    split_operand,
    start_tile_load,
    steps_along,
    store_terms,
    sum_of_products,
    viewed_as,
    wait_for_mma,
    zero_padding_within,
)
from jax_fused._ops.scan.delta.kernels.formulas import (
    gains_of,
    inverse_norm,
    nonzero_beta,
    within_reach,
)
from jax_fused._ops.scan.delta.kernels.sm90.inverse import inverse


class Chunk(NamedTuple):
    """Its inputs, as arrays or in shared memory. Only documents fill `boundaries`."""

    query: Any
    key: Any
    decays: Any
    boundaries: Any


class Workspace(NamedTuple):
    """Tiles. `scratch` and `solved` are pairs, and the `writers` may be the keys or the scratch."""

    scratch: Any
    weights: Any
    writers: Any
    solved: Any


@gluon.jit
def load_chunk(views: Chunk, tiles: Chunk, full: gl.shared_memory_descriptor, at: gl.tuple) -> None:
    """`at` has the batch, the key head, the chunk, and its place in the stack of decays."""
    batch, group, chunk, item = at
    count: gl.constexpr = tiles.key.shape[0]
    boxes: gl.constexpr = 1 if views.boundaries is None else 2
    mbarrier.expect(full, 2 * count * TILE_BYTES + boxes * views.decays.data.block_type.nbytes)
    start_tile_load(views.decays, (batch, item, 0, 0), full, tiles.decays)
    if views.boundaries is not None:
        start_tile_load(views.boundaries, (batch, chunk, 0, 0), full, tiles.boundaries)
    for n in gl.static_range(count):
        start_tile_load(views.key, (batch, group, chunk * TILE, n * TILE), full, tiles.key.index(n))
        start_tile_load(
            views.query, (batch, group, chunk * TILE, n * TILE), full, tiles.query.index(n)
        )


@gluon.jit
def _inverse_norms(products: gl.tensor) -> gl.tensor:
    j, i = relative_indices()
    return inverse_norm(gl.sum(gl.where(i == j, products, 0.0), 1, keep_dims=True))


@gluon.jit
def open_chunk(
    chunk: Chunk,
    scale: gl.tensor,
    normalize: gl.constexpr,
    is_packed: gl.constexpr,
    reverse: gl.constexpr,
) -> gl.tuple:
    """Returns its overlaps and norms, each for the queries and then the keys, and its gains.

    The queries' norm includes the scale.
    """
    is_real = indices()[0] >= 0
    if is_packed:
        own = boundaries_of(chunk.boundaries)
        is_real = own.is_real
        if own.has_padding:
            zero_padding_within(chunk.query, chunk.boundaries)
            zero_padding_within(chunk.key, chunk.boundaries)
    with_keys = sum_of_products(chunk.key, chunk.key, None, True)
    with_queries = sum_of_products(chunk.key, chunk.query, None, True)
    if normalize:
        squares = sum_of_products(chunk.query, chunk.query, None, True)
        done = warpgroup_mma_wait(0, deps=[with_queries, with_keys, squares])
        norms = scale * _inverse_norms(done[2]), _inverse_norms(done[1])
    else:
        done = warpgroup_mma_wait(0, deps=[with_queries, with_keys])
        ones = gl.full([TILE, 1], 1.0, gl.float32, LAYOUT)
        norms = scale * ones, ones
    return done[:2], norms, gains_of(steps_along(chunk.decays, 0, LAYOUT), norms, is_real, reverse)


@gluon.jit
def solve(
    chunk: Chunk,
    overlaps: gl.tuple,
    norms: gl.tuple,
    second_terms: gl.shared_memory_descriptor,
    out: Workspace,
    scale: gl.tensor,
    normalize: gl.constexpr,
    is_packed: gl.constexpr,
    reverse: gl.constexpr,
) -> None:
    """Fences its results, of which `solved` is for `reverse`. KDA's keys have second terms."""
    keys, decays = chunk.key, chunk.decays
    reach = boundaries_of(chunk.boundaries).reach if is_packed else None
    is_mixed = boundaries_of(chunk.boundaries).is_mixed if is_packed else None
    j, i = relative_indices()
    rows, columns = steps_along(decays, 0, LAYOUT), steps_along(decays, 1, LAYOUT)
    shares = decay_between(columns, rows, j <= i) * norms[1]
    # The decays leave their registers before the other factors come.
    with_queries, with_keys = materialize(overlaps[0] * shares), materialize(overlaps[1] * shares)
    with_queries *= as_row(norms[0]) if normalize else scale
    if normalize:
        with_keys *= as_row(norms[1] * nonzero_beta(rows.size))
    else:
        with_keys *= nonzero_beta(steps_along(decays, 1, LAYOUT).size)
    upper = gl.where(j < i, with_keys, 0.0)
    if is_packed and is_mixed:
        j, i = relative_indices()
        with_queries = within_reach(with_queries, j, i, reach)
        upper = within_reach(upper, j, i, reach)
    high, low = split(with_queries)
    out.weights.store(high)
    low = materialize_as(low, gl.bfloat16)
    inverted = inverse(upper, reach, out.scratch)

    tl.debug_barrier()
    out.scratch[0].store(low)
    fence_and_sync()
    rows, columns = steps_along(decays, 0, LAYOUT), steps_along(decays, 1, LAYOUT)
    beta = 1.0 if reverse else rows.size
    left = split_operand(inverted)
    weights = mma_of_terms(left, (out.weights, out.scratch[0]))
    to_end = inverted * (as_row(rows.until_end * norms[1]) if normalize else columns.until_end)
    weights = wait_for_mma(weights, left) * beta
    if is_packed and is_mixed:
        j, i = relative_indices()
        weights = within_reach(weights, j, i, reach)
        to_end = gl.where(indices()[0] + reach < TILE, 0.0, to_end)
    to_end = split_operand(to_end)
    tl.debug_barrier()
    out.weights.store(weights.to(gl.bfloat16))
    if reverse:
        of_errors = inverted * rows.size * (1 / nonzero_beta(columns.size))
        j, i = relative_indices()
        store_terms(gl.where(j < i, of_errors, inverted), out.solved[0], out.solved[1])
    count: gl.constexpr = keys.shape[0]
    writers: gl.tuple = ()
    for n in gl.static_range(count):
        terms: gl.tuple = (keys.index(opaque(n)),)
        if second_terms is not None:
            terms = terms + (viewed_as(second_terms.index(opaque(n)), gl.bfloat16),)
        writers = writers + (mma_of_terms(to_end, terms),)
    writers = warpgroup_mma_wait(0, deps=writers + to_end)
    tl.debug_barrier()
    for n in gl.static_range(count):
        out.writers[n].store((writers[n] * beta).to(gl.bfloat16))
    fence_and_sync()
