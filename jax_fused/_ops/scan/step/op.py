"""The two steps as ops. They differ only in their names and factors, which `operands.py` has."""

import functools

import jax

from jax_fused._op.apply import apply, with_plain_gradients
from jax_fused._op.dispatch import Request
from jax_fused._op.groups import merge_groups
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Result, Rule
from jax_fused._ops.scan.common import slots
from jax_fused._ops.scan.common.operands import SELECTIVE, SPLIT, SSD, grouped
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.step import launch, reference

_FACTORS = {"fused_selective_scan_step": SELECTIVE, "fused_ssd_step": SSD}


@functools.cache
def _definition(name: str) -> Definition:
    return with_plain_gradients(name, slots.stepping_in_pool(reference.forward), launch.forward)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def step(
    name: str, options: Options, request: Request, arrays: Arrays
) -> tuple[jax.Array, jax.Array]:
    """Returns y and the new state."""
    factors = _FACTORS[name].for_one_step()
    # Widening B and C would take a launch, and a step is little longer than one.
    arrays = grouped(factors, "state", arrays, narrow=("x", "dt", "z", "B", "C"))
    results = (
        Result("y", factors.x, arrays["x"].dtype),
        Result("new_state", factors.state, arrays["state"].dtype),
    )
    rule = Rule(factors.operands("state"), results, SPLIT)
    rule = slots.pooled(rule) if "state_indices" in arrays else rule
    outputs = apply(Op(_definition(name), rule, options, request), arrays)
    return merge_groups(outputs["y"], 1), merge_groups(outputs["new_state"], 1)
