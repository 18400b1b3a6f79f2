"""Either scan as an op: its rule, and the way from arguments to results.

`operands.py` names the factors. There is one more here: c, the chunks of time.
"""

import dataclasses

import jax

from jax_fused._op.dispatch import Request
from jax_fused._op.groups import merge_groups
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Result, Rule
from jax_fused._op.time_shards import TimeShards
from jax_fused._scan.operands import SPLIT, Factors, grouped
from jax_fused._scan.options import Options
from jax_fused._triton.arguments import cdiv


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """The states that a forward pass saves for the backward pass, one for each chunk."""

    factors: str
    chunk: int
    is_wide: bool  # If not, they have x's dtype.


def run_scan(
    forward: Definition,
    factors: Factors,
    checkpoints: Checkpoints,
    options: Options,
    request: Request,
    arrays: Arrays,
) -> tuple[jax.Array, jax.Array]:
    """Returns y and the final state."""
    arrays = grouped(factors, "initial_state", arrays, narrow=("x", "dt", "z"))
    rule = _rule(factors, checkpoints, arrays, options.time)
    results = Op(forward, rule, options, request)(arrays)
    final_state = options.time.summed(results["final_state"])
    return merge_groups(results["y"], 2), merge_groups(final_state, 1)


def _rule(factors: Factors, checkpoints: Checkpoints, arrays: Arrays, time: TimeShards) -> Rule:
    x, wide = arrays["x"], arrays["A"].dtype
    saved = [("checkpoints", checkpoints.factors, wide if checkpoints.is_wide else x.dtype)]
    saved += [("ungated", factors.x, x.dtype)] if "z" in arrays else []
    results = (
        Result("y", factors.x, x.dtype),
        Result("final_state", factors.state, wide, summed="t"),
        *(Result(*entry, is_saved=True, is_output=False) for entry in saved),
    )
    chunks = time.in_sight * cdiv(x.shape[1] // time.in_sight, checkpoints.chunk)
    return Rule(factors.operands("initial_state"), results, SPLIT, (("c", chunks),), "tc", time)
