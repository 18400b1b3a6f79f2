"""The JAX primitive behind each op: its result types, and which rule serves each transformation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir, partial_eval
from jax.interpreters.batching import primitive_batchers

from jax_fused._op import derivative, explicit, lookahead, lowering
from jax_fused._op.op import Op
from jax_fused._op.rule import named


@functools.cache
def primitive_named(name: str) -> Primitive:
    primitive = _following_its_rule(Primitive(name))
    primitive.def_impl(functools.partial(run_eagerly, primitive))
    ad.primitive_jvps[primitive] = functools.partial(derivative.jvp, primitive)
    partial_eval.dce_rules[primitive] = derivative.drop_unused_residuals
    register_lowerings(primitive, functools.partial(lowering.lower, primitive))
    return primitive


def register_lowerings(primitive: Primitive, lower: Callable) -> None:
    """`lower` first takes the platform, or None for one that has no kernels."""
    mlir.register_lowering(primitive, functools.partial(lower, None))
    for platform in ("cpu", "cuda", "rocm"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform)


def _following_its_rule(primitive: Primitive) -> Primitive:
    primitive.multiple_results = True
    primitive.def_abstract_eval(functools.partial(_result_types, primitive))
    primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


def _batch(
    primitive: Primitive, operands: Sequence[jax.Array], axes: Sequence[int | None], *, op: Op
) -> tuple[Sequence[jax.Array], list[int]]:
    lookahead.forget(op)
    shared = tuple(name for name, axis in named(op.rule.operands, axes).items() if axis is None)
    pairs = zip(operands, axes, strict=True)
    in_front = (x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
    results = primitive.bind(*in_front, op=dataclasses.replace(op, vmaps=(*op.vmaps, shared)))
    return results, [0] * len(results)


def _result_types(primitive: Primitive, *operand_types: Any, op: Op) -> list[Any]:
    types = named(op.rule.operands, operand_types)
    explicit.refuse_partly_manual(op.definition.name, op.rule, types)
    sizes, layout = op.rule.sizes(types), explicit.layout(op.rule, types)
    if primitive is not derivative.tangent_p:
        lookahead.note(op, types)
    # Operands are aligned to vary over the same manual axes, and the results vary as they do.
    return [
        operand_types[0].update(
            shape=tuple(sizes[factor] for factor in result.factors),
            dtype=result.dtype,
            sharding=layout[result.name],
            weak_type=False,
        )
        for result in op.rule.results
    ]


def run_eagerly(primitive: Primitive, *operands: jax.Array, **parameters: Any) -> Any:
    flags = {"nan": (jax.debug_nans.value, jnp.isnan), "inf": (jax.debug_infs.value, jnp.isinf)}
    # On a NaN, JAX would run the jitted function again without jit, which leads back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(primitive, tuple(parameters.items()), *operands)
        for kind, (is_checked, is_found) in flags.items():
            if is_checked and any(is_found(x).any() for x in results):
                raise FloatingPointError(f"invalid value ({kind}) encountered in {primitive.name}")
    return results


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, parameters: tuple, *operands: jax.Array) -> Any:
    return primitive.bind(*operands, **dict(parameters))


_tangent_p = _following_its_rule(derivative.tangent_p)
_tangent_p.def_impl(derivative.refuse)
ad.primitive_jvps[_tangent_p] = derivative.refuse
ad.primitive_transposes[_tangent_p] = derivative.transpose
mlir.register_lowering(_tangent_p, derivative.refuse)
