"""The softmax of a chunk's logits in plain JAX. passes.py has the rest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._gemm.einsum import before_bias, product
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays
from jax_fused._ops.cross_entropy import passes
from jax_fused._ops.cross_entropy.options import LossOptions


def forward(options: LossOptions, **arrays: jax.Array) -> Arrays:
    if options.saved or "scales" in arrays:
        return passes.forward(softmax_for(options, arrays), options, options.saved, arrays)
    # JAX may differentiate this, and would then add up the chunks' gradients in 16 bits.
    layer = {name: x for name, x in arrays.items() if name in passes.TRAINED[1:]}
    wide = {name: x.astype(wide_dtype(x.dtype)) for name, x in layer.items()}
    fixed = {"rounded_w": jax.lax.stop_gradient(arrays["w"])}
    return passes.forward(softmax_for(options, arrays), options, (), arrays | wide | fixed)


def backward(options: LossOptions, **arrays: jax.Array) -> Arrays:
    every = [f"d_{name}" for name in passes.TRAINED if name in arrays]
    wanted = [name for name in every if name != "d_w" or "scales" not in arrays]
    return passes.backward(softmax_for(options, arrays), options, wanted, arrays)


def softmax_for(options: LossOptions, arrays: Arrays) -> passes.Softmax:
    logit_bytes = wide_dtype(arrays["x"].dtype).itemsize
    return passes.Softmax(functools.partial(_softmax, options), logit_bytes, interleaves=True)


@jax.custom_jvp
def _as_rounded(rounded: jax.Array, wide: jax.Array) -> jax.Array:
    """`wide` in the dtype of `rounded`, which has the same values. So XLA never makes `wide`."""
    return rounded


@_as_rounded.defjvp
def _as_rounded_jvp(primals: tuple, tangents: tuple) -> Any:
    return _as_rounded(*primals), tangents[1].astype(primals[0].dtype)


def _softmax(options: LossOptions, arrays: Arrays) -> Arrays:
    x, w, wide = arrays["x"], arrays["w"], wide_dtype(arrays["x"].dtype)
    if "rounded_w" in arrays:
        w = _as_rounded(arrays["rounded_w"], w)
    times = functools.partial(product, options, x.dtype, result=wide)
    logits = times("tk,nk->tn" if options.transposed else "tk,kn->tn", x, w)
    slopes: Any = 1
    if "hidden" in arrays:
        logits += times("tr,rn->tn", arrays["hidden"], arrays["b"])
    if "bias" in arrays:
        logits = before_bias(logits) + arrays["bias"].astype(wide)
    if options.soft_cap is not None:
        ratios = jnp.tanh(logits / options.soft_cap)
        logits, slopes = options.soft_cap * ratios, 1 - ratios * ratios
    logits += arrays.get("padding", 0)

    def exps(largest: jax.Array) -> jax.Array:
        return jnp.exp(logits - largest[:, None])

    largest, sums = passes.over_shards(options, logits.max(1), lambda m: exps(m).sum(1))
    labels, words = arrays["labels"], logits.shape[1]
    is_label = labels[:, None] == jnp.arange(words, dtype=labels.dtype)
    of_label = jnp.where(is_label, logits, 0).sum(1)
    results = {"losses": passes.losses(labels, words, of_label, largest, sums)}
    if "factors" in arrays:
        d_logits = exps(largest) / sums[:, None] - is_label.astype(wide)
        d_logits *= slopes * arrays["factors"][:, None]
        results["d_logits"] = d_logits.astype(x.dtype)
    return results
