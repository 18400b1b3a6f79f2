"""Mamba-2's scan as an op."""

import functools

import jax

from jax_fused._op.dispatch import Request
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.op import Checkpoints, define_scan, run_scan
from jax_fused._ops.scan.common.operands import SSD
from jax_fused._ops.scan.common.options import Options
from jax_fused._ops.scan.ssd import launch, reference
from jax_fused._ops.scan.ssd.configs import chunk_size

_SCAN = define_scan(
    "fused_ssd_scan", reference.forward, launch.forward, launch.backward, launch.in_pool
)


@functools.partial(jax.jit, static_argnums=(0, 1))
def scan(options: Options, request: Request, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    """Returns y [b, t, h, p] and the final state [b, h, p, n]."""
    dtype = arrays["x"].dtype
    if dtype == "float16" and {arrays["B"].dtype, arrays["C"].dtype} != {dtype}:
        # Kernels round B and C to x's dtype, whose range may not hold them.
        arrays = arrays | {"x": arrays["x"].astype("float32")}
    chunk = chunk_size(arrays["x"].dtype, arrays["B"].shape[-1])
    # Only products read a checkpoint, so x's dtype will do if it has the range.
    checkpoints = Checkpoints("bcgepn", chunk, is_wide=dtype == "float16")
    y, final_state = run_scan(_SCAN, SSD, checkpoints, options, request, arrays)
    return y.astype(dtype), final_state
