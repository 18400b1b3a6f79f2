"""The order in which the sm90 kernels take their work. kernels/sm90/tile_order.py follows it."""

import math

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._ops.attention.problem import Call
from jax_fused._runtime.targets import KIB

_L2_BUDGET = 16 * KIB * KIB  # For K and V. Hopper's L2 is two halves of 25 MiB or more.
_MOST_SORTED_BLOCKS = 64  # Sorting 64 saves 13% of both passes. Sorting 640 adds 27%.


def backward_run(call: Call, blocks: int) -> int:
    """How many blocks of keys a head does in a row. Under a causal mask their costs differ."""
    return cdiv(blocks, 4) if call.bounds("lowest") != call.bounds("highest") else blocks


def sorts_blocks(call: Call, grid: tuple[int, ...]) -> bool:
    """Sorting packed keys evens out the last wave, but separates blocks that share Q in L2."""
    return _may_take_several_waves(call, grid) and grid[-1] <= _MOST_SORTED_BLOCKS


def heads_per_section(heads: int, group: int, bytes_per_key_head: int) -> int:
    """The most query heads, dividing `heads`, whose keys and values stay in L2 together."""
    fitting = max(_L2_BUDGET // bytes_per_key_head, 1) * group
    return next(count for count in range(min(fitting, heads), 0, -1) if heads % count == 0)


def counter(call: Call, grid: tuple[int, ...]) -> jax.ShapeDtypeStruct | None:
    """For the dynamic tile scheduler, unless each work item gets an SM to itself."""
    return jax.ShapeDtypeStruct((1,), jnp.int32) if _may_take_several_waves(call, grid) else None


def _may_take_several_waves(call: Call, grid: tuple[int, ...]) -> bool:
    return math.prod(grid) > call.backend.target.sms
