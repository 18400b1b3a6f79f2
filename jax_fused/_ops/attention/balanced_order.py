"""`to_balanced_order` and `from_balanced_order`."""

import functools
import numbers
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._op import explicit
from jax_fused._op.time_shards import AxisName, TimeShards, selected

Array = TypeVar("Array", jax.Array, np.ndarray)


def to_balanced_order(
    array: Array, shards: int | None = None, *, axis: int = 1, sequence_axis: AxisName | None = None
) -> Array:
    """Reorders time so that each shard has the same work in causal attention.

    Time is cut into two parts for each shard, and a shard gets an early and a late one:

        0 1 | 2 3 | 4 5 | 6 7    becomes    0 7 | 1 6 | 2 5 | 3 4

    Reorder the tokens, and their positions, labels and segment ids, and pass `balanced_order=True`
    to `dot_product_attention`. The scans and the convolution need time in its own order.

    Args:
      array: of any dtype. A NumPy array stays one. Where time is sharded over Explicit axes or
        `sequence_axis`, the shards exchange their parts, and nothing is gathered.
      shards: how many will share time. It may be left out if they already do.
      axis: the dimension of time. Its length must be a multiple of twice the shards.
      sequence_axis: inside `shard_map`, the axis or axes that split time.
    """
    return _reordered(array, shards, axis, sequence_axis, back=False)


def from_balanced_order(
    array: Array, shards: int | None = None, *, axis: int = 1, sequence_axis: AxisName | None = None
) -> Array:
    """Undoes `to_balanced_order`, whose arguments these are."""
    return _reordered(array, shards, axis, sequence_axis, back=True)


def _reordered(array: Any, shards: Any, axis: int, sequence_axis: Any, back: bool) -> Any:
    if not isinstance(array, jax.Array | np.ndarray):
        raise ValueError(f"array is {type(array).__name__}. Pass a JAX or NumPy array.")
    if not isinstance(axis, numbers.Integral) or not -array.ndim <= axis < array.ndim:
        raise ValueError(f"axis={axis!r} is no dimension of an array of shape {array.shape}.")
    axis %= array.ndim
    time = explicit.time_shards(array, axis, sequence_axis)
    count = _checked_count(shards, time)
    if (length := time.whole_length(array.shape[axis])) % (2 * count):
        raise ValueError(f"Time has length {length}. It must be a multiple of 2 x {count} shards.")
    if time.count > 1:
        return _exchanged(time, axis, back, array)
    order = np.stack([np.arange(count), np.arange(2 * count - 1, count - 1, -1)], 1).ravel()
    xp = np if isinstance(array, np.ndarray) else jnp
    parts = xp.split(array, 2 * count, axis)
    return xp.concatenate([parts[i] for i in (order.argsort() if back else order)], axis)


def _checked_count(shards: Any, time: TimeShards) -> int:
    if time.axes and shards not in (None, time.count):
        raise ValueError(f"shards={shards!r}, but time is sharded {time.count} ways.")
    if not time.axes and not (isinstance(shards, numbers.Integral) and int(shards) > 0):
        raise ValueError(
            f"shards={shards!r} must be how many shards will share time, since no Explicit axis or "
            "sequence_axis shards it yet."
        )
    return time.count if time.axes else int(shards)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _exchanged(time: TimeShards, axis: int, back: bool, array: jax.Array) -> jax.Array:
    """In either order, a shard has one part with an even number and one with an odd."""

    def send(parity: int, part: jax.Array) -> jax.Array:
        numbers = range(parity, 2 * time.count, 2)
        pairs = [(x // 2, min(x, 2 * time.count - 1 - x)) for x in numbers]
        return time.sent(part, [pair[::-1] for pair in pairs] if back else pairs)

    def swapped_on_odd_shards(parts: list) -> list:
        return selected(time.index % 2 == 0, parts, parts[::-1])

    def on_a_shard(shard: jax.Array) -> jax.Array:
        parts = jnp.split(shard, 2, axis)
        parts = list(map(send, (0, 1), swapped_on_odd_shards(parts) if back else parts))
        return jnp.concatenate(parts if back else swapped_on_odd_shards(parts), axis)

    if not time.explicit:
        return on_a_shard(array)
    sharding = jax.typeof(array).sharding
    axes = set(sharding.mesh.explicit_axes)
    mapped = jax.shard_map(
        on_a_shard,
        mesh=sharding.mesh,
        in_specs=sharding.spec,
        out_specs=sharding.spec,
        axis_names=axes,
    )
    return mapped(array)
