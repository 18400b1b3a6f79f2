"""Plans and launches attention's backward kernels for one shard. rule.py has the shapes."""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv, next_power_of_2
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._kernel.layouts import grid_of
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import (
    configs,
    delta,
    ds_scaling,
    reference,
    schedule,
    segments,
    visibility,
)
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.problem import Call, Sm90Problem
from jax_fused._runtime.settings import Backend

_ENOUGH_PROGRAMS_PER_SM = 4
_LARGE_EXPONENT = 512  # Below it, float32 holds an exponent far better than 16 bits hold a weight.
_TMA_FLOATS = 4  # A descriptor's strides are multiples of 16 bytes.
_LONGEST_BLOCK = 128


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    unit = options.unit(reference.is_biased(arrays))
    of_rows, others = reference.split_gradients(arrays, wanted)
    call, may_underflow = Call.of(backend, options, arrays), delta.may_underflow(arrays, of_rows)
    found_sums = d_logit_sums(backend, options, **arrays) if may_underflow else None
    gradients = reference.row_gradients(unit, arrays, of_rows, found_sums=found_sums)
    if found_sums is None and delta.is_measured(call, others):
        if call.is_full_float32 and "d_query" in others and "d_alibi_slopes" not in others:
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


def d_logit_sums(backend: Backend, options: Options, **arrays: jax.Array) -> jax.Array:
    """Of each row, over these keys."""
    call = _with_rows(backend, options, arrays, merges=False)
    return _query(call, ["d_logit_sums"])["d_logit_sums"].reshape(arrays["row_sum"].shape)


