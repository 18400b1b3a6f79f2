"""Plans and launches attention's backward kernels for one shard. rule.py has the shapes."""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import run_time
from jax_fused._kernel.arguments import cdiv, next_power_of_2
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._kernel.layouts import grid_of
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import (
    block_lists,
    configs,
    configs_sm90,
    delta,
    ds_scaling,
    fixed_point,
    launch_backward_sm90,
    reference,
    schedule,
    visibility,
)
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.problem import Call
from jax_fused._runtime.settings import Backend

_LARGE_EXPONENT = 512  # Below it, float32 holds an exponent far better than 16 bits hold a weight.
_TMA_FLOATS = 4  # A descriptor's strides are multiples of 16 bytes.
_LONGEST_BLOCK = 128


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    unit = options.unit(arrays)
    of_rows, others = reference.split_gradients(options, arrays, wanted)
    call, may_underflow = Call.of(backend, options, arrays), delta.may_underflow(arrays, of_rows)
    found_sums = d_logit_sums(backend, options, **arrays) if may_underflow else None
    gradients = reference.row_gradients(unit, arrays, of_rows, found_sums=found_sums)
    if found_sums is None and delta.is_measured(call, others):
        if "d_score_floats" in others:
            found_sums, arrays["bounds"] = _sums_with_bounds(backend, options, arrays)
        elif call.is_full_float32 and "d_query" in others:
            found_sums, gradients["d_query"] = _sums_with_query(backend, options, arrays)
            others.remove("d_query")
        else:
            found_sums = d_logit_sums(backend, options, **arrays)
    if found_sums is not None:
        arrays = delta.corrected(unit, delta.as_multiplied(call, arrays), found_sums)
    return gradients | from_scores(backend, options, others, **arrays)


def _sums_with_query(backend: Backend, options: Options, arrays: Arrays) -> tuple:
    """Without the tensor cores, dq's own pass can measure and correct at almost no cost."""
    call = _with_rows(backend, options, arrays, merges=False)
    right_sums = jax.lax.collapse(reference.d_logit_sums(call.unit, arrays)[1], 1, 3)
    results = _query(call, ["d_logit_sums", "d_query"], right_sums)
    found_sums = results["d_logit_sums"].reshape(arrays["row_sum"].shape)
    return found_sums, results["d_query"].reshape(arrays["query"].shape)


def _sums_with_bounds(backend: Backend, options: Options, arrays: Arrays) -> tuple:
    """The pass that measures delta can be the first of fixed_point.py too."""
    call = _with_rows(backend, options, arrays, merges=False)
    results = _query(call, ["d_logit_sums", "found_bounds"])
    return results["d_logit_sums"].reshape(arrays["row_sum"].shape), results["found_bounds"]


def d_logit_sums(backend: Backend, options: Options, **arrays: jax.Array) -> jax.Array:
    """Of each row, over these keys."""
    call = _with_rows(backend, options, arrays, merges=False)
    return _query(call, ["d_logit_sums"])["d_logit_sums"].reshape(arrays["row_sum"].shape)


