"""Turns exponents into running sums, from which kernels take the decay between any two steps.

One float32 sum would lose small steps after a large one. So an exponent is split into a coarse
part and a fine one. The sums of each are exact, so no difference depends on an earlier document.
"""

import math

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.reference import with_length

# In base 2. This decay is exactly 0, so a document's start needs no mask. A chunk's sum is within
# 2^14, which leaves float32 room for the coarse part's bits.
_LOWEST = -256.0
_COARSE_UNIT = 2.0**-9
_FINE_UNIT = 2.0**-28  # A chunk's sum of fine parts is within 2^-4.


def by_chunk(array: jax.Array, chunk: int) -> jax.Array:
    """From [b, t, g, e] to [b, g, e, chunks, chunk], with zeros past the end."""
    chunks = cdiv(array.shape[1], chunk)
    array = with_length(jnp.moveaxis(array, 1, -1), chunks * chunk, -1)
    return array.reshape(*array.shape[:-1], chunks, chunk)


def running_sums(step: jax.Array, exponent: jax.Array, chunk: int) -> jax.Array:
    """From [b, t, g, e] to [b, g, e, chunks, 4, chunk]. Past the end, nothing decays.

    The four fields are the step, the two sums, and the decay from the step to the chunk's end.
    """
    exponent = jnp.maximum(by_chunk(exponent, chunk) * math.log2(math.e), _LOWEST)
    coarse = jnp.round(exponent / _COARSE_UNIT) * _COARSE_UNIT
    fine = jnp.round((exponent - coarse) / _FINE_UNIT) * _FINE_UNIT
    coarse, fine = coarse.cumsum(-1), fine.cumsum(-1)
    until_end = jnp.exp2((coarse[..., -1:] - coarse) + (fine[..., -1:] - fine))
    return jnp.stack([by_chunk(step, chunk), coarse, fine, until_end], -2)


def step_gradients(decays: jax.Array, parts: Arrays, length: int) -> tuple[jax.Array, ...]:
    """Of the step and its exponent, [b, t, g, e], from parts [count, b, g, e, chunks, chunk].

    An exponent's gradient is the sum over the paths that pass its step.
    """
    d_step, d_exponent, from_start, to_end = (
        parts[name].sum(0) for name in ("d_step", "d_exponent", "from_start", "to_end")
    )
    started = (to_end * decays[..., 0, :]).cumsum(-1)
    d_exponent += jnp.pad(started[..., :-1], [(0, 0)] * 4 + [(1, 0)])
    d_exponent += jax.lax.cumsum(from_start, 4, reverse=True)
    return tuple(
        jnp.moveaxis(with_length(jax.lax.collapse(x, 3), length, -1), -1, 1)
        for x in (d_step + to_end, d_exponent)
    )
