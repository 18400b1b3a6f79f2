"""Brings tokens to the experts' weights under Explicit mesh axes. Under Auto axes, XLA does.

Where one axis splits both, every shard gets all of its tokens, and the results are summed and split
again. Unlike an all-to-all, that needs no capacity for each expert, and so drops no token.
"""

import math

import jax
import jax.numpy as jnp

from jax_fused._gemm.options import Call
from jax_fused._op.explicit import axis_names, mesh_of, sharding_like, types_of
from jax_fused._op.rule import Arrays, Names
from jax_fused._ops.grouped.op import layer

_BY_TOKEN = ("x", "expert_weights", "chosen_numbers")


def axes_along(array: jax.Array, dimension: int) -> Names:
    return axis_names(jax.typeof(array))[dimension]


def _resharded(array: jax.Array, names: list[Names]) -> jax.Array:
    is_same = names == axis_names(jax.typeof(array))
    return array if is_same else jax.reshard(array, sharding_like(array, names))


def _without(axes: Names, names: list[Names]) -> list[Names]:
    return [tuple(x for x in own if x not in axes) for own in names]


def whole(array: jax.Array) -> jax.Array:
    return _resharded(array, [()] * array.ndim)


def gathered(array: jax.Array, axes: Names) -> jax.Array:
    return _resharded(array, _without(axes, axis_names(jax.typeof(array))))


def split_like(x: jax.Array, y: jax.Array, axes: Names) -> jax.Array:
    """Undoes `gathered(x, axes)` in the result y, along all but its last axis."""
    *leading, _ = axis_names(jax.typeof(x))
    if set(axes).isdisjoint(sum(leading, ())):
        return y
    return _resharded(y, [*leading, axes_along(y, -1)])


def in_halves(array: jax.Array) -> jax.Array:
    """`[..., 2I]` as `[..., 2, I]`, with I sharded as that axis was."""
    width = array.shape[-1] // 2
    if not axes_along(array, -1):
        return array.reshape(*array.shape[:-1], 2, width)
    # XLA may gather the array to reshape a sharded axis, but not to slice it.
    return jnp.stack([jax.lax.slice_in_dim(array, i, i + width, axis=-1) for i in (0, width)], -2)


def joined_halves(array: jax.Array) -> jax.Array:
    *leading, _, last = axis_names(jax.typeof(array))
    shape = (*array.shape[:-2], 2 * array.shape[-1])
    return jax.lax.reshape(array, shape, out_sharding=sharding_like(array, [*leading, last]))


def over_experts(call: Call, arrays: Arrays) -> jax.Array:
    """Runs each shard of the experts as one element of a vmap.

    The op could shard them itself, but would then have to sum what it saves across the shards too.
    The XLA path has no such array.
    """
    of_experts = axes_along(arrays["gate_up"], 0) or axes_along(arrays["down"], 0)
    taken = of_experts + axes_along(arrays["gate_up"], -1) + axes_along(arrays["down"], 1)
    tokens = {name: gathered(arrays[name], taken) for name in _BY_TOKEN}
    weights = {name: x for name, x in arrays.items() if name not in _BY_TOKEN}
    shards = math.prod(mesh_of(types_of(arrays)).shape[name] for name in of_experts)

    def by_shard(array: jax.Array) -> jax.Array:
        others = _without(of_experts, axis_names(jax.typeof(array))[1:])
        shape = (shards, array.shape[0] // shards, *array.shape[1:])
        sharding = sharding_like(arrays["down"], [of_experts, (), *others])
        return jax.lax.reshape(array, shape, out_sharding=sharding)

    if shards == 1 or call.request.implementation == "xla":
        out = layer(call, tokens | weights)
    else:
        stacked = jax.tree.map(by_shard, weights)
        out = jax.vmap(lambda own: layer(call, tokens | own))(stacked).sum(0)
    return split_like(arrays["x"], out, taken)
