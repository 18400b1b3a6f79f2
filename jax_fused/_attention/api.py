"""`dot_product_attention`: checks its arguments and brings them into the op's form."""

import math
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp

from jax_fused._attention.op import attention
from jax_fused._attention.options import Options
from jax_fused._attention.tiles import MAX_HEAD_SIZE
from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation, make_request
from jax_fused._op.dtypes import wide_dtype

_SMALLEST_SCALE = 1e-30  # Safely above 0 in float32.


@overload
def dot_product_attention(
    query: jax.typing.ArrayLike,
    key: jax.typing.ArrayLike,
    value: jax.typing.ArrayLike,
    *,
    scale: float | jax.Array | None = ...,
    is_causal: bool = ...,
    implementation: Implementation | None = ...,
    return_residual: Literal[False] = ...,
    precision: jax.lax.Precision | str | None = ...,
) -> jax.Array: ...
@overload
def dot_product_attention(
    query: jax.typing.ArrayLike,
    key: jax.typing.ArrayLike,
    value: jax.typing.ArrayLike,
    *,
    scale: float | jax.Array | None = ...,
    is_causal: bool = ...,
    implementation: Implementation | None = ...,
    return_residual: Literal[True],
    precision: jax.lax.Precision | str | None = ...,
) -> tuple[jax.Array, jax.Array]: ...
def dot_product_attention(
    query: jax.typing.ArrayLike,
    key: jax.typing.ArrayLike,
    value: jax.typing.ArrayLike,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = False,
    implementation: Implementation | None = None,
    return_residual: bool = False,
    precision: jax.lax.Precision | str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`softmax(scale * query @ key.T) @ value`, as `jax.nn.dot_product_attention` computes it.

    B is the batch, T and S the query and key lengths, N and K the query and key heads, and H the
    head size. Scores, softmax and sums are float32. B and the heads may be sharded.

    Args:
      query: [B, T, N, H] or [T, N, H]. Kernels take H up to 256.
      key: [B, S, K, H] or [S, K, H], in query's dtype. Query head n reads head `n // (N // K)`.
      value: like key.
      scale: `1 / sqrt(H)` if None. A traced scale is multiplied into the query, in its dtype.
      is_causal: query t sees keys 0 to t, whatever the lengths. With T = 2 and S = 4:

            1 . . .
            1 1 . .

      implementation: None for the platform's default, "triton", "xla" or "interpret".
      return_residual: also return the log-sum-exp of each row of scores.
      precision: for float32 dots. None follows `jax.default_matmul_precision`.

    Returns:
      The output, like query. With `return_residual`, also the float32 log-sum-exp [B, T, N], which
      is differentiable. A row that sees no key gives 0, and a log-sum-exp of -inf.
    """
    arrays = checks.float_arrays({"query": query, "key": key, "value": value}, {})
    is_batched = arrays["query"].ndim == 4
    query, key, value = _checked(**arrays)
    return_residual = checks.flag("return_residual", return_residual)
    query, scale = _positive_scale(query, scale)
    options = Options(
        scale, checks.flag("is_causal", is_causal), checks.dot_precision(precision, query.dtype)
    )
    limit = checks.dtype_limit(arrays)
    if checks.exceeds(query.shape[-1], MAX_HEAD_SIZE):
        limit = f"query has head size {query.shape[-1]}, but kernels take up to {MAX_HEAD_SIZE}"
    request = make_request("fused_attention", implementation, limit)
    out, residual = attention(options, request, return_residual, query, key, value)
    if not is_batched:
        out, residual = jax.tree.map(lambda x: x[0], (out, residual))
    return (out, residual) if return_residual else out


def _checked(
    query: jax.Array, key: jax.Array, value: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the arrays with a batch dimension."""
    if query.ndim not in (3, 4):
        raise ValueError(f"query has shape {query.shape}. It must be [B, T, N, H] or [T, N, H].")
    *batch, _, heads, head_size = query.shape
    legend = "[B, S, K, H]" if batch else "[S, K, H]"
    checks.check_shape("key", key, legend, *batch, None, None, head_size)
    checks.check_shape("value", value, legend, *key.shape)
    checks.check_same_dtype("key", key, "query", query)
    checks.check_same_dtype("value", value, "query", query)
    if key.shape[-2] == 0 or heads % key.shape[-2] != 0:
        raise ValueError(
            f"query has {heads} heads and key has {key.shape[-2]}. "
            "The query heads must be a multiple of the key heads, of which there must be some."
        )
    return (query, key, value) if batch else (query[None], key[None], value[None])


def _positive_scale(query: jax.Array, scale: Any) -> tuple[jax.Array, float]:
    """Kernels take the row maximum before scaling, so they need a static scale above 0."""
    if scale is None and jax.export.is_symbolic_dim(query.shape[-1]):
        scale = jnp.array(query.shape[-1], wide_dtype(query.dtype)) ** -0.5
    if scale is None:
        return query, 1 / math.sqrt(max(query.shape[-1], 1))
    scale = checks.scalar("scale", scale)
    if isinstance(scale, float) and abs(scale) >= _SMALLEST_SCALE:
        return (query, scale) if scale > 0 else (-query, -scale)
    wide = wide_dtype(query.dtype)
    return (query.astype(wide) * jnp.asarray(scale, wide)).astype(query.dtype), 1.0
