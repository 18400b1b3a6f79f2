"""Indexing by ids that may name nothing, where JAX would wrap or clamp them."""

import jax
import jax.numpy as jnp


def is_index(ids: jax.Array, array: jax.Array) -> jax.Array:
    return (ids >= 0) & (ids < jnp.asarray(array.shape[0], ids.dtype))


def rows_or_zeros(array: jax.Array, ids: jax.Array) -> jax.Array:
    if array.shape[0] == 0:  # JAX refuses to index an empty axis.
        return jnp.zeros((*ids.shape, *array.shape[1:]), array.dtype)
    return array.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
