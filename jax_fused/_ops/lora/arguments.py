"""Checks the factors of each kind of adapter."""

from typing import Any

import jax

from jax_fused._gemm.formats import shape_of
from jax_fused._op import checks
from jax_fused._op.rule import Arrays


def low_rank_pair(base: Arrays, **pair: Any) -> Arrays:
    arrays = checks.float_arrays(pair, {})
    (a_name, a), (b_name, b) = arrays.items()
    checks.check_shape(a_name, a, "[K, r]", shape_of(base)[0], None)
    checks.check_shape(b_name, b, "[r, N]", a.shape[1], shape_of(base)[1])
    return arrays


def kronecker_pair(base: Arrays, w1: Any, w2: Any) -> Arrays:
    arrays = checks.float_arrays({"w1": w1, "w2": w2}, {})
    for name, array in arrays.items():
        checks.check_shape(name, array, "[inputs, outputs]", None, None)
    first, second = (array.shape for array in arrays.values())
    if (shape := (first[0] * second[0], first[1] * second[1])) != shape_of(base):
        raise ValueError(
            f"w1 {first} and w2 {second} have a Kronecker product of shape {shape}. It must be "
            f"[K, N] = {list(shape_of(base))}."
        )
    return arrays


def check_whole_columns(arrays: Arrays) -> None:
    """A `shard_map` that splits K makes w and a vary, but not b.

    It cannot sum the norm instead: weights that were gathered have the same types.
    """
    w, a, b = (jax.typeof(arrays[name]).manual_axis_type.varying for name in ("w", "a", "b"))
    if axes := tuple(sorted((w & a) - b)):
        raise ValueError(
            f"w and a vary over the mesh axes {axes} and b does not, so each shard may hold a part "
            "of K, but DoRA's norm is over all of it. Pass "
            f"norm=jnp.sqrt(jax.lax.psum(dora_norm(w, a, b, scale=scale) ** 2, {axes})), or "
            "norm=dora_norm(w, a, b, scale=scale) if each shard has all of K."
        )