def from_scores(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    """The gradients that kernels compute. `arrays` may have only some of the rows' keys."""
    on_sm90 = configs.BACKWARD_SM90.supports(backend, Call.of(backend, options, arrays))
    call = _with_rows(backend, options, arrays, merges=on_sm90)
    gradients: Arrays = {}
    if "d_key" in wanted or "d_value" in wanted:
        has_own_pass = options.deterministic_backward or "d_alibi_slopes" in wanted
        sums_query = "d_query" in wanted and not has_own_pass
        gradients |= _sm90(call, sums_query) if on_sm90 else _key_value(call, wanted)
    if "d_query" not in gradients and ("d_query" in wanted or "d_alibi_slopes" in wanted):
        gradients |= _query(call, wanted)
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


def _scaling_p(rows: jax.Array, log2_scales: jax.Array) -> jax.Array:
    """A smaller row sum scales p, and so ds, at no cost to the kernel's loop."""
    padding = [(0, 0), (0, 0), (1, 1), (0, rows.shape[-1] - log2_scales.shape[-1])]
    return rows - jnp.pad(log2_scales[:, :, None], padding)


def _inputs(call: Call, shared: dict) -> dict:
    return shared | {name: call.arrays[name] for name in ("d_out", "rows")}


def _query(call: Call, wanted: Collection[str], right_sums: jax.Array | None = None) -> Arrays:
    batch, queries, heads, _ = call.arrays["query"].shape
    kernel = configs.BACKWARD_QUERY
    config = kernel.config(call.backend, call)
    inputs, problem = call.arguments(config.block_q, config.widest_block, whole_tiles=True)
    by_row, for_slopes = float32(batch, heads, queries), "d_alibi_slopes" in wanted
    outputs = {
        "d_query": like(inputs["query"]) if "d_query" in wanted else None,
        "d_slopes": by_row if for_slopes else None,
        "d_logit_sums": by_row if "d_logit_sums" in wanted else None,
    }
    scales = call.arrays.get("query_log2_scales") if "d_query" in wanted else None
    inputs = _inputs(call, inputs) | {"right_sums": right_sums, "ds_log2_scales": scales}
    grid = (batch, heads, cdiv(queries, config.block_q))
    results = launch(kernel, call.backend, config, grid, inputs, outputs, problem=problem)
    return results | ({"d_alibi_slopes": results["d_slopes"].sum((0, 2))} if for_slopes else {})


def _key_value(call: Call, wanted: Collection[str]) -> Arrays:
    batch, keys, key_heads, _ = call.arrays["key"].shape
    kernel = configs.BACKWARD_KEY_VALUE
    config = kernel.config(call.backend, call)
    inputs, problem = call.arguments(
        config.block_kv, config.widest_block, rows_are_keys=True, whole_tiles=True
    )
    types = {f"d_{name}": like(inputs[name]) for name in ("key", "value")}
    names = [name for name in types if name in wanted]
    inputs = _inputs(call, inputs) | {"ds_log2_scales": call.arrays.get("key_log2_scales")}
    grid = (batch, key_heads, cdiv(keys, config.block_kv))
    gradients: Arrays = {}
    for together in [names] if config.fuses_dk_dv else [[name] for name in names]:
        outputs = {name: types[name] for name in together}
        gradients |= launch(kernel, call.backend, config, grid, inputs, outputs, problem=problem)
    return gradients


def _splits(call: Call, size: int, programs: int) -> int:
    """Into how many equal parts to cut a sum of `size` terms, so that there are enough programs."""
    most = min(size, cdiv(_ENOUGH_PROGRAMS_PER_SM * call.backend.target.even_sms, programs))
    return next(count for count in range(most, 0, -1) if size % count == 0)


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
            shape[axis] = _splits(call, size, math.prod(shape[:2] + blocks))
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


def _sm90(call: Call, sums_query: bool) -> Arrays:
    """Few keys would leave SMs idle, so the heads of a GQA group may be split among CTAs."""
    batch, keys, key_heads, head_size = call.arrays["key"].shape
    kernel = configs.BACKWARD_SM90
    config = kernel.config(call.backend, call)
    inputs, problem = call.arguments(config.block_kv, config.widest_block, rows_are_keys=True)
    blocks = cdiv(keys, config.warpgroups * config.block_kv)
    gqa_splits = _splits(call, problem.gqa_group, batch * key_heads * blocks)
    grid = (1, batch * key_heads * gqa_splits, blocks)
    parts = {
        name: jax.ShapeDtypeStruct((batch, keys, key_heads * gqa_splits, size), call.dtype)
        for name, size in zip(("d_key", "d_value"), call.head_sizes, strict=True)
    }
    leading = call.arrays["query"].shape[:3]
    sums = jax.ShapeDtypeStruct((*leading, cdiv(head_size, 32) * 32), jnp.float32)
    inputs = _inputs(call, inputs) | {"has_maximum": call.arrays["has_maximum"]}
    if (scales := call.arrays.get("query_log2_scales")) is not None:
        scales = scales.repeat(problem.gqa_group, 1)
        inputs["rows"] = _scaling_p(call.arrays["rows"], scales)
        inputs["ds_log2_scales"] = call.arrays["key_log2_scales"]
    if (ranges := inputs.get("doc_ranges")) is not None and schedule.sorts_blocks(call, grid):
        band = visibility.band_of(call.options, call.arrays).mirrored()
        inputs["sorted_blocks"] = segments.slowest_first(
            ranges, band, config.block_kv, config.warpgroups
        )
    problem = Sm90Problem(**vars(problem), order=schedule.backward_order(call, grid, gqa_splits))
    counter = schedule.counter(call, grid)
    outputs = {**parts, "d_query": sums if sums_query else None, "counter": counter}
    results = launch(kernel, call.backend, config, grid, inputs, outputs, problem=problem)
    shape = (batch, keys, key_heads, gqa_splits, -1)
    gradients = {name: results[name].reshape(shape).sum(3) for name in parts}
    if sums_query:  # The kernel's `_in_thread_order` is its own inverse.
        dq = results["d_query"].reshape(*leading, -1, 4, 4, 2).swapaxes(-2, -3)
        dq = dq.reshape(sums.shape)[..., :head_size] * call.options.scale
        gradients["d_query"] = dq if scales is None else dq * jnp.exp2(-scales.mT[..., None])
    return gradients
