"""The shared matmul in plain JAX. rule.py has the shapes."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._gemm.einsum import before_bias, product
from jax_fused._gemm.formats import is_block_scaled
from jax_fused._gemm.options import Options
from jax_fused._gemm.quantized import widened
from jax_fused._gemm.rule import BASE
from jax_fused._op import dropout
from jax_fused._op.checks import exceeds
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays

_JOINED = 64
_ACTIVATIONS: dict[str | None, Callable] = {
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    None: lambda x: x,
}


def forward(options: Options, **arrays: jax.Array) -> Arrays:
    total, results = base_product(options, arrays), {}
    if "a" in arrays:
        results["hidden"] = project(options, arrays)
        update = _dot(options, results["hidden"], arrays["b"], options.rounds_products)
        total += apply_dropout(options, update, arrays) if options.transposed else update
    return results | apply_epilogue(options, total, arrays)


def apply_epilogue(options: Options, total: jax.Array, arrays: Arrays) -> Arrays:
    """y and `total`, each rounded once to x's dtype."""
    results = epilogue(options, total=total, gain=arrays.get("gain"), bias=arrays.get("bias"))
    return {name: x.astype(arrays["x"].dtype) for name, x in (results | {"total": total}).items()}


def epilogue(
    options: Options,
    *,
    total: jax.Array,
    gain: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> Arrays:
    y = total.astype(wide_dtype(total.dtype))
    if gain is not None:
        y *= gain.astype(y.dtype)
    elif bias is not None and total.dtype == y.dtype:
        y = before_bias(y)
    if bias is not None:
        y += bias.astype(y.dtype)
    return {"y": _ACTIVATIONS[options.activation](y).astype(total.dtype)}


def backward(options: Options, **arrays: jax.Array) -> Arrays:
    return transposing(forward, options, **arrays)


def transposing(matmul: Callable[..., Arrays], options: Options, **arrays: jax.Array) -> Arrays:
    """The backward pass, by way of a forward one."""
    roles = {"d_total": "x", "a": "b", "b": "a"}
    options = dataclasses.replace(options, transposed=True, activation=None)
    results = matmul(options, **{roles.get(name, name): x for name, x in arrays.items()})
    return {"d_x": results["y"]} | ({"d_projection": results["hidden"]} if "a" in arrays else {})


def project(options: Options, arrays: Arrays) -> jax.Array:
    """`hidden`, which is `scale * (x @ a)`, rounded once. Dropout's mask is never a residual."""

    def projected(x: jax.Array, a: jax.Array) -> jax.Array:
        kept = x if options.transposed else apply_dropout(options, x, arrays)
        return _dot(options, kept, a, options.rounds_products and not is_large)

    x, a = arrays["x"], arrays["a"]
    # XLA joins a wide a to w if both products have one dtype. That pays only for few rows.
    sizes = math.prod(x.shape[:-1]), a.shape[not options.transposed]
    is_large = all(exceeds(size, _JOINED) for size in sizes)
    projection = jax.checkpoint(projected)(x, a) if options.dropout_rate else projected(x, a)
    return (projection * options.scale).astype(x.dtype)


def base_product(options: Options, arrays: Arrays) -> jax.Array:
    if "scales" not in arrays:
        return _dot(options, arrays["x"], arrays["w"], options.rounds_products or "a" not in arrays)
    needed = {
        name: arrays[name] for name in ("x", "x_int8", "token_scales", *BASE) if name in arrays
    }
    # A backward pass converts w again, so that no widened copy is kept for it.
    return jax.checkpoint(functools.partial(_quantized_product, options))(needed)


def _quantized_product(options: Options, arrays: Arrays) -> jax.Array:
    x, w, wide = arrays["x"], arrays["w"], wide_dtype(arrays["x"].dtype)
    rounds = options.rounds_products
    if is_block_scaled(arrays):
        # Tied to x, or XLA would write out every layer's base at once, and share it between passes.
        arrays = jax.lax.optimization_barrier(arrays)
        return _dot(options, arrays["x"], widened(arrays, options.four_bit, x.dtype), rounds)
    scales, input_scales = arrays["scales"], arrays.get("input_scales")
    rounds &= x.dtype != jnp.float16  # Its range is too small for the scales to come apart from w.
    if options.transposed and rounds:  # XLA converts a bare w inside the product.
        total = _dot(options, (x * scales.astype(wide)).astype(x.dtype), w, rounds)
        return total if input_scales is None else total * input_scales.astype(wide)
    if options.transposed:
        return _dot(options, x, widened(arrays, None, x.dtype))
    if "x_int8" in arrays:
        counts = jnp.matmul(arrays["x_int8"], w, preferred_element_type=jnp.int32)
        unscaled = counts.astype(wide) * arrays["token_scales"].astype(wide)[..., None]
    elif input_scales is not None:
        unscaled = _dot(options, x, w.astype(wide) * input_scales.astype(wide)[:, None], rounds)
    else:
        unscaled = _dot(options, x, w, rounds)  # Both 8-bit dtypes convert exactly.
    return unscaled * scales.astype(wide)


def apply_dropout(options: Options, matrix: jax.Array, arrays: Arrays) -> jax.Array:
    """`matrix` has the shape of the forward pass's x."""
    if not options.dropout_rate:
        return matrix
    bits = dropout.random_bits(arrays["token_noise"][..., None], arrays["input_noise"])
    return jnp.where(bits >= dropout.threshold(options.dropout_rate), matrix, 0)


def _dot(options: Options, x: jax.Array, weight: jax.Array, rounds: bool = False) -> jax.Array:
    spec, wide = "...k,nk->...n" if options.transposed else "...k,kn->...n", wide_dtype(x.dtype)
    return product(options, x.dtype, spec, x, weight, result=None if rounds else wide).astype(wide)
