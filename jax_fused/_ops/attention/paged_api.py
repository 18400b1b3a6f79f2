"""`paged_attention` and `append_to_pages`.

B is the batch, T its new tokens, N and K the query and key heads, and H and V the head sizes.
"""

from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation, make_request
from jax_fused._op.explicit import axis_names, sharding_like
from jax_fused._ops.attention import arguments
from jax_fused._ops.attention.api import Integers, Window
from jax_fused._ops.attention.op import attention
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.visibility import MAX_POSITION


class _Keywords(TypedDict, total=False):
    scale: float | jax.Array | None
    is_causal: bool
    local_window_size: Window | None
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    alibi_slopes: ArrayLike | None
    precision: jax.lax.Precision | str | None
    implementation: Implementation | None


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: Integers,
    *,
    return_residual: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: Integers,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: Integers,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = True,
    local_window_size: Window | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    return_residual: bool = False,
    precision: jax.lax.Precision | str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`dot_product_attention` from the last T tokens of each sequence, over a cache in pages.

    Token s of sequence b lies at `[page_table[b, s // page_size], s % page_size]`. Query t is token
    `lengths[b] - T + t`. With T = 3:

        length 6        length 2
        1 1 1 1 . .     . . . . . .
        1 1 1 1 1 .     1 . . . . .
        1 1 1 1 1 1     1 1 . . . .

    A token whose page id is outside `[0, pages)`, or which is past the table's end, is hidden. What
    lies past a length or before every window may hold anything, even NaN. Scores, softmax and sums
    are float32. B and the heads may be sharded. The other options are `dot_product_attention`'s.

    Args:
      query: [B, T, N, H]. Kernels take H and V up to 512.
      key_pages: [pages, page_size, K, H], in query's dtype. Sequences may share pages.
      value_pages: [pages, page_size, K, V], in query's dtype.
      page_table: int [B, max_pages].
      lengths: int [B], with the T new tokens, which must be in the pages already.
      is_causal: if False, each query sees the later new tokens too.

    Returns:
      The output [B, T, N, V], in query's dtype. With `return_residual`, also the float32
      log-sum-exp [B, T, N]. A row that sees no key gives 0.
    """
    given = {"query": query, "key_pages": key_pages, "value_pages": value_pages}
    arrays = checks.float_arrays(given, {})
    query, key_pages, value_pages = arrays.values()
    checks.check_shape("query", query, "[B, T, N, H]", None, None, None, None)
    _check_pools(key_pages, value_pages, query.shape[3])
    arguments.check_attends(query, key_pages=key_pages, value_pages=value_pages)
    limit = arguments.kernel_limit(arrays)
    arrays["query"], scale = arguments.positive_scale(query, scale)
    arrays["page_table"], lengths = _table_and_lengths(page_table, lengths, query, key_pages)
    capacity = arrays["page_table"].shape[1] * key_pages.shape[1]
    arrays["key_lengths"] = jnp.minimum(lengths, capacity)
    if sinks is not None:
        arrays["sinks"] = arguments.per_head("sinks", sinks, arrays)
    mods, captured = arguments.mods(arrays, alibi_slopes)
    static, traced = arguments.positions(
        is_causal, local_window_size, lengths - query.shape[1], arrays, capacity, mods
    )
    options = Options(
        scale,
        checks.dot_precision(precision, query.dtype),
        soft_cap=checks.soft_cap(logits_soft_cap),
        returns_residual=checks.flag("return_residual", return_residual),
        deterministic_backward=True,
        **mods,
        **static,
    )
    request = make_request(
        "fused_paged_attention", implementation, limit or arguments.mod_limit(mods)
    )
    out, residual = attention(options, request, arrays | captured | traced, None)
    return (out, residual) if return_residual else out


def append_to_pages(
    key: ArrayLike,
    value: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: Integers,
    *,
    counts: Integers | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Writes the last T tokens of each sequence where `paged_attention` reads them.

    Under `jit`, donated pages are updated in place. It is one XLA scatter for each pool. A token is
    dropped if its page id is outside `[0, pages)`, if it is past the table's end, or if it comes
    before the sequence's start. No two tokens may go to one slot. B and the heads may be sharded.

    Args:
      key: [B, T, K, H], in the pages' dtype.
      value: [B, T, K, V], likewise.
      key_pages: [pages, page_size, K, H].
      value_pages: [pages, page_size, K, V].
      page_table: int [B, max_pages].
      lengths: int [B], with the new tokens: the array that `paged_attention` then takes.
      counts: int [B]. Only so many of a sequence's last tokens are new, and the rest are padding.
        None is T.

    Returns:
      The new key pages and value pages.
    """
    given = {"key": key, "value": value, "key_pages": key_pages, "value_pages": value_pages}
    key, value, key_pages, value_pages = checks.float_arrays(given, {}).values()
    _check_pools(key_pages, value_pages, None)
    checks.check_shape("key", key, "[B, T, K, H]", None, None, *key_pages.shape[2:])
    checks.check_shape("value", value, "[B, T, K, V]", *key.shape[:2], *value_pages.shape[2:])
    checks.check_same_dtype("key", key, "key_pages", key_pages)
    checks.check_same_dtype("value", value, "value_pages", value_pages)
    table, lengths = _table_and_lengths(page_table, lengths, key, key_pages)
    counts = None if counts is None else arguments.lengths("counts", counts, *key.shape[:2])
    return _append((key, value), (key_pages, value_pages), table, lengths, counts)


