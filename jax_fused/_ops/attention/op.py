"""Attention as an op: its rule, and its forward and backward definitions.

Factors: b batch, t queries, s keys, k key heads, g query heads of one key head, h head size, v the
values' head size. A bias or mask has a factor of its own, of size 1, wherever it is broadcast.
With a page table of m entries, keys and values are c pages of z tokens. Where time is sharded, a
bias or mask has the keys of all shards, y.

The backward pass gets each row's largest score and its sum of weights. One log-sum-exp would lose
the second where scores are large. It also gets `out_low`, which is what rounding took from `out`:
`reference.row_offset` says why, and delta.py what is done where that is too little.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._op import dropout
from jax_fused._op.derivative import by_op, pulling_back
from jax_fused._op.dispatch import Request
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.explicit import axis_names, sharding_like
from jax_fused._op.groups import merge_groups, repeat_groups, shardable_groups, split_groups
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result, Rule
from jax_fused._op.time_shards import TimeShards
from jax_fused._ops.attention import (
    delta,
    launch_backward,
    launch_forward,
    pages,
    reference,
    ring_passes,
)
from jax_fused._ops.attention.options import Options

_SAVED = ("out", "out_low", "row_max", "row_sum")
_BACKWARD = Definition(
    "fused_attention_backward",
    pulling_back(reference.forward, *_SAVED),
    launch_backward.backward,
)
_FORWARD = Definition(
    "fused_attention", reference.forward, launch_forward.forward, by_op(_BACKWARD)
)
_RING_BACKWARD = Definition(_BACKWARD.name, ring_passes.reference_backward, ring_passes.backward)
_RING_FORWARD = Definition(
    _FORWARD.name, ring_passes.reference_forward, ring_passes.forward, by_op(_RING_BACKWARD)
)
_PAGED_BACKWARD = Definition(
    "fused_paged_attention_backward",
    pulling_back(pages.reference_forward, *_SAVED),
    pages.backward,
)
_PAGED_FORWARD = Definition(
    "fused_paged_attention", pages.reference_forward, pages.forward, by_op(_PAGED_BACKWARD)
)

_ROWS, _SCORES, _BROADCAST = "bkgt", "bkgts", "pqrwx"
_PER_SEQUENCE = ("query_lengths", "key_lengths", "lowest", "highest", "query_offset")
_PER_HEAD, _PER_SCORE = ("sinks", "alibi_slopes"), ("bias", "mask")
_OPERANDS = (
    Operand("query", "btkgh"),
    Operand("key", "bskh"),
    Operand("value", "bskv"),
    Operand("key_pages", "czkh"),
    Operand("value_pages", "czkv"),
    Operand("page_table", "bm"),
    Operand("query_ids", "bt"),
    Operand("key_ids", "bs"),
    Operand("query_noise", _ROWS),
    Operand("key_noise", "bkgs"),
    *(Operand(name, "b") for name in _PER_SEQUENCE),
    *(Operand(name, "kg", is_weight=True) for name in _PER_HEAD),
)


def _rule(arrays: Arrays, options: Options) -> Rule:
    time, dtype = options.time, arrays["query"].dtype
    dense = (_per_score(name, arrays[name], time) for name in _PER_SCORE if name in arrays)
    wide = wide_dtype(dtype)
    residual = functools.partial(Result, is_saved=True, is_output=False)
    results = [Result("out", "btkgv", dtype, is_saved=True)]
    if options.returns_residual:
        results.append(Result("log_sum_exp", _ROWS, wide))
    results += [residual("row_max", _ROWS, wide), residual("row_sum", _ROWS, wide)]
    if dtype != "float64" and options.precision != jax.lax.Precision.HIGHEST:
        all_keys = time.whole_length(arrays["key"].shape[1]) if "key" in arrays else 0
        results.append(residual("out_low", "btkgv", delta.low_dtype(options, dtype, all_keys)))
    return Rule(
        (*_OPERANDS, *dense),
        tuple(results),
        split="bkg",
        time="ts" if "key" in arrays else "",
        time_shards=time,
    )


def _per_score(name: str, dense: jax.Array, time: TimeShards) -> Operand:
    choices = zip(dense.shape, _SCORES, _BROADCAST, strict=True)
    factors = "".join(broadcast if size == 1 else factor for size, factor, broadcast in choices)
    if time.count == 1:
        return Operand(name, factors)
    # One row for all queries is small enough to gather.
    return Operand(name, factors.replace("s", "y"), is_weight="t" not in factors)


@functools.partial(jax.jit, static_argnums=(0, 1))
def attention(
    options: Options,
    request: Request,
    arrays: Arrays,
    dropout_key: jax.Array | None,
) -> tuple[jax.Array, Any]:
    """Returns the output [B, T, N, V], and the log-sum-exp [B, T, N] or None."""
    if options.dropout_rate:
        arrays = arrays | _noise(dropout_key, arrays["query"], arrays["key"], options)
    arrays = _grouped(arrays)
    definition = _RING_FORWARD if options.time.count > 1 else _FORWARD
    definition = _PAGED_FORWARD if "page_table" in arrays else definition
    results = Op(definition, _rule(arrays, options), options, request)(arrays)
    out = merge_groups(results["out"], 2)
    return out, merge_groups(results["log_sum_exp"], 1).mT if options.returns_residual else None


def _noise(dropout_key: Any, query: jax.Array, key: jax.Array, options: Options) -> Arrays:
    time, (batch_axes, _, head_axes, _) = options.time, axis_names(jax.typeof(query))
    leading, lengths = (query.shape[0], query.shape[2]), (query.shape[1], key.shape[1])
    sharding = sharding_like(query, [batch_axes, head_axes, time.explicit])
    drawn, drawn_as = ((1, 1), None) if options.broadcasts_dropout else (leading, sharding)
    shapes = [(*drawn, time.whole_length(length)) for length in lengths]

    def own(words: jax.Array, length: int) -> jax.Array:
        if time.is_manual:
            words = jax.lax.dynamic_slice_in_dim(words, time.index * length, length, 2)
        return jnp.broadcast_to(words, (*leading, length), out_sharding=sharding)

    words = map(own, dropout.noise(dropout_key, shapes, [drawn_as, drawn_as]), lengths)
    return dict(zip(("query_noise", "key_noise"), words, strict=True))


def _grouped(arrays: Arrays) -> Arrays:
    """Splits each axis of query heads into k and g."""
    query, shared = arrays["query"], [*pages.POOLS] if "page_table" in arrays else ["key", "value"]
    groups = shardable_groups(arrays[shared[0]].shape[2], query, axis=2)

    def group(name: str, array: jax.Array) -> jax.Array:
        if name == "query":
            return split_groups(array, 2, groups)
        if name in shared:
            return repeat_groups(name, array, query, 2, groups)
        if name in _PER_HEAD:
            return split_groups(array, 0, groups, is_weight=True)
        if name in (*_PER_SCORE, "query_noise", "key_noise"):
            return split_groups(array, 1, 1 if array.shape[1] == 1 else groups)
        return array

    return {name: group(name, array) for name, array in arrays.items()}
