"""Whether two ways to compute an op agree."""

import operator

import jax
import jax.numpy as jnp

from jax_fused._op.rule import Arrays, Result


def differs(result: Result, actual: Arrays, expected: Arrays, limit: float) -> jax.Array:
    """By more than `limit`, relative to the result's size."""
    read = result.stands_for or operator.itemgetter(result.name)
    return ~_is_close(read(actual), read(expected), limit)


@jax.jit
def _is_close(actual: jax.Array, expected: jax.Array, limit: float) -> jax.Array:
    """In the L2 norm and in the worst entry. Entries that are not finite must be the same."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    is_same = (actual == expected) | (jnp.isnan(actual) & jnp.isnan(expected))
    errors = jnp.where(is_same, 0, actual - expected)
    sizes = jnp.where(jnp.isfinite(expected), expected, 0)

    def is_within(order: float) -> jax.Array:
        error, size = (jnp.linalg.norm(x.ravel(), order) for x in (errors, sizes))
        return error <= limit * size

    return is_within(2) & is_within(jnp.inf)