def _check_pools(key_pages: jax.Array, value_pages: jax.Array, head_size: int | None) -> None:
    legend = "[pages, page_size, K, {}]"
    checks.check_shape("key_pages", key_pages, legend.format("H"), None, None, None, head_size)
    checks.check_shape("value_pages", value_pages, legend.format("V"), *key_pages.shape[:3], None)


def _table_and_lengths(
    page_table: Any, lengths: Any, tokens: jax.Array, pool: jax.Array
) -> tuple[jax.Array, jax.Array]:
    table = checks.indices("page_table", page_table)
    checks.check_shape("page_table", table, "[B, max_pages]", tokens.shape[0], None)
    if checks.exceeds(capacity := table.shape[1] * pool.shape[1], MAX_POSITION):
        raise ValueError(
            f"page_table has room for {capacity} tokens in a sequence. It may be {MAX_POSITION}."
        )
    lengths = checks.clipped(checks.integer_array("lengths", lengths), 0, MAX_POSITION)
    checks.check_shape("lengths", lengths, "[B]", tokens.shape[0])
    return table, lengths


@jax.jit
def _append(
    new: tuple, pools: tuple, table: jax.Array, lengths: jax.Array, counts: jax.Array | None
) -> tuple:
    if 0 in (*table.shape, *pools[0].shape[:2]):  # JAX refuses to index an empty axis.
        return pools

    def for_every_sequence(array: jax.Array) -> jax.Array:
        """Each copy of a pool takes them all. XLA might otherwise add up whole pools."""
        sharding = sharding_like(array, [(), *axis_names(jax.typeof(array))[1:]])
        return array if sharding is None else jax.reshard(array, sharding)

    new, table, lengths, counts = jax.tree.map(for_every_sequence, (new, table, lengths, counts))
    page_size, behind = pools[0].shape[1], jnp.arange(-new[0].shape[1], 0, dtype=jnp.int32)[None]
    position = lengths[:, None] + behind
    is_new = -behind <= (lengths if counts is None else jnp.minimum(lengths, counts))[:, None]
    page = jnp.take_along_axis(table, position // page_size, axis=1, mode="fill", fill_value=-1)
    at = jnp.where(is_new, page, -1), position % page_size
    return tuple(
        pool.at[at].set(
            tokens, mode="drop", wrap_negative_indices=False, out_sharding=sharding_like(pool)
        )
        for tokens, pool in zip(new, pools, strict=True)
    )
