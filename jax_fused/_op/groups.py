"""Dimensions whose entries share something in groups: query heads a kv head, channels a B and C.

A rule needs the group and the member as two factors. These reshapes keep Explicit shardings.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._op.explicit import axis_names, sharding_like


def shardable_groups(groups: int, members: jax.Array, axis: int) -> int:
    """The fewest groups, a multiple of `groups`, that the shards of `axis` do not cut through."""
    counts = _shard_counts(members, axis)
    return groups if groups in counts or counts[-1] == 1 else math.lcm(groups, counts[-1])


def repeat_groups(
    name: str, shared: jax.Array, members: jax.Array, axis: int, groups: int
) -> jax.Array:
    """Repeats each entry of `axis` until there are `groups`, sharded as `members` are."""
    given, names = shared.shape[axis], axis_names(jax.typeof(shared))
    if given == groups:
        return shared
    member_names = axis_names(jax.typeof(members))[axis]
    if names[axis] or not set(member_names).isdisjoint(sum(names, ())):
        raise ValueError(
            f"{name} ({jax.typeof(shared).str_short(True)}) has {given} groups, each of which "
            f"several shards over {member_names} need. Gather it with jax.reshard first."
        )
    # Unlike an index, a selection has a gradient that needs no atomics and no all-gather.
    picks = np.repeat(np.eye(given, dtype=bool), groups // given, axis=1)
    names.insert(axis + 1, member_names)
    shape = (*shared.shape[: axis + 1], groups, *shared.shape[axis + 1 :])
    sharding = sharding_like(shared, names)

    def spread(array: jax.typing.ArrayLike, dimensions: list[int]) -> jax.Array:
        return jax.lax.broadcast_in_dim(array, shape, dimensions, out_sharding=sharding)

    copies = spread(shared, [i for i in range(len(shape)) if i != axis + 1])
    return jnp.where(spread(picks, [axis, axis + 1]), copies, 0).sum(axis)


def split_groups(
    members: jax.Array, axis: int, groups: int, *, is_weight: bool = False
) -> jax.Array:
    """Reshapes `axis` into (group, member). Mesh axes that the groups do not need split members."""
    shape, names = list(members.shape), axis_names(jax.typeof(members))
    if shardable_groups(groups, members, axis) != groups:
        if not is_weight:
            raise ValueError(
                f"An operand ({jax.typeof(members).str_short(True)}) has shards that cut through "
                f"its {groups} groups, but other operands differ. Gather it with jax.reshard first."
            )
        names[axis] = ()
        members = jax.reshard(members, sharding_like(members, names))
    counts = _shard_counts(members, axis)
    needed = max(i for i, count in enumerate(counts) if groups % count == 0)
    shape[axis : axis + 1] = groups, shape[axis] // groups
    names[axis : axis + 1] = names[axis][:needed], names[axis][needed:]
    return jax.lax.reshape(members, shape, out_sharding=sharding_like(members, names))


def merge_groups(members: jax.Array, axis: int) -> jax.Array:
    """Undoes `split_groups`."""
    shape, names = list(members.shape), axis_names(jax.typeof(members))
    shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    names[axis : axis + 2] = [names[axis] + names[axis + 1]]
    return jax.lax.reshape(members, shape, out_sharding=sharding_like(members, names))


def _shard_counts(array: jax.Array, axis: int) -> list[int]:
    """The shards of `axis` over none of its mesh axes, over the first, the first two, and so on."""
    array_type = jax.typeof(array)
    sizes = [array_type.sharding.mesh.shape[name] for name in axis_names(array_type)[axis]]
    return [math.prod(sizes[:end]) for end in range(len(sizes) + 1)]
