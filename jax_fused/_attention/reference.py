"""Attention in plain JAX. It holds all T x S scores in memory. op.py has the shapes."""

import math

import jax
import jax.numpy as jnp

from jax_fused._attention import visibility
from jax_fused._attention.options import Options
from jax_fused._op import dropout
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays


def forward(options: Options, **arrays: jax.Array) -> Arrays:
    if visibility.is_decoding(arrays):
        arrays = visibility.zeroed_outside_band(options, arrays)
    unit = options.unit(is_biased(arrays))
    scores = jnp.where(_visible(options, arrays), _scores(options, arrays), -jnp.inf)
    sinks = (
        arrays["sinks"][..., None].astype(scores.dtype) / unit if "sinks" in arrays else -jnp.inf
    )
    row_max = jnp.maximum(scores.max(-1, initial=jnp.finfo(scores.dtype).min), sinks)
    row_max = jax.lax.stop_gradient(row_max)
    weights = jnp.exp((scores - row_max[..., None]) * unit)
    total = weights.sum(-1) + jnp.exp((sinks - row_max) * unit)
    divisor, log2_sum = divisor_and_log2(total)
    weights = _dropped(options, arrays, weights / divisor[..., None])
    out = _dot(options, "bkgts,bskv->btkgv", weights, arrays["value"])
    rows = {"row_max": row_max, "log2_sum": log2_sum}
    return {
        "out": out.astype(arrays["value"].dtype),
        "log_sum_exp": log_sum_exp(unit, **rows),
        **rows,
    }


def is_biased(arrays: Arrays) -> bool:
    return "bias" in arrays or "alibi_slopes" in arrays


def divisor_and_log2(total: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row's sum of weights. A row that sees nothing gets 1 and -inf."""
    divisor = jnp.where(total == 0, 1, total)
    return divisor, jnp.where(total == 0, -jnp.inf, jnp.log2(divisor))


def log_sum_exp(unit: float, row_max: jax.Array, log2_sum: jax.Array) -> jax.Array:
    return row_max * unit + log2_sum * math.log(2)


def row_offset(arrays: Arrays) -> jax.Array:
    """Of `d_logits = weights * (d_weights - row_offset)`. It stands for both outputs.

    A row that sees nothing has no gradient, even from an inf.
    """
    wide = arrays["log2_sum"].dtype
    products = arrays["d_out"].astype(wide) * arrays["out"].astype(wide)
    # Fused with the transpose, the sum takes eight times as long.
    sums = jax.lax.optimization_barrier(products.sum(-1))
    offset = sums.transpose(0, 2, 3, 1) - arrays["d_log_sum_exp"]
    return jnp.where(jnp.isneginf(arrays["log2_sum"]), 0, offset)


def sinks_gradient(unit: float, arrays: Arrays, row_offset: jax.Array) -> jax.Array:
    """A sink is a logit whose d_weight is 0."""
    below_max = arrays["sinks"].astype(row_offset.dtype)[..., None] / unit - arrays["row_max"]
    weights = jnp.exp(log_sum_exp(unit, jnp.minimum(below_max, 0), -arrays["log2_sum"]))
    return -jnp.where(row_offset == 0, 0, weights * row_offset).sum((0, 3))


def _positions(arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    queries, keys = (jnp.arange(arrays[x].shape[1], dtype=jnp.int32) for x in ("query", "key"))
    return queries[:, None], keys


def _per_sequence(value: jax.typing.ArrayLike) -> jax.Array:
    return jnp.asarray(value, jnp.int32)[..., None, None, None, None]


def _scores(options: Options, arrays: Arrays) -> jax.Array:
    """The logits, over `Options.unit`."""
    scores = _dot(options, "btkgh,bskh->bkgts", arrays["query"], arrays["key"])
    if is_biased(arrays) or options.soft_cap:
        scores *= options.scale
    if "bias" in arrays:
        scores += arrays["bias"].astype(scores.dtype)
    if "alibi_slopes" in arrays:
        query_at, key_at = _positions(arrays)
        query_at += _per_sequence(arrays.get("query_offset", options.query_offset))
        slopes = arrays["alibi_slopes"][..., None, None].astype(scores.dtype)
        scores -= slopes * jnp.abs(query_at - key_at).astype(scores.dtype)
    return jnp.tanh(scores / options.soft_cap) if options.soft_cap else scores


def _visible(options: Options, arrays: Arrays) -> jax.Array:
    query_at, key_at = _positions(arrays)
    band = visibility.Band(*map(_per_sequence, visibility.band_of(options, arrays)))
    start, stop = visibility.reach(band, query_at)
    visible = (start <= key_at) & (key_at < stop) & arrays.get("mask", True)
    if "query_ids" in arrays:
        query_ids, key_ids = arrays["query_ids"][:, :, None], arrays["key_ids"][:, None]
        visible &= visibility.same_document(query_ids, key_ids)[:, None, None]
    return visible


def _dropped(options: Options, arrays: Arrays, weights: jax.Array) -> jax.Array:
    if not options.dropout_rate:
        return weights
    bits = dropout.random_bits(arrays["query_noise"][..., None], arrays["key_noise"][..., None, :])
    is_kept = bits >= dropout.threshold(options.dropout_rate)
    return jnp.where(is_kept, weights / (1 - options.dropout_rate), 0)


def _dot(options: Options, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=options.precision,
        preferred_element_type=wide_dtype(right.dtype),
    )
