"""Decoding, dense and paged, and a different adapter for each token, with their peers."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from harness.case import Arrays, Case, normal

HEADS, KEY_HEADS, HEAD_SIZE = 32, 8, 128


def _dense(attend: Callable, lengths: jax.Array | None = None, **arguments: Any) -> jax.Array:
    return attend(**arguments, key_value_seq_lengths=lengths)


def _jax_dense(implementation: str, **arrays: jax.Array) -> jax.Array:
    return _dense(jax.nn.dot_product_attention, **arrays, implementation=implementation)


def _gather_pages(page_table: jax.Array, **arrays: jax.Array) -> Arrays:
    for name in ("key", "value"):
        arrays[name] = jax.lax.collapse(arrays.pop(f"{name}_pages")[page_table], 1, 3)
    return arrays


def _jax_paged(implementation: str, **arrays: jax.Array) -> jax.Array:
    return _jax_dense(implementation, **_gather_pages(**arrays))


def ragged_lengths(batch: int, keys: int) -> np.ndarray:
    """Log-normal, about an eighth of the cache. The first sequence fills it."""
    drawn = np.random.default_rng(0).lognormal(np.log(keys / 8), 1, batch - 1)
    return np.append(keys, drawn.clip(1, keys)).astype(np.int32)


def decode_case(
    kind: str,
    batch: int,
    keys: int,
    lengths: np.ndarray | None = None,
    page_size: int = 0,
    queries: int = 1,
) -> Case:
    def make_inputs() -> Arrays:
        arrays = {"query": normal(0, batch, queries, HEADS, HEAD_SIZE)}
        suffix, outer = "", (batch, keys)
        if lengths is not None:
            arrays["lengths"] = jnp.asarray(lengths)
        if page_size:
            suffix, outer = "_pages", (batch * keys // page_size, page_size)
            shuffled = jax.random.permutation(jax.random.key(3), outer[0])
            arrays["page_table"] = shuffled.reshape(batch, -1)
        for seed, name in enumerate(["key", "value"], 1):
            arrays[name + suffix] = normal(seed, *outer, KEY_HEADS, HEAD_SIZE)
        return arrays

    plain = _jax_paged if page_size else _jax_dense
    dense = functools.partial(_dense, jax_fused.dot_product_attention)
    peer = "cuDNN" if jax.default_backend() == "gpu" else "XLA"
    return Case(
        name=f"decode, batch {batch}, {kind}",
        shape=f"S {keys}, N {HEADS}, K {KEY_HEADS}, H {HEAD_SIZE}",
        make_inputs=make_inputs,
        reference=functools.partial(plain, "xla"),
        ours=jax_fused.paged_attention if page_size else dense,
        peer_name=f"gather and {peer}" if page_size else peer,
        peer=functools.partial(plain, peer.lower()),
        trained=(),
    )


def prefill_case(batch: int, queries: int, keys: int) -> Case:
    """The peer is our dense kernel, since `jax.nn` cannot align the causal mask with the end."""
    full = np.full(batch, keys, np.int32)
    decode = decode_case("", batch, keys, full, page_size=16, queries=queries)

    def gathered(implementation: str | None, **arrays: jax.Array) -> jax.Array:
        options = {"is_causal": True, "query_offset": keys - queries}
        attend = functools.partial(jax_fused.dot_product_attention, implementation=implementation)
        return _dense(attend, **_gather_pages(**arrays), **options)

    return dataclasses.replace(
        decode,
        name="attention, paged prefill",
        shape=f"B {batch}, T {queries}, {decode.shape}",
        reference=functools.partial(gathered, "xla"),
        peer_name="gather and our dense kernel",
        peer=functools.partial(gathered, None),
    )


def cached_bytes(arrays: Arrays) -> int:
    """Of the keys and values that a decoding case must read."""
    tokens = arrays["lengths"].sum() if "lengths" in arrays else np.prod(arrays["key"].shape[:2])
    return int(tokens) * 2 * KEY_HEADS * HEAD_SIZE * arrays["query"].itemsize


def _gathered(x: jax.Array, w: jax.Array, adapter_ids: jax.Array, **pair: jax.Array) -> jax.Array:
    hidden = jnp.einsum("mk,mkr->mr", x, pair["a"][adapter_ids])
    return x @ w + jnp.einsum("mr,mrn->mn", hidden, pair["b"][adapter_ids])


def _one_hot(x: jax.Array, w: jax.Array, adapter_ids: jax.Array, **pair: jax.Array) -> jax.Array:
    is_own = jax.nn.one_hot(adapter_ids, len(pair["a"]), dtype=x.dtype)
    hidden = jnp.einsum("mk,ekr->mer", x, pair["a"]) * is_own[..., None]
    return x @ w + jnp.einsum("mer,ern->mn", hidden, pair["b"])


def _sorted(x: jax.Array, w: jax.Array, adapter_ids: jax.Array, **pair: jax.Array) -> jax.Array:
    order, sizes = jnp.argsort(adapter_ids), jnp.bincount(adapter_ids, length=len(pair["a"]))
    update = jax.lax.ragged_dot(jax.lax.ragged_dot(x[order], pair["a"], sizes), pair["b"], sizes)
    return x @ w + update[jnp.argsort(order)]


def multi_lora_case(tokens: int, adapters: int, width: int = 4096, rank: int = 16) -> Case:
    return Case(
        name=f"{adapters} adapters, {tokens} tokens",
        shape=f"K {width}, N {width}, rank {rank}",
        make_inputs=lambda: {
            "x": normal(0, tokens, width),
            "w": normal(1, width, width, scale=width**-0.5),
            "a": normal(2, adapters, width, rank, scale=width**-0.5),
            "b": normal(3, adapters, rank, width, scale=rank**-0.5),
            "adapter_ids": jax.random.randint(jax.random.key(4), tokens, 0, adapters),
        },
        reference=_one_hot,
        ours=jax_fused.multi_lora_matmul,
        peer_name="gather",
        peer=_gathered,
        trained=("x", "a", "b"),
        variants={"one-hot": _one_hot, "ragged_dot": _sorted},
    )


def decoding(small: bool) -> Iterator[Case]:
    batch, keys = (2, 512) if small else (32, 8192)
    full = np.full(batch, keys, np.int32)
    yield decode_case("dense", batch, keys)
    yield decode_case("full lengths", batch, keys, full)
    yield decode_case("ragged lengths", batch, keys, ragged_lengths(batch, keys))
    yield from (decode_case(f"pages of {size}", batch, keys, full, size) for size in (16, 64))
    yield decode_case("dense", 1, 4 * keys)


def adapters(small: bool) -> Iterator[Case]:
    if small:
        yield multi_lora_case(32, 4, width=256)
    else:
        yield from (multi_lora_case(tokens, 32) for tokens in (16, 256, 8192))
