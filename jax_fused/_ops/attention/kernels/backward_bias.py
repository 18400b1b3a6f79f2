"""The gradient of a bias, in the bias's own shape. A program sums the tiles that share its part."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, store
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.backward import load_pair, load_rows, tile_gradients
from jax_fused._ops.attention.kernels.blocks import Sight, band_of, blocks_seen
from jax_fused._ops.attention.kernels.scores import Place, Terms


@triton.jit
def attention_backward_bias(
    grid: tl.constexpr,
    query: View,
    key: View,
    value: View,
    d_out: View,
    rows: View,
    sight: Sight,
    terms: Terms,
    d_bias: View,
    steps: tl.constexpr,
    problem: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """`grid` and `steps` both run over batch, heads, blocks of queries and blocks of keys."""
    work = tl.program_id(0)
    part = coordinates(grid, work)
    total = tl.zeros([tiles.queries, tiles.keys], tl.float32)
    for step in range(steps.total):
        within = coordinates(steps, step + work * 0)
        batch, head = part[0] * steps.shape[0] + within[0], part[1] * steps.shape[1] + within[1]
        first, block = (part[2] + within[2]) * tiles.queries, part[3] + within[3]
        band = band_of(sight, batch, problem)
        blocks = blocks_seen(sight, band, batch, first, tiles.queries, tiles.keys)
        if (blocks.start <= block) & (block < blocks.stop):
            query_at = first + tl.arange(0, tiles.queries)
            key_at = block * tiles.keys + tl.arange(0, tiles.keys)
            at = Place(batch, head, query_at[:, None], key_at[None, :], work)
            owned = load_pair(query, d_out, batch, query_at, head, tiles)
            visited = load_pair(key, value, batch, key_at, head // problem.group, tiles)
            saved = load_rows(rows, batch, head, at.query)
            total += tile_gradients(owned, visited, saved, sight, band, terms, at, problem, True)[1]

    if d_bias.layout.shape[2] == 1:
        total = tl.sum(total, 0, keep_dims=True)
    if d_bias.layout.shape[3] == 1:
        total = tl.sum(total, 1, keep_dims=True)
    in_queries = part[2] * tiles.queries + tl.arange(0, total.shape[0])[:, None]
    in_keys = part[3] * tiles.keys + tl.arange(0, total.shape[1])[None, :]
    store(d_bias, (part[0], part[1], in_queries, in_keys), total)
