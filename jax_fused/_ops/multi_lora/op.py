"""The matmul with a LoRA for each token, as an op.

    hidden = x @ a[id]
    y      = x @ w + (scale[id] * hidden) @ b[id] + bias

Factors: those of _gemm/rule.py, and Z adapters. Unlike there, `hidden` is wide and lacks the scale,
whose gradient needs it so. The scale is either static, or an array of `adapter_scales`.
"""

import functools

import jax

from jax_fused._gemm.options import Call
from jax_fused._gemm.rule import BIAS, base_operands, leading_factors, weight
from jax_fused._op.apply import apply
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.explicit import axis_names, sharding_like
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result, Rule, Span
from jax_fused._ops.multi_lora import launch, reference
from jax_fused._ops.multi_lora.gradients import gradients

_DEFINITION = Definition("fused_multi_lora_matmul", reference.forward, launch.forward, gradients)


@functools.partial(jax.jit, static_argnums=0)
def matmul(call: Call, arrays: Arrays) -> jax.Array:
    x = arrays["x"]
    if x.ndim == 1:  # vmap needs a row dimension to merge into.
        return matmul(call, arrays | {"x": x[None]})[0]
    arrays = arrays | {"adapter_ids": _for_each_token(arrays["adapter_ids"], x)}
    return apply(Op(_DEFINITION, _rule(arrays), call.options, call.request), arrays)["y"]


def _for_each_token(ids: jax.Array, x: jax.Array) -> jax.Array:
    if ids.shape == x.shape[:-1]:
        return ids
    axes = axis_names(jax.typeof(ids))
    sharding = sharding_like(x, axes + [()] * (x.ndim - 1 - ids.ndim))
    return jax.lax.broadcast_in_dim(ids, x.shape[:-1], range(ids.ndim), out_sharding=sharding)


def _rule(arrays: Arrays) -> Rule:
    x = arrays["x"]
    rows, wide = leading_factors(x), wide_dtype(x.dtype)
    operands = (
        Operand("x", rows + "k"),
        Operand("adapter_ids", rows, span=Span(-0.1, 1, "Z")),
        *base_operands(arrays),
        weight("a", "Zkr"),
        weight("b", "Zrn"),
        weight("adapter_scales", "Z"),
        BIAS,
    )
    results = (
        Result("y", rows + "n", x.dtype, summed="k"),
        Result("hidden", rows + "r", wide, summed="k", is_saved=True, is_output=False),
    )
    return Rule(operands, results, split=rows + "kn")
