"""The plain JAX that the scans' references share."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_fused._scan.documents import without_padding
from jax_fused._scan.options import Options
from jax_fused._triton.arguments import cdiv


def step_sizes(
    options: Options,
    dt: jax.Array,
    dt_bias: jax.Array | None,
    dtype: jax.typing.DTypeLike,
    marks: jax.Array | None = None,
) -> jax.Array:
    """At padding they are 0, which leaves the state as it is."""
    step = without_padding(dt, marks).astype(dtype)
    if dt_bias is not None:
        step += dt_bias
    if options.dt_softplus:
        step = jax.nn.softplus(step)
    if options.dt_limit:  # jnp.clip would halve the gradient of a step that is at a limit.
        lowest, highest = options.dt_limit
        step = jnp.where(step < lowest, lowest, jnp.where(step > highest, highest, step))
    return without_padding(step, marks)


def gated(out: jax.Array, z: jax.Array | None, marks: jax.Array | None = None) -> jax.Array:
    if z is not None:
        out *= jax.nn.silu(without_padding(z, marks).astype(out.dtype))
    return without_padding(out, marks)


def scan_chunks(
    advance: Callable, state: jax.Array, per_step: Sequence[jax.Array], size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the outputs [b, t, ...], the last state, and that before each chunk [b, c, ...].

    `advance` takes a state and arrays [size, b, ...], which are 0 past the end, to a state and
    outputs. A derivative recomputes each chunk, so no state is kept for each step.
    """
    length = per_step[0].shape[1]
    count = cdiv(length, size)

    def chunked(array: jax.Array) -> jax.Array:
        array = with_length(array.swapaxes(0, 1), count * size, 0)
        return array.reshape(count, size, *array.shape[1:])

    @jax.checkpoint
    def body(state: jax.Array, chunk: tuple) -> tuple[jax.Array, tuple]:
        new_state, out = advance(state, chunk)
        return new_state, (out, state)

    state, (out, states) = jax.lax.scan(body, state, tuple(map(chunked, per_step)))
    out = with_length(jax.lax.collapse(out, 0, 2), length, 0)
    return out.swapaxes(0, 1), state, states.swapaxes(0, 1)


def with_length(array: jax.Array, length: int, axis: int) -> jax.Array:
    """Pads an axis with zeros, or cuts it. Unlike a slice, it takes a symbolic length."""
    padding = [(0, 0, 0)] * array.ndim
    padding[axis] = (0, length - array.shape[axis], 0)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), padding)
