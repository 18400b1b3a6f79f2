"""Both passes of attention where time is sharded: what each block adds, and to which sums.

The backward pass gives each block the whole rows' maxima and sums, so that it repeats no forward
kernel and keeps no other shard's keys.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import delta, launch_backward, launch_forward, reference, ring
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.problem import Call
from jax_fused._runtime.settings import Backend

_OF_QUERIES, _OF_KEYS = ("query", "bias", "score_floats"), ("key", "value")


class _Softmax(NamedTuple):
    """Of the keys so far. Each is [b, t, k, g, 1], but for the values."""

    row_max: jax.Array
    row_sum: jax.Array
    weighted_values: jax.Array


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    return _forward(
        lambda x, **block: launch_forward.forward(backend, x, wanted, **block), options, arrays
    )


def reference_forward(options: Options, **arrays: jax.Array) -> Arrays:
    return _forward(reference.forward, options, arrays)


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    _, others = reference.split_gradients(options, arrays, wanted)
    if is_measured := delta.is_measured(call := Call.of(backend, options, arrays), others):
        arrays = delta.as_multiplied(call, arrays)
    sums_of_block = functools.partial(launch_backward.d_logit_sums, backend)
    # Blocks lack the sinks, whose weight bounds the d_logits.
    sinks: dict[str, Any] = {name: x for name, x in arrays.items() if name == "sinks"}
    of_block = functools.partial(launch_backward.from_scores, backend, **sinks)
    return _backward(sums_of_block, of_block, options, wanted, arrays, is_measured)


def reference_backward(options: Options, **arrays: jax.Array) -> Arrays:
    wanted = [f"d_{name}" for name in (*_OF_QUERIES, *_OF_KEYS, "sinks") if name in arrays]
    is_measured = "score_floats" in arrays
    return _backward(
        _reference_d_logit_sums, _reference_gradients, options, wanted, arrays, is_measured
    )


def _forward(attend: Callable[..., Arrays], options: Options, arrays: Arrays) -> Arrays:
    unit = options.unit(arrays)

    def visit(block: ring.Block, so_far: _Softmax, nothing: None) -> tuple[_Softmax, None]:
        return _merged(unit, so_far, attend(block.options, **block.arrays)), nothing

    staying, _ = ring.parts(options, arrays)
    firsts = [_before_any_key(unit, arrays | part) for part in staying]
    lasts, _ = ring.circulate(options, arrays, visit, firsts, [None] * len(firsts))
    row_max, row_sum, values = jax.tree.map(lambda *x: jnp.concatenate(x, 1), *lasts)
    out, positions = values / reference.nonzero(row_sum), ring.query_positions(options, arrays)
    low = delta.low_dtype(options, arrays["key"].dtype, arrays["key"].shape[1] * options.time.count)
    return reference.results(
        unit, arrays, positions, out, _as_rows(row_max), _as_rows(row_sum), low
    )


def _before_any_key(unit: float, arrays: Arrays) -> _Softmax:
    query, wide = arrays["query"], wide_dtype(arrays["query"].dtype)
    zeros = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], 1))
    sinks = arrays["sinks"][..., None].astype(wide) / unit if "sinks" in arrays else -jnp.inf
    row_max = jax.lax.stop_gradient(jnp.maximum(zeros + sinks, jnp.finfo(wide).min))
    values = jnp.broadcast_to(zeros, (*query.shape[:-1], arrays["value"].shape[-1]))
    return _Softmax(row_max, jnp.exp((sinks - row_max) * unit), values)


def _merged(unit: float, so_far: _Softmax, block: Arrays) -> _Softmax:
    own_max, own_sum = _beside_values(block["row_max"]), _beside_values(block["row_sum"])
    own_max = jnp.where(own_sum == 0, so_far.row_max, own_max)
    row_max = jnp.maximum(so_far.row_max, own_max)
    kept = jnp.exp((so_far.row_max - row_max) * unit)
    added = jnp.exp((own_max - row_max) * unit) * own_sum
    values = kept * so_far.weighted_values + added * reference.unrounded_out(block)
    return _Softmax(row_max, kept * so_far.row_sum + added, values)


def _beside_values(rows: jax.Array) -> jax.Array:
    return jnp.moveaxis(rows, -1, 1)[..., None]


def _as_rows(beside_values: jax.Array) -> jax.Array:
    return jnp.moveaxis(beside_values[..., 0], 1, -1)


def _backward(
    sums_of_block: Callable[..., jax.Array],
    of_block: Callable[..., Arrays],
    options: Options,
    wanted: Collection[str],
    arrays: Arrays,
    is_measured: bool,
) -> Arrays:
    unit = options.unit(arrays)
    positions = ring.query_positions(options, arrays)
    of_rows, others = reference.split_gradients(options, arrays, wanted)
    may_underflow = delta.may_underflow(arrays, of_rows)
    found_sums = _d_logit_sums(sums_of_block, options, arrays) if may_underflow else None
    gradients = reference.row_gradients(unit, arrays, of_rows, positions, found_sums)
    if is_measured:  # Not for the sinks alone: XLA drops their round if their gradient is unused.
        if found_sums is None:
            found_sums = _d_logit_sums(sums_of_block, options, arrays)
        arrays = delta.corrected(unit, arrays, found_sums, positions)
    return gradients | _from_scores(of_block, options, others, arrays)


def _d_logit_sums(
    sums_of_block: Callable[..., jax.Array], options: Options, arrays: Arrays
) -> jax.Array:
    """The keys go round once more."""

    def visit(block: ring.Block, so_far: jax.Array, nothing: None) -> tuple[jax.Array, None]:
        return so_far + sums_of_block(block.options, **block.arrays), nothing

    firsts = [jnp.zeros_like(part["row_sum"]) for part in ring.parts(options, arrays)[0]]
    lasts, _ = ring.circulate(options, arrays, visit, firsts, [None] * len(firsts))
    return jnp.concatenate(lasts, -1)


def _from_scores(
    of_block: Callable[..., Arrays], options: Options, wanted: Collection[str], arrays: Arrays
) -> Arrays:
    def zeros(part: Arrays) -> Arrays:
        names = (name for name in part if f"d_{name}" in wanted)
        return {name: jnp.zeros_like(part[name], wide_dtype(part[name].dtype)) for name in names}

    def visit(block: ring.Block, *sums: Arrays) -> tuple:
        gradients = of_block(block.options, wanted, **block.arrays)
        add = functools.partial(_added, block.first_column)
        return tuple({k: add(x, gradients[f"d_{k}"]) for k, x in side.items()} for side in sums)

    firsts = [list(map(zeros, side)) for side in ring.parts(options, arrays)]
    gradients = {
        name: ring.joined(name, [part[name] for part in side], arrays[name])
        for side in ring.circulate(options, arrays, visit, *firsts)
        for name in side[0]
    }
    return {f"d_{name}": x.astype(arrays[name].dtype) for name, x in gradients.items()}


def _added(first_column: jax.Array, acc: jax.Array, gradient: jax.Array) -> jax.Array:
    """A bias has more columns than its block."""
    gradient = gradient.astype(acc.dtype)
    if gradient.shape == acc.shape:
        return acc + gradient
    before = jax.lax.dynamic_slice_in_dim(acc, first_column, gradient.shape[-1], -1)
    return jax.lax.dynamic_update_slice_in_dim(acc, before + gradient, first_column, -1)


def _share_of_weight(options: Options, arrays: Arrays, own: Arrays) -> jax.Array:
    """Of each whole row, which the block with the forward results `own` has."""
    below = jnp.minimum(own["row_max"] - arrays["row_max"], 0)
    unit = options.unit(arrays)
    return jnp.exp(below * unit) * own["row_sum"] / reference.nonzero(arrays["row_sum"])


def _reference_d_logit_sums(options: Options, **arrays: jax.Array) -> jax.Array:
    own = reference.forward(options, **arrays)
    mean_d_weight = reference.row_delta(arrays | own | {"d_log_sum_exp": jnp.zeros(())})
    return _share_of_weight(options, arrays, own) * (mean_d_weight - reference.row_delta(arrays))


def _reference_gradients(options: Options, wanted: Collection[str], **arrays: jax.Array) -> Arrays:
    """Differentiates the block's share of each row's weight, and of its output."""

    def shares(floats: Arrays) -> tuple[jax.Array, jax.Array]:
        own = reference.forward(options, **arrays | floats)
        weight = _share_of_weight(options, arrays, own)
        return _beside_values(weight) * reference.unrounded_out(own), weight

    floats = {name: arrays[name] for name in _OF_QUERIES + _OF_KEYS if f"d_{name}" in wanted}
    cotangents = arrays["d_out"].astype(arrays["row_sum"].dtype), -reference.row_delta(arrays)
    (gradients,) = jax.vjp(shares, floats)[1](cotangents)
    return {f"d_{name}": gradient for name, gradient in gradients.items()}
