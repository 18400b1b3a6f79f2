"""The LoRA matmul in plain JAX. op.py has the shapes."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fused._lora.options import Options
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.rule import Arrays


def forward(
    options: Options,
    *,
    x: jax.Array,
    w: jax.Array,
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None = None,
) -> Arrays:
    hidden = project(options, x, a)
    y = _dot(options, x, w) + _dot(options, hidden, b)
    if bias is not None:
        y += bias.astype(y.dtype)
    return {"y": y.astype(x.dtype), "hidden": hidden}


def backward(options: Options, **arrays: jax.Array) -> Arrays:
    return transposing(forward, options, **arrays)


def transposing(
    matmul: Callable[..., Arrays],
    options: Options,
    *,
    d_y: jax.Array,
    w: jax.Array,
    a: jax.Array,
    b: jax.Array,
) -> Arrays:
    """The backward pass, by way of a forward one."""
    results = matmul(dataclasses.replace(options, transposed=True), x=d_y, w=w, a=b, b=a)
    return {"d_x": results["y"], "d_projection": results["hidden"]}


def project(options: Options, x: jax.Array, a: jax.Array) -> jax.Array:
    """`hidden`, which is `scale * (x @ a)`, rounded once."""
    return (_dot(options, x, a) * options.scale).astype(x.dtype)


def _dot(options: Options, x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum(
        "...k,nk->...n" if options.transposed else "...k,kn->...n",
        x,
        weight.astype(x.dtype),
        precision=options.precision,
        preferred_element_type=wide_dtype(x.dtype),
    )
