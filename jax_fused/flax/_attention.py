"""`dot_product_attention` under the keywords of Flax's attention layers."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jax_fused

_FROM_THE_LAYER = ("mask", "dropout_rate", "dropout_key", "broadcast_dropout", "precision")


def make_attention_fn(**options: Any) -> Callable[..., jax.Array]:
    """`attention_fn` with options of `dot_product_attention`, such as `local_window_size`.

    Unlike with `functools.partial`, the `is_causal=False` that NNX passes by default does not undo
    an `is_causal=True` here.
    """
    known = list(inspect.signature(jax_fused.dot_product_attention).parameters)[3:]
    known = [name for name in known if name not in (*_FROM_THE_LAYER, "bias", "return_residual")]
    if strays := [name for name in options if name not in known]:
        raise ValueError(
            f"make_attention_fn takes no {strays[0]}. Give masks, dropout and precision to the "
            f"layer. It takes {', '.join(known)}."
        )
    return functools.partial(attention_fn, options=options)


# Linen passes only the keywords that it finds in the signature, so each is spelt out.
def attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: jax.typing.DTypeLike | None = None,
    precision: Any = None,
    is_causal: bool = False,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable | None = None,
    attn_weights_value_einsum: Callable | None = None,
    options: Mapping[str, Any] | None = None,
) -> jax.Array:
    """The `attention_fn` of `nnx.MultiHeadAttention` or Linen's `MultiHeadDotProductAttention`.

    The arguments are Flax's, with any number of batch dimensions. `options` is for
    `make_attention_fn`. The softmax is always float32, a row that sees no key gives 0, and dropout
    picks other weights than Flax's own does.

    One query with a mask is a decoding step. It stands at the last key that the mask keeps, and
    the cache is not read past that.
    """
    del force_fp32_for_softmax
    if module is not None:
        raise ValueError("sow_weights=True needs the attention weights, which are never formed.")
    if qk_attn_weights_einsum or attn_weights_value_einsum:
        raise ValueError("A fused kernel cannot call the layer's own einsums. Leave them out.")
    batch, dtype = query.shape[:-3], dtype or jnp.result_type(query, key, value)
    arrays = {"query": query, "key": key, "value": value}
    arrays = {name: _batched(name, x.astype(dtype), batch) for name, x in arrays.items()}
    if bias is not None:
        arrays["bias"] = _batched("bias", bias, batch)
    if mask is not None:
        arrays["mask"] = _batched("mask", mask.astype(bool), batch)
    keywords = dict(options or {})
    keywords["is_causal"] = is_causal or keywords.get("is_causal", False)
    if mask is not None and query.shape[-3] == 1 and key.shape[-3] > 1:
        keywords = _of_a_step(arrays["mask"], arrays["key"]) | keywords
    out = jax_fused.dot_product_attention(
        arrays["query"],
        arrays["key"],
        arrays["value"],
        arrays.get("bias"),
        arrays.get("mask"),
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_key=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        **keywords,
    )
    return out.reshape(*batch, *out.shape[1:])


def _batched(name: str, array: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """With one batch dimension, which stays 1 for an array that all sequences share."""
    shape = (1,) * (len(batch) + 3 - array.ndim) + array.shape
    own, rest = shape[:-3], shape[-3:]
    if len(own) != len(batch) or any(x not in (1, y) for x, y in zip(own, batch, strict=True)):
        raise ValueError(f"{name} has shape {array.shape}, but query's batch is {batch}.")
    if math.prod(own) != 1:
        array, own = jnp.broadcast_to(array, batch + rest), batch
    return array.reshape(math.prod(own), *rest)


def _of_a_step(mask: jax.Array, key: jax.Array) -> dict[str, Any]:
    ends = jnp.where(mask, jnp.arange(1, key.shape[1] + 1, dtype=jnp.int32), 0).max((1, 2, 3))
    ends = jnp.broadcast_to(ends, key.shape[:1])
    return {"key_value_seq_lengths": ends, "query_offset": ends - 1}
