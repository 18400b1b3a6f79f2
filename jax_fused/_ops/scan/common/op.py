"""Either scan as an op: its rule, and the way from arguments to results.

`operands.py` names the factors. There is one more here: c, the chunks of time.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._op.apply import apply, by_op, with_plain_gradients
from jax_fused._op.derivative import pulling_back
from jax_fused._op.dispatch import Request
from jax_fused._op.explicit import axis_names
from jax_fused._op.groups import merge_groups
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result, Rule
from jax_fused._op.time_shards import TimeShards
from jax_fused._ops.scan.common import slots
from jax_fused._ops.scan.common.operands import SPLIT, Factors, grouped
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.common.reference import inner_dtype


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """The states that a forward pass saves for the backward pass, one for each chunk."""

    factors: str
    chunk: int
    is_wide: bool  # If not, they have x's dtype.


class Definitions(NamedTuple):
    usual: Definition
    in_pool: Definition  # With `state_indices`.


def define_scan(
    name: str, reference: Callable, forward: Callable, backward: Callable, in_pool: Callable
) -> Definitions:
    """From the reference and the kernels' launches, whose x always has groups."""
    ways = reference, forward, pulling_back(reference, "checkpoints", "ungated"), backward, in_pool
    reference, forward, pulled_back, backward, in_pool = map(_giving_x_a_group, ways)
    gradients = by_op(Definition(f"{name}_backward", pulled_back, backward))
    return Definitions(
        Definition(name, reference, forward, gradients),
        with_plain_gradients(name, slots.scanning_in_pool(reference), in_pool),
    )


def _giving_x_a_group(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    def run(*static: Any, **arrays: jax.Array) -> Arrays:
        if arrays["x"].ndim >= arrays["dt"].ndim:
            return function(*static, **arrays)
        results = function(*static, **arrays | {"x": jnp.expand_dims(arrays["x"], 2)})
        return {name: x.squeeze(2) if name == "d_x" else x for name, x in results.items()}

    return run


def run_scan(
    definitions: Definitions,
    factors: Factors,
    checkpoints: Checkpoints,
    options: Options,
    request: Request,
    arrays: Arrays,
) -> tuple[jax.Array, jax.Array]:
    """Returns y and the final state."""
    x, arrays = arrays["x"], grouped(factors, "initial_state", arrays, narrow=("x", "dt", "z"))
    # Mamba keeps x for a projection too. A loop over layers would stack a reshaped x once more.
    if x.ndim == 3 and arrays["x"].shape[2] == 1 and not axis_names(jax.typeof(arrays["x"]))[2]:
        arrays["x"] = x
    rule = _rule(factors, checkpoints, arrays, options.time)
    forward = definitions.usual
    if "state_indices" in arrays:
        forward, rule = definitions.in_pool, slots.pooled(rule)
    results = apply(Op(forward, rule, options, request), arrays)
    final_state = options.time.summed(results["final_state"])
    return merge_groups(results["y"], 2), merge_groups(final_state, 1)


def _rule(factors: Factors, checkpoints: Checkpoints, arrays: Arrays, time: TimeShards) -> Rule:
    x, wide = arrays["x"], arrays["A"].dtype
    saved: list[tuple[str, str, Any]] = [
        ("checkpoints", checkpoints.factors, wide if checkpoints.is_wide else x.dtype)
    ]
    saved += [("ungated", factors.x, inner_dtype(x))] if "z" in arrays else []
    results = (
        Result("y", factors.x, x.dtype),
        Result("final_state", factors.state, wide, summed="t"),
        *(Result(*entry, is_saved=True, is_output=False) for entry in saved),
    )
    chunks = time.in_sight * cdiv(x.shape[1] // time.in_sight, checkpoints.chunk)
    first, *others = factors.operands("initial_state")
    first = first if x.ndim == len(factors.x) else Operand("x", factors.x.replace("g", ""))
    return Rule((first, *others), results, SPLIT, (("c", chunks),), "tc", time)
