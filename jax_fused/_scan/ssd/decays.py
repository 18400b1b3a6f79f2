"""Turns exponents into running sums, from which kernels take the decay between any two steps.

One float32 sum would lose small steps after a large one. So an exponent is split into a coarse
part, whose sums and their differences are exact, and a fine one, whose sums stay small.
"""

import math

import jax
import jax.numpy as jnp

from jax_fused._scan.plain import with_length
from jax_fused._triton.arguments import cdiv

STEP, COARSE, FINE = range(3)  # The rows of a chunk. In one array, they share an address.

# In base 2. This decay is exactly 0, so a document's start needs no mask. A chunk's sum is within
# 2^14, which leaves float32 room for the coarse part's bits.
_LOWEST = -256.0
_COARSE_UNIT = 2.0**-9


def running_sums(step: jax.Array, exponent: jax.Array, chunk: int) -> jax.Array:
    """From [b, t, g, e] to [b, g, e, chunks, 3, chunk]. Past the end, nothing decays."""
    chunks = cdiv(step.shape[1], chunk)

    def by_chunk(array: jax.Array) -> jax.Array:
        array = with_length(jnp.moveaxis(array, 1, -1), chunks * chunk, -1)
        return array.reshape(*array.shape[:-1], chunks, chunk)

    exponent = jnp.maximum(by_chunk(exponent) * math.log2(math.e), _LOWEST)
    coarse = jnp.round(exponent / _COARSE_UNIT) * _COARSE_UNIT
    return jnp.stack([by_chunk(step), coarse.cumsum(-1), (exponent - coarse).cumsum(-1)], -2)


def by_time(parts: jax.Array, length: int) -> jax.Array:
    """Sums [parts, b, g, e, chunks, chunk] into [b, t, g, e]."""
    return jnp.moveaxis(with_length(jax.lax.collapse(parts.sum(0), 3), length, -1), -1, 1)
