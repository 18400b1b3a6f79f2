"""The parts from which a matmul op builds its backward pass. rule.py has the shapes."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_fused._gemm.rule import BASE
from jax_fused._op.dtypes import wide_dtype
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result

# Each weight's gradient is a product of these, summed over every factor that the weight lacks.
_PRODUCTS = {"d_w": ("x", "d_total"), "d_a": ("x", "d_projection"), "d_b": ("hidden", "d_total")}


def refuse_frozen(arrays: Arrays, wanted: Collection[str], base: Sequence[str] = BASE) -> None:
    """`base` names a weight's values, its scales and its input scales."""
    if base[1] in arrays and (frozen := [name for name in base if f"d_{name}" in wanted]):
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
