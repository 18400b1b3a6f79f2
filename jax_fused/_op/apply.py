"""Applies an op to arrays: through its primitive, or as plain JAX where XLA was asked for."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax

from jax_fused._op import explicit
from jax_fused._op.derivative import pulling_back
from jax_fused._op.op import Definition, Gradients, Op
from jax_fused._op.primitive import primitive_named
from jax_fused._op.rule import Arrays


def apply(op: Op, arrays: Mapping[str, jax.Array]) -> Arrays:
    """`arrays` may lack optional operands, and may hold others, which are ignored."""
    op = dataclasses.replace(op, element_rule=op.element_rule.keeping(arrays))
    operands = {x.name: arrays[x.name] for x in op.rule.operands}
    operands = explicit.aligned(operands, op.rule.time_shards.manual)
    types = explicit.types_of(operands)
    explicit.refuse_empty_shards(op.definition.name, op.rule, types)
    if op.request.implementation != "xla":
        return op.bind(primitive_named(op.definition.name), operands)
    # Outside the primitive, so that JAX can transform it freely.
    explicit.refuse_nested_shard_map(op.definition.name, op.rule, types)
    if not jax.config.values["jax_disable_jit"]:
        return op.named_for_checkpoint(op.plain(types)(operands))
    with jax.disable_jit(False):  # Or `jax.debug_infs` would stop at a mask's own -inf.
        return op.named_for_checkpoint(_jitted_reference(op, operands))


def by_op(definition: Definition) -> Gradients:
    """Where one backward op gives every gradient."""
    return lambda op, arrays, _: apply(dataclasses.replace(op, definition=definition), arrays)


def with_plain_gradients(name: str, reference: Callable, kernel: Callable) -> Definition:
    """For inference: its backward pass has no kernel."""
    backward = Definition.without_kernel(f"{name}_backward", pulling_back(reference))
    return Definition(name, reference, kernel, by_op(backward))


@functools.partial(jax.jit, static_argnums=0)
def _jitted_reference(op: Op, operands: Arrays) -> Arrays:
    return op.plain(explicit.types_of(operands))(operands)
