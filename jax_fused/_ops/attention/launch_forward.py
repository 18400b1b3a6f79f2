"""Plans and launches attention's forward kernels for one shard. op.py has the shapes."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import Box, cdiv
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import hopper_tiles, reference, visibility
from jax_fused._ops.attention.hopper_tiles import GROUP_ROWS
from jax_fused._ops.attention.launch_decode import decode
from jax_fused._ops.attention.options import Options
from jax_fused._ops.attention.problem import KERNELS, Call
from jax_fused._ops.attention.tiles import portable_tiles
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
    if visibility.is_decoding(arrays):
        results = decode(call, outputs)
    else:
        results = (_hopper if call.fits_hopper else _portable)(call, outputs)
    by_row = {
        x: results[x].reshape(batch, key_heads, group, queries) for x in ("row_max", "row_sum")
    }
    shape = (batch, queries, key_heads, group, value_size)
    by_feature = {x: results[x].reshape(shape) for x in ("out", "out_low") if x in results}
    return by_row | by_feature | {"log_sum_exp": reference.log_sum_exp(call.unit, **by_row)}


def _portable(call: Call, outputs: dict) -> Arrays:
    batch, queries, heads, _ = outputs["out"].shape
    tiles = portable_tiles("forward", call)
    inputs, problem = call.arguments(tiles.queries, whole_tiles=True)
    return launch(
        f"{KERNELS}.forward:attention_forward",
        call.backend,
        grid=(batch, heads, cdiv(queries, tiles.queries)),
        inputs=inputs | {"sinks": call.arrays.get("sinks")},
        outputs=outputs,
        constants={"problem": problem, "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
        only_kept=["out_low"],
    )


def _hopper(call: Call, outputs: dict) -> Arrays:
    batch, queries, heads, _ = outputs["out"].shape
    tiles = hopper_tiles.forward_tiles(call)
    inputs, problem = call.arguments(GROUP_ROWS, whole_tiles=True)
    key_value_bytes = call.arrays["key"].shape[1] * sum(call.head_sizes) * call.dtype.itemsize
    section = hopper_tiles.heads_per_section(batch * heads, problem.group, key_value_bytes)
    grid = (batch * heads // section, section, cdiv(queries, tiles.groups * GROUP_ROWS))
    promoted = None
    if tiles.promotion_blocks and not tiles.staging_tiles:
        shape = (batch, heads, cdiv(queries, GROUP_ROWS), GROUP_ROWS * tiles.value_head)
        promoted = jax.ShapeDtypeStruct(shape, call.dtype)
    return launch(
        f"{KERNELS}.hopper_forward:attention_forward_hopper",
        call.backend,
        grid=grid,
        inputs=inputs | {"sinks": call.arrays.get("sinks")},
        outputs=outputs | {"promoted": promoted, "counter": hopper_tiles.counter(grid)},
        constants={"problem": problem, "tiles": tiles},
        warps=4,
        boxes={
            "query": Box(GROUP_ROWS, tiles.head, row_axis=1),
            "key": Box(tiles.columns, tiles.head, row_axis=1),
            "value": Box(tiles.columns, tiles.value_head, row_axis=1),
            **dict.fromkeys(["out", "out_low"], Box(GROUP_ROWS, tiles.value_head, row_axis=1)),
        },
        persistent=True,
        zeroed=["counter"],
        only_kept=["out_low"],
    )
