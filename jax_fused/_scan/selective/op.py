"""Mamba's scan as an op: its forward and backward definitions."""

import functools

import jax

from jax_fused._op.derivative import by_op, pulling_back
from jax_fused._op.dispatch import Request
from jax_fused._op.op import Definition
from jax_fused._op.rule import Arrays
from jax_fused._scan.operands import SELECTIVE
from jax_fused._scan.options import Options
from jax_fused._scan.scan_op import Checkpoints, run_scan
from jax_fused._scan.selective import launch, reference
from jax_fused._scan.selective.tiles import CHUNK

_BACKWARD = Definition(
    "fused_selective_scan_backward",
    pulling_back(reference.forward, "checkpoints", "ungated"),
    launch.backward,
)
_FORWARD = Definition("fused_selective_scan", reference.forward, launch.forward, by_op(_BACKWARD))


@functools.partial(jax.jit, static_argnums=(0, 1))
def scan(options: Options, request: Request, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    """Returns y [b, t, d] and the final state [b, d, n]."""
    checkpoints = Checkpoints("bcgne", CHUNK, is_wide=True)
    return run_scan(_FORWARD, SELECTIVE, checkpoints, options, request, arrays)
