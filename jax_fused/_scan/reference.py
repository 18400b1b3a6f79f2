"""The scan in plain JAX. op.py has the shapes.

It goes chunk by chunk, and a derivative recomputes each chunk, so no state is kept for each step.
"""

import jax
import jax.numpy as jnp

from jax_fused._op.rule import Arrays
from jax_fused._scan.options import CHUNK, Options
from jax_fused._triton.arguments import cdiv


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
) -> Arrays:
    signal, step = x.astype(A.dtype), dt.astype(A.dtype)
    if dt_bias is not None:
        step += dt_bias
    if options.dt_softplus:
        step = jax.nn.softplus(step)
    if initial_state is None:
        initial_state = jnp.zeros_like(A, shape=(x.shape[0], *A.shape))

    def advance(state: jax.Array, inputs: tuple) -> tuple[jax.Array, jax.Array]:
        step, signal, B, C = inputs
        state = jnp.exp(step[..., None] * A) * state + (step * signal)[..., None] * B[:, :, None]
        return state, (state * C[:, :, None]).sum(-1)

    @jax.checkpoint
    def advance_chunk(state: jax.Array, chunk: tuple) -> tuple[jax.Array, tuple]:
        new_state, y = jax.lax.scan(advance, state, chunk)
        return new_state, (y, state)

    # Padding has a step of 0, which leaves the state as it is.
    chunks = tuple(map(_chunked, (step, signal, B, C)))
    final_state, (y, checkpoints) = jax.lax.scan(advance_chunk, initial_state, chunks)
    y = _with_length(jax.lax.collapse(y, 0, 2), x.shape[1]).swapaxes(0, 1)
    if D is not None:
        y += D * signal
    if z is not None:
        y *= jax.nn.silu(z.astype(A.dtype))
    return {
        "y": y.astype(x.dtype),
        "final_state": final_state,
        "checkpoints": checkpoints.swapaxes(0, 1).mT,
    }


def backward(
    options: Options,
    *,
    checkpoints: jax.Array,
    d_y: jax.Array,
    d_final_state: jax.Array,
    **inputs: jax.Array,
) -> Arrays:
    del checkpoints  # JAX's derivative makes its own.

    def outputs(inputs: Arrays) -> tuple[jax.Array, jax.Array]:
        results = forward(options, **inputs)
        return results["y"], results["final_state"]

    (gradients,) = jax.vjp(outputs, inputs)[1]((d_y, d_final_state))
    return {f"d_{name}": gradient for name, gradient in gradients.items()}


def _chunked(array: jax.Array) -> jax.Array:
    """[b, t, ...] to [c, CHUNK, b, ...], padded with zeros."""
    chunks = cdiv(array.shape[1], CHUNK)
    array = _with_length(array.swapaxes(0, 1), chunks * CHUNK)
    return array.reshape(chunks, CHUNK, *array.shape[1:])


def _with_length(array: jax.Array, length: int) -> jax.Array:
    """Pads or cuts the first axis. Unlike a slice, it takes a symbolic length."""
    padding = [(0, length - array.shape[0], 0)] + [(0, 0, 0)] * (array.ndim - 1)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), padding)
