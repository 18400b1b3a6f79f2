"""The grouped matmul and the layer of experts in plain JAX. op.py has the shapes.

Groups are cut into tiles of their average size, and each tile gets a copy of its weight. So there
are at most twice as many tiles as groups, and one batched matmul does at most twice the work.
"""

import functools
import math

import jax
import jax.numpy as jnp

from jax_fused._gemm import reference as gemm
from jax_fused._gemm.options import Options
from jax_fused._gemm.rule import BASE
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.gather import rows_or_zeros
from jax_fused._op.rule import Arrays
from jax_fused._ops.grouped.groups import (
    WEIGHTS,
    count_below,
    of_rows,
    of_tokens,
    only_on_first,
    projections,
)
from jax_fused._ops.grouped.options import GPT_OSS_LIMIT, GPT_OSS_SLOPE, Gating, LayerOptions


def forward(options: Options, **arrays: jax.Array) -> Arrays:
    weights = only_on_first(arrays["input_numbers"], arrays, "bias")
    return _matmul(options, of_rows(arrays).edges, arrays["x"], weights)


def layer(options: LayerOptions, **arrays: jax.Array) -> Arrays:
    x, weights = arrays["x"], arrays["expert_weights"]
    (edges, experts, order), (gate_up, down) = of_tokens(arrays), projections(arrays)
    wide, rows = wide_dtype(x.dtype), math.prod(weights.shape)

    def unsorted(matrix: jax.Array) -> jax.Array:
        return _placed(matrix, order, rows).reshape(*weights.shape, matrix.shape[1])

    # The gradient of a gather by token would add in no fixed order, and in x's dtype.
    copies = jnp.broadcast_to(x.astype(wide)[..., None, :], (*weights.shape, x.shape[-1]))
    by_expert = rows_or_zeros(copies.reshape(rows, x.shape[-1]), order).astype(x.dtype)
    total = _matmul(options, edges, by_expert, gate_up)["y"]
    gate, up = jnp.split(total.astype(wide), 2, -1)
    hidden = gated(gate, up, options.gating).astype(x.dtype)
    parts = unsorted(_matmul(options.of_down, edges, hidden, down)["y"])
    weights = jnp.where(experts.reshape(weights.shape) >= 0, weights.astype(wide), 0)
    return {
        "out": (parts.astype(wide) * weights[..., None]).sum(-2).astype(x.dtype),
        "total": unsorted(total).reshape(*weights.shape, 2, hidden.shape[1]),
    }


def gated(gate: jax.Array, up: jax.Array, gating: Gating) -> jax.Array:
    if gating != "gpt_oss":
        return (jax.nn.silu if gating == "silu" else jax.nn.gelu)(gate) * up
    # As in PyTorch, a value at the limit has its whole gradient. `jnp.clip` would halve it.
    gate = jnp.where(gate > GPT_OSS_LIMIT, GPT_OSS_LIMIT, gate)
    up = jnp.where(jnp.abs(up) > GPT_OSS_LIMIT, jnp.sign(up) * GPT_OSS_LIMIT, up)
    return gate * jax.nn.sigmoid(GPT_OSS_SLOPE * gate) * (up + 1)


def _matmul(options: Options, edges: jax.Array, x: jax.Array, weights: Arrays) -> Arrays:
    groups, rows = _tiles(edges, x.shape[0])

    def of_each_tile(name: str) -> jax.Array:
        array = weights[name]
        if name in BASE and "scales" in weights:
            return rows_or_zeros(array, groups)
        # Widened first, so that the tiles' gradients are not added up in 16 bits.
        return rows_or_zeros(array.astype(wide_dtype(array.dtype)), groups).astype(array.dtype)

    own = {name: of_each_tile(name) for name in WEIGHTS if name in weights}
    results = jax.vmap(functools.partial(gemm.forward, options))(x=rows_or_zeros(x, rows), **own)
    return {name: _placed(tiles, rows, x.shape[0]) for name, tiles in results.items()}


def _tiles(edges: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Each tile's group and rows. What it does not need of either is out of range."""
    count = edges.shape[0] - 1
    height = length // jax.core.max_dim(count, 1) + 1
    slots = jnp.arange(jax.core.min_dim(length, length // height + count), dtype=jnp.int32)
    tile_edges = jnp.pad(jnp.cumsum(-(-jnp.diff(edges) // height), dtype=jnp.int32), (1, 0))
    groups = count_below(tile_edges[1:], slots + 1)
    first = edges[groups] + (slots - tile_edges[groups]) * height
    rows = first[:, None] + jnp.arange(height, dtype=jnp.int32)
    return groups, jnp.where(rows < rows_or_zeros(edges[1:], groups)[:, None], rows, -1)


def _placed(values: jax.Array, rows: jax.Array, length: int) -> jax.Array:
    """A matrix that has the `values` in these `rows`, and zeros elsewhere."""
    zeros = jnp.zeros_like(values, shape=(length, values.shape[-1]))
    if values.size == 0:  # JAX refuses to index an empty axis.
        return zeros
    # Unlike that of `set`, the gradient of `add` is a plain gather.
    return zeros.at[rows].add(values, mode="drop", wrap_negative_indices=False)
