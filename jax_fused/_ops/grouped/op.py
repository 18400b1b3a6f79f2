"""The grouped matmul and the layer of experts, as ops.

    hidden = scale * (x @ a[e])                  for the rows of group e
    y      = x @ w[e] + hidden @ b[e] + bias[e]

Factors: m rows, e groups or experts, k inputs, n outputs, r rank. A layer has one letter for each
leading dimension of x, d its width, j a token's choices, i an expert's hidden width, g gate and up,
and r and s the two ranks. Capitals count the groups and packed bytes of a quantised weight.

A shard learns its place along an axis from that axis's `numbers`, which count from 1. So the zeros
that pad an uneven shard name nothing.
"""

import dataclasses
import string
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_fused._gemm.gradients import refuse_frozen
from jax_fused._gemm.options import Call
from jax_fused._gemm.rule import BASE, base_operands, weight
from jax_fused._op.apply import apply, by_op
from jax_fused._op.derivative import pulling_back
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result, Rule, Span
from jax_fused._ops.grouped import launch, launch_layer, reference
from jax_fused._ops.grouped.groups import operand_name, weights_of

_LEADING_FACTORS = [letter for letter in string.ascii_lowercase if letter not in "degijrs"]
MAX_LEADING_DIMENSIONS = len(_LEADING_FACTORS)

_FIRST_SHARD = Span(1, 1)


def _definition(
    name: str, forward: Callable, kernels: ModuleType, saved: str, *bases: str
) -> Definition:
    backward = Definition(f"{name}_backward", pulling_back(forward, saved), kernels.backward)

    def gradients(op: Op, arrays: Arrays, shardings: dict[str, NamedSharding]) -> Arrays:
        for base in bases:
            refuse_frozen(arrays, shardings, [operand_name(base, x) for x in BASE])
        return by_op(backward)(op, arrays, shardings)

    return Definition(name, forward, kernels.forward, gradients)


_MATMUL = _definition("fused_grouped_matmul", reference.forward, launch, "hidden", "")
_LAYER = _definition("fused_moe_mlp", reference.layer, launch_layer, "total", "gate_up", "down")


def _weights(
    arrays: Arrays, projection: str, inputs: str, outputs: str, rank: str, blocks: str = "GP"
) -> list[Operand]:
    operands = base_operands(weights_of(projection, arrays), inputs, outputs, "e", blocks)
    factors = {"a": inputs + rank, "b": rank + outputs, "bias": outputs}
    operands += [weight(name, "e" + own) for name, own in factors.items()]
    return [dataclasses.replace(x, name=operand_name(projection, x.name)) for x in operands]


def numbers(count: int) -> jax.Array:
    return 1 + jnp.arange(count, dtype=jnp.int32)


def matmul(call: Call, arrays: Arrays) -> jax.Array:
    (rows, inputs), dtype = arrays["x"].shape, arrays["x"].dtype
    operands = (
        Operand("x", "mk"),
        *_weights(arrays, "", "k", "n", "r"),
        Operand("starts", "e", span=Span(0, 0.05, "m")),
        Operand("stops", "e", span=Span(0, 1.1, "m", is_sorted=True)),
        Operand("row_numbers", "m", span=_FIRST_SHARD),
        Operand("input_numbers", "k", span=_FIRST_SHARD),
    )
    hidden = Result("hidden", "mr", dtype, summed="ek", is_saved=True, is_output=False)
    results = (Result("y", "mn", dtype, summed="ek"), *[hidden] * ("a" in arrays))
    arrays = arrays | {"row_numbers": numbers(rows), "input_numbers": numbers(inputs)}
    rule = Rule(operands, results, split="mekn", resident="e")
    return apply(Op(_MATMUL, rule, call.options, call.request), arrays)["y"]


def layer(call: Call, arrays: Arrays) -> jax.Array:
    x = arrays["x"]
    tokens = "".join(_LEADING_FACTORS[: x.ndim - 1])
    operands = (
        Operand("x", tokens + "d"),
        Operand("chosen_numbers", tokens + "j", span=Span(0, 1.5, "e")),
        Operand("expert_weights", tokens + "j"),
        *_weights(arrays, "gate_up", "d", "gi", "r"),
        *_weights(arrays, "down", "i", "d", "s", "HQ"),
        Operand("expert_numbers", "e", span=_FIRST_SHARD),
        Operand("hidden_numbers", "i", span=_FIRST_SHARD),
    )
    results = (
        Result("out", tokens + "d", x.dtype, summed="ei"),
        Result("total", tokens + "jgi", x.dtype, summed="e", is_saved=True, is_output=False),
    )
    arrays = arrays | {"hidden_numbers": numbers(arrays["down"].shape[-2])}
    rule = Rule(operands, results, split=tokens + "ei", resident="ei")
    return apply(Op(_LAYER, rule, call.options, call.request), arrays)["out"]
