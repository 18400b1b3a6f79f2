"""Attention in plain JAX. It holds all T x S scores in memory. op.py has the shapes."""

import math

import jax
import jax.numpy as jnp

from jax_fused._attention.options import Options
from jax_fused._attention.visibility import causally_visible
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays


def forward(options: Options, *, query: jax.Array, key: jax.Array, value: jax.Array) -> Arrays:
    scores = _scores(options, query, key)
    row_max = jax.lax.stop_gradient(scores.max(-1, initial=-jnp.inf))
    weights = jnp.exp((scores - row_max[..., None]) * options.scale)
    total = weights.sum(-1)
    out = _dot(options, "bkgts,bskh->btkgh", weights / total[..., None], value)
    rows = {"row_max": row_max, "log2_sum": jnp.log2(total)}
    return {"out": out.astype(query.dtype), "log_sum_exp": log_sum_exp(options, **rows), **rows}


def backward(
    options: Options,
    *,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    out: jax.Array,
    row_max: jax.Array,
    log2_sum: jax.Array,
    d_out: jax.Array,
    d_log_sum_exp: jax.Array,
) -> Arrays:
    below_max = jnp.minimum(_scores(options, query, key) - row_max[..., None], 0)
    weights = jnp.exp(below_max * options.scale - log2_sum[..., None] * math.log(2))
    d_weights = _dot(options, "btkgh,bskh->bkgts", d_out, value)
    d_scores = weights * (d_weights - row_offset(out, d_out, d_log_sum_exp)[..., None])
    gradients = {
        "d_query": _dot(options, "bkgts,bskh->btkgh", d_scores, key) * options.scale,
        "d_key": _dot(options, "bkgts,btkgh->bskh", d_scores, query) * options.scale,
        "d_value": _dot(options, "bkgts,btkgh->bskh", weights, d_out),
    }
    return {name: gradient.astype(query.dtype) for name, gradient in gradients.items()}


def log_sum_exp(options: Options, row_max: jax.Array, log2_sum: jax.Array) -> jax.Array:
    return row_max * options.scale + log2_sum * math.log(2)


def row_offset(out: jax.Array, d_out: jax.Array, d_log_sum_exp: jax.Array) -> jax.Array:
    """d_scores = weights * (d_weights - row_offset), for both outputs together."""
    products = d_out.astype(d_log_sum_exp.dtype) * out.astype(d_log_sum_exp.dtype)
    return products.sum(-1).transpose(0, 2, 3, 1) - d_log_sum_exp


def _scores(options: Options, query: jax.Array, key: jax.Array) -> jax.Array:
    """Unscaled, and -inf where a query does not see a key."""
    scores = _dot(options, "btkgh,bskh->bkgts", query, key)
    if not options.is_causal:
        return scores
    visible = causally_visible(jnp.arange(query.shape[1])[:, None], jnp.arange(key.shape[1]))
    return jnp.where(visible, scores, -jnp.inf)


def _dot(options: Options, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=options.precision,
        preferred_element_type=wide_dtype(right.dtype),
    )
