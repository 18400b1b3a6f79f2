"""Attention as an op: its dense, ring and paged definitions. rule.py has the shapes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._op import dropout
from jax_fused._op.apply import apply, by_op
from jax_fused._op.derivative import pulling_back
from jax_fused._op.dispatch import Request
from jax_fused._op.explicit import axis_names, sharding_like
from jax_fused._op.groups import merge_groups, repeat_groups, shardable_groups, split_groups
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand
from jax_fused._ops.attention import (
    delta,
    launch_backward,
    launch_forward,
    pages,
    reference,
    ring,
    ring_passes,
)
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.rule import OPERANDS, SAVED, attention_rule, axis_of

_BACKWARD = Definition(
    "fused_attention_backward",
    pulling_back(reference.forward, *SAVED),
    launch_backward.backward,
)
_FORWARD = Definition(
    "fused_attention", reference.forward, launch_forward.forward, by_op(_BACKWARD)
)


def _as_one_block(dense: Definition, op: Op, types: dict[str, Any]) -> tuple[Op, dict[str, Any]]:
    """The call that a ring makes for each pair of parts."""
    sizes, options = op.rule.keeping(types).sizes(types), op.options
    bounds = [x for x in ("lowest", "highest") if getattr(options, x) is not None]
    added = [*bounds, *ring.block_offsets(options)]
    by_score = (x for x in op.element_rule.operands if x.name in ("bias", "mask"))
    op = op.with_operands(
        *(OPERANDS[name] for name in added if name not in types),
        *(Operand(x.name, x.factors.replace("y", "s")) for x in by_score),
    )
    sizes |= {factor: sizes[factor] // options.parts for factor in "ts"}
    dtypes = dict.fromkeys(added, jnp.int32) | {name: x.dtype for name, x in types.items()}
    types = {
        x.name: jax.ShapeDtypeStruct([*map(sizes.get, x.factors)], dtypes[x.name])
        for x in op.rule.keeping(dtypes).operands
    }
    options = ring.block_options(options, sizes["s"])
    return dataclasses.replace(op, definition=dense, options=options), types


_RING_BACKWARD = Definition(
    _BACKWARD.name,
    ring_passes.reference_backward,
    ring_passes.backward,
    stand_in=functools.partial(_as_one_block, _BACKWARD),
)
_RING_FORWARD = Definition(
    _FORWARD.name,
    ring_passes.reference_forward,
    ring_passes.forward,
    by_op(_RING_BACKWARD),
    stand_in=functools.partial(_as_one_block, _FORWARD),
)
_PAGED_BACKWARD = Definition(
    "fused_paged_attention_backward",
    pages.reference_backward,
    pages.backward,
)
_PAGED_FORWARD = Definition(
    "fused_paged_attention", pages.reference_forward, pages.forward, by_op(_PAGED_BACKWARD)
)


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
    batch, heads = arrays.get("page_table", arrays["query"]).shape[0], arrays["query"].shape[2]
    counts = {x: n for x, n in (("batch", batch), ("head", heads)) if x in options.mod_indices}
    indices = {f"{name}_index": jnp.arange(n, dtype=jnp.int32) for name, n in counts.items()}
    arrays = _grouped(arrays | indices)
    definition = _RING_FORWARD if options.time.count > 1 else _FORWARD
    definition = _PAGED_FORWARD if "page_table" in arrays else definition
    results = apply(
        Op(
            definition,
            attention_rule(arrays, options, _low_dtype(options, arrays)),
            options,
            request,
        ),
        arrays,
    )
    out = merge_groups(results["out"], 2)
    return out, merge_groups(results["log_sum_exp"], 1).mT if options.returns_residual else None


def _low_dtype(options: Options, arrays: Arrays) -> Any:
    all_keys = options.time.whole_length(arrays["key"].shape[1]) if "key" in arrays else 0
    return delta.low_dtype(options, arrays["query"].dtype, all_keys)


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
    """Gives each array the head axes that its factors name: k and g, or k alone."""
    query, key = arrays["query"], arrays["key_pages" if "page_table" in arrays else "key"]
    groups = shardable_groups(key.shape[2], query, axis=2)

    def group(name: str, array: jax.Array) -> jax.Array:
        if (axis := axis_of(name, "k")) is None:
            return array
        if axis_of(name, "g") is None:
            return repeat_groups(name, array, query, axis, groups)
        count = 1 if array.shape[axis] == 1 else groups  # A bias or mask may be broadcast.
        return split_groups(array, axis, count, is_weight=OPERANDS[name].is_weight)

    return {name: group(name, array) for name, array in arrays.items()}
