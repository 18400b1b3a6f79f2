"""Both passes of a layer of experts, by kernels, for one shard. op.py has the shapes.

Only `total` is saved. It is in the order of tokens, so it is the same under any sharding.
"""

import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._gemm.einsum import product
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.grouped import configs
from jax_fused._ops.grouped.groups import (
    Groups,
    of_tokens,
    only_on_first,
    operand_name,
    projections,
)
from jax_fused._ops.grouped.launch_gemm import input_gradients, matmul, project
from jax_fused._ops.grouped.launch_weight_gradient import weight_gradients
from jax_fused._ops.grouped.options import LayerOptions
from jax_fused._ops.grouped.problem import Shard
from jax_fused._runtime.settings import Backend


def forward(
    backend: Backend, options: LayerOptions, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    groups, (gate_up, down) = of_tokens(arrays), projections(arrays)
    shard, x = Shard(backend, options, groups), _by_token(arrays["x"])
    first = matmul(shard, x, gate_up, "total" in wanted, gathers=True, gating=options.gating)
    parts = matmul(Shard(backend, options.of_down, groups), first["y"], down, scatters=True)["y"]
    out = _combined(backend, groups, parts, _by_token(arrays["expert_weights"]))
    results = {"out": out.reshape(arrays["x"].shape)}
    if "total" in wanted:
        results["total"] = first["total"].reshape(*arrays["expert_weights"].shape, 2, -1)
    return results


def backward(
    backend: Backend, options: LayerOptions, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    groups, (gate_up, down) = of_tokens(arrays), projections(arrays)
    shard, weights = Shard(backend, options, groups), arrays["expert_weights"].ravel()
    x, d_out = _by_token(arrays["x"]), _by_token(arrays["d_out"])
    of_gate_up, of_down = (
        {name: x for name, x in own.items() if f"d_{operand_name(projection, name)}" in wanted}
        for projection, own in (("gate_up", gate_up), ("down", down))
    )

    # The router's weight is on the left of these products, so that `d_out` is read as it is.
    sides = {"d_y": d_out, "ones": weights[groups.order, None].astype(x.dtype)}
    sides = only_on_first(arrays["hidden_numbers"], sides, "ones")
    sides |= input_gradients(
        Shard(backend, options.of_down, groups), d_out, down, True, gathers=True
    )
    needs_hidden = bool(of_down.keys() - {"bias"})
    middle = _through_gating(shard, options, arrays, sides["d_x"], needs_hidden)
    if needs_hidden:
        sides["x"] = middle["weighted_hidden"]
    if "b" in of_down:
        sides["hidden"] = project(shard, sides["x"], down["a"])
    gradients = _named("down", weight_gradients(shard, of_down, sides, by_token="d_y"))
    through_bias = _through_bias(options, groups, d_out, down)
    gradients["d_expert_weights"] = middle["d_weights"] + through_bias

    d_total = middle["d_total"].reshape(weights.size, -1)
    sides = {"x": x, "d_y": d_total, "ones": jnp.ones_like(sides["ones"])}
    if "d_x" in wanted or "a" in of_gate_up:
        sides |= input_gradients(shard, d_total, gate_up, "d_x" in wanted, scatters=True)
    if "b" in of_gate_up:
        sides["hidden"] = project(shard, x, gate_up["a"], gathers=True)
    gradients |= _named("gate_up", weight_gradients(shard, of_gate_up, sides, by_token="x"))
    if "d_x" in wanted:
        gradients["d_x"] = _combined(backend, groups, sides["d_x"], None)

    inputs = {name: arrays[name.removeprefix("d_")] for name in wanted}
    return {name: gradients[name].reshape(x.shape).astype(x.dtype) for name, x in inputs.items()}


def _by_token(array: jax.Array) -> jax.Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _named(projection: str, gradients: Arrays) -> Arrays:
    return {f"d_{operand_name(projection, name)}": x for name, x in gradients.items()}


def _combined(
    backend: Backend, groups: Groups, parts: jax.Array, weights: jax.Array | None
) -> jax.Array:
    (tokens, choices), width = groups.experts.shape, parts.shape[1]
    config = configs.COMBINE.config(backend, width)
    parts = parts.reshape(tokens, choices, width)
    inputs = {"parts": parts, "experts": groups.experts, "weights": weights}
    outputs = {"out": jax.ShapeDtypeStruct((tokens, width), parts.dtype)}
    grid = (tokens, cdiv(width, config.block_n))
    return launch(configs.COMBINE, backend, config, grid, inputs, outputs)["out"]


def _through_gating(
    shard: Shard, options: LayerOptions, arrays: Arrays, d_hidden: jax.Array, needs_hidden: bool
) -> Arrays:
    (rows, width), kernel = d_hidden.shape, configs.GATING_BACKWARD
    config = kernel.config(shard.backend, width)
    inputs = {
        "edges": shard.groups.edges,
        "order": shard.groups.order,
        "weights": arrays["expert_weights"].ravel(),
        "total": arrays["total"].reshape(rows, 2, width),
        "d_hidden": d_hidden,
    }
    outputs = {
        "d_total": like(inputs["total"]),
        "weighted_hidden": like(d_hidden) if needs_hidden else None,
        "d_weights": float32(rows),
    }
    grid = (cdiv(rows, config.block_m),)
    return launch(kernel, shard.backend, config, grid, inputs, outputs, gating=options.gating)


def _through_bias(
    options: LayerOptions, groups: Groups, d_out: jax.Array, down: Arrays
) -> jax.Array | float:
    """What the bias of `down` adds to the gradient of each router weight."""
    if "bias" not in down:
        return 0.0
    by_expert = product(options, d_out.dtype, "td,ed->te", d_out, down["bias"], result=jnp.float32)
    chosen = jnp.take_along_axis(by_expert, groups.experts, 1)
    return jnp.where(groups.experts >= 0, chosen, 0).ravel()
