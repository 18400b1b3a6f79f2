"""Plans and launches attention's forward kernels for one shard. rule.py has the shapes."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import Divisor
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import (
    block_lists,
    configs,
    configs_sm90,
    launch_split_kv,
    reference,
    schedule,
    visibility,
)
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.problem import Call, Sm90Problem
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
    if visibility.is_decoding(call.arrays):
        results = launch_split_kv.forward(call, outputs)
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
