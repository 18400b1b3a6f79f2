"""A stretch of time maps the state that enters it to `transition @ state + added`.

Its summary is the two side by side, [..., k, v + k]. The scan itself finds it, by starting from
`identity` with values of 0 in the further columns. A stretch is not open if nothing passes it, as
when a document ends inside.
"""

import jax
import jax.numpy as jnp

from jax_fused._op.time_shards import TimeShards


def identity(zeros: jax.Array) -> jax.Array:
    """The summary of no time, from a state of zeros."""
    *leading, k, v = zeros.shape
    return jnp.zeros_like(zeros, shape=(*leading, k, v + k)) + jnp.eye(k, v + k, v, zeros.dtype)


def entering_shard(
    time: TimeShards,
    first: jax.Array,
    is_open: jax.Array,
    summary: jax.Array,
    reverse: bool = False,
) -> jax.Array:
    """The state that enters this shard, from each shard's summary."""
    width = first.shape[-1]

    def combine(early: tuple, late: tuple) -> tuple:
        added, transition = jnp.split(late[1], [width], -1)
        # Another document's state may have overflowed, and so may a gradient that comes from one.
        transition, state = (jnp.where(late[0], x, 0) for x in (transition, early[1]))
        carried = jnp.matmul(transition, state, precision=jax.lax.Precision.HIGHEST)
        is_open = early[0] & late[0]
        return is_open, carried + _widened(added, summary)

    is_open = is_open[..., None, None]
    start = jnp.zeros_like(is_open), _widened(first, summary)
    return time.preceding(combine, start, (is_open, summary), reverse)[1][..., :width]


def _widened(state: jax.Array, summary: jax.Array) -> jax.Array:
    return jnp.pad(state, [(0, 0)] * (state.ndim - 1) + [(0, summary.shape[-2])])
