"""Which of a shard's rows each of its groups owns. op.py names the arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused._gemm.rule import BASE
from jax_fused._op.checks import exceeds
from jax_fused._op.gather import is_index
from jax_fused._op.rule import Arrays

WEIGHTS = (*BASE, "a", "b", "bias")
PAIRED = ("w", "scales", "zeros", "b", "bias")  # Of `gate_up`, an op gets these as `[..., 2, I]`.
_MOST_COMPARISONS = 2**20  # Up to here, comparing every pair is quicker than a binary search.


class Groups(NamedTuple):
    edges: jax.Array  # [E + 1]: group e has the rows from edges[e] to edges[e + 1].
    # In a layer of experts, the rows are every token's choices, sorted by expert.
    experts: Any = None  # [tokens, choices], with -1 for none of this shard's.
    order: Any = None  # [rows]: each row's index in the flattened `experts`.


def _first(numbers: jax.Array) -> jax.Array:
    return numbers[:1].sum(dtype=jnp.int32)  # There may be none.


def count_below(ascending: jax.Array, limits: jax.Array) -> jax.Array:
    """For each limit. Unlike `jnp.searchsorted`, it takes a symbolic length."""
    if exceeds(ascending.size * limits.size, _MOST_COMPARISONS):
        return jnp.searchsorted(ascending, limits, method="scan_unrolled").astype(jnp.int32)
    return (ascending[:, None] < limits[None]).sum(0, dtype=jnp.int32)


def of_rows(arrays: Arrays) -> Groups:
    start = arrays["starts"][:1]
    stops = jax.lax.cummax(jnp.maximum(arrays["stops"], start))  # Those of padding are 0.
    edges = jnp.concatenate([start, stops]) if start.size else jnp.zeros(1, jnp.int32)
    return Groups((edges - _first(arrays["row_numbers"]) + 1).clip(0, arrays["x"].shape[0]))


def of_tokens(arrays: Arrays) -> Groups:
    numbers, chosen = arrays["expert_numbers"], arrays["chosen_numbers"]
    experts = jax.lax.collapse(chosen, 0, -1) - _first(numbers)
    experts = jnp.where(is_index(experts, numbers) & (_first(numbers) > 0), experts, -1)
    last = jnp.asarray(numbers.shape[0], jnp.int32)
    keys = jnp.where(experts < 0, last, experts).ravel()
    keys, order = jax.lax.sort_key_val(keys, jnp.arange(keys.size, dtype=jnp.int32))
    edges = count_below(keys, jnp.arange(numbers.shape[0] + 1, dtype=jnp.int32))
    return Groups(edges, experts, order)


def only_on_first(numbers: jax.Array, arrays: Arrays, name: str) -> Arrays:
    """Zeroes an array on all shards but the first along the axis that has those `numbers`.

    It then enters their sum once.
    """
    return arrays | {
        x: jnp.where((numbers[:1] == 1).all(), arrays[x], 0) for x in arrays.keys() & {name}
    }


def projections(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """A layer's two sets of weights, each under the names of a grouped matmul."""
    gate_up, down = weights_of("gate_up", arrays), weights_of("down", arrays)
    paired = {
        name: jax.lax.collapse(gate_up[name], gate_up[name].ndim - 2)
        for name in PAIRED
        if name in gate_up
    }
    return gate_up | paired, only_on_first(arrays["hidden_numbers"], down, "bias")


def weights_of(projection: str, arrays: Arrays) -> Arrays:
    return {name: arrays[x] for name in WEIGHTS if (x := operand_name(projection, name)) in arrays}


def operand_name(projection: str, weight: str) -> str:
    """The grouped matmul's one projection is called ""."""
    return (projection or weight) if weight == "w" else f"{projection}_{weight}".lstrip("_")
