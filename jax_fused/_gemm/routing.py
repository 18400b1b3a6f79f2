"""Sorts tokens into tiles that share a weight. kernels/route.py explains the result."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import run_time
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.kernel import Config, Kernel
from jax_fused._kernel.launch import launch
from jax_fused._op.rule import Arrays
from jax_fused._runtime.settings import Backend

MAXNREG = 168  # With fewer, ptxas would make one load wait for another.
_ID_BLOCKS = (256, 1024, 4096)
_IDS_PER_WARP = 256


@dataclasses.dataclass(frozen=True)
class RouteConfig(Config):
    block_m: int  # The rows of a slot. Never 64: `ptxas` may race wgmma on an operand in registers.
    block_ids: int  # The ids that a program reads in one step.


def _heuristic(backend: Backend, tokens: int, groups: int) -> RouteConfig:
    """It depends on nothing else, so that XLA can route once for all of a layer's matmuls."""
    # A group's last slot is half empty, and a few thousand tokens need the programs.
    block_m = 32 if tokens >= 64 * groups and tokens > _ID_BLOCKS[-1] else 16
    block_ids = next((size for size in _ID_BLOCKS if tokens <= size), _ID_BLOCKS[-1])
    warps = min(cdiv(block_ids, _IDS_PER_WARP), 8)
    return RouteConfig(block_m, block_ids, num_warps=warps, maxnreg=MAXNREG)


ROUTE = Kernel(
    "jax_fused._gemm.kernels.route:route_tokens",
    _heuristic,
    axes={"m": "ids", "*": "tokens slot_groups"},
    multiples=lambda *_: {"m": [4]},  # With narrower loads it takes twice as long.
)


def route(backend: Backend, ids: jax.Array, groups: int) -> Arrays:
    """Returns `tokens` [slots * rows], `slot_groups` [slots] and `extents` [groups + 1, 2]."""
    config = ROUTE.config(backend, len(ids), groups)
    slots = min(len(ids), len(ids) // config.block_m + groups + 1)
    shapes = {
        "tokens": (slots * config.block_m,),
        "slot_groups": (slots,),
        "extents": (groups + 1, 2),
    }
    outputs = {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}
    steps = 1 if len(ids) <= config.block_ids else run_time(cdiv(len(ids), config.block_ids))
    return launch(ROUTE, backend, config, (groups + 1,), {"ids": ids}, outputs, steps=steps)
