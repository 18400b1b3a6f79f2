"""Two whole models with random weights, and the ways to train each in plain JAX."""

import dataclasses
import functools
import pathlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_fused
from harness.case import normal, packed_ids
from ops import scan_cases
from ops.adapter_cases import KINDS
from ops.cross_entropy import plain_loss

sys.path.append(str(pathlib.Path(__file__).parents[2] / "examples"))
import llama

_LONGEST_DOCUMENT = 2048


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    shape: str
    make_inputs: Callable[[], tuple[Any, Any]]  # What is trained, and the rest.
    ours: Callable[[Any, Any], jax.Array]  # The loss.
    reference: Callable[[Any, Any], jax.Array]  # In float32. It recomputes, to fit in memory.
    peers: dict[str, Callable[[Any, Any], jax.Array]]


def llama_architecture(head_size: int) -> llama.Llama:
    return llama.Llama(tuple(5e5 ** -np.arange(0, 1, 2 / head_size)), norm_epsilon=1e-5)


def _best_implementation(query: jax.Array) -> str:
    return "cudnn" if jax.default_backend() == "gpu" and query.dtype == jnp.bfloat16 else "xla"


def _with_a_mask(ids: np.ndarray, *heads: jax.Array) -> jax.Array:
    ids = jax.lax.optimization_barrier(jnp.asarray(ids))  # Or the mask would be a constant.
    mask, implementation = ids == ids.T, _best_implementation(heads[0])
    return jax.nn.dot_product_attention(
        *heads, mask=mask, is_causal=True, implementation=implementation
    )


def _as_a_padded_batch(ids: np.ndarray, *heads: jax.Array) -> jax.Array:
    """Each document gets a row, whose padding cuDNN skips."""
    _, starts, lengths = np.unique(ids, return_index=True, return_counts=True)
    width, lengths = min(_LONGEST_DOCUMENT, ids.size), lengths.astype(np.int32)
    places = np.arange(width)
    rows = np.where(places < lengths[:, None], starts[:, None] + places, ids.size)
    out = jax.nn.dot_product_attention(
        *(x[0].at[rows].get(mode="fill", fill_value=0, unique_indices=True) for x in heads),
        is_causal=True,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation=_best_implementation(heads[0]),
    )
    return out.at[ids, np.arange(ids.size) - starts[ids]].get(unique_indices=True)


def _recomputed_batch(ids: np.ndarray, *heads: jax.Array) -> jax.Array:
    return jax.checkpoint(functools.partial(_as_a_padded_batch, ids))(*heads)


def _fused_attention(ids: np.ndarray, *heads: jax.Array) -> jax.Array:
    ids = jax.lax.optimization_barrier(jnp.asarray(ids))  # Or its spans would be constants.
    return jax_fused.dot_product_attention(*heads, is_causal=True, segment_ids=ids)


