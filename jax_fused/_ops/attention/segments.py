"""Finds where packed documents lie. Kernels skip the columns outside those of their rows."""

import functools

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention.visibility import Band, union_range


def document_ranges(row_ids: jax.Array, column_ids: jax.Array, rows: int) -> jax.Array:
    """int32 [B, blocks of `rows`, 4].

    The four are the start and stop of the columns that any row of the block may see, and then of
    those that all of them do.
    """
    blocks = cdiv(row_ids.shape[1], rows)
    padding = ((0, 0), (0, blocks * rows - row_ids.shape[1]))
    padded = jnp.pad(row_ids, padding, constant_values=-1)
    start, stop, is_unbroken = (
        x.reshape(-1, blocks, rows) for x in jax.vmap(_extents)(padded, column_ids)
    )
    full_stop = jnp.where(is_unbroken, stop, 0)
    return jnp.stack([start.min(-1), stop.max(-1), start.max(-1), full_stop.min(-1)], -1)


def slowest_first(ranges: jax.Array, band: Band, rows: int, groups: int) -> jax.Array:
    """int32 [B, tiles]: the tiles of `groups` blocks of `rows`, by falling count of columns seen.

    A long document near the end would otherwise keep a few SMs busy after the rest are done.
    """
    ranges = jnp.pad(ranges, ((0, 0), (0, -ranges.shape[1] % groups), (0, 0)), "edge")
    ranges = ranges.reshape(len(ranges), -1, groups, 4)
    first = jnp.arange(ranges.shape[1], dtype=jnp.int32) * (groups * rows)
    per_sequence = Band(*(jnp.reshape(bound, (-1, 1)) for bound in band))
    start, stop = union_range(per_sequence, first[None], first[None] + groups * rows - 1)
    start, stop = (
        jnp.maximum(start, ranges[..., 0].min(-1)),
        jnp.minimum(stop, ranges[..., 1].max(-1)),
    )
    return jnp.argsort(start - stop, axis=1).astype(jnp.int32)


def document_maxima(arrays: Arrays, side: str, sizes: jax.Array) -> Arrays:
    """For each "query" and each "key", the largest `sizes` [B, heads, tokens] in its document.

    The `sizes` are of that `side`, and none is negative. Without ids, a sequence is one document.
    """
    lengths = {name: arrays[name].shape[1] for name in ("query", "key")}
    if "query_ids" not in arrays:
        return {name: sizes.max(-1, keepdims=True).repeat(n, -1) for name, n in lengths.items()}

    def of_sequence(sizes: jax.Array, query_ids: jax.Array, key_ids: jax.Array) -> Arrays:
        # A document goes by its first key. Padding, or a query without keys, is past the last.
        first = {"query": _extents(query_ids, key_ids)[0], "key": _extents(key_ids, key_ids)[0]}
        zeros = jnp.zeros_like(sizes, shape=(len(sizes), lengths["key"]))
        maxima = zeros.at[:, first[side]].max(sizes, mode="drop")
        return {name: maxima.take(x, 1, fill_value=0) for name, x in first.items()}

    return jax.vmap(of_sequence)(sizes, *as_int32(arrays["query_ids"], arrays["key_ids"]))


def as_int32(query_ids: jax.Array, key_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same documents, for ids of any width: each becomes its rank in its sequence."""
    if query_ids.dtype == jnp.int32:
        return query_ids, key_ids
    ids = jnp.concatenate([query_ids, key_ids], 1)
    ranks = jnp.where(ids < 0, -1, jax.vmap(jnp.searchsorted)(ids.sort(1), ids)).astype(jnp.int32)
    return ranks[:, : query_ids.shape[1]], ranks[:, query_ids.shape[1] :]


def _extents(row_ids: jax.Array, column_ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Where each row's document starts and stops, and whether it fills all that lies between."""
    columns = len(column_ids)
    ids, order = jax.lax.sort_key_val(column_ids, jnp.arange(columns, dtype=jnp.int32))
    find = functools.partial(jnp.searchsorted, ids, row_ids, method="scan_unrolled")
    low, high = find(side="left"), find(side="right")
    is_found = (low < high) & (row_ids >= 0)
    start = jnp.where(is_found, order.take(low, mode="clip"), columns)
    stop = jnp.where(is_found, order.take(high - 1, mode="clip") + 1, 0)
    return start, stop, stop - start == high - low
