"""Plans and launches the gradients of each group's weights."""

from typing import Any

import jax

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.kernel import Kernel
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.grouped import configs
from jax_fused._ops.grouped.problem import Shard

# Each is `left.T @ right`, over the group's rows.
_SIDES = {
    "w": ("x", "d_y"),
    "a": ("x", "d_projection"),
    "b": ("hidden", "d_y"),
    "bias": ("ones", "d_y"),
}


def weight_gradients(shard: Shard, trained: Arrays, sides: Arrays, by_token: str = "") -> Arrays:
    """From the `sides` that `_SIDES` names. The one that is `by_token` is gathered."""

    def gradient(weight: jax.Array, left: str, right: str) -> jax.Array:
        gathered = {left: 0, right: 1}.get(by_token, -1)
        sums = _summed(shard, sides[left], sides[right], gathered, weight.dtype)
        return sums.reshape(weight.shape)

    return {name: gradient(weight, *_SIDES[name]) for name, weight in trained.items()}


def _summed(
    shard: Shard, left: jax.Array, right: jax.Array, gathered: int, dtype: Any
) -> jax.Array:
    size = shard.size_of(left, {"w": right})
    kernel: Kernel = configs.WEIGHT_GRADIENT_SM90
    if dtype != left.dtype or not kernel.supports(shard.backend, size, dtype):
        kernel = configs.WEIGHT_GRADIENT
    config = kernel.config(shard.backend, size, gathered >= 0)
    groups = shard.group_count
    grid = (groups, cdiv(size.inputs, config.block_m), cdiv(size.outputs, config.block_n))
    order = None if gathered < 0 else shard.groups.order
    inputs = {"edges": shard.groups.edges, "order": order, "left": left, "right": right}
    outputs = {"d_w": jax.ShapeDtypeStruct((groups, size.inputs, size.outputs), dtype)}
    problem = shard.problem(left, transposes_x=True, gathered_side=gathered)
    return launch(kernel, shard.backend, config, grid, inputs, outputs, problem=problem)["d_w"]
