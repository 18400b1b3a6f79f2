"""Indexing by ids that may name nothing, where JAX would wrap or clamp them."""

import functools

import jax
import jax.numpy as jnp

from jax_fused._op.checks import exceeds

_MOST_COMPARED = 2048  # Up to here, comparing all pairs takes fewer launches than a sort.


def is_index(ids: jax.Array, array: jax.Array) -> jax.Array:
    return (ids >= 0) & (ids < jnp.asarray(array.shape[0], ids.dtype))


def rows_or_zeros(array: jax.Array, ids: jax.Array) -> jax.Array:
    if array.shape[0] == 0:  # JAX refuses to index an empty axis.
        return jnp.zeros((*ids.shape, *array.shape[1:]), array.dtype)
    return array.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def is_last(*keys: jax.Array) -> jax.Array:
    """Whether no later entry has the same `keys`. A GPU's scatter would let any of them win."""
    order = jnp.arange(keys[0].shape[0], dtype=jnp.int32)
    if not exceeds(order.shape[0], _MOST_COMPARED):
        keys = jax.lax.optimization_barrier(keys)  # Or XLA would compute them anew for each pair.
        is_equal = functools.reduce(jnp.logical_and, (x[:, None] == x[None] for x in keys))
        return ~(is_equal & (order[:, None] < order[None])).any(1)
    *ranked, order = jax.lax.sort((*keys, order), num_keys=len(keys))
    differs = functools.reduce(jnp.logical_or, (x[1:] != x[:-1] for x in ranked))
    return jnp.zeros_like(order, bool).at[order].set(jnp.append(differs, True))
