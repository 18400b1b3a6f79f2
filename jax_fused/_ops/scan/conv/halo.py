"""The inputs from earlier shards of time that a shard's first windows hold."""

import jax
import jax.numpy as jnp

from jax_fused._op.time_shards import TimeShards, selected
from jax_fused._ops.scan.common.documents import CONTINUES, PADDING, RESTARTS
from jax_fused._ops.scan.conv import neighbours

# A shard's last inputs [b, width - 1, d], and how many rows it pushes out of the state before it.
_Tail = tuple[jax.Array, jax.Array]


def halo(
    time: TimeShards,
    marks: jax.Array | None,
    width: int,
    x: jax.Array,
    initial_state: jax.Array | None,
) -> jax.Array | None:
    """This shard's own `initial_state`."""
    (batch, length, channels), rows = x.shape, width - 1
    if time.count == 1 or rows == 0:
        return initial_state
    if initial_state is None:
        initial_state = jnp.zeros_like(x, shape=(batch, rows, channels))
    if marks is None and length >= rows:
        neighbouring = time.sent(x[:, -rows:], ((i, i + 1) for i in range(time.count - 1)))
        return selected(time.index == 0, initial_state, neighbouring)
    # Where shards are short or padded, a window may reach across several.
    own = _tail(jnp.full((batch, length), CONTINUES) if marks is None else marks, width, x)
    return time.preceding(_appended, (initial_state, jnp.full_like(own[1], rows)), own)[0]


def _tail(marks: jax.Array, width: int, x: jax.Array) -> _Tail:
    places = neighbours.earlier(marks, width)[:, :0:-1, -1, None] - width
    inputs = jnp.where(places < 0, 0, neighbours.at_slots(x, jnp.maximum(places, 0)))
    pushed = jnp.where((marks == RESTARTS).any(1), width, (marks != PADDING).sum(1))
    return inputs, jnp.minimum(pushed, width - 1).astype(jnp.int32)[:, None, None]


def _appended(early: _Tail, late: _Tail) -> _Tail:
    rows = early[0].shape[1]
    sources = jax.lax.broadcasted_iota(jnp.int32, (1, rows, 1), 1) + late[1]
    kept = neighbours.at_slots(early[0], jnp.minimum(sources, rows - 1))
    return jnp.where(sources < rows, kept, late[0]), jnp.minimum(early[1] + late[1], rows)
