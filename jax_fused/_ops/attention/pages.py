"""Attention over pages, in terms of the dense op. rule.py has the shapes.

The forward kernel reads pages where they lie. All else gathers each sequence's pages first.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._op.gather import is_index, rows_or_zeros
from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import launch_backward, launch_forward, reference, visibility
from jax_fused._ops.attention.options import Options
from jax_fused._runtime.settings import Backend

POOLS = {"key_pages": "key", "value_pages": "value"}  # With the dense op's name for each.


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    renamed = {POOLS.get(name, name): x for name, x in arrays.items()}
    return launch_forward.forward(backend, options, wanted, **renamed)


def reference_forward(options: Options, **arrays: jax.Array) -> Arrays:
    return reference.forward(options, **_gathered(options, arrays))


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    dense_names = {f"d_{pool}": f"d_{name}" for pool, name in POOLS.items()}
    dense_wanted = [dense_names.get(name, name) for name in wanted]
    dense = launch_backward.backward(backend, options, dense_wanted, **_gathered(options, arrays))
    return dense | {
        name: _summed_by_page(dense[own], arrays["page_table"], arrays[name.removeprefix("d_")])
        for name, own in dense_names.items()
        if name in wanted
    }


def _gathered(options: Options, arrays: Arrays) -> Arrays:
    """The dense op's arrays. A page that does not exist is zeros, behind a mask."""
    dense = dict(arrays)
    table, keys = dense.pop("page_table"), arrays["key_pages"]
    for pool, name in POOLS.items():
        dense[name] = jax.lax.collapse(rows_or_zeros(dense.pop(pool), table), 1, 3)
    exists = jnp.repeat(is_index(table, keys), keys.shape[1], axis=1)
    dense["mask"] = exists[:, None, None, None]
    if visibility.is_decoding(dense):  # The dense op then zeroes them itself.
        return dense
    return visibility.zeroed_where_unseen(options, dense)


def _summed_by_page(gradient: jax.Array, table: jax.Array, pool: jax.Array) -> jax.Array:
    """Sequences may share a page. Unlike a scatter on a GPU, this adds in a fixed order."""
    ids, order = jax.lax.sort_key_val(table.ravel(), jnp.arange(table.size, dtype=jnp.int32))
    parts = gradient.reshape(table.size, *pool.shape[1:])[order].astype(jnp.float32)

    def add_within_page(earlier: tuple, later: tuple) -> tuple:
        return later[0], later[1] + jnp.where(earlier[0] == later[0], earlier[1], 0)

    _, sums = jax.lax.associative_scan(add_within_page, (ids[:, None, None, None], parts))
    is_last = jnp.append(ids[1:] != ids[:-1], True)
    at = jnp.zeros_like(pool).at[jnp.where(is_last, ids, -1)]
    return at.set(sums.astype(pool.dtype), mode="drop", wrap_negative_indices=False)
