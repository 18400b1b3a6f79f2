"""Plans and launches the attention kernels for one shard. op.py has the shapes."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._abi.settings import Backend
from jax_fused._attention import reference
from jax_fused._attention import tiles as tables
from jax_fused._attention.options import Options
from jax_fused._op.rule import Arrays
from jax_fused._triton.arguments import Box, cdiv
from jax_fused._triton.launch import launch, like

_KERNELS = "jax_fused._attention.kernels"


@dataclasses.dataclass(frozen=True)
class Problem:
    """The constants that every attention kernel reads."""

    queries: int
    keys: int
    heads: int
    group: int
    scale: float
    is_causal: bool
    tf32: bool


def _problem(backend: Backend, options: Options, query: jax.Array, key: jax.Array) -> Problem:
    _, queries, key_heads, group, _ = query.shape
    tf32 = backend.uses_tf32(query.dtype, options.precision)
    return Problem(
        queries, key.shape[1], key_heads * group, group, options.scale, options.is_causal, tf32
    )


def forward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
) -> Arrays:
    problem = _problem(backend, options, query, key)
    batch, queries, key_heads, group, head_size = query.shape
    inputs = {"query": jax.lax.collapse(query, 2, 4), "key": key, "value": value}
    rows = jax.ShapeDtypeStruct((batch, problem.heads, queries), jnp.float32)
    outputs = {"out": like(inputs["query"]), "row_max": rows, "log2_sum": rows}
    fits_hopper = backend.fits_hopper(query.dtype, head_size)
    results = (_forward_hopper if fits_hopper else _forward)(backend, problem, inputs, outputs)
    out = results.pop("out").reshape(query.shape)
    saved = {name: x.reshape(batch, key_heads, group, queries) for name, x in results.items()}
    return {"out": out, "log_sum_exp": reference.log_sum_exp(options, **saved), **saved}


def _forward(backend: Backend, problem: Problem, inputs: Arrays, outputs: dict) -> Arrays:
    query = inputs["query"]
    tiles = tables.portable_tiles("forward", backend.target, query.dtype, query.shape[-1])
    return launch(
        f"{_KERNELS}.forward:attention_forward",
        backend,
        grid=(query.shape[0], problem.heads, cdiv(problem.queries, tiles.queries)),
        inputs=inputs,
        outputs=outputs,
        constants={"problem": problem, "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
    )


def _forward_hopper(backend: Backend, problem: Problem, inputs: Arrays, outputs: dict) -> Arrays:
    batch, keys, _, head_size = inputs["key"].shape
    tiles = tables.hopper_tiles(head_size)
    heads = batch * problem.heads
    key_value_bytes = 2 * keys * head_size * inputs["key"].dtype.itemsize
    section = tables.heads_per_section(heads, problem.group, key_value_bytes)
    query_box, key_box = Box(64, tiles.head, row_axis=1), Box(tiles.keys, tiles.head, row_axis=1)
    return launch(
        f"{_KERNELS}.hopper_forward:attention_forward_hopper",
        backend,
        grid=(heads // section, cdiv(problem.queries, tiles.queries), section),
        inputs=inputs,
        outputs=outputs,
        constants={"problem": problem, "tiles": tiles},
        warps=tiles.warps,
        boxes={"query": query_box, "key": key_box, "value": key_box, "out": query_box},
        persistent=True,
    )


def backward(
    backend: Backend,
    options: Options,
    wanted: Collection[str],
    *,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    out: jax.Array,
    d_out: jax.Array,
    d_log_sum_exp: jax.Array,
    **rows: jax.Array,
) -> Arrays:
    problem = _problem(backend, options, query, key)
    batch, _, key_heads, head_size = key.shape
    rows["row_offset"] = reference.row_offset(out, d_out, d_log_sum_exp)
    inputs = {
        "query": jax.lax.collapse(query, 2, 4),
        "key": key,
        "value": value,
        "d_out": jax.lax.collapse(d_out, 2, 4),
        **{name: jax.lax.collapse(x, 1, 3) for name, x in rows.items()},
    }
    tiles = tables.portable_tiles("backward_query", backend.target, key.dtype, head_size)
    d_query = launch(
        f"{_KERNELS}.backward:attention_backward_query",
        backend,
        grid=(batch, problem.heads, cdiv(problem.queries, tiles.queries)),
        inputs=inputs,
        outputs={"d_query": like(inputs["query"])},
        constants={"problem": problem, "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
    )["d_query"]
    tiles = tables.portable_tiles("backward_key_value", backend.target, key.dtype, head_size)
    gradients = launch(
        f"{_KERNELS}.backward:attention_backward_key_value",
        backend,
        grid=(batch, key_heads, cdiv(problem.keys, tiles.keys)),
        inputs=inputs,
        outputs={"d_key": like(key), "d_value": like(value)},
        constants={"problem": problem, "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
    )
    return {"d_query": d_query.reshape(query.shape), **gradients}
