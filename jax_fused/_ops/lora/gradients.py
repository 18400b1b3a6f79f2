"""The gradients of the adapted matmul. rule.py has the shapes.

That of x is itself such a matmul, `d_total @ w.T + dropout(scale * (d_total @ b.T) @ a.T)`, so one
kernel serves both passes. The weights' gradients are plain XLA products.
"""

import dataclasses
from collections.abc import Collection, Iterable

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_fused._op.derivative import pulling_back
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result
from jax_fused._ops.lora import launch, reference
from jax_fused._ops.lora.rule import BASE, EPILOGUE, NOISE

# Each weight's gradient is a product of these, summed over every factor that the weight lacks.
_PRODUCTS = {"d_w": ("x", "d_total"), "d_a": ("x", "d_projection"), "d_b": ("hidden", "d_total")}

_THROUGH_EPILOGUE = Definition.without_kernel(
    "fused_adapter_epilogue_backward", pulling_back(reference.epilogue)
)
_THROUGH_DROPOUT = Definition(
    "fused_adapter_dropout_backward", reference.dropped_gradient, launch.dropped_gradient
)


def gradients(op: Op, arrays: Arrays, shardings: dict[str, NamedSharding]) -> Arrays:
    refuse_frozen(arrays, shardings)
    dtype, rows = arrays["x"].dtype, op.element_rule.operands[0].factors[:-1]
    wanted = {result.name: result for result in op.element_rule.results}
    d_total = Result("d_total", rows + "n", dtype)
    d_projection = Result("d_projection", rows + "r", dtype, summed="n")  # Of x @ a.

    if "total" in arrays:
        of_epilogue = [wanted[f"d_{name}"] for name in EPILOGUE if f"d_{name}" in wanted]
        given = ("d_y", "total", *EPILOGUE)
        arrays = arrays | step(op, _THROUGH_EPILOGUE, [], given, d_total, *of_epilogue)(arrays)
    else:
        arrays = arrays | {"d_total": arrays["d_y"]}

    transposed = step(
        op,
        Definition(f"{op.definition.name}_backward", reference.backward, launch.backward),
        [d_total],
        (*BASE, "a", "b", *NOISE),
        Result("d_x", rows + "k", dtype, summed="n"),
        *[d_projection] * ("a" in arrays),
    )
    arrays |= transposed(arrays)

    if op.options.dropout_rate and "d_a" in wanted:
        d_a = Result("d_a", "kr", wide_dtype(dtype), summed=rows)
        arrays |= step(op, _THROUGH_DROPOUT, [d_projection], ("x", *NOISE), d_a)(arrays)
    return collected(op, transposed, arrays, shardings)


def refuse_frozen(arrays: Arrays, wanted: Collection[str]) -> None:
    if "scales" in arrays and (frozen := [name for name in BASE if f"d_{name}" in wanted]):
        raise NotImplementedError(
            f"A QuantizedWeight is frozen, but the gradient of {frozen[0]} was asked for. Leave it "
            "out of what you differentiate, or pass it through jax.lax.stop_gradient."
        )


def step(
    op: Op, definition: Definition, made: Iterable[Result], given: Iterable[str], *results: Result
) -> Op:
    """A part of the backward `op`, from what earlier parts `made` and what it was `given`."""
    operands = [Operand(x.name, x.factors) for x in made]
    operands += [x for x in op.element_rule.operands if x.name in given]
    rule = dataclasses.replace(op.element_rule, operands=tuple(operands), results=results)
    return dataclasses.replace(op, definition=definition, element_rule=rule)


def collected(
    op: Op, transposed: Op, arrays: Arrays, shardings: dict[str, NamedSharding]
) -> Arrays:
    """The wanted gradients. Any that no step has made is a plain product or sum."""
    factors = {x.name: x.factors for x in op.rule.arrays + transposed.rule.arrays}
    return {
        x.name: _gradient(op, x, arrays, factors, shardings[x.name]).astype(x.dtype)
        for x in op.rule.results
    }


def _gradient(
    op: Op, result: Result, arrays: Arrays, factors: dict[str, str], sharding: NamedSharding
) -> jax.Array:
    if result.name in arrays:
        return arrays[result.name]
    d_total, wide = arrays["d_total"], wide_dtype(result.dtype)
    if result.name == "d_bias":
        rows = [i for i, factor in enumerate(factors["d_total"]) if factor not in result.factors]
        return d_total.sum(rows, dtype=wide)
    left, right = _PRODUCTS[result.name]
    return jnp.einsum(
        f"{factors[left]},{factors[right]}->{result.factors}",
        arrays[left],
        arrays[right],
        precision=op.options.precision,
        preferred_element_type=d_total.dtype if result.dtype == d_total.dtype else wide,
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )
