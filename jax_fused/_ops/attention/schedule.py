"""How kernels divide their work, and in which order Hopper's take it, by sm90/tile_order.py."""

import math

import jax
import jax.numpy as jnp

from jax_fused._device.scalars import Divisor, run_time
from jax_fused._kernel.arguments import cdiv
from jax_fused._ops.attention.problem import Call, TileOrder
from jax_fused._runtime.targets import KIB

_L2_BUDGET = 16 * KIB * KIB  # For K and V. Hopper's L2 is two halves of 25 MiB or more.
_ENOUGH_PROGRAMS_PER_SM = 4
_MOST_SORTED_BLOCKS = 64  # Sorting 64 saves 13% of both passes. Sorting 640 adds 27%.


def query_grid(call: Call, splits: int, rows: int) -> tuple[int, int, int]:
    """For tiles of so many queries, and so many heads or parts of heads in a sequence.

    A section is the most of those, dividing their number, whose keys and values fit in L2 together.
    """
    batch, keys, key_heads, _ = call.arrays["key"].shape
    kv_bytes = keys * sum(call.head_sizes) * call.dtype.itemsize
    fitting = min(max(_L2_BUDGET // kv_bytes, 1) * (splits // key_heads), batch * splits)
    section = next(count for count in range(fitting, 0, -1) if batch * splits % count == 0)
    return batch * splits // section, section, cdiv(call.arrays["query"].shape[1], rows)


def query_order(grid: tuple[int, ...], splits: int) -> TileOrder:
    return TileOrder(Divisor(splits), Divisor.at_run_time(grid[1] * grid[2]), Divisor(1))


def key_order(call: Call, grid: tuple[int, ...], gqa_splits: int) -> TileOrder:
    """Under a mask the blocks' costs differ, so a head does only a quarter in a row."""
    heads, key_heads, blocks = call.arrays["query"].shape[2], call.arrays["key"].shape[2], grid[2]
    is_uneven = call.has_masks or call.bounds("lowest") != call.bounds("highest")
    run = cdiv(blocks, 4) if is_uneven else blocks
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


def splits(call: Call, size: int, programs: int) -> int:
    """Into how many equal parts to cut a sum of `size` terms, so that there are enough programs."""
    most = min(size, cdiv(_ENOUGH_PROGRAMS_PER_SM * call.backend.target.even_sms, programs))
    return next(count for count in range(most, 0, -1) if size % count == 0)


def counter(call: Call, grid: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """For the dynamic tile scheduler. It is empty if each work item gets an SM to itself."""
    return jax.ShapeDtypeStruct((int(_may_take_several_waves(call, grid)),), jnp.int32)


def _may_take_several_waves(call: Call, grid: tuple[int, ...]) -> bool:
    return math.prod(grid) > call.backend.target.sms
