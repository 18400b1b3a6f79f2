"""Mamba-2's scan in plain JAX, with each chunk as matrix products. op.py has the shapes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._op.rule import Arrays
from jax_fused._scan.documents import RESTARTS, marks_of, replaced, without_padding
from jax_fused._scan.options import Options
from jax_fused._scan.plain import gated, scan_chunks, scan_shards, step_sizes
from jax_fused._scan.ssd.tiles import chunk_size


def steps_and_exponents(
    options: Options,
    marks: jax.Array | None,
    dt: jax.Array,
    A: jax.Array,
    dt_bias: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Each step, and the log of its decay. Both are [b, t, g, e]."""
    step = step_sizes(options, dt, dt_bias, A.dtype, marks)
    return step, replaced(step * A, marks, RESTARTS, -np.inf)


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
    signal, B, C = (without_padding(array, marks) for array in (x.astype(A.dtype), B, C))
    step, exponent = steps_and_exponents(options, marks, dt, A, dt_bias)
    if initial_state is None:
        initial_state = jnp.zeros_like(A, shape=(x.shape[0], *x.shape[2:], B.shape[-1]))
    scan = functools.partial(
        scan_chunks,
        functools.partial(_advance, options),
        (exponent, step[..., None] * signal, B, C),
        chunk_size(x.dtype, B.shape[-1]),
    )
    out, final_state, checkpoints = scan_shards(
        options.time, scan, initial_state, lambda: exponent.sum(1)
    )
    if D is not None:
        out += D * signal
    return {
        "y": gated(out, z, marks).astype(x.dtype),
        "final_state": final_state,
        "checkpoints": checkpoints.astype(x.dtype),
        "ungated": out.astype(x.dtype),
    }


def _advance(options: Options, state: jax.Array, chunk: tuple) -> tuple[jax.Array, jax.Array]:
    """Step i of the chunk reads what step j wrote."""
    exponent, drive, B, C = chunk
    product = functools.partial(jnp.einsum, precision=options.precision)
    i, j = np.indices((len(exponent), len(exponent), 1, 1, 1))[:2]
    # A sum for each j: differences of one running sum would lose small steps after a large one.
    between = jnp.where(i >= j, jnp.exp(jnp.where(i > j, exponent[:, None], 0).cumsum(0)), 0)
    since_start = jnp.exp(exponent.cumsum(0))[..., None]
    weights = product("ibgn,jbgn->ijbg", C, B)[..., None] * between
    out = product("ijbge,jbgep->ibgep", weights, drive)
    out += since_start * product("ibgn,bgepn->ibgep", C, state)
    added = product("jbgep,jbgn->bgepn", between[-1][..., None] * drive, B)
    return since_start[-1][..., None] * state + added, out