def from_scores(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    """The gradients that kernels compute. `arrays` may have only some of the rows' keys."""
    is_fused = configs_sm90.BACKWARD.supports(backend, Call.of(backend, options, arrays))
    call = _with_rows(backend, options, arrays, merges=is_fused)
    on_sm90 = configs_sm90.BACKWARD_QUERY.supports(backend, call)
    of_keys, gradients = [name for name in ("d_key", "d_value") if name in wanted], {}
    if of_keys and is_fused:
        has_own_pass = options.deterministic_backward or "d_score_floats" in wanted
        gradients = launch_backward_sm90.fused(call, "d_query" in wanted and not has_own_pass)
    elif of_keys:
        gradients = (launch_backward_sm90.key_value if on_sm90 else _key_value)(call, of_keys)
    if "d_score_floats" in wanted:
        gradients |= _query(call, wanted)
    elif "d_query" in wanted and "d_query" not in gradients:
        gradients |= launch_backward_sm90.query(call) if on_sm90 else _query(call, wanted)
    if "d_bias" in wanted:
        gradients["d_bias"] = _bias(call)
    inputs = {name: arrays[name.removeprefix("d_")] for name in wanted}
    return {name: gradients[name].reshape(x.shape).astype(x.dtype) for name, x in inputs.items()}


def _with_rows(backend: Backend, options: Options, arrays: Arrays, merges: bool) -> Call:
    if visibility.is_decoding(arrays):
        arrays = visibility.zeroed_where_unseen(options, arrays)
    call = Call.of(backend, options, arrays)
    row_delta = reference.row_delta(delta.as_multiplied(call, arrays))
    if call.dtype == "float16":
        scales = ds_scaling.log2_scales(options, call.unit, arrays, row_delta)
        call = _with(call, {f"{side}_log2_scales": x for side, x in scales.items()})
    return _with(call, _rows(call, row_delta, merges))


def _with(call: Call, arrays: Arrays) -> Call:
    return dataclasses.replace(call, arrays=call.arrays | arrays)


def _rows(call: Call, row_delta: jax.Array, merges: bool) -> Arrays:
    """`rows` [B, N, 3, T], padded: each query's maximum, the log2 of its sum, and its delta.

    With `merges`, the second takes in the first unless that is large, which saves reading it.
    """
    row_max = jnp.where(call.arrays["row_sum"] == 0, 0, call.arrays["row_max"])
    log2_sum = jnp.log2(reference.nonzero(call.arrays["row_sum"]))
    if merges and "query_ids" in call.arrays:
        # A hidden weight must be 0 even in a row that overflowed, whose other weights become inf.
        is_finite = jnp.isfinite(row_max) & jnp.isfinite(log2_sum)
        row_max, log2_sum = jnp.where(is_finite, row_max, 0), jnp.where(is_finite, log2_sum, -1e38)
    if merges:
        exponent = row_max * (call.unit / math.log(2))
        is_small = jnp.abs(exponent) < _LARGE_EXPONENT
        row_max = jnp.where(is_small, 0, row_max)
        log2_sum += jnp.where(is_small, exponent, 0)
    rows = jax.lax.collapse(jnp.stack([row_max, log2_sum, row_delta], -2), 1, 3)
    block = min(next_power_of_2(rows.shape[-1], _TMA_FLOATS), _LONGEST_BLOCK)  # It spares masks.
    return {
        "rows": jnp.pad(rows, [(0, 0)] * 3 + [(0, -rows.shape[-1] % block)]),
        "has_maximum": jax.lax.collapse((row_max != 0).any(-1), 1, 3),
    }


def _inputs(call: Call, shared: dict) -> dict:
    return shared | {name: call.arrays[name] for name in ("d_out", "rows")}


def _query(call: Call, wanted: Collection[str], right_sums: jax.Array | None = None) -> Arrays:
    batch, queries, heads, _ = call.arrays["query"].shape
    kernel = configs.BACKWARD_QUERY
    config = kernel.config(call.backend, call)
    inputs, problem = block_lists.arguments(call, config.block_q, config.block_kv, whole_tiles=True)
    scales = call.arrays.get("query_log2_scales") if "d_query" in wanted else None
    inputs = _inputs(call, inputs) | {"right_sums": right_sums, "ds_log2_scales": scales}
    types = {"d_query": like(inputs["query"]), "d_logit_sums": float32(batch, heads, queries)}
    outputs, unit = {name: x for name, x in types.items() if name in wanted}, 1.0
    if "found_bounds" in wanted:
        outputs["found_bounds"] = fixed_point.bounds_type(call.arrays["score_floats"])
    if "d_score_floats" in wanted:
        known = call.arrays.get("bounds")
        bounds = _query(call, ["found_bounds"])["found_bounds"] if known is None else known
        inputs["bounds"] = bounds
        outputs["sums"] = fixed_point.sums_type(call.arrays["score_floats"])
        unit = run_time(fixed_point.unit(call))
    grid = (batch, heads, cdiv(queries, config.block_q))
    results = launch(
        kernel, call.backend, config, grid, inputs, outputs, problem=problem, unit=unit
    )
    if "d_score_floats" in wanted:
        results["d_score_floats"] = fixed_point.as_floats(results["sums"], bounds, unit)
    return results


def _key_value(call: Call, names: list[str]) -> Arrays:
    batch, keys, key_heads, _ = call.arrays["key"].shape
    kernel = configs.BACKWARD_KEY_VALUE
    config = kernel.config(call.backend, call)
    inputs, problem = block_lists.arguments(
        call, config.block_kv, config.block_q, rows_are_keys=True, whole_tiles=True
    )
    types = {f"d_{name}": like(inputs[name]) for name in ("key", "value")}
    inputs = _inputs(call, inputs) | {"ds_log2_scales": call.arrays.get("key_log2_scales")}
    grid = (batch, key_heads, cdiv(keys, config.block_kv))
    gradients: Arrays = {}
    for together in [names] if config.fuses_dk_dv else [[name] for name in names]:
        outputs = {name: types[name] for name in together}
        gradients |= launch(kernel, call.backend, config, grid, inputs, outputs, problem=problem)
    return gradients


def _bias(call: Call) -> jax.Array:
    """A program sums over most of what the bias is broadcast along, and XLA over the rest."""
    bias, (batch, queries, heads, _) = call.arrays["bias"], call.arrays["query"].shape
    keys = call.arrays["key"].shape[1]
    kernel = configs.BACKWARD_BIAS
    config = kernel.config(call.backend, call)
    inputs, problem = call.arguments(config.block_q)
    shape = [*bias.shape[:2], queries if bias.shape[3] == 1 else bias.shape[2], bias.shape[3]]
    blocks = [cdiv(shape[2], config.block_q), cdiv(shape[3], config.block_kv)]
    for axis, size in enumerate((batch, heads)):
        if shape[axis] == 1:
            shape[axis] = schedule.splits(call, size, math.prod(shape[:2] + blocks))
    grid = (*shape[:2], *blocks)
    whole = batch, heads, cdiv(queries, config.block_q), cdiv(keys, config.block_kv)
    steps = tuple(size // own for size, own in zip(whole, grid, strict=True))
    summed = tuple(axis for axis in range(4) if shape[axis] != bias.shape[axis])
    parts = launch(
        kernel,
        call.backend,
        config,
        grid,
        _inputs(call, inputs),
        {"d_bias": jax.ShapeDtypeStruct(shape, jnp.float32 if summed else bias.dtype)},
        steps=grid_of(steps, "****"),
        problem=problem,
    )["d_bias"]
    return parts.sum(summed) if summed else parts
