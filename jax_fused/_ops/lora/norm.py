"""DoRA's norm of each column of `w + scale * a @ b`, from the factors. It has no derivative.

Its square is a sum over the inputs, so each shard of them gives its own part.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_fused._gemm.options import Call
from jax_fused._gemm.rule import BASE, base_operands, weight
from jax_fused._op.apply import apply
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Result, Rule
from jax_fused._ops.lora import launch, reference

_SQUARES = Definition("fused_dora_norm", reference.squared_norms, launch.squared_norms)


@functools.partial(jax.jit, static_argnums=(0, 2))
def column_norms(call: Call, arrays: Arrays, dtype: Any) -> jax.Array:
    """The large products are in `dtype`."""
    fixed = jax.lax.stop_gradient({k: x for k, x in arrays.items() if k in (*BASE, "a", "b")})
    fixed["a"] = fixed["a"].astype(dtype)
    w, *others = base_operands(fixed)
    # To this op w is no weight: a sum across its shards is far cheaper than to gather it.
    w = dataclasses.replace(w, is_weight=False)
    operands = (w, *others, weight("a", "kr"), weight("b", "rn"))
    rule = Rule(operands, (Result("squares", "n", wide_dtype(dtype), summed="k"),), split="kn")
    squares = apply(Op(_SQUARES, rule, call.options, call.request), fixed)["squares"]
    return checkpoint_name(jnp.sqrt(jnp.maximum(squares, 0)), call.name)
