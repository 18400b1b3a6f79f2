"""The LoRA matmul as an op: its rule, its definitions and its gradients.

Factors: k inputs, n outputs, r rank, and one letter for each leading dimension of x.

The gradient of x is itself a LoRA matmul, `d_y @ w.T + scale * (d_y @ b.T) @ a.T`, so one kernel
serves both passes. The weights' gradients are plain XLA products.
"""

import dataclasses
import functools
import string

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_fused._lora import launch, reference
from jax_fused._lora.options import Options
from jax_fused._op.dispatch import Request
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result, Rule

_LEADING_FACTORS = [letter for letter in string.ascii_lowercase if letter not in "knr"]
MAX_LEADING_DIMENSIONS = len(_LEADING_FACTORS)

# Each weight's gradient is a product of these, summed over every factor that the weight lacks.
_PRODUCTS = {"d_w": ("x", "d_y"), "d_a": ("x", "d_projection"), "d_b": ("hidden", "d_y")}


def _gradients(op: Op, arrays: Arrays, shardings: dict[str, NamedSharding]) -> Arrays:
    transposed = _transposed_op(op, arrays["x"].dtype)
    arrays = arrays | transposed(arrays)
    factors = {x.name: x.factors for x in op.rule.arrays + transposed.rule.results}

    def gradient(result: Result) -> jax.Array:
        if result.name == "d_x":
            return arrays["d_x"]
        d_y, wide = arrays["d_y"], wide_dtype(result.dtype)
        if result.name == "d_bias":
            rows = [i for i, factor in enumerate(factors["d_y"]) if factor not in result.factors]
            return d_y.sum(rows, dtype=wide)
        left, right = _PRODUCTS[result.name]
        sharding = shardings[result.name]
        return jnp.einsum(
            f"{factors[left]},{factors[right]}->{result.factors}",
            arrays[left],
            arrays[right],
            precision=op.options.precision,
            preferred_element_type=d_y.dtype if result.dtype == d_y.dtype else wide,
            out_sharding=sharding if sharding.mesh.explicit_axes else None,
        )

    return {result.name: gradient(result).astype(result.dtype) for result in op.rule.results}


def _transposed_op(op: Op, dtype: jax.typing.DTypeLike) -> Op:
    rows = op.element_rule.operands[0].factors[:-1]
    results = (
        Result("d_x", rows + "k", dtype, summed="n"),
        Result("d_projection", rows + "r", dtype, summed="n"),  # Of x @ a.
    )
    operands = (Operand("d_y", rows + "n"), *_WEIGHTS)
    rule = dataclasses.replace(op.element_rule, operands=operands, results=results)
    return dataclasses.replace(op, definition=_BACKWARD, element_rule=rule)


_FORWARD = Definition("fused_lora_matmul", reference.forward, launch.forward, _gradients)
_BACKWARD = Definition("fused_lora_matmul_backward", reference.backward, launch.backward)

_WEIGHTS = (
    Operand("w", "kn", is_weight=True),
    Operand("a", "kr", is_weight=True),
    Operand("b", "rn", is_weight=True),
)


def _rule(x: jax.Array) -> Rule:
    rows = "".join(_LEADING_FACTORS[: x.ndim - 1])
    bias = Operand("bias", "n", is_weight=True, is_addend=True)
    results = (
        Result("y", rows + "n", x.dtype, summed="k"),
        Result("hidden", rows + "r", x.dtype, summed="k", is_saved=True, is_output=False),
    )
    return Rule((Operand("x", rows + "k"), *_WEIGHTS, bias), results, split=rows + "kn")


@functools.partial(jax.jit, static_argnums=(0, 1))
def lora(options: Options, request: Request, arrays: Arrays) -> jax.Array:
    is_vector = arrays["x"].ndim == 1
    if is_vector:  # vmap needs a row dimension to merge into.
        arrays = {**arrays, "x": arrays["x"][None]}
    y = Op(_FORWARD, _rule(arrays["x"]), options, request)(arrays)["y"]
    return y[0] if is_vector else y
