"""Attention in plain JAX. It holds all T x S scores in memory. rule.py has the shapes."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._op import dropout
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import visibility
from jax_fused._ops.attention.mods import reference as mods
from jax_fused._ops.attention.options import Options


def forward(options: Options, **arrays: jax.Array) -> Arrays:
    has_padding = visibility.has_padding(arrays, "query") or visibility.has_padding(arrays, "key")
    may_hold_nan = has_padding or visibility.is_decoding(arrays)
    if may_hold_nan:
        arrays = visibility.zeroed_where_unseen(options, arrays)
    unit, visible = options.unit(arrays), _visible(options, arrays)
    scores = _scores(options, arrays, visible)
    sinks = (
        arrays["sinks"][..., None].astype(scores.dtype) / unit if "sinks" in arrays else -jnp.inf
    )
    row_max = jnp.maximum(scores.max(-1, initial=jnp.finfo(scores.dtype).min), sinks)
    row_max = jax.lax.stop_gradient(row_max)
    weights = jnp.exp((scores - row_max[..., None]) * unit)
    row_sum = weights.sum(-1) + jnp.exp((sinks - row_max) * unit)
    weights = _dropped(options, arrays, weights / nonzero(row_sum)[..., None])
    # A hidden weight's gradient may overflow, and only a selection keeps that from its row.
    out = _dot(options, "bkgts,bskv->btkgv", jnp.where(visible, weights, 0), arrays["value"])
    if may_hold_nan:  # So may the cotangent.
        out = visibility.zeroed_where_unseen(options, arrays | {"out": out})["out"]
    return results(unit, arrays, _positions(arrays)[0][:, 0], out, row_max, row_sum)


def results(
    unit: float,
    arrays: Arrays,
    positions: jax.Array,
    out: jax.Array,
    row_max: jax.Array,
    row_sum: jax.Array,
    low_dtype: Any = None,
) -> Arrays:
    """From the unrounded `out` of the queries at `positions`. Padding passes on no cotangent."""
    if visibility.has_padding(arrays, "query"):
        is_real = visibility.real_queries(arrays, positions)
        out = jnp.where(is_real[..., None, None, None], out, 0)
        row_sum = jnp.where(is_real[:, None, None], row_sum, jax.lax.stop_gradient(row_sum))
    dtype = arrays["query"].dtype
    low = _low_bits(jax.lax.stop_gradient(out), dtype)
    return {
        "out": out.astype(dtype),
        "out_low": low.astype(dtype if low_dtype is None else low_dtype),
        "log_sum_exp": log_sum_exp(unit, row_max, row_sum),
        "row_max": row_max,
        "row_sum": row_sum,
    }


def _low_bits(out: jax.Array, dtype: Any) -> jax.Array:
    """XLA may drop a cast and the cast back. `reduce_precision` stays, but has no subnormals."""
    limits = jnp.finfo(dtype)
    rounded = jax.lax.reduce_precision(out, limits.nexp, limits.nmant)
    if dtype != "float16":
        return out - rounded
    step = float(limits.smallest_subnormal)
    rounded = jnp.where(jnp.abs(out) < limits.tiny, jnp.round(out / step) * step, rounded)
    return (out - rounded) * float16_low_scale(rounded)


def float16_low_scale(out: "Any") -> Any:
    """`out_low` is stored times this, or a small output's would underflow. Kernels share it."""
    return jnp.where(jnp.abs(out) < 0.25, 2.0**20, 1.0)


def nonzero(row_sum: jax.Array) -> jax.Array:
    """1 for a row that sees nothing, whose sum of weights is 0."""
    return jnp.where(row_sum == 0, 1, row_sum)


def log_sum_exp(unit: float, row_max: jax.Array, row_sum: jax.Array) -> jax.Array:
    return jnp.where(row_sum == 0, -jnp.inf, row_max * unit + jnp.log(nonzero(row_sum)))


def unrounded_out(arrays: Arrays) -> jax.Array:
    out = arrays["out"].astype(arrays["row_sum"].dtype)
    if "out_low" not in arrays:
        return out
    low = arrays["out_low"].astype(out.dtype)
    return out + (low / float16_low_scale(out) if arrays["out_low"].dtype == "float16" else low)


def row_delta(arrays: Arrays, positions: jax.Array | None = None) -> jax.Array:
    """FlashAttention's delta, in `ds = p * (dp - delta)`, for both outputs.

    That difference cancels where the values share a mean, or where one key has most of the weight.
    An error in delta is common to its row, so the keys' mean multiplies it. Hence `out_low`, with
    which the output has twice the bits, and is a mean under rounded weights that sum to exactly 1.

    Padding and rows that see nothing get 0, whatever their cotangents hold.
    """
    out = unrounded_out(arrays)
    # Fused with the transpose, the sum takes eight times as long.
    sums = jax.lax.optimization_barrier((arrays["d_out"].astype(out.dtype) * out).sum(-1))
    delta = sums.transpose(0, 2, 3, 1) - arrays.get("d_log_sum_exp", 0)
    return jnp.where(is_counted(arrays, positions), delta, 0)


