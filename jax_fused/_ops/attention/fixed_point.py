"""Sums the gradient of what `score_mod` closes over, with the same bits on every run.

Any score may add to any entry, so the sums take atomics, and only integer ones ignore their order.
One pass over the scores finds a bound on each entry's terms. A second adds the terms in 64-bit
fixed point, in a unit that follows from that bound. kernels/portable/scatter.py does both.
"""

import jax
import jax.numpy as jnp

from jax_fused._ops.attention.problem import Call

_MOST_COPIES, _ALL_COPIES = 64, 2**16  # Atomics on one address wait for each other.
_TERM_BITS = 3  # Scaled by its bound's exponent, a term is below 2 to this.


def bounds_type(floats: jax.Array) -> jax.ShapeDtypeStruct:
    """The bits of a float32 that is not negative, which order as integers do."""
    return jax.ShapeDtypeStruct(floats.shape, jnp.int32)


def sums_type(floats: jax.Array) -> jax.ShapeDtypeStruct:
    """Some copies of the sums, each as two words. JAX may have 64-bit types turned off."""
    copies = min(max(_ALL_COPIES // floats.size, 1), _MOST_COPIES)
    return jax.ShapeDtypeStruct((copies, floats.size, 2), jnp.int32)


def unit(call: Call) -> float:
    """What a scaled term of 1 adds. No sum overflows, even if it has all the terms."""
    assert call.options.score_mod is not None
    (batch, queries, heads, _), keys = call.arrays["query"].shape, call.arrays["key"].shape[1]
    terms = batch * queries * heads * keys * len(call.options.score_mod.program.outvars[2::2])
    return 2.0 ** (63 - _TERM_BITS - terms.bit_length())


def as_floats(sums: jax.Array, bounds: jax.Array, unit: float) -> jax.Array:
    """NaN where a term was not finite."""
    low, high = sums[..., 0], sums[..., 1] - (sums[..., 0] >> 31)  # The low word counts as signed.
    totals = (high.astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)).sum(0)
    exponents = bounds >> 23
    powers = jax.lax.bitcast_convert_type(exponents.clip(1, 253) << 23, jnp.float32)
    return jnp.where(exponents == 255, jnp.nan, totals / unit * powers)
