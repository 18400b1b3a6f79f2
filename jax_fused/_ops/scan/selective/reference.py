"""The scan in plain JAX, step by step within each chunk. op.py has the shapes."""

import functools

import jax
import jax.numpy as jnp

from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.documents import RESTARTS, marks_of, without_padding
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.common.reference import (
    gated,
    inner_dtype,
    scan_chunks,
    scan_shards,
    step_sizes,
)
from jax_fused._ops.scan.selective.configs import CHUNK


def forward(
    options: Options,
    *,
    x: jax.Array,
    dt: jax.Array,
    A: jax.Array,
    B: jax.Array,
    C: jax.Array,
    D: jax.Array | None = None,
    z: jax.Array | None = None,
    dt_bias: jax.Array | None = None,
    initial_state: jax.Array | None = None,
    segment_ids: jax.Array | None = None,
) -> Arrays:
    marks = marks_of(segment_ids, options.time)
    x_wide, B, C = (without_padding(array, marks) for array in (x.astype(A.dtype), B, C))
    if initial_state is None:
        initial_state = jnp.zeros_like(A, shape=(x.shape[0], *A.shape))

    def advance(state: jax.Array, inputs: tuple) -> tuple[jax.Array, jax.Array]:
        step, x_wide, B, C, *mark = inputs
        if mark:
            state = jnp.where(mark[0][:, None, None, None] == RESTARTS, 0, state)
        state = jnp.exp(step[..., None] * A) * state + (step * x_wide)[..., None] * B[:, :, None]
        return state, (state * C[:, :, None]).sum(-1)

    steps = step_sizes(options, dt, dt_bias, A.dtype, marks)

    def exponent() -> jax.Array:
        restarts = False if marks is None else (marks == RESTARTS).any(1)[:, None, None, None]
        return jnp.where(restarts, -jnp.inf, steps.sum(1)[..., None] * A)

    per_step = [steps, x_wide, B, C] + ([] if marks is None else [marks])
    scan = functools.partial(scan_chunks, functools.partial(jax.lax.scan, advance), per_step, CHUNK)
    out, final_state, checkpoints = scan_shards(options.time, scan, initial_state, exponent)
    if D is not None:
        out += D * x_wide
    return {
        "y": gated(out, z, marks).astype(x.dtype),
        "final_state": final_state,
        "checkpoints": checkpoints.mT,
        "ungated": out.astype(inner_dtype(x)),
    }
