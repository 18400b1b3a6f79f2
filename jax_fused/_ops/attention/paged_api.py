"""`paged_attention` and `ragged_paged_attention`.

B is the batch, T its new tokens, N and K the query and key heads, and H and V the head sizes.
"""

import numbers
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import arguments, page_arguments
from jax_fused._ops.attention.api import Integers, MaskMod, ScoreMod, Window
from jax_fused._ops.attention.configs import MAX_HEAD_SIZE, MAX_MLA_SIZE
from jax_fused._ops.attention.op import attention
from jax_fused._ops.attention.options import Options


class _Keywords(TypedDict, total=False):
    scale: float | jax.Array | None
    is_causal: bool
    local_window_size: Window | None
    logits_soft_cap: float | None
    sinks: ArrayLike | None
    alibi_slopes: ArrayLike | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    key_scale: ArrayLike | None
    value_scale: ArrayLike | None
    value_size: int | None
    precision: jax.lax.Precision | str | None
    implementation: Implementation | None


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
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
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: Integers,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: Integers,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = True,
    local_window_size: Window | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    value_size: int | None = None,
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
      query: [B, T, N, H]. Kernels take H and V up to 512, and for MLA H up to 576.
      key_pages: [pages, page_size, K, H], in query's dtype or `float8_e4m3fn`. Sequences may share
        pages.
      value_pages: [pages, page_size, K, V], in the same dtype. None for MLA.
      page_table: int [B, max_pages].
      lengths: int [B], with the T new tokens, which must be in the pages already.
      is_causal: if False, each query sees the later new tokens too.
      mask_mod: `(b, n, p, s)` to a bool, where p is the query's position in its sequence. It hides
        keys, as a speculative tree needs, but only `is_causal` and the window spare their work.
      key_scale: one number or [K], by which fp8 keys are multiplied. None is 1.
      value_scale: likewise. In MLA, `key_scale` is the values' too.
      value_size: V, for MLA. The values are the keys' first V features, which are read once.

    Returns:
      The output [B, T, N, V], in query's dtype. With `return_residual`, also the float32
      log-sum-exp [B, T, N]. A row that sees no key gives 0.
    """
    query = checks.float_array("query", query)
    checks.check_shape("query", query, "[B, T, N, H]", None, None, None, None)
    return _attend(
        query,
        (key_pages, value_pages, key_scale, value_scale, value_size),
        (page_table, lengths),
        (is_causal, local_window_size),
        (scale, logits_soft_cap, sinks, alibi_slopes, score_mod, mask_mod),
        return_residual,
        precision,
        implementation,
    )


@overload
def ragged_paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: Integers,
    query_lengths: Integers,
    *,
    return_residual: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def ragged_paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: Integers,
    query_lengths: Integers,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
def ragged_paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: Integers,
    query_lengths: Integers,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = True,
    local_window_size: Window | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    value_size: int | None = None,
    return_residual: bool = False,
    precision: jax.lax.Precision | str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`paged_attention` for any mix of prefills, decodes and empty slots, in one compiled program.

    The work follows the traced lengths. With `lengths` [5, 9, 3] and `query_lengths` [2, 0, 1]:

        row of query    0  1  2  3
        sequence        0  0  2  .
        position        3  4  2  .

    Rows past the sum of `query_lengths` may hold anything, even NaN, and give 0. If that sum is
    more than there are rows, the queries at the end are left out. The heads may be sharded.

    Args:
      query: [tokens, N, H]. Each sequence's last `query_lengths[b]` tokens, back to back.
      lengths: int [B], with those tokens, which must be in the pages already.
      query_lengths: int [B].

    Returns:
      The output [tokens, N, V], in query's dtype. With `return_residual`, also the float32
      log-sum-exp [tokens, N].
    """
    query = checks.float_array("query", query)
    checks.check_shape("query", query, "[tokens, N, H]", None, None, None)
    page_arguments.check_tokens("query", query)
    results = _attend(
        query[None],
        (key_pages, value_pages, key_scale, value_scale, value_size),
        (page_table, lengths, query_lengths),
        (is_causal, local_window_size),
        (scale, logits_soft_cap, sinks, alibi_slopes, score_mod, mask_mod),
        return_residual,
        precision,
        implementation,
    )
    return jax.tree.map(lambda x: x[0], results)


