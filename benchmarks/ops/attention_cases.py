"""Attention beside cuDNN."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_fused
from harness.case import Arrays, Case, normal, packed_ids
from harness.measure import checked_error
from harness.passes import widened
from jax_fused._runtime.settings import override_settings

_CHECKED_QUERIES = 16


def _jax_attention(segment_ids: Any = None, **arguments: Any) -> jax.Array:
    if segment_ids is not None:
        arguments["mask"] = (segment_ids[:, :, None] == segment_ids[:, None])[:, None]
    return jax.nn.dot_product_attention(**arguments)


def _portable_attention(**arguments: Any) -> jax.Array:
    with override_settings(portable_only=True):
        return jax_fused.dot_product_attention(**arguments)


def attention_case(
    name: str,
    sizes: tuple[int, ...],
    *,
    trains: bool = True,
    is_packed: bool = False,
    **options: Any,
) -> Case:
    batch, queries, keys, heads, key_heads, head_size = sizes
    options.setdefault("is_causal", True)

    def make_inputs() -> Arrays:
        return {
            "query": normal(0, batch, queries, heads, head_size),
            "key": normal(1, batch, keys, key_heads, head_size),
            "value": normal(2, batch, keys, key_heads, head_size),
        } | ({"segment_ids": jnp.asarray(packed_ids(keys))} if is_packed else {})

    def reference(**arrays: jax.Array) -> jax.Array:
        one = jax.checkpoint(lambda x: _jax_attention(**x, **options))
        sequences = {name: x[:, None] for name, x in arrays.items()}
        return jax.lax.map(one, sequences)[:, 0]  # One sequence's scores at a time.

    peer = "cudnn" if jax.default_backend() == "gpu" else "xla"
    ours = functools.partial(jax_fused.dot_product_attention, **options)
    return Case(
        name=f"attention, {name}",
        shape=f"B {batch}, T {queries}, S {keys}, N {heads}, K {key_heads}, H {head_size}",
        make_inputs=make_inputs,
        reference=reference,
        ours=ours,
        peer_name={"cudnn": "cuDNN", "xla": "XLA"}[peer],
        peer=functools.partial(_jax_attention, implementation=peer, **options),
        trained=("query", "key", "value") if trains else (),
        variants={"portable": functools.partial(_portable_attention, **options)},
        training_variants={"deterministic": functools.partial(ours, deterministic_backward=True)},
    )


def check_last_queries(name: str, results: tuple, arrays: Arrays, d_out: jax.Array) -> None:
    """Checks both passes of a causal sequence whose scores would be too many for plain JAX."""
    out, (gradients,) = results
    last = out[:, -_CHECKED_QUERIES:], gradients["query"][:, -_CHECKED_QUERIES:]
    checked_error(name, last, _last_queries(arrays, d_out))


@jax.jit
def _last_queries(arrays: Arrays, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    query, key, value = widened([arrays[name] for name in ("query", "key", "value")])
    ids, first = arrays.get("segment_ids"), query.shape[1] - _CHECKED_QUERIES

    def attend(query: jax.Array) -> jax.Array:
        return jax_fused.dot_product_attention(
            query,
            key,
            value,
            is_causal=True,
            query_offset=first,
            segment_ids=None if ids is None else (ids[:, first:], ids),
            implementation="xla",
        )

    out, pull_back = jax.vjp(attend, query[:, first:])
    return out, pull_back(widened(d_out[:, first:]))[0]
