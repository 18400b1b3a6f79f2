"""DoRA's norm of each column of `w + scale * a @ b`, from the factors. It has no derivative.

Its square is a sum over the inputs, so each shard of them gives its own part.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import float32, launch
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result, Rule
from jax_fused._ops.lora import choice
from jax_fused._ops.lora import tiles as tables
from jax_fused._ops.lora.einsum import product
from jax_fused._ops.lora.op import Call
from jax_fused._ops.lora.options import Options
from jax_fused._ops.lora.problem import problem_for
from jax_fused._ops.lora.rule import BASE, BASE_OPERANDS, weight
from jax_fused._runtime.settings import Backend

# To this op w is no weight: a sum across its shards is far cheaper than to gather it.
_OPERANDS = (Operand("w", "kn"), *BASE_OPERANDS[1:], weight("a", "kr"), weight("b", "rn"))


@functools.partial(jax.jit, static_argnums=(0, 2))
def column_norms(call: Call, arrays: Arrays, dtype: Any) -> jax.Array:
    """The large products are in `dtype`."""
    fixed = jax.lax.stop_gradient({k: x for k, x in arrays.items() if k in (*BASE, "a", "b")})
    fixed["a"] = fixed["a"].astype(dtype)
    rule = Rule(_OPERANDS, (Result("squares", "n", wide_dtype(dtype), summed="k"),), split="kn")
    squares = Op(_SQUARES, rule, call.options, call.request)(fixed)["squares"]
    return checkpoint_name(jnp.sqrt(jnp.maximum(squares, 0)), call.name)


def _reference(
    options: Options,
    *,
    w: jax.Array,
    a: jax.Array,
    b: jax.Array,
    scales: jax.Array | None = None,
    input_scales: jax.Array | None = None,
) -> Arrays:
    """`|w + a b|^2 = |w|^2 + b . (2 a.T w + a.T a b)` for each column, with the scale in b."""
    wide = wide_dtype(a.dtype)
    inner = 1 if input_scales is None else input_scales.astype(wide)[:, None]
    outer = 1 if scales is None else scales.astype(wide)
    summed = functools.partial(product, options, a.dtype, "kr,kn->rn", result=wide)
    # XLA can split a copy of a like w's rows. Given a replicated argument, it gathers w instead.
    a, b = jax.lax.optimization_barrier(a), b.astype(wide) * options.scale
    # The scales stay off w, so that XLA can convert it inside the product.
    overlap = summed(a.astype(wide) * inner, w) * outer
    of_update = (b * (2 * overlap + jnp.matmul(summed(a, a), b, precision="highest"))).sum(0)
    return {"squares": jnp.square(w.astype(wide) * inner * outer).sum(0) + of_update}


def _launch(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    if not choice.runs_norm(backend, arrays):
        return _reference(options, **arrays)
    (inputs, outputs), dtype = arrays["w"].shape, arrays["w"].dtype
    tiles = tables.norm_tiles(backend.target, dtype, inputs, outputs)
    spans = cdiv(inputs, tiles.span)
    # The last product is in float32, and needs no more digits than w has.
    precision = jax.lax.Precision.DEFAULT if dtype.itemsize == 2 else jax.lax.Precision.HIGHEST
    problem = problem_for(backend, dataclasses.replace(options, precision=precision), "float32")
    parts = launch(
        "jax_fused._ops.lora.kernels.norm:dora_norm_squares",
        backend,
        grid=(spans, cdiv(outputs, tiles.columns)),
        inputs=arrays,
        outputs={"parts": float32(spans, outputs)},
        constants={"problem": problem, "tiles": tiles},
        warps=tiles.warps,
        stages=tiles.stages,
    )["parts"]
    return {"squares": parts.sum(0)}


_SQUARES = Definition("fused_dora_norm", _reference, _launch)
