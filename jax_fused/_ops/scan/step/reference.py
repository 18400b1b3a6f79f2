"""One step of either scan in plain JAX. op.py has the shapes."""

import jax
import jax.numpy as jnp

from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.common.reference import gated, step_sizes


def forward(
    options: Options,
    *,
    state: jax.Array,
    x: jax.Array,
    dt: jax.Array,
    A: jax.Array,
    B: jax.Array,
    C: jax.Array,
    D: jax.Array | None = None,
    z: jax.Array | None = None,
    dt_bias: jax.Array | None = None,
) -> Arrays:
    x_wide, step = x.astype(state.dtype), step_sizes(options, dt, dt_bias, state.dtype)
    if x.ndim > dt.ndim:  # In Mamba-2, a head has one step and one rate.
        step, A = step[..., None], A[..., None, None]
    B, C = (jnp.expand_dims(array.astype(state.dtype), range(2, x.ndim)) for array in (B, C))
    state = jnp.exp(step[..., None] * A) * state + (step * x_wide)[..., None] * B
    out = (state * C).sum(-1)
    if D is not None:
        out += D * x_wide
    return {"y": gated(out, z).astype(x.dtype), "new_state": state}
