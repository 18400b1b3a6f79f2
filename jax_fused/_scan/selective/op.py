"""The scan as an op: its rule, and its forward and backward definitions.

`operands.py` names the factors. There is one more here: c, the chunks of time.
"""

import functools

import jax

from jax_fused._op.derivative import by_op, pulling_back
from jax_fused._op.dispatch import Request
from jax_fused._op.groups import merge_groups
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Result, Rule
from jax_fused._op.time_shards import TimeShards
from jax_fused._scan.operands import SELECTIVE, SPLIT, grouped
from jax_fused._scan.options import Options
from jax_fused._scan.selective import launch, reference
from jax_fused._scan.selective.tiles import CHUNK
from jax_fused._triton.arguments import cdiv

_BACKWARD = Definition(
    "fused_selective_scan_backward",
    pulling_back(reference.forward, "checkpoints", "ungated"),
    launch.backward,
)
_FORWARD = Definition("fused_selective_scan", reference.forward, launch.forward, by_op(_BACKWARD))


def _rule(arrays: Arrays, time: TimeShards) -> Rule:
    x, wide = arrays["x"], arrays["A"].dtype
    saved = [("checkpoints", "bcgne", wide)]
    saved += [("ungated", SELECTIVE.x, x.dtype)] if "z" in arrays else []
    results = (
        Result("y", SELECTIVE.x, x.dtype),
        Result("final_state", SELECTIVE.state, wide, summed="t"),
        *(Result(*entry, is_saved=True, is_output=False) for entry in saved),
    )
    chunks = time.in_sight * cdiv(x.shape[1] // time.in_sight, CHUNK)
    return Rule(SELECTIVE.operands("initial_state"), results, SPLIT, (("c", chunks),), "tc", time)


@functools.partial(jax.jit, static_argnums=(0, 1))
def scan(options: Options, request: Request, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    """Returns y [b, t, d] and the final state [b, d, n]."""
    arrays = grouped(SELECTIVE, "initial_state", arrays, narrow=("x", "dt", "z"))
    results = Op(_FORWARD, _rule(arrays, options.time), options, request)(arrays)
    final_state = options.time.summed(results["final_state"])
    return merge_groups(results["y"], 2), merge_groups(final_state, 1)
