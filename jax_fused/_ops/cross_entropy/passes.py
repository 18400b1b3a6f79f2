"""Both passes for one shard, a chunk of tokens at a time. op.py has the shapes.

The kernels and the reference differ only in their `Softmax`. XLA multiplies by its result.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._gemm.einsum import product
from jax_fused._gemm.formats import shape_of
from jax_fused._gemm.quantized import widened
from jax_fused._gemm.reference import project
from jax_fused._op.checks import exceeds
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays
from jax_fused._ops.cross_entropy.options import LossOptions

TRAINED = ("x", "w", "a", "b", "bias")
_BY_TOKEN = ("x", "labels", "factors")
_TILE = 128
_CHUNK_BYTES = 2**28
_MOST_TOKENS, _SYMBOLIC_TOKENS = 8192, 512
_FLOAT16_TOP = 14  # Gradients of the logits are scaled up to this exponent.


@dataclasses.dataclass(frozen=True)
class Softmax:
    # From a chunk's arrays to its `losses`. With `factors`, also to `d_logits` in x's dtype.
    function: Callable[[Arrays], Arrays]
    logit_bytes: int  # What it holds for each logit.
    # Whether XLA may have the tokens split over devices. Each chunk then takes some from all.
    interleaves: bool = False


def forward(
    softmax: Softmax, options: LossOptions, saved: Collection[str], arrays: Arrays
) -> Arrays:
    wide = wide_dtype(arrays["x"].dtype)
    factors = arrays.get("factors", jnp.ones_like(arrays["labels"], wide))
    losses, gradients = _one_pass(softmax, options, saved, arrays | {"factors": factors})
    results = {f"saved_{name}": x for name, x in gradients.items()}
    return results | {"losses": losses, "total": (factors * losses).sum()}


def backward(
    softmax: Softmax, options: LossOptions, wanted: Collection[str], arrays: Arrays
) -> Arrays:
    factors = arrays["factors"] * arrays["d_total"] if "d_total" in arrays else arrays["d_losses"]
    trained = [name for name in TRAINED if f"d_{name}" in wanted]
    losses, gradients = _one_pass(softmax, options, trained, arrays | {"factors": factors})
    gradients |= {"factors": losses * arrays["d_total"]} if "d_total" in arrays else {}
    return {f"d_{name}": x.astype(arrays[name].dtype) for name, x in gradients.items()}


def _one_pass(
    softmax: Softmax, options: LossOptions, trained: Collection[str], arrays: Arrays
) -> tuple[jax.Array, Arrays]:
    """The losses, and the gradients of their sum under the `factors`."""
    leading, words = arrays["labels"].shape, shape_of(arrays)[not options.transposed]
    tokens = {name: jax.lax.collapse(arrays[name], 0, len(leading)) for name in _BY_TOKEN}
    layer = {name: x for name, x in arrays.items() if name not in _BY_TOKEN}
    first = jax.lax.axis_index(options.axes) * words if options.axes else 0
    if options.axes and words * jax.lax.axis_size(options.axes) != options.vocabulary:
        is_word = first + jnp.arange(words) < options.vocabulary  # XLA has padded uneven shards.
        layer["padding"] = jnp.where(is_word, 0, -jnp.inf).astype(jnp.float32)
    step = functools.partial(_of_chunk, softmax, options, trained, first, layer)
    size = _chunk_size(softmax, trained, words, arrays["x"].shape[-1])
    by_token, sums = _over_chunks(step, tokens, size, softmax.interleaves, bool({*trained} - {"x"}))
    by_token = {name: x.reshape(*leading, *x.shape[1:]) for name, x in by_token.items()}
    return by_token.pop("losses"), by_token | sums


def _chunk_size(softmax: Softmax, trained: Collection[str], words: int, inputs: int) -> int:
    if any(map(jax.export.is_symbolic_dim, (words, inputs))):
        return _SYMBOLIC_TOKENS
    # Each chunk reads and writes w's gradient, which is four times this size.
    budget = max(_CHUNK_BYTES, words * inputs * ("w" in trained))
    fitting = budget // max(words * softmax.logit_bytes, 1)
    return min(max(1 << fitting.bit_length() >> 1, _TILE), _MOST_TOKENS)


def _over_chunks(
    step: Callable, tokens: Arrays, size: int, interleaves: bool, has_sums: bool
) -> tuple[Arrays, Arrays]:
    """`step` gives arrays by token, and arrays that are summed over the chunks."""
    length = tokens["labels"].shape[0]
    if exceeds(size + 1, length):
        return step(tokens)
    count = (length + size - 1) // size
    if not jax.export.is_symbolic_dim(length):
        size = math.ceil(length / count / _TILE) * _TILE

    def chunked(name: str, x: jax.Array) -> jax.Array:
        padding = [(0, count * size - length, 0)] + [(0, 0, 0)] * (x.ndim - 1)
        x = jax.lax.pad(x, jnp.asarray(-1 if name == "labels" else 0, x.dtype), padding)
        if interleaves:
            return x.reshape(size, count, *x.shape[1:]).swapaxes(0, 1)
        return x.reshape(count, size, *x.shape[1:])

    def joined(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(x.swapaxes(0, 1) if interleaves else x, 0, 2)[:length]

    def add(sums: Arrays, chunk: Arrays) -> tuple[Arrays, Arrays]:
        by_token, own = step(chunk)
        return jax.tree.map(jnp.add, sums, own), by_token

    chunks: Any = {name: chunked(name, x) for name, x in tokens.items()}
    if not has_sums:  # Where JAX differentiates this, it must not keep each chunk's logits.
        by_token = jax.lax.scan(jax.checkpoint(add, prevent_cse=False), {}, chunks)[1]
        return jax.tree.map(joined, by_token), {}
    first, sums = step(jax.tree.map(lambda x: x[0], chunks))  # No zeros are written and read.
    sums, rest = jax.lax.scan(add, sums, jax.tree.map(lambda x: x[1:], chunks))
    return jax.tree.map(lambda x, y: joined(jnp.concatenate([x[None], y])), first, rest), sums


def _of_chunk(
    softmax: Softmax,
    options: LossOptions,
    trained: Collection[str],
    first_word: Any,
    layer: Arrays,
    chunk: Arrays,
) -> tuple[Arrays, Arrays]:
    is_counted, dtype = chunk["labels"] >= 0, chunk["x"].dtype
    arrays = layer | {"x": jnp.where(is_counted[:, None], chunk["x"], 0)}
    arrays["labels"] = chunk["labels"] - first_word
    if "scales" in layer:
        arrays["w"] = widened(layer, options.four_bit, dtype)
    if "a" in layer:
        arrays["hidden"] = project(options.of_adapter, arrays)
    if not trained:
        return softmax.function(arrays), {}
    factors = jnp.where(is_counted, chunk["factors"], 0)
    unit = _unit(factors) if dtype == jnp.float16 else 1
    arrays |= softmax.function(arrays | {"factors": factors / unit})
    gradients = {name: x * unit for name, x in _products(options, trained, arrays).items()}
    by_token = {"x": gradients.pop("x")} if "x" in trained else {}
    if dtype == jnp.bfloat16:
        by_token = {name: x.astype(dtype) for name, x in by_token.items()}
    return by_token | {"losses": arrays["losses"]}, gradients


def _unit(factors: jax.Array) -> jax.Array:
    """A power of two, under which float16 keeps the digits of small probabilities."""
    largest = jnp.where(jnp.isfinite(factors), jnp.abs(factors), 0).max(initial=0)
    return jnp.ldexp(jnp.float32(1), jnp.maximum(jnp.frexp(largest)[1] - _FLOAT16_TOP, -126))


def _products(options: LossOptions, trained: Collection[str], arrays: Arrays) -> Arrays:
    x, d_logits = arrays["x"], arrays["d_logits"]
    wide, of_w = wide_dtype(x.dtype), "nk" if options.transposed else "kn"
    times = functools.partial(product, options, x.dtype, result=wide)
    thin = functools.partial(jnp.einsum, precision="highest")
    is_alone = x.dtype == jnp.bfloat16 and "a" not in arrays
    gradients = {
        "x": times(f"tn,{of_w}->tk", d_logits, arrays["w"], result=x.dtype if is_alone else wide),
        "w": times(f"tk,tn->{of_w}", x, d_logits),
        "bias": d_logits.sum(0, dtype=wide),
    }
    if "a" in arrays:
        d_hidden = options.scale * times("tn,rn->tr", d_logits, arrays["b"])
        gradients["x"] += thin("tr,kr->tk", d_hidden, arrays["a"].astype(x.dtype).astype(wide))
        gradients["a"] = thin("tk,tr->kr", x.astype(wide), d_hidden)
        gradients["b"] = times("tr,tn->rn", arrays["hidden"], d_logits)
    return {name: gradients[name] for name in trained}


def over_shards(options: LossOptions, maxima: jax.Array, sums_below: Callable) -> tuple:
    """Each token's largest logit, and its sum of `exp(logit - largest)`, from a shard's own."""
    largest = jax.lax.stop_gradient(maxima)
    largest = jax.lax.pmax(largest, options.axes) if options.axes else largest
    sums = sums_below(largest)
    return largest, jax.lax.psum(sums, options.axes) if options.axes else sums


def losses(
    labels: jax.Array, words: int, of_label: jax.Array, largest: jax.Array, sums: jax.Array
) -> jax.Array:
    is_own = (labels >= 0) & (labels < jnp.asarray(words, jnp.int32))
    # Where JAX differentiates this, the product passes on the NaN of a label past the vocabulary.
    return jnp.log(sums) * is_own.astype(sums.dtype) + jnp.where(is_own, largest - of_label, 0)
