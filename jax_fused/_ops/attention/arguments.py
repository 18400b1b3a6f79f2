"""Checks the arguments of attention, and brings each into the op's form. rule.py has the shapes."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._op import checks, explicit
from jax_fused._op.dispatch import Implementation, Request, make_request
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays
from jax_fused._op.time_shards import TimeShards
from jax_fused._ops.attention.configs import MAX_HEAD_SIZE
from jax_fused._ops.attention.mods import mod
from jax_fused._ops.attention.visibility import MAX_POSITION, MAX_WINDOW
from jax_fused._runtime.releases import warn_once


def heads(query: jax.Array, key: jax.Array, value: jax.Array) -> Arrays:
    """Returns the arrays with a batch dimension."""
    if query.ndim not in (3, 4):
        raise ValueError(f"query has shape {query.shape}. It must be [B, T, N, H] or [T, N, H].")
    query = query[None] if query.ndim == 3 else query
    batch, _, _, head_size = query.shape
    key = _batched("key", key, "S, K, H", batch, None, None, head_size)
    value = _batched("value", value, "S, K, V", *key.shape[:3], None)
    check_attends(query, key=key, value=value)
    return {"query": query, "key": key, "value": value}


def check_attends(query: jax.Array, **attended: jax.Array) -> None:
    for name, array in attended.items():
        if array.itemsize > 1:  # An fp8 pool serves any query.
            checks.check_same_dtype(name, array, "query", query)
        if array.shape[2] == 0 or query.shape[2] % array.shape[2] != 0:
            raise ValueError(
                f"query has {query.shape[2]} heads and {name} has {array.shape[2]}. "
                "The query heads must be a multiple of the key heads, of which there must be some."
            )


def size_limit(arrays: Arrays) -> str | None:
    for name, array in arrays.items():
        if checks.exceeds(size := array.shape[-1], MAX_HEAD_SIZE):
            return f"{name} has head size {size}, but kernels take up to {MAX_HEAD_SIZE}"
    return None


def _batched(name: str, array: jax.Array, legend: str, batch: int, *sizes: int | None) -> jax.Array:
    if batch == 1 and array.ndim == len(sizes):
        checks.check_shape(name, array, f"[{legend}]", *sizes)
        return array[None]
    checks.check_shape(name, array, f"[B, {legend}]", batch, *sizes)
    return array


def time_shards(arrays: Arrays, sequence_axis: Any, balanced_order: Any) -> TimeShards:
    time = explicit.time_shards(arrays["query"], 1, sequence_axis)
    is_balanced = checks.flag("balanced_order", balanced_order)
    if is_balanced and not time.axes:
        raise ValueError(
            "balanced_order=True needs to know the shards. Shard query's time over an Explicit "
            "axis, or name the sequence_axis inside shard_map."
        )
    parts = time.count * (1 + is_balanced)
    for name in ("query", "key") if time.count > 1 else ():
        if (length := time.whole_length(arrays[name].shape[1])) % parts or length > MAX_POSITION:
            raise ValueError(
                f"{name} has length {length} over {time.count} shards. It must be a multiple of "
                f"{parts}, and at most {MAX_POSITION}."
            )
    return time


def positive_scale(query: jax.Array, scale: Any) -> tuple[jax.Array, float]:
    """Kernels take the row maximum before scaling, so they need a static scale above 0."""
    if scale is None and jax.export.is_symbolic_dim(query.shape[-1]):
        scale = jnp.array(query.shape[-1], wide_dtype(query.dtype)) ** -0.5
    if scale is None:
        return query, 1 / math.sqrt(max(query.shape[-1], 1))
    scale = checks.scalar("scale", scale)
    if isinstance(scale, float) and abs(scale) >= checks.SMALLEST_SCALE:
        return (query, scale) if scale > 0 else (-query, -scale)
    wide = wide_dtype(query.dtype)
    # Padding may hold NaN, which would reach the scale's gradient even from a cotangent of 0.
    is_finite = jnp.isfinite(query)
    scaled = jnp.where(is_finite, query, 0).astype(wide) * jnp.asarray(scale, wide)
    return jnp.where(is_finite, scaled.astype(query.dtype), query), 1.0


def bias(value: Any, arrays: Arrays, keys: int) -> jax.Array:
    return _per_score("bias", _addend("bias", value, arrays), arrays, keys)


def mask(value: Any, arrays: Arrays, keys: int) -> jax.Array:
    array = checks.array("mask", value)
    if array.dtype != bool:
        raise ValueError(
            f"mask has dtype {array.dtype}. It must be bool, and True where a query sees a key. "
            "Pass what is to be added to the scores as bias."
        )
    return _per_score("mask", array, arrays, keys)


def per_head(name: str, value: Any, arrays: Arrays) -> jax.Array:
    array = _addend(name, value, arrays)
    checks.check_shape(name, array, "[N]", arrays["query"].shape[2])
    return array


def mods(
    arrays: Arrays, alibi_slopes: Any, score_mod: Any = None, mask_mod: Any = None
) -> tuple[dict[str, Any], Arrays]:
    """Each mod as an option, and the operands that hold what they close over."""
    given = {"score": score_mod, "mask": mask_mod}
    for kind, function in given.items():
        if function is not None and not callable(function):
            raise TypeError(f"{kind}_mod must be a function or None, not {type(function)}.")
    if alibi_slopes is not None:
        slopes = mod.gathered(per_head("alibi_slopes", alibi_slopes, arrays))
        given["score"] = functools.partial(_after_alibi, slopes, score_mod)
    dtype = wide_dtype(arrays["query"].dtype)
    found = {f"{k}_mod": mod.traced(k, x, dtype) for k, x in given.items() if x is not None}
    operands = {name: x for _, own in found.values() for name, x in own.items()}
    return {name: traced for name, (traced, _) in found.items()}, operands


def _after_alibi(slopes: jax.Array, then: Any, score: jax.Array, *indices: jax.Array) -> jax.Array:
    _, head, query, key = indices
    score -= slopes[head].astype(score.dtype) * jnp.abs(query - key).astype(score.dtype)
    return score if then is None else then(score, *indices)


def mod_limit(traced: dict[str, Any]) -> str | None:
    return next((x.limit for x in traced.values() if x.limit), None)


def request(name: str, implementation: Implementation | None, limit: str | None) -> Request:
    made = make_request(name, implementation, limit)
    if limit and implementation is None and jax.default_backend() == "gpu":
        warn_of_scores(limit)
    return made


def warn_of_scores(limit: str) -> None:
    warn_once(
        f"{limit}. So attention runs plain XLA, which holds every score in memory. "
        'Pass implementation="xla" to accept that.'
    )


def _addend(name: str, value: Any, arrays: Arrays) -> jax.Array:
    """Keeps a dtype that kernels read, and casts any other to that of the scores."""
    array = checks.real_array(name, value)
    is_readable = checks.dtype_limit({name: array}) is None
    return array if is_readable else array.astype(wide_dtype(arrays["query"].dtype))


def _per_score(name: str, array: jax.Array, arrays: Arrays, keys: int) -> jax.Array:
    batch, queries, query_heads, _ = arrays["query"].shape
    full = (batch, query_heads, queries, keys)
    shape = (1,) * (4 - array.ndim) + array.shape
    if len(shape) > 4 or any(size not in (1, want) for size, want in zip(shape, full, strict=True)):
        raise ValueError(
            f"{name} has shape {array.shape}. It must broadcast to [B, N, T, S] = {list(full)}."
        )
    return jnp.expand_dims(array, range(4 - array.ndim))


def lengths(name: str, value: Any, batch: int, longest: int) -> jax.Array:
    array = checks.clipped(checks.integer_array(name, value), 0, longest)
    checks.check_shape(name, array, "[B]", batch)
    return array


def segment_ids(value: Any, arrays: Arrays) -> Arrays:
    (batch, queries), keys = arrays["query"].shape[:2], arrays["key"].shape[1]
    if isinstance(value, tuple | list) and any(hasattr(x, "ndim") and x.ndim for x in value):
        if len(value) != 2:
            raise ValueError(f"segment_ids has {len(value)} arrays. Pass one, or a pair.")
    elif queries == keys:
        value = (value, value)
    else:
        raise ValueError(
            f"segment_ids is one array, but there are {queries} queries and {keys} keys. "
            "Pass a pair: (query ids, key ids)."
        )
    query_ids, key_ids = (
        x.astype(jnp.int32) if np.can_cast(x.dtype, np.int32) else x
        for x in (checks.integer_array("segment_ids", x) for x in value)
    )
    checks.check_same_dtype("segment_ids[1]", key_ids, "segment_ids[0]", query_ids)
    return {
        "query_ids": _batched("segment_ids", query_ids, "T", batch, queries),
        "key_ids": _batched("segment_ids", key_ids, "S", batch, keys),
    }


def positions(
    is_causal: Any, window: Any, offset: Any, arrays: Arrays, keys: int, traced: dict[str, Any]
) -> tuple[dict[str, Any], Arrays]:
    """The band's `lowest` and `highest`, and `query_offset`: those that are ints, and those [B]."""
    batch = arrays.get("page_table", arrays["query"]).shape[0]
    found = _positions(is_causal, window, offset, batch, arrays["query"].shape[1], keys)
    if not any("query" in x.indices for x in traced.values()):
        del found["query_offset"]  # The band holds it, and nothing else reads it.
    static = {name: x for name, x in found.items() if isinstance(x, int)}
    return static, {name: x for name, x in found.items() if name not in static}


