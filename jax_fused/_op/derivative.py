"""Reverse-mode derivatives, derived from the rule. "d_x" names x's tangent or cotangent.

An op's JVP is the op itself, saving residuals, and then a linear op on tangents. That one never
runs: JAX transposes it into the backward op. Unlike a `custom_vjp`, it is batched before it is
transposed, so the backward op knows which gradients to sum over a vmap and need not make one for
each element.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_fused._op import explicit, lookahead
from jax_fused._op.op import Op
from jax_fused._op.rule import Arrays, Operand, Result, named, ordered

tangent_p = Primitive("fused_tangent")


def pulling_back(forward: Callable[..., Arrays], *saved: str) -> Callable[..., Arrays]:
    """A backward op's reference, as JAX derives it. It has no use for the `saved` results."""

    def backward(options: Any, **arrays: jax.Array) -> Arrays:
        cotangents = {name[2:]: x for name, x in arrays.items() if name.startswith("d_")}
        inputs = {k: x for k, x in arrays.items() if k not in saved and not k.startswith("d_")}

        def outputs(floats: Arrays) -> Arrays:
            results = forward(options, **inputs | floats)
            return {name: results[name] for name in cotangents}

        floats = {name: x for name, x in inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        (gradients,) = jax.vjp(outputs, floats)[1](cotangents)
        return {f"d_{name}": gradient for name, gradient in gradients.items()}

    return backward


def jvp(
    primitive: Primitive, primals: Sequence[jax.Array], tangents: Sequence[Any], *, op: Op
) -> tuple[tuple, tuple]:
    inputs = named(op.rule.operands, primals)
    given = {
        name: tangent
        for name, tangent in named(op.rule.operands, tangents).items()
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    if op.definition.gradients is not None and not op.saves:
        prefix = "d_"
        lookahead.forget(op)
        if op.definition.saving:
            op = op.definition.saving(op, given, {name: x.dtype for name, x in inputs.items()})
        results = op.named_for_checkpoint(
            dataclasses.replace(op, saves=True).bind(primitive, inputs)
        )
    else:  # It is refused only if it is used, which stop_gradient may yet prevent.
        prefix, results = "refused_", op.bind(primitive, inputs)
    arrays = inputs | results | {prefix + name: tangent for name, tangent in given.items()}
    linear = _linear_op(op, prefix, arrays)
    d_results = linear.bind(tangent_p, arrays)
    zeros = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in results.items()}
    tangents = [d_results.get(prefix + x.name, zeros[x.name]) for x in op.rule.results]
    return ordered(op.rule.results, results), tuple(tangents)


def transpose(cotangents: Sequence[Any], *operands: Any, op: Op) -> list[jax.Array | None]:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    if op.saves or op.definition.gradients is None:
        refuse(op=op)
    given = named(op.rule.operands, operands)
    wanted = {name: x.aval for name, x in given.items() if ad.is_undefined_primal(x)}
    arrays = {name: x for name, x in given.items() if name not in wanted}
    layout = explicit.layout(op.rule, explicit.types_of(arrays) | wanted)
    arrays |= named(op.rule.results, map(ad.instantiate_zeros, cotangents))
    # Both passes split alike. A weight is gathered anew, so its whole is never kept between them.
    arrays = explicit.resharded(arrays, layout)
    shardings = {name: array_type.sharding for name, array_type in wanted.items()}
    gradients = op.definition.gradients(_backward_op(op, wanted), arrays, shardings)
    gradients = explicit.resharded(gradients, shardings)
    return [gradients[name] if name in wanted else None for name in given]


def refuse(*_: Any, op: Op) -> NoReturn:
    raise NotImplementedError(
        f"{op.definition.name} has first reverse-mode derivatives only. For forward mode (jvp, "
        'jacfwd) and higher derivatives, use implementation="xla".'
    )


def drop_unused_residuals(used: Sequence[bool], *others: Any) -> tuple[list[bool], Any]:
    """Under `jax.checkpoint`, the first forward pass need not write what the second will."""
    equation = others[-1]  # JAX 0.12 passes one more argument before it.
    op = equation.params["op"]
    is_output = [result.is_output for result in op.rule.results]
    if op.saves and not any(u for u, output in zip(used, is_output, strict=True) if not output):
        outputs = [x for x, output in zip(equation.outvars, is_output, strict=True) if output]
        params = {"op": dataclasses.replace(op, saves=False)}
        equation = equation.replace(outvars=outputs, params=params)
    return [any(used)] * len(equation.invars), equation if any(used) else None


def _linear_op(op: Op, prefix: str, arrays: Arrays) -> Op:
    """(inputs, saved results, tangents of inputs) -> tangents of results."""
    rule = op.element_rule
    saved = (Operand(x.name, x.factors, is_residual=True) for x in rule.results if x.is_saved)
    tangents = (dataclasses.replace(x, name=prefix + x.name) for x in rule.operands)
    floats = (x for x in rule.results if jnp.issubdtype(x.dtype, jnp.floating))
    results = (dataclasses.replace(x, name=prefix + x.name) for x in floats)
    rule = dataclasses.replace(
        rule, operands=(*rule.operands, *saved, *tangents), results=tuple(results)
    )
    vmaps = tuple((*shared, *(prefix + name for name in shared)) for shared in op.vmaps)
    return dataclasses.replace(op, element_rule=rule.keeping(arrays), vmaps=vmaps, forward=op)


def _backward_op(linear: Op, wanted: dict[str, Any]) -> Op:
    """(inputs, saved results, cotangents of outputs) -> the wanted gradients."""
    rule = linear.element_rule
    # Every shard's gradients need an addend's value, though the forward sum took it only once.
    given = (x for x in rule.operands if not x.name.startswith("d_"))
    operands = [dataclasses.replace(x, is_addend=False) for x in given]
    operands += [Operand(x.name, x.factors) for x in rule.results if x.is_output]
    results = (
        Result(x.name, x.factors, wanted[x.name].dtype, summed=rule.partial_gradients(x))
        for x in rule.operands
        if x.name in wanted
    )
    rule = dataclasses.replace(rule, operands=tuple(operands), results=tuple(results))
    return dataclasses.replace(linear, element_rule=rule)
