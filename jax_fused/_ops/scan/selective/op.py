"""Mamba's scan as an op."""

import functools

import jax

from jax_fused._op.dispatch import Request
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.op import Checkpoints, define_scan, run_scan
from jax_fused._ops.scan.common.operands import SELECTIVE
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.selective import launch, reference
from jax_fused._ops.scan.selective.configs import CHUNK

_SCAN = define_scan(
    "fused_selective_scan", reference.forward, launch.forward, launch.backward, launch.in_pool
)


@functools.partial(jax.jit, static_argnums=(0, 1))
def scan(options: Options, request: Request, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    """Returns y [b, t, d] and the final state [b, d, n]."""
    checkpoints = Checkpoints("bcgne", CHUNK, is_wide=True)
    return run_scan(_SCAN, SELECTIVE, checkpoints, options, request, arrays)
