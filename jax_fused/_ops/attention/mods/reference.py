"""Runs a `Mod` in plain JAX, on indices that broadcast against each other."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._op.rule import Arrays
from jax_fused._ops.attention.mods import jaxprs
from jax_fused._ops.attention.mods.mod import Mod, read_p


def kept(mod: Mod, arrays: Arrays, indices: Sequence[jax.Array]) -> jax.Array:
    return _results(mod, _packed("mask", arrays), *indices)[0]


def modified(
    mod: Mod, arrays: Arrays, scores: jax.Array, indices: Sequence[jax.Array], visible: jax.Array
) -> jax.Array:
    """What the function makes of a hidden score may be NaN, and reaches no gradient."""
    packed, scores = _packed("score", arrays), jnp.where(visible, scores, 0)
    if mod.limit:
        return _results(mod, packed, scores, *indices)[0]
    return _modified(mod, packed, scores, indices, visible)


def _packed(kind: str, arrays: Arrays) -> Arrays:
    return {x: arrays[f"{kind}_{x}"] for x in ("floats", "ints") if f"{kind}_{x}" in arrays}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _modified(mod: Mod, packed: Arrays, scores: jax.Array, indices: Any, _: jax.Array) -> jax.Array:
    return jnp.broadcast_to(_results(mod, packed, scores, *indices)[0], scores.shape)


@_modified.defjvp
def _modified_jvp(mod: Mod, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (packed, scores, indices, visible), (d_packed, d_scores, *_) = primals, tangents
    _, slope, *reads = _results(mod, packed, scores, *indices)
    d_new = jnp.where(visible, slope, 0) * d_scores
    for index, slope in zip(reads[::2], reads[1::2], strict=True):
        d_entries = jnp.broadcast_to(_read(d_packed["floats"], index), scores.shape)
        d_new += jnp.where(visible, slope, 0) * d_entries.astype(d_new.dtype)
    return _modified(mod, *primals), d_new


def _read(array: jax.Array, index: jax.Array) -> jax.Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _bind(eqn: Any, *operands: Any) -> Sequence[Any]:
    """XLA's `ptxas` may have the fault that `assemblers.with_negations_kept` describes."""
    results = jaxprs.bind_unsharded(eqn, *operands)
    negates = eqn.primitive.name in ("abs", "neg") and jnp.isdtype(results[0].dtype, "integral")
    return jax.lax.optimization_barrier(results) if negates else results


def _results(mod: Mod, packed: Arrays, *arguments: jax.Array) -> list[Any]:
    def apply(eqn: Any, *operands: Any) -> Sequence[Any]:
        if eqn.primitive is read_p:
            return [_read(packed[eqn.params["array"]], operands[0])]
        return _bind(eqn, *jnp.broadcast_arrays(*operands))

    if not mod.limit:
        return jaxprs.evaluate(mod.program, arguments, apply)
    captured = [
        packed[array][start : start + x.size].reshape(x.shape).astype(x.dtype)
        for array, start, x in mod.slots
    ]

    def of_one(*scalars: jax.Array) -> jax.Array:
        return jaxprs.evaluate(mod.program, [*captured, *scalars], _bind)[0]

    return [jnp.vectorize(of_one)(*arguments)]