def _attend(
    query: jax.Array,
    cache: tuple,
    where: tuple,
    band: tuple[Any, Any],
    of_scores: tuple,
    return_residual: Any,
    precision: Any,
    implementation: Implementation | None,
) -> Any:
    """`where` is the table, the lengths and, if the batch is ragged, the query lengths."""
    scale, soft_cap, sinks, *given_mods = of_scores
    arrays, value_size, limit = _cache(query, *cache)
    arrays["query"], scale = arguments.positive_scale(query, scale)
    is_ragged, pool = len(where) == 3, arrays["key_pages"]
    batch = None if is_ragged else query.shape[0]
    table, lengths = page_arguments.table_and_lengths(where[0], where[1], batch, pool)
    capacity = table.shape[1] * pool.shape[1]
    arrays |= {"page_table": table, "key_lengths": jnp.minimum(lengths, capacity)}
    if is_ragged:
        arrays["query_lengths"] = page_arguments.counts("query_lengths", where[2], table)
    if sinks is not None:
        arrays["sinks"] = arguments.per_head("sinks", sinks, arrays)
    mods, captured = arguments.mods(arrays, *given_mods)
    offset = lengths - arrays.get("query_lengths", query.shape[1])
    static, traced = arguments.positions(*band, offset, arrays, capacity, mods)
    options = Options(
        scale,
        checks.dot_precision(precision, query.dtype),
        soft_cap=checks.soft_cap(soft_cap),
        returns_residual=checks.flag("return_residual", return_residual),
        deterministic_backward=True,
        is_ragged=is_ragged,
        value_size=value_size,
        **mods,
        **static,
    )
    limit = limit or arguments.mod_limit(mods)
    request = arguments.request("fused_paged_attention", implementation, limit)
    out, residual = attention(options, request, arrays | captured | traced, None)
    return (out, residual) if return_residual else out


def _cache(
    query: jax.Array, key_pages: Any, value_pages: Any, key_scale: Any, value_scale: Any, size: Any
) -> tuple[Arrays, int | None, str | None]:
    """The pools and their scales, MLA's value size, and any limit of the kernels that they pass."""
    heads, head_size = query.shape[2:]
    pools = page_arguments.pools(key_pages, value_pages, head_size)
    arguments.check_attends(query, **pools)
    scales = page_arguments.scales(pools, key_scale, value_scale)
    scales = {name: x.repeat(heads // x.shape[0]) for name, x in scales.items()}
    limit = checks.dtype_limit({"query": query})
    if scales and any(checks.exceeds(x.shape[3] % 2, 0) for x in pools.values()):
        limit = "an fp8 pool has an odd head size, but kernels take only even ones"
    if value_pages is not None:
        if size is not None:
            raise ValueError(f"value_size={size!r} is for MLA, whose value_pages must be None.")
        return pools | scales, None, arguments.size_limit({"query": query} | pools) or limit
    if not isinstance(size, numbers.Integral) or not 0 < int(size) <= head_size:
        raise ValueError(
            f"value_pages is None, so the values are the first of the keys' {head_size} features. "
            f"value_size={size!r} must say how many."
        )
    if int(size) > MAX_HEAD_SIZE or head_size > MAX_MLA_SIZE:
        most = f"{MAX_MLA_SIZE} and {MAX_HEAD_SIZE}"
        limit = f"MLA has head sizes {head_size} and {size}, but kernels take up to {most}"
    scales |= {"value_scale": scales["key_scale"]} if scales else {}
    return pools | scales, int(size), limit
