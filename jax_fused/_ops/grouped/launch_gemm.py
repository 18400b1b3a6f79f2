"""Plans and launches the product of each group's rows with its weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._gemm.configs import reads_words
from jax_fused._gemm.launch import pad_rank
from jax_fused._gemm.problem import Size, base_inputs
from jax_fused._gemm.rule import BASE
from jax_fused._gemm.widening import with_wide_base
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.kernel import Kernel
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.grouped import configs
from jax_fused._ops.grouped.problem import GroupedProblem, Shard


def matmul(shard: Shard, x: jax.Array, weights: Arrays, saves: bool = False, **how: Any) -> Arrays:
    """y, an adapter's `hidden`, and if it `saves`, `total`. `how` has fields of the problem."""
    size = shard.size_of(x, weights)
    is_read = reads_words(shard.options, size, weights, 2 if how.get("gating") else 1)
    if size.group_size and not (is_read and configs.has_few_rows(size, shard.group_count)):
        weights = with_wide_base(shard.backend, shard.options, weights | {"x": x})
        x = weights.pop("x")
        size = shard.size_of(x, weights)
    w, problem = weights["w"], shard.problem(x, weights, **how)
    width = size.outputs // 2 if problem.gating else size.outputs
    outputs = {"y": jax.ShapeDtypeStruct((size.rows, width), x.dtype)}
    if saves:
        outputs["total"] = jax.ShapeDtypeStruct((size.rows, 2, width), x.dtype)
    if configs.GEMM_SM90.supports(shard.backend, size, shard.group_count, w.dtype, width):
        return _sm90(shard, size, weights | {"x": x}, outputs, problem)
    results = {"hidden": project(shard, x, weights["a"], problem.gathers)} if size.rank else {}
    inputs = base_inputs({"x": x} | {name: weights[name] for name in BASE if name in weights})
    inputs |= results | {name: weights.get(name) for name in ("b", "bias")}
    return results | _portable(shard, configs.GEMM, size, inputs, outputs, problem)


def project(shard: Shard, x: jax.Array, a: jax.Array, gathers: bool = False) -> jax.Array:
    """An adapter's `hidden`, by a launch of its own."""
    size = shard.size_of(x, {"w": a})
    outputs = {"y": jax.ShapeDtypeStruct((size.rows, size.outputs), x.dtype)}
    problem = shard.problem(x, gathers=gathers)
    return _portable(shard, configs.PROJECTION, size, {"x": x, "w": a}, outputs, problem)["y"]


def input_gradients(
    shard: Shard, d_y: jax.Array, weights: Arrays, needs_x: bool, **how: Any
) -> Arrays:
    """Those of x and of an adapter's `x @ a`. Unless it `needs_x`, only the second."""
    if not needs_x:
        return {"d_projection": project(shard.transposed(), d_y, weights["b"], "gathers" in how)}
    roles = {name: name for name in BASE} | {"a": "b", "b": "a"}
    weights = {role: weights[name] for name, role in roles.items() if name in weights}
    results = matmul(shard.transposed(), d_y, weights, **how)
    return {{"y": "d_x", "hidden": "d_projection"}[name]: x for name, x in results.items()}


def _table(shard: Shard, rows: int, block_m: int) -> dict:
    """It has room for any sizes of the groups. XLA makes it once for all that share `block_m`."""
    slots = min(rows, rows // block_m + shard.group_count)
    shapes = {"tiles": (slots, 3), "summary": (3,)}
    outputs = {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}
    config, inputs = configs.TILES.config(shard.backend, block_m), {"edges": shard.groups.edges}
    table = launch(configs.TILES, shard.backend, config, (shard.group_count,), inputs, outputs)
    return table | {"order": shard.groups.order}


def _portable(
    shard: Shard, kernel: Kernel, size: Size, inputs: dict, outputs: dict, problem: GroupedProblem
) -> Arrays:
    config = kernel.config(shard.backend, size, shard.group_count)
    table = _table(shard, size.rows, config.block_m)
    grid = (len(table["tiles"]) * cdiv(size.outputs, config.block_n),)
    return launch(kernel, shard.backend, config, grid, inputs | table, outputs, problem=problem)


def _sm90(
    shard: Shard, size: Size, arrays: Arrays, outputs: dict, problem: GroupedProblem
) -> Arrays:
    """The kernel's `hidden` starts with a tile of padding, so that a window ends at every row."""
    kernel, x = configs.GEMM_SM90, arrays["x"]
    config = kernel.config(shard.backend, size, shard.group_count)
    if problem.gathers or not 0 < size.rank <= config.block_k:
        config = dataclasses.replace(config, projector_ctas=0)
    inputs = _table(shard, size.rows, config.block_m)
    inputs |= {name: arrays.get(name) for name in ("x", "w", "bias")}
    slots, results = len(inputs["tiles"]), {}
    rank_of_a, rank_of_b = (1, 2) if problem.transposed else (2, 1)
    if size.rank:
        inputs["b"] = pad_rank(arrays["b"].astype(x.dtype), rank_of_b)
    if config.projector_ctas:
        inputs["a"] = pad_rank(arrays["a"].astype(x.dtype), rank_of_a)
        shape = (config.block_m + size.rows, inputs["a"].shape[rank_of_a])
        outputs["hidden"] = jax.ShapeDtypeStruct(shape, x.dtype)
        outputs["ready"] = jax.ShapeDtypeStruct((1 + config.projector_ctas + slots,), jnp.int32)
    elif size.rank:
        results["hidden"] = project(shard, x, arrays["a"], problem.gathers)
        inputs["hidden"] = jnp.pad(pad_rank(results["hidden"], 1), ((config.block_m, 0), (0, 0)))
    grid = (slots * cdiv(size.outputs, config.block_n) + config.projector_ctas,)
    results |= launch(kernel, shard.backend, config, grid, inputs, outputs, problem=problem)
    if results.pop("ready", None) is not None:
        rows, edges = jnp.arange(size.rows, dtype=jnp.int32)[:, None], shard.groups.edges
        is_written = (edges[0] <= rows) & (rows < edges[-1])
        hidden = results["hidden"][config.block_m :, : size.rank]
        results["hidden"] = jnp.where(is_written, hidden, 0)
    return results
