"""The order in which the sm90 kernels take their work. kernels/sm90/tile_order.py follows it."""

import math

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import Divisor, run_time
from jax_fused._kernel.arguments import cdiv
from jax_fused._ops.attention.problem import Call, TileOrder
from jax_fused._runtime.targets import KIB

_L2_BUDGET = 16 * KIB * KIB  # For K and V. Hopper's L2 is two halves of 25 MiB or more.
_MOST_SORTED_BLOCKS = 64  # Sorting 64 saves 13% of both passes. Sorting 640 adds 27%.


def forward_order(grid: tuple[int, ...], heads: int) -> TileOrder:
    return TileOrder(Divisor(heads), Divisor.at_run_time(grid[1] * grid[2]), Divisor(1))


def backward_order(call: Call, grid: tuple[int, ...], gqa_splits: int) -> TileOrder:
    """Under a causal mask the blocks' costs differ, so a head does only a quarter in a row."""
    heads, key_heads, blocks = call.arrays["query"].shape[2], call.arrays["key"].shape[2], grid[2]
    run = cdiv(blocks, 4) if call.bounds("lowest") != call.bounds("highest") else blocks
    return TileOrder(
        Divisor.at_run_time(key_heads * gqa_splits),
        Divisor.at_run_time(grid[1] * blocks),
        Divisor.at_run_time(run),
        run_time(blocks // run * run),
        Divisor.at_run_time(blocks % run or 1),
        1 if heads == key_heads else run_time(heads // key_heads // gqa_splits),
    )


def sorts_blocks(call: Call, grid: tuple[int, ...]) -> bool:
    """Sorting packed keys evens out the last wave, but separates blocks that share Q in L2."""
    return _may_take_several_waves(call, grid) and grid[-1] <= _MOST_SORTED_BLOCKS


def heads_per_section(heads: int, group: int, bytes_per_key_head: int) -> int:
    """The most query heads, dividing `heads`, whose keys and values stay in L2 together."""
    fitting = max(_L2_BUDGET // bytes_per_key_head, 1) * group
    return next(count for count in range(min(fitting, heads), 0, -1) if heads % count == 0)


def counter(call: Call, grid: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """For the dynamic tile scheduler. It is empty if each work item gets an SM to itself."""
    return jax.ShapeDtypeStruct((int(_may_take_several_waves(call, grid)),), jnp.int32)


def _may_take_several_waves(call: Call, grid: tuple[int, ...]) -> bool:
    return math.prod(grid) > call.backend.target.sms
