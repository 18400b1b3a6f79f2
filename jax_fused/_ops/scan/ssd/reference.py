"""Mamba-2's scan in plain JAX, with each chunk as matrix products. op.py has the shapes."""

import functools

import jax
import jax.numpy as jnp

from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.decays import RESTART, between_steps
from jax_fused._ops.scan.common.documents import RESTARTS, marks_of, replaced, without_padding
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.common.reference import (
    decayed,
    gated,
    inner_dtype,
    scan_chunks,
    scan_shards,
    step_sizes,
)
from jax_fused._ops.scan.ssd.configs import chunk_size


def steps_and_exponents(
    options: Options,
    marks: jax.Array | None,
    dt: jax.Array,
    A: jax.Array,
    dt_bias: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Each step, and the log of its decay. Both are [b, t, g, e]."""
    step = step_sizes(options, dt, dt_bias, A.dtype, marks)
    return step, replaced(step * A, marks, RESTARTS, RESTART)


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
    step, exponent = steps_and_exponents(options, marks, dt, A, dt_bias)
    if initial_state is None:
        initial_state = jnp.zeros_like(A, shape=(x.shape[0], *x.shape[2:], B.shape[-1]))
    gate = gated(jnp.ones_like(x_wide), z, marks)
    # A cotangent times a large gate may overflow, and a product would take that to other documents.
    # So the gate's size goes into the products' weights, which are selected.
    gain = jnp.ones_like(step)
    if z is not None:  # XLA would take seconds to fold the maximum of a constant.
        gain = jax.lax.stop_gradient(jnp.abs(gate).max(-1, initial=1))
    scan = functools.partial(
        scan_chunks,
        functools.partial(_advance, options),
        [exponent, step, gain, x_wide, B, C] + ([] if marks is None else [marks]),
        chunk_size(x.dtype, B.shape[-1]),
    )
    out, final_state, checkpoints = scan_shards(
        options.time, scan, initial_state, lambda: exponent.sum(1)
    )
    if D is not None:
        out += D * x_wide * gain[..., None]
    return {
        "y": without_padding(out * (gate / gain[..., None]), marks).astype(x.dtype),
        "final_state": final_state,
        "checkpoints": checkpoints.astype(inner_dtype(x)),
        "ungated": (out / gain[..., None]).astype(inner_dtype(x)),
    }


def _advance(options: Options, state: jax.Array, chunk: tuple) -> tuple[jax.Array, jax.Array]:
    """Step i of the chunk reads what step j wrote, times its `gain`.

    A state or a product may overflow. Selections keep that from other documents, in both passes.
    """
    exponent, step, gain, x_wide, B, C, *marks = chunk
    product = functools.partial(jnp.einsum, precision=options.precision)
    between = between_steps(exponent)
    since_start, until_end = jnp.exp(exponent.cumsum(0))[..., None], between[-1][..., None]
    weights = decayed(product("ibgn,jbgn->ijbg", C, B)[..., None], between) * step * gain[:, None]
    out = product("ijbge,jbgep->ibgep", jnp.where(between == 0, 0, weights), x_wide)
    if marks:  # Only the chunk's first document reads the state, and only its last writes it.
        document = (marks[0] == RESTARTS).cumsum(0)[..., None, None]
        B, C = jnp.where(document == document[-1], B, 0), jnp.where(document == 0, C, 0)
    out += decayed(product("ibgn,bgepn->ibgep", C, state), since_start * gain[..., None])
    added = product("jbgep,jbgn->bgepn", decayed(step[..., None] * x_wide, until_end), B)
    return decayed(state, since_start[-1][..., None]) + added, out
