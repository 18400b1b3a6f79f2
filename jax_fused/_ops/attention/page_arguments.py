"""Checks the pools, their scales and their table, for attention and for the appends."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._op import checks
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention.mods.mod import gathered
from jax_fused._ops.attention.visibility import MAX_POSITION

FP8 = jnp.dtype(jnp.float8_e4m3fn)


def pools(key_pages: Any, value_pages: Any, head_size: int | None) -> Arrays:
    """Without `value_pages` if that is None."""
    legend, keys = "[pages, page_size, K, {}]", _pool("key_pages", key_pages)
    checks.check_shape("key_pages", keys, legend.format("H"), None, None, None, head_size)
    if value_pages is None:
        return {"key_pages": keys}
    values = _pool("value_pages", value_pages)
    checks.check_shape("value_pages", values, legend.format("V"), *keys.shape[:3], None)
    checks.check_same_dtype("value_pages", values, "key_pages", keys)
    return {"key_pages": keys, "value_pages": values}


def _pool(name: str, value: Any) -> jax.Array:
    dtype = getattr(value, "dtype", None)
    if dtype != FP8 and str(dtype).startswith("float8"):
        raise ValueError(f"{name} has dtype {dtype}. An fp8 pool must be {FP8}.")
    return jnp.asarray(value) if dtype == FP8 else checks.float_array(name, value)


def scales(pools: Arrays, key_scale: Any, value_scale: Any) -> Arrays:
    """Float32 [K] for each fp8 pool, and none for any other."""
    found = {}
    for side, value in (("key", key_scale), ("value", value_scale)):
        name, pool = f"{side}_scale", pools.get(f"{side}_pages")
        if pool is not None and pool.dtype == FP8:
            scale = gathered(checks.real_array(name, 1.0 if value is None else value))
            if scale.ndim:
                checks.check_shape(name, scale, "one number, or [K]", pool.shape[2])
            found[name] = jnp.broadcast_to(scale.astype(jnp.float32), pool.shape[2:3])
        elif value is not None:
            held = "is None" if pool is None else f"has dtype {pool.dtype}"
            raise ValueError(f"{name} is for a pool of {FP8}, but {side}_pages {held}.")
    return found


def table_and_lengths(
    page_table: Any, lengths: Any, batch: int | None, pool: jax.Array
) -> tuple[jax.Array, jax.Array]:
    table = checks.indices("page_table", page_table)
    checks.check_shape("page_table", table, "[B, max_pages]", batch, None)
    if checks.exceeds(capacity := table.shape[1] * pool.shape[1], MAX_POSITION):
        raise ValueError(
            f"page_table has room for {capacity} tokens in a sequence. It may be {MAX_POSITION}."
        )
    return table, counts("lengths", lengths, table)


def counts(name: str, value: Any, table: jax.Array) -> jax.Array:
    array = checks.clipped(checks.integer_array(name, value), 0, MAX_POSITION)
    checks.check_shape(name, array, "[B]", table.shape[0])
    return array


def check_tokens(name: str, array: jax.Array) -> None:
    if checks.exceeds(array.shape[0], MAX_POSITION):
        raise ValueError(f"{name} has {array.shape[0]} tokens. It may have {MAX_POSITION}.")
