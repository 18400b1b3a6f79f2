"""Plans and launches Hopper's backward kernels. A `Call` here has launch_backward.py's `rows`."""

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import launch, like
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import block_lists, configs_sm90, schedule, segments, visibility
from jax_fused._ops.attention.problem import Call, Sm90Problem, TileOrder

_SIDES = {"query": "d_out", "key": "value"}  # Each side's two tiles.


def _by_keys(call: Call, rows: int) -> tuple[tuple[int, ...], TileOrder, dict]:
    """The grid, its order, and the types of dk's and dv's parts, for tiles of so many keys.

    Few keys would leave SMs idle, so the heads of a GQA group may be split among CTAs.
    """
    batch, keys, key_heads, _ = call.arrays["key"].shape
    group, tiles = call.arrays["query"].shape[2] // key_heads, cdiv(keys, rows)
    gqa_splits = schedule.splits(call, group, batch * key_heads * tiles)
    grid = (1, batch * key_heads * gqa_splits, tiles)
    parts = {
        name: jax.ShapeDtypeStruct((batch, keys, key_heads * gqa_splits, size), call.dtype)
        for name, size in zip(("d_key", "d_value"), call.head_sizes, strict=True)
    }
    return grid, schedule.key_order(call, grid, gqa_splits), parts


def _summed(call: Call, parts: jax.Array) -> jax.Array:
    return parts.reshape(*call.arrays["key"].shape[:3], -1, parts.shape[-1]).sum(3)


def fused(call: Call, sums_query: bool) -> Arrays:
    """dk and dv, and dq if it `sums_query`."""
    kernel = configs_sm90.BACKWARD
    config = kernel.config(call.backend, call)
    inputs, problem = block_lists.arguments(
        call, config.block_kv, config.block_q, rows_are_keys=True, groups=config.warpgroups
    )
    grid, order, parts = _by_keys(call, config.warpgroups * config.block_kv)
    *leading, head_size = call.arrays["query"].shape
    sums = jax.ShapeDtypeStruct((*leading, cdiv(head_size, 32) * 32), jnp.float32)
    inputs |= {name: call.arrays[name] for name in ("d_out", "rows", "has_maximum")}
    if (scales := call.arrays.get("query_log2_scales")) is not None:
        scales = scales.repeat(problem.gqa_group, 1)
        inputs["rows"] = _scaling_p(call.arrays["rows"], scales)
        inputs["ds_log2_scales"] = call.arrays["key_log2_scales"]
    if (ranges := inputs.get("doc_ranges")) is not None and schedule.sorts_blocks(call, grid):
        band = visibility.band_of(call.options, call.arrays).mirrored()
        inputs["sorted_blocks"] = segments.slowest_first(
            ranges, band, config.block_kv, config.warpgroups
        )
    problem = Sm90Problem(**vars(problem), order=order)
    counter = schedule.counter(call, grid)
    outputs = {**parts, "d_query": sums if sums_query else None, "counter": counter}
    results = launch(kernel, call.backend, config, grid, inputs, outputs, problem=problem)
    gradients = {name: _summed(call, results[name]) for name in parts}
    if sums_query:  # The kernel's `_in_thread_order` is its own inverse.
        dq = results["d_query"].reshape(*leading, -1, 4, 4, 2).swapaxes(-2, -3)
        dq = dq.reshape(sums.shape)[..., :head_size] * call.options.scale
        gradients["d_query"] = dq if scales is None else dq * jnp.exp2(-scales.mT[..., None])
    return gradients


def _scaling_p(rows: jax.Array, log2_scales: jax.Array) -> jax.Array:
    """A smaller row sum scales p, and so ds, at no cost to the kernel's loop."""
    padding = [(0, 0), (0, 0), (1, 1), (0, rows.shape[-1] - log2_scales.shape[-1])]
    return rows - jnp.pad(log2_scales[:, :, None], padding)


def query(call: Call) -> Arrays:
    config = configs_sm90.BACKWARD_QUERY.config(call.backend, call, ["d_query"])
    heads = call.arrays["query"].shape[2]
    grid = schedule.query_grid(call, heads, config.groups * config.block_q)
    outputs = {"d_qk": like(call.arrays["query"])}
    results = _one_side(call, "query", config, grid, schedule.query_order(grid, heads), outputs)
    return {"d_query": results["d_qk"]}


def key_value(call: Call, names: list[str]) -> Arrays:
    gradients: Arrays = {}
    in_kernel = {"d_key": "d_qk", "d_value": "d_value"}
    for together in [names] if configs_sm90.fuses_dk_dv(call) else [[name] for name in names]:
        config = configs_sm90.BACKWARD_KEY_VALUE.config(call.backend, call, together)
        grid, order, parts = _by_keys(call, config.groups * config.block_q)
        outputs = {in_kernel[name]: parts[name] for name in together}
        results = _one_side(call, "key", config, grid, order, outputs)
        gradients |= {name: _summed(call, results[in_kernel[name]]) for name in together}
    return gradients


def _one_side(
    call: Call,
    side: str,
    config: configs_sm90.RowsConfig,
    grid: tuple[int, ...],
    order: TileOrder,
    outputs: dict,
) -> Arrays:
    rows_are_keys, arrays = side == "key", call.arrays
    kernel = configs_sm90.BACKWARD_KEY_VALUE if rows_are_keys else configs_sm90.BACKWARD_QUERY
    inputs, problem = block_lists.arguments(
        call, config.block_q, config.block_kv, rows_are_keys=rows_are_keys, groups=config.groups
    )
    other = "query" if rows_are_keys else "key"
    inputs |= dict.fromkeys(["query", "key", "value"]) | {"rows": arrays["rows"]}
    inputs |= {"own_qk": arrays[side], "qk": arrays[other], "v": arrays[_SIDES[other]]}
    if "d_qk" in outputs:
        inputs |= {
            "own_v": arrays[_SIDES[side]],
            "ds_log2_scales": arrays.get(f"{side}_log2_scales"),
        }
    outputs = outputs | {"counter": schedule.counter(call, grid)}
    problem = Sm90Problem(**vars(problem), order=order)
    return launch(kernel, call.backend, config, grid, inputs, outputs, problem=problem)