def _plain_lora(x: jax.Array, w: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return KINDS["LoRA"].plain["separate"](x, w, a.astype(x.dtype), b.astype(x.dtype))


def llama_layers(small: bool) -> Model:
    layers, tokens, heads, head_size, wide, words = (
        (2, 256, 4, 8, 48, 64) if small else (4, 8192, 32, 128, 14336, 128256)
    )
    width, rank, ids = heads * head_size, 16, packed_ids(tokens)
    model = llama_architecture(head_size)
    outputs = (width, width // 4, width // 4, width, wide, wide, width)
    shapes = dict(
        zip(llama.PROJECTIONS, zip([width] * 6 + [wide], outputs, strict=True), strict=True)
    )

    def make_inputs() -> tuple[list, dict]:
        seeds = iter(range(1000))

        def matrix(rows: int, columns: int, dtype: str = "bfloat16") -> jax.Array:
            return normal(next(seeds), rows, columns, scale=rows**-0.5, dtype=dtype)

        def adapter(rows: int, columns: int) -> tuple[jax.Array, jax.Array]:
            return matrix(rows, rank, "float32"), matrix(rank, columns, "float32") / 8

        norms = ["input_layernorm.weight", "post_attention_layernorm.weight"]
        weights = [
            dict.fromkeys(norms, jnp.ones(width, "bfloat16"))
            | {name: matrix(*shape) for name, shape in shapes.items()}
            for _ in range(layers)
        ]
        adapters = [{name: adapter(*shape) for name, shape in shapes.items()} for _ in weights]
        rest = {"weights": weights, "stream": normal(next(seeds), 1, tokens, width)}
        rest |= {"norm": jnp.ones(width, "bfloat16"), "head": matrix(width, words)}
        return adapters, rest | {
            "labels": jax.random.randint(jax.random.key(0), (1, tokens), 0, words)
        }

    def loss(
        matmul: Callable, output: Callable, attention: Callable, adapters: list, rest: dict
    ) -> jax.Array:
        def project(weights: dict, adapters: dict, name: str, x: jax.Array) -> jax.Array:
            return matmul(x, weights[name], *adapters[name])

        def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            rotated = (model.rotate(x, jnp.arange(tokens)) for x in (query, key))
            return attention(ids, *rotated, value)

        stream = rest["stream"]
        for own in zip(rest["weights"], adapters, strict=True):
            stream = model.layer(stream, own[0], functools.partial(project, *own), attend)
        last = model.norm(stream, rest["norm"])
        return output(last, rest["head"], rest["labels"], reduction="mean")

    plain = functools.partial(loss, _plain_lora, plain_loss)
    peers = {"cuDNN, padded documents": _as_a_padded_batch, "cuDNN, dense mask": _with_a_mask}
    return Model(
        "Llama layers with LoRA",
        f"{layers} layers of width {width}, rank {rank}, {tokens} packed tokens, {words} words",
        make_inputs,
        functools.partial(
            loss, jax_fused.lora_matmul, jax_fused.linear_cross_entropy, _fused_attention
        ),
        functools.partial(plain, _recomputed_batch),
        {name: functools.partial(plain, attend) for name, attend in peers.items()},
    )


def _plain_scan(chunk: int | None, *arrays: jax.Array, dt_bias: jax.Array, **_: Any) -> tuple:
    """It is recomputed in the backward pass, since every layer's states would not fit."""
    named = dict(zip(("x", "dt", "A", "B", "C", "D", "z"), arrays, strict=True), dt_bias=dt_bias)
    if chunk is None:
        return jax.checkpoint(scan_cases.associative_scan)(**named), None
    return scan_cases.chunked_scan(chunk, **named), None


def _plain_convolution(*arrays: jax.Array, **_: Any) -> tuple:
    return jax.checkpoint(scan_cases.shifted_sums)(*arrays), None


def mamba(small: bool) -> Model:
    layers, width, vocabulary, batch, length = (
        (2, 16, 32, 1, 64) if small else (48, 1024, 50280, 8, 2048)
    )

    def make_inputs() -> tuple[dict, jax.Array]:
        make = functools.partial(jax_fused.flax.Mamba, width, param_dtype=jnp.bfloat16)
        blocks = jax.vmap(lambda key: make(rngs=nnx.Rngs(key)))
        trained = {
            "blocks": blocks(jax.random.split(jax.random.key(0), layers)),
            "norms": jnp.ones((layers + 1, width), "bfloat16"),
            "embedding": normal(1, vocabulary, width, scale=width**-0.5),
        }
        return trained, jax.random.randint(jax.random.key(2), (batch, length + 1), 0, vocabulary)

    def loss(trained: dict, tokens: jax.Array, *, recomputes: bool = False) -> jax.Array:
        norm, embedding = llama_architecture(2).norm, trained["embedding"]

        def through_layer(stream: jax.Array, own: tuple) -> tuple[jax.Array, None]:
            return stream + own[0](norm(stream, own[1]).astype(embedding.dtype)), None

        stream = embedding[tokens[:, :-1]].astype(jnp.float32)
        layer = jax.checkpoint(through_layer) if recomputes else through_layer
        stream, _ = jax.lax.scan(layer, stream, (trained["blocks"], trained["norms"][:-1]))
        last = norm(stream, trained["norms"][-1]).astype(embedding.dtype)
        logits = jnp.matmul(last, embedding.T, preferred_element_type=jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def in_plain_jax(chunk: int | None, *inputs: Any, **options: bool) -> jax.Array:
        scan = functools.partial(_plain_scan, chunk)
        with mock.patch.multiple(jax_fused, selective_scan=scan, causal_conv1d=_plain_convolution):
            return loss(*inputs, **options)

    chunks = {f"XLA, chunks of {x}": x for x in ([16] if small else [16, 128])}
    chunks |= {"XLA associative scan": None}
    return Model(
        "Mamba",
        f"{layers} layers of width {width}, {batch} x {length} tokens",
        make_inputs,
        loss,
        functools.partial(in_plain_jax, 16, recomputes=True),
        {name: functools.partial(in_plain_jax, chunk) for name, chunk in chunks.items()},
    )
