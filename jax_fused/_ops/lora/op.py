"""The adapted matmul as an op. Each kind of adapter calls it under a name of its own."""

import dataclasses
import functools

import jax

from jax_fused._gemm import reference
from jax_fused._gemm.options import Call
from jax_fused._gemm.quantizer import rounded_activations
from jax_fused._gemm.rule import EPILOGUE, NOISE, matmul_rule
from jax_fused._op import dropout
from jax_fused._op.apply import apply
from jax_fused._op.explicit import axis_names, sharding_like
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand
from jax_fused._ops.lora import launch
from jax_fused._ops.lora.gradients import gradients


@functools.partial(jax.jit, static_argnums=0)
def matmul(call: Call, arrays: Arrays, dropout_key: jax.Array | None = None) -> jax.Array:
    x = arrays["x"]
    if x.ndim == 1:  # vmap needs a row dimension to merge into.
        return matmul(call, arrays | {"x": x[None]}, dropout_key)[0]
    if dropout_key is not None and call.options.dropout_rate:
        arrays = arrays | _noise(dropout_key, x)
    if call.has_int8_activations:  # Out here, a token's scale covers every shard of its inputs.
        x_int8, token_scales = rounded_activations(x, arrays.get("input_scales"))
        arrays = arrays | {"x_int8": x_int8, "token_scales": token_scales}
    has_epilogue = "gain" in arrays or call.options.activation is not None
    rule = matmul_rule(arrays, has_epilogue)
    return apply(
        Op(_definition(call.name, has_epilogue), rule, call.options, call.request), arrays
    )["y"]


def _noise(key: jax.Array, x: jax.Array) -> Arrays:
    axes = axis_names(jax.typeof(x))
    shardings = [sharding_like(x, axes[:-1]), sharding_like(x, axes[-1:])]
    words = dropout.noise(key, [x.shape[:-1], x.shape[-1:]], shardings)
    return dict(zip(NOISE, words, strict=True))


@functools.cache
def _definition(name: str, has_epilogue: bool) -> Definition:
    around_sum = _sum_and_epilogue if has_epilogue else None
    return Definition(name, reference.forward, launch.forward, gradients, around_sum)


_EPILOGUE = Definition.without_kernel("fused_adapter_epilogue", reference.epilogue)


def _sum_and_epilogue(op: Op) -> tuple[Op, Op]:
    rule = op.element_rule
    y, *hidden, total = rule.results
    summing = dataclasses.replace(
        rule, results=(*hidden, dataclasses.replace(total, is_output=True))
    )
    finishing = dataclasses.replace(
        rule,
        operands=(Operand("total", y.factors), *(x for x in rule.operands if x.name in EPILOGUE)),
        results=(dataclasses.replace(y, summed=""),),
    )
    definition = _definition(op.definition.name, has_epilogue=False)
    return (
        dataclasses.replace(op, definition=definition, element_rule=summing),
        dataclasses.replace(op, definition=_EPILOGUE, element_rule=finishing),
    )
