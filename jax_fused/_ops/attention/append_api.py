"""`append_to_pages` and `ragged_append_to_pages`.

B is the batch, T its new tokens, K the key heads, and H and V the head sizes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._op import checks, ragged
from jax_fused._op.explicit import axis_names, sharding_like
from jax_fused._op.gather import is_last
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import page_arguments
from jax_fused._ops.attention.api import Integers
from jax_fused._ops.attention.page_arguments import FP8

_FP8_MAX = float(jnp.finfo(FP8).max)


def append_to_pages(
    key: ArrayLike,
    value: ArrayLike | None,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: Integers,
    *,
    counts: Integers | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
) -> tuple[jax.Array, Any]:
    """Writes the last T tokens of each sequence where `paged_attention` reads them.

    Under `jit`, donated pages are updated in place. It is one XLA scatter for each pool. A token is
    dropped if its page id is outside `[0, pages)`, if it is past the table's end, or if it comes
    before the sequence's start. Of several tokens for one slot, the last in `key` is written. B and
    the heads may be sharded.

    Args:
      key: [B, T, K, H], in the pages' dtype, or in any float dtype for fp8 pages.
      value: [B, T, K, V], likewise. None for MLA.
      key_pages: [pages, page_size, K, H].
      value_pages: [pages, page_size, K, V]. None for MLA.
      page_table: int [B, max_pages].
      lengths: int [B], with the new tokens: the array that `paged_attention` then takes.
      counts: int [B]. Only so many of a sequence's last tokens are new, and the rest are padding.
        None is T.
      key_scale: one number or [K], for `float8_e4m3fn` pages. None is 1. They store
        `key / key_scale`, clipped to their range of -448 to 448.
      value_scale: likewise.

    Returns:
      The new key pages and value pages.
    """
    arrays = _checked("B, T", key, value, key_pages, value_pages, key_scale, value_scale)
    batch, pool = arrays["key"].shape[0], arrays["key_pages"]
    table, lengths = page_arguments.table_and_lengths(page_table, lengths, batch, pool)
    counts = lengths if counts is None else page_arguments.counts("counts", counts, table)
    return _append(arrays, table, lengths, counts)


def ragged_append_to_pages(
    key: ArrayLike,
    value: ArrayLike | None,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: Integers,
    query_lengths: Integers,
    *,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
) -> tuple[jax.Array, Any]:
    """`append_to_pages` for `ragged_paged_attention`, whose last three arguments it takes.

    Args:
      key: [tokens, K, H]. Each sequence's last `query_lengths[b]` tokens, back to back. Rows past
        their sum are dropped.
      value: [tokens, K, V], or None for MLA.

    Returns:
      The new key pages and value pages.
    """
    arrays = _checked("tokens", key, value, key_pages, value_pages, key_scale, value_scale)
    page_arguments.check_tokens("key", arrays["key"])
    table, lengths = page_arguments.table_and_lengths(
        page_table, lengths, None, arrays["key_pages"]
    )
    return _append(
        arrays, table, lengths, page_arguments.counts("query_lengths", query_lengths, table)
    )


def _checked(
    leading: str, key: Any, value: Any, key_pages: Any, value_pages: Any, *scales: Any
) -> Arrays:
    if (value is None) != (value_pages is None):
        raise ValueError("Of value and value_pages, one is None. For MLA, pass None for both.")
    pools = page_arguments.pools(key_pages, value_pages, None)
    new = checks.float_arrays({"key": key}, {"value": value})
    sizes: tuple = (None,) * len(leading.split())
    for (name, array), pool, size in zip(new.items(), pools.values(), "HV", strict=False):
        checks.check_shape(name, array, f"[{leading}, K, {size}]", *sizes, *pool.shape[2:])
        if pool.dtype != FP8:
            checks.check_same_dtype(name, array, f"{name}_pages", pool)
        sizes = array.shape[:-2]
    return new | pools | page_arguments.scales(pools, *scales)


@jax.jit
def _append(arrays: Arrays, table: jax.Array, lengths: jax.Array, counts: jax.Array) -> tuple:
    pool = arrays["key_pages"]
    if 0 in (*table.shape, *pool.shape[:2]):  # JAX refuses to index an empty axis.
        return pool, arrays.get("value_pages")
    table, lengths, counts = (_gathered(x, x.ndim) for x in (table, lengths, counts))
    sequence, position = _positions(arrays["key"].shape[:-2], lengths, counts)
    entry, slot = jnp.divmod(position, pool.shape[1])
    page = table.at[sequence, entry].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    at = jnp.where(is_last(page, slot), page, -1), slot

    def written(name: str) -> jax.Array | None:
        if (pool := arrays.get(f"{name}_pages")) is None:
            return None
        new = jax.lax.collapse(_gathered(arrays[name], arrays[name].ndim - 2), 0, -2)
        if pool.dtype == FP8:
            new = new.astype(jnp.float32) / arrays[f"{name}_scale"][None, :, None]
            new = new.clip(-_FP8_MAX, _FP8_MAX).astype(FP8)  # A cast alone would give NaN.
        return pool.at[at].set(
            new, mode="drop", wrap_negative_indices=False, out_sharding=sharding_like(pool)
        )

    return written("key"), written("value")


def _gathered(array: jax.Array, leading: int) -> jax.Array:
    """Each copy of a pool takes all tokens. XLA might otherwise add up whole pools."""
    sharding = sharding_like(array, [()] * leading + axis_names(jax.typeof(array))[leading:])
    return array if sharding is None else jax.reshard(array, sharding)


def _positions(shape: tuple[int, ...], lengths: jax.Array, counts: jax.Array) -> tuple:
    """Each token's sequence, and its position there. One of them is out of range for padding."""
    if len(shape) == 1:
        sequence, place = ragged.owners(ragged.ends_of(counts, shape[0]), shape[0])
        return sequence, (lengths - counts).take(sequence, mode="clip") + place
    sequence, place = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(2))
    behind = shape[1] - place
    position = jnp.where(behind <= counts[:, None], lengths[:, None] - behind, -1)
    return sequence.ravel(), position.ravel()
