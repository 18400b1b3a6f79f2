"""The matmul with a LoRA for each token, in plain JAX. op.py has the shapes.

Each token gets a copy of its adapter. A product with a one-hot matrix would spread any NaN.
"""

import jax
import jax.numpy as jnp

from jax_fused._gemm import reference as gemm
from jax_fused._gemm.einsum import product
from jax_fused._gemm.options import Options
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.gather import is_index, rows_or_zeros
from jax_fused._op.rule import Arrays


def forward(options: Options, **arrays: jax.Array) -> Arrays:
    x, ids = arrays["x"], arrays["adapter_ids"]
    spec = "...k,...nk->...n" if options.transposed else "...k,...kn->...n"
    wide, is_adapted = wide_dtype(x.dtype), is_index(ids, arrays["a"])[..., None]

    def times_own(left: jax.Array, weights: jax.Array) -> jax.Array:
        # Widened first, so that the tokens' gradients are not added up in 16 bits.
        own = rows_or_zeros(weights.astype(wide_dtype(weights.dtype)), ids)
        return jnp.where(is_adapted, product(options, x.dtype, spec, left, own, result=wide), 0)

    hidden = times_own(x, arrays["a"])
    update = times_own(_scaled(options, hidden, arrays), arrays["b"])
    total = gemm.base_product(options, arrays) + update
    return {"hidden": hidden} | gemm.apply_epilogue(options, total, arrays)


def backward(options: Options, **arrays: jax.Array) -> Arrays:
    return gemm.transposing(forward, options, **arrays)


def adapter_gradients(options: Options, **arrays: jax.Array) -> Arrays:
    hidden, d_projection = (_scaled(options, arrays[x], arrays) for x in ("hidden", "d_projection"))

    def summed_like(weights: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
        outer = left.astype(hidden.dtype)[..., :, None] * right.astype(hidden.dtype)[..., None, :]
        sums = jnp.zeros(weights.shape, outer.dtype)
        if sums.size:  # JAX refuses to index an empty axis.
            at = sums.at[arrays["adapter_ids"]]
            sums = at.add(outer, mode="drop", wrap_negative_indices=False)
        return sums.astype(weights.dtype)

    return scale_gradient(arrays) | {
        "d_a": summed_like(arrays["a"], arrays["x"], d_projection),
        "d_b": summed_like(arrays["b"], hidden, arrays["d_total"]),
    }


def scale_gradient(arrays: Arrays) -> Arrays:
    """A masked sum, which unlike a scatter on a GPU adds in a fixed order."""
    ids = arrays["adapter_ids"]
    by_token = (arrays["hidden"] * arrays["d_projection"]).sum(-1, keepdims=True)
    is_own = ids[..., None] == jnp.arange(arrays["a"].shape[0], dtype=ids.dtype)
    return {"d_adapter_scales": jnp.where(is_own, by_token, 0).sum(range(ids.ndim))}


def _scaled(options: Options, projection: jax.Array, arrays: Arrays) -> jax.Array:
    if "adapter_scales" not in arrays:
        return projection * options.scale
    return projection * rows_or_zeros(arrays["adapter_scales"], arrays["adapter_ids"])[..., None]
