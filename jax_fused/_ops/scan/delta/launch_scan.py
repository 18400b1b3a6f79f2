"""Launches what solves the chunks and carries the state through them, in either direction."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import run_time
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.kernel import Kernel
from jax_fused._kernel.launch import float32, launch, like
from jax_fused._kernel.layouts import grid_of
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.delta import configs, configs_sm90, transitions
from jax_fused._ops.scan.delta.call import Call


def through_time(call: Call, *, saves: bool) -> Arrays:
    """In reverse, its y is the errors' gradient before beta."""
    (batch, chunks, groups, heads), (rows, columns) = call.grid, call.state[2:]
    checkpoints = jax.ShapeDtypeStruct((*call.grid, columns, rows), call.values.dtype)
    outputs = {
        "y": like(call.values),
        "final_state": float32(batch, *call.state),
        "checkpoints": checkpoints if saves else None,
        "errors": like(call.values) if saves and not call.reverse else None,
    }
    time, first = call.options.time, call.first_state
    entering = jnp.zeros((batch, 0, *call.state), jnp.float32) if first is None else first[:, None]
    if time.count == 1 and configs_sm90.FUSED.supports(call.backend, call.arrays):
        given = call.pick("query", "key", "decays", "boundaries")
        given |= {"value": call.values, "entering": entering}
        grid, outputs = (batch, 1, groups, heads, 1), outputs | _for_gradients(call)
        constants = call.norm_constants | {"reverse": call.reverse}
        return call.launch(configs_sm90.FUSED, grid, given, outputs, **constants)
    kernel, prepared = call.first_of(configs_sm90.SCAN, configs.SCAN), prepare(call)
    config, inputs = kernel.config(call.backend, call.arrays), scan_inputs(call, prepared)
    slices = cdiv(chunks, config.slice_chunks)
    if slices > 1 or time.count > 1:
        entering = _entering_states(call, kernel, inputs, slices)
    grid = (batch, slices, groups, heads, cdiv(columns, config.block_v))
    found = call.launch(
        kernel, grid, inputs | {"entering": entering}, outputs, reverse=call.reverse
    )
    last = time.only_on(0 if call.reverse else -1, found["final_state"])
    return prepared | found | {"final_state": last}


def _for_gradients(call: Call) -> dict[str, Any]:
    """What a backward pass also needs from solving the chunks."""
    dtype, chunk = call.values.dtype, call.arrays["decays"].shape[-1]
    solved = call.by_chunk(4 // dtype.itemsize, chunk, chunk, dtype=dtype)
    return {"norms": call.by_chunk(2, chunk), "solved": solved} if call.reverse else {}


def prepare(call: Call) -> Arrays:
    (batch, chunks, groups, heads), key = call.grid, call.arrays["key"]
    chunk, size = call.arrays["decays"].shape[-1], key.shape[-1]
    like_keys = jax.ShapeDtypeStruct((batch, chunks * chunk, groups, heads, size), key.dtype)
    outputs = _for_gradients(call) | {
        "weights": call.by_chunk(chunk, chunk, dtype=key.dtype),
        "writers": like_keys,
        "gains": call.by_chunk(4, chunk),
        "kept": call.by_chunk(size),
    }
    if call.channel_g is not None:
        outputs |= dict.fromkeys(["decayed_query", "decayed_key"], like_keys)
    inputs, constants = call.pick("query", "key", "decays", "marks"), call.norm_constants
    inputs["g"] = call.channel_g
    if not configs_sm90.PREPARE.supports(call.backend, call.arrays):
        return call.launch(configs.PREPARE, call.grid, inputs, outputs, **constants)
    grid = (configs_sm90.prepare_programs(call.backend, math.prod(call.grid)),)
    inputs |= call.pick("boundaries")
    constants["chunks"] = grid_of(call.grid, "**")
    return call.launch(configs_sm90.PREPARE, grid, inputs, outputs, **constants)


def scan_inputs(call: Call, prepared: Arrays) -> Arrays:
    inputs = {name: prepared[name] for name in ("weights", "writers", "gains", "kept")}
    inputs |= {x: prepared.get(f"decayed_{x}", call.arrays[x]) for x in ("query", "key")}
    inputs |= {name: x for name, x in call.arrays.items() if name == "marks"}
    return inputs | {"value": call.values}


def _entering_states(call: Call, kernel: Kernel, inputs: Arrays, slices: int) -> jax.Array:
    """As `time_slices.entering_states`, where a slice has a transition in the place of a decay."""
    batch, time, reverse = call.grid[0], call.options.time, call.reverse
    count, (groups, heads, rows, columns) = slices - (time.count == 1), call.state
    outputs = {
        "summaries": float32(batch, count, groups, heads, rows, columns + rows),
        "is_open": float32(batch, count, groups, heads),
    }
    blocks = cdiv(columns + rows, kernel.config(call.backend, call.arrays).block_v)
    grid = (batch, count, groups, heads, blocks)
    summaries = call.launch(kernel, grid, inputs, outputs, reverse=reverse)
    zeros = jnp.zeros((batch, *call.state), jnp.float32)
    first = zeros if call.first_state is None else call.first_state
    if time.count == 1:
        return _chained(call, first, summaries)
    of_shard = _chained(call, transitions.identity(zeros), summaries)[:, 0 if reverse else -1]
    first = transitions.entering_shard(time, first, summaries["is_open"].all(1), of_shard, reverse)
    states = _chained(call, first, summaries)
    return states[:, 1:] if reverse else states[:, :-1]


def _chained(call: Call, first: jax.Array, summaries: Arrays) -> jax.Array:
    """The states at both ends of every slice. `first` may be a summary, and then so are they."""
    batch, groups, heads, rows, columns = first.shape
    config = configs.CHAIN.config(call.backend, rows)
    return launch(
        configs.CHAIN,
        call.backend,
        config,
        (batch, groups, heads, cdiv(columns, config.block_v)),
        summaries | {"first": first},
        {"entering": float32(batch, summaries["is_open"].shape[1] + 1, *first.shape[1:])},
        reverse=run_time(int(call.reverse)),
    )["entering"]
