"""Whether two ways to compute an op agree."""

import jax
import jax.numpy as jnp

from jax_fused._op.rule import Arrays, Result, Rule


def differs(
    rule: Rule, result: Result, actual: Arrays, expected: Arrays, limit: float
) -> jax.Array:
    """By more than `limit`, relative to the result's size."""
    own = expected[result.name]
    outputs = (expected[x.name] for x in rule.results if x.is_output and not result.is_output)
    # A residual may be an output's rounding error, which has that output's scale.
    scales = [own, *(x for x in outputs if x.shape == own.shape)]
    return ~_is_close(actual[result.name], own, scales, limit)


@jax.jit
def _is_close(actual: jax.Array, expected: jax.Array, scales: list, limit: float) -> jax.Array:
    """In the L2 norm and in the worst entry. Entries that are not finite must be the same."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    is_same = (actual == expected) | (jnp.isnan(actual) & jnp.isnan(expected))
    errors = jnp.where(is_same, 0, actual - expected)
    sizes = [jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32) for x in scales]

    def is_within(order: float) -> jax.Array:
        error, *norms = (jnp.linalg.norm(x.ravel(), order) for x in (errors, *sizes))
        return error <= limit * jnp.max(jnp.stack(norms))

    return is_within(2) & is_within(jnp.inf)