def _positions(is_causal: Any, window: Any, offset: Any, batch: int, *lengths: int) -> dict:
    is_shifted = window is not None or offset is not None
    if is_shifted and any(checks.exceeds(length, MAX_POSITION) for length in lengths):
        raise ValueError(f"With a window or an offset, T and S may be at most {MAX_POSITION}.")
    if isinstance(offset, numbers.Integral) and abs(int(offset)) > MAX_POSITION:
        raise ValueError(f"query_offset={offset} must be within {MAX_POSITION} of 0.")
    offset = _distance("query_offset", 0 if offset is None else offset, batch, MAX_POSITION)
    is_causal = checks.flag("is_causal", is_causal)
    if window is None:
        return {"query_offset": offset} | ({"highest": offset} if is_causal else {})
    sides = window if isinstance(window, tuple | list) or np.ndim(window) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"local_window_size={window!r} must be an int, or (left, right).")
    left, right = (_distance("local_window_size", side, batch, MAX_WINDOW) for side in sides)
    if is_causal:
        right = min(right, 0) if isinstance(right, int) else jnp.minimum(right, 0)
    if isinstance(left, int) and isinstance(right, int) and left + right < 0:
        raise ValueError(
            f"local_window_size={window!r} holds no position"
            f"{' that is_causal allows' if is_causal else ''}: a query at p sees keys p - left to "
            "p + right. For no window, pass None. For no limit on one side, pass the length."
        )
    return {"query_offset": offset, "lowest": offset - left, "highest": offset + right}


def _distance(name: str, value: Any, batch: int, limit: int) -> Any:
    """A Python int stays one, so that all sequences share a band."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return max(min(int(value), limit), -limit)
    array = checks.clipped(checks.integer_array(name, value), -limit, limit)
    if array.ndim == 0:
        return jnp.broadcast_to(array, (batch,))
    checks.check_shape(name, array, "[B]", batch)
    return array
