"""The plain JAX that the scans' references share."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._op.time_shards import TimeShards
from jax_fused._ops.scan.common.documents import without_padding
from jax_fused._ops.scan.common.options import Options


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


def inner_dtype(x: jax.Array) -> jax.typing.DTypeLike:
    """Of what is stored on the way, such as the output before its gate. It may outgrow float16."""
    return jnp.float32 if x.dtype == jnp.float16 else x.dtype


def scan_chunks(
    advance: Callable, per_step: Sequence[jax.Array], size: int, state: jax.Array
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


def decayed(value: jax.Array, decay: jax.Array) -> jax.Array:
    """Their product. A decay of 0, as between documents, also ends a NaN, in either pass."""
    return jnp.where(decay == 0, 0, decay * jnp.where(decay == 0, 0, value))


def entering_shard(
    time: TimeShards, first: jax.Array, decay: jax.Array, added: jax.Array, reverse: bool = False
) -> jax.Array:
    """The state that enters this shard, where each maps a state to `decay * state + added`."""

    def combine(early: tuple, late: tuple) -> tuple:
        return decayed(early[0], late[0]), decayed(early[1], late[0]) + late[1]

    decay = jnp.expand_dims(decay, range(decay.ndim, added.ndim))
    return time.preceding(combine, (jnp.zeros_like(decay), first), (decay, added), reverse)[1]


def scan_shards(
    time: TimeShards, scan: Callable, first: jax.Array, exponent: Callable[[], jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`scan(first)`, as `scan_chunks` returns it. `exponent` gives the log of the shard's decay."""
    if time.count > 1:
        first = entering_shard(time, first, jnp.exp(exponent()), scan(jnp.zeros_like(first))[1])
    out, last, checkpoints = scan(first)
    return out, time.only_on(-1, last), checkpoints


def with_length(array: jax.Array, length: int, axis: int) -> jax.Array:
    """Pads an axis with zeros, or cuts it. Unlike a slice, it takes a symbolic length."""
    padding = [(0, 0, 0)] * array.ndim
    padding[axis] = (0, length - array.shape[axis], 0)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), padding)
