"""Mamba-2's scan as an op: its rule, and its forward and backward definitions.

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
from jax_fused._scan.operands import SPLIT, SSD, grouped
from jax_fused._scan.options import Options
from jax_fused._scan.ssd import launch, reference
from jax_fused._scan.ssd.tiles import chunk_size
from jax_fused._triton.arguments import cdiv

_BACKWARD = Definition(
    "fused_ssd_scan_backward",
    pulling_back(reference.forward, "checkpoints", "ungated"),
    launch.backward,
)
_FORWARD = Definition("fused_ssd_scan", reference.forward, launch.forward, by_op(_BACKWARD))


def _rule(arrays: Arrays, time: TimeShards) -> Rule:
    x = arrays["x"]
    # Only products read a checkpoint, and they would round it to x's dtype anyway.
    saved = {"checkpoints": "bcgepn"} | ({"ungated": SSD.x} if "z" in arrays else {})
    results = (
        Result("y", SSD.x, x.dtype),
        Result("final_state", SSD.state, arrays["A"].dtype, summed="t"),
        *(Result(*entry, x.dtype, is_saved=True, is_output=False) for entry in saved.items()),
    )
    chunks = time.in_sight * cdiv(
        x.shape[1] // time.in_sight, chunk_size(x.dtype, arrays["B"].shape[-1])
    )
    return Rule(SSD.operands("initial_state"), results, SPLIT, (("c", chunks),), "tc", time)


@functools.partial(jax.jit, static_argnums=(0, 1))
def scan(options: Options, request: Request, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    """Returns y [b, t, h, p] and the final state [b, h, p, n]."""
    arrays = grouped(SSD, "initial_state", arrays, narrow=("x", "dt", "z"))
    results = Op(_FORWARD, _rule(arrays, options.time), options, request)(arrays)
    final_state = options.time.summed(results["final_state"])
    return merge_groups(results["y"], 2), merge_groups(final_state, 1)
