"""Greedy generation from a Llama model, with a paged cache and an adapter for each sequence."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from llama import Llama

PAGE_SIZE = 16


class Batch(NamedTuple):
    """What a server would change as requests come and go. No change of values recompiles."""

    page_table: jax.Array  # [batch, max_pages], with -1 where a sequence has no page.
    lengths: jax.Array  # [batch], with the tokens of this step.
    adapter_ids: jax.Array  # [batch]


def generate(
    model: Llama,
    weights: dict,
    stacks: dict,
    prompts: Sequence[Sequence[int]],
    adapter_ids: Sequence[int],
    count: int,
) -> np.ndarray:
    """The next `count` tokens of each prompt. `stacks` are those of adapter_stack.py."""
    lengths = np.array([len(prompt) for prompt in prompts])
    table, pages = _allocate(lengths + count - 1)
    layers, _, features = weights["layers"]["self_attn.k_proj.weight"].shape
    head_size = 2 * len(model.rope_frequencies)
    # One pool for all layers. Slicing a layer's own out of a stack would copy it in every step.
    shape = (layers * pages, PAGE_SIZE, features // head_size, head_size)
    pools = tuple(jnp.zeros(shape, weights["embedding"].dtype) for _ in "kv")

    tokens = jnp.array([[0] * (lengths.max() - len(prompt)) + list(prompt) for prompt in prompts])
    batch, columns = Batch(*map(jnp.asarray, (table, lengths, adapter_ids))), []
    for _ in range(count):
        tokens, pools, batch = _step(model, weights, stacks, tokens, pools, batch)
        columns.append(tokens)
    return np.concatenate(jax.device_get(columns), 1)


def _allocate(capacities: np.ndarray) -> tuple[np.ndarray, int]:
    """Hands pages out in the order in which growing sequences would ask for them."""
    is_needed = np.arange(math.ceil(capacities.max() / PAGE_SIZE))[:, None] * PAGE_SIZE < capacities
    table = np.where(is_needed, is_needed.cumsum().reshape(is_needed.shape) - 1, -1).T
    return table, int(is_needed.sum())


@functools.partial(jax.jit, static_argnums=0, donate_argnames="pools")
def _step(
    model: Llama, weights: dict, stacks: dict, tokens: jax.Array, pools: tuple, batch: Batch
) -> tuple[jax.Array, tuple, Batch]:
    """Takes the last tokens of each sequence. A shorter one is padded on the left."""
    positions = batch.lengths[:, None] + jnp.arange(-tokens.shape[1], 0)
    layers = len(weights["layers"]["input_layernorm.weight"])

    def through_layer(carry: tuple, own: tuple) -> tuple[tuple, None]:
        (stream, pools), (layer, stacks, first_page) = carry, own
        where = jnp.where(batch.page_table < 0, -1, batch.page_table + first_page), batch.lengths

        def project(name: str, x: jax.Array) -> jax.Array:
            if name not in stacks:
                return model.project(layer, {}, name, x)
            return jax_fused.multi_lora_matmul(
                x,
                layer[f"{name}.weight"],
                stacks[name].a,
                stacks[name].b,
                batch.adapter_ids,
                scale=stacks[name].scale,
                bias=layer.get(f"{name}.bias"),
                implementation=model.implementation,
            )

        def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            nonlocal pools
            query, key = model.rotate(query, positions), model.rotate(key, positions)
            pools = jax_fused.append_to_pages(key, value, *pools, *where)
            return jax_fused.paged_attention(
                query, *pools, *where, implementation=model.implementation
            )

        stream = model.layer(stream, layer, project, attend)
        return (stream, pools), None

    per_layer = weights["layers"], stacks, jnp.arange(layers) * (len(pools[0]) // layers)
    (stream, pools), _ = jax.lax.scan(
        through_layer, (weights["embedding"][tokens], pools), per_layer
    )
    following = model.logits(weights, stream[:, -1:]).argmax(-1)
    return following, pools, batch._replace(lengths=batch.lengths + 1)
