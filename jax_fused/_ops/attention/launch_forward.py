"""Plans and launches attention's forward kernels for one shard. rule.py has the shapes."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import Divisor
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import block_lists, configs, configs_sm90, reference, schedule
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.problem import Call, Sm90Problem
from jax_fused._ops.attention.visibility import CELL
from jax_fused._runtime.settings import Backend


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    call = Call.of(backend, options, arrays, makes_out_low="out_low" in wanted)
    batch, queries, key_heads, group, _ = arrays["query"].shape
    heads, value_size = key_heads * group, call.head_sizes[1]
    rows = jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)
    out = jax.ShapeDtypeStruct((batch, queries, heads, value_size), call.dtype)
    out_low = out if call.makes_out_low else None
    outputs = {"out": out, "out_low": out_low, "row_max": rows, "row_sum": rows}
    if configs.DECODE.supports(backend, call):
        results = _decode(call, outputs)
    elif configs_sm90.FORWARD.supports(backend, call):
        results = _sm90(call, outputs)
    else:
        results = _portable(call, outputs)
    by_row = {
        x: results[x].reshape(batch, key_heads, group, queries) for x in ("row_max", "row_sum")
    }
    shape = (batch, queries, key_heads, group, value_size)
    by_feature = {x: results[x].reshape(shape) for x in ("out", "out_low") if x in results}
    return by_row | by_feature | {"log_sum_exp": reference.log_sum_exp(call.unit, **by_row)}


def _portable(call: Call, outputs: dict) -> Arrays:
    batch, queries, heads, features = outputs["out"].shape
    config = configs.FORWARD.config(call.backend, call)
    inputs, problem = block_lists.arguments(call, config.block_q, config.block_kv, whole_tiles=True)
    inputs["sinks"] = call.arrays.get("sinks")
    grid = (batch, heads, cdiv(queries, config.block_q), cdiv(features, config.head_dim_v))
    return launch(configs.FORWARD, call.backend, config, grid, inputs, outputs, problem=problem)


def _sm90(call: Call, outputs: dict) -> Arrays:
    batch, queries, heads, _ = outputs["out"].shape
    kernel = configs_sm90.FORWARD
    config = kernel.config(call.backend, call)
    inputs, problem = block_lists.arguments(
        call,
        config.block_q,
        config.block_kv,
        whole_tiles=True,
        groups=config.warpgroups,
        counts_back=True,
    )
    inputs["sinks"] = call.arrays.get("sinks")
    splits = heads * config.value_splits
    grid = schedule.query_grid(call, splits, config.warpgroups * config.block_q)
    outputs = outputs | {"counter": schedule.counter(call, grid)}
    promotion_blocks = None
    if interval := call.promotion_interval:
        promotion_blocks = Divisor.at_run_time(cdiv(interval, config.block_kv))
    if interval and not config.staging_tiles:
        shape = (batch, splits, cdiv(queries, config.block_q), config.block_q * config.head_dim_v)
        outputs["promoted"] = jax.ShapeDtypeStruct(shape, call.dtype)
    problem = Sm90Problem(
        **vars(problem),
        order=schedule.query_order(grid, splits),
        promotion_blocks=promotion_blocks,
    )
    return launch(kernel, call.backend, config, grid, inputs, outputs, problem=problem)


def _decode(call: Call, outputs: dict) -> Arrays:
    (batch, queries, heads, features), backend = outputs["out"].shape, call.backend
    kernel = configs.PAGED_DECODE if "page_table" in call.arrays else configs.DECODE
    config = kernel.config(backend, call)
    inputs, problem = call.arguments(config.block_q)
    inputs |= {name: call.arrays.get(name) for name in ("page_table", "sinks")}
    if call.options.mask_mod:  # A dense mask is read as quickly as it would be classified.
        by_mod = dataclasses.replace(
            call, arrays={k: x for k, x in call.arrays.items() if k != "mask"}
        )
        inputs |= block_lists.listed(by_mod, CELL, config.block_kv, packs_gqa=True)
    splits, group = config.kv_splits, problem.gqa_group
    types = {
        name: jax.ShapeDtypeStruct(
            (*x.shape[:3], splits, *x.shape[3:]), x.dtype if splits == 1 else jnp.float32
        )
        for name, x in outputs.items()
        if x is not None
    }
    # Heads vary fastest, since their keys lie side by side in memory.
    by_head = (heads // group, cdiv(group, config.block_h), cdiv(features, config.head_dim_v))
    grid: tuple[int, ...] = (batch, splits, cdiv(queries, config.block_q), *by_head)
    parts = launch(kernel, backend, config, grid, inputs, types, problem=problem)
    if splits == 1:
        return {name: x.squeeze(3) for name, x in parts.items()}
    combine = configs.COMBINE.config(backend, splits, features)
    inputs = {f"{name}_parts": x for name, x in parts.items()}
    grid = (batch, queries, heads, cdiv(features, combine.block_v))
    return launch(configs.COMBINE, backend, combine, grid, inputs, outputs, problem=problem)