def split_gradients(
    options: Options, arrays: Arrays, wanted: Collection[str]
) -> tuple[list[str], list[str]]:
    """The names of the `row_gradients`, and of the gradients that need the scores."""
    is_by_row = "bias" in arrays and arrays["bias"].shape[-1] == 1 and not options.score_mod
    of_rows = [name for name in wanted if name == "d_sinks" or (name == "d_bias" and is_by_row)]
    return of_rows, [name for name in wanted if name not in of_rows]


def row_gradients(
    unit: float,
    arrays: Arrays,
    wanted: Collection[str],
    positions: jax.Array | None = None,
    found_sums: jax.Array | None = None,
) -> Arrays:
    """Of the sinks, and of a bias that is the same for all keys. delta.py explains `found_sums`."""
    d_sinks, d_keys = d_logit_sums(unit, arrays, positions)
    if found_sums is not None:
        error = jnp.where(is_counted(arrays, positions), found_sums - d_keys, 0)
        missed = sink_weights(unit, arrays) * error
        d_sinks, d_keys = d_sinks - missed, d_keys + missed
    gradients = {"d_sinks": d_sinks.sum((0, 3))}
    if "d_bias" in wanted:
        shared = [axis for axis in range(4) if arrays["bias"].shape[axis] == 1]
        gradients["d_bias"] = d_keys.sum(shared, keepdims=True)[..., None]
    return {name: gradients[name].astype(arrays[name.removeprefix("d_")].dtype) for name in wanted}


def d_logit_sums(
    unit: float, arrays: Arrays, positions: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """For each row, the d_logit of its sink, and the sum of those of its keys.

    A sink is a logit whose d_weight is 0, and all of a row's d_logits add up to its d_log_sum_exp.
    """
    d_sinks = jnp.zeros_like(arrays["row_sum"])
    d_rows = jnp.where(is_counted(arrays, positions), arrays.get("d_log_sum_exp", 0.0), d_sinks)
    if "sinks" in arrays:
        d_sinks = -sink_weights(unit, arrays) * row_delta(arrays, positions)
    return d_sinks, d_rows - d_sinks


def sink_weights(unit: float, arrays: Arrays) -> jax.Array:
    row_max = arrays["row_max"]
    below_max = arrays["sinks"].astype(row_max.dtype)[..., None] / unit - row_max
    return jnp.exp(jnp.minimum(below_max, 0) * unit) / nonzero(arrays["row_sum"])


def is_counted(arrays: Arrays, positions: jax.Array | None = None) -> jax.Array:
    """Which rows are no padding, and have weight."""
    if positions is None:
        positions = _positions(arrays)[0][:, 0]
    return visibility.real_queries(arrays, positions)[:, None, None] & (arrays["row_sum"] != 0)


def _positions(arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    queries, keys = (jnp.arange(arrays[x].shape[1], dtype=jnp.int32) for x in ("query", "key"))
    return queries[:, None], keys


def _per_sequence(value: jax.typing.ArrayLike) -> jax.Array:
    return jnp.asarray(value, jnp.int32)[..., None, None, None, None]


def _scores(options: Options, arrays: Arrays, visible: jax.Array) -> jax.Array:
    """The logits, over `Options.unit`, and -inf where they are hidden."""
    scores = _dot(options, "btkgh,bskh->bkgts", arrays["query"], arrays["key"])
    if options.soft_cap:  # A hidden product may be NaN, which the cap's slope would pass on.
        scores = jnp.tanh(jnp.where(visible, scores, 0) * (options.scale / options.soft_cap))
    if options.is_biased(arrays):
        scores *= options.soft_cap or options.scale
    if "bias" in arrays:
        scores += arrays["bias"].astype(scores.dtype)
    if options.score_mod:
        indices = _global_indices(options, arrays)
        scores = mods.modified(options.score_mod, arrays, scores, indices, visible)
    return jnp.where(visible, scores, -jnp.inf)


def _global_indices(options: Options, arrays: Arrays) -> tuple[jax.Array, ...]:
    """Each broadcasts against the scores. One that no mod uses has no operand."""
    query_at, key_at = _positions(arrays)
    return (
        _per_sequence(arrays.get("batch_index", 0)),
        jnp.asarray(arrays.get("head_index", 0), jnp.int32)[..., None, None],
        query_at + _per_sequence(arrays.get("query_offset", options.query_offset)),
        key_at + _per_sequence(arrays.get("key_offset", 0)),
    )


def _visible(options: Options, arrays: Arrays) -> jax.Array:
    query_at, key_at = _positions(arrays)
    band = visibility.Band(*map(_per_sequence, visibility.band_of(options, arrays)))
    start, stop = visibility.column_range(band, query_at)
    visible = (start <= key_at) & (key_at < stop) & arrays.get("mask", True)
    if "query_ids" in arrays:
        query_ids, key_ids = arrays["query_ids"][:, :, None], arrays["key_ids"][:, None]
        visible &= ((query_ids == key_ids) & (query_ids >= 0))[:, None, None]
    if options.mask_mod:
        visible &= mods.kept(options.mask_mod, arrays, _global_indices(options, arrays))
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
