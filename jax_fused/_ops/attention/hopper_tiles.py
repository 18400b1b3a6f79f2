"""Tiles and order of work for the Hopper kernels. benchmarks/tune.py times others."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv, padded_tile
from jax_fused._ops.attention import visibility
from jax_fused._ops.attention.problem import Call
from jax_fused._runtime.targets import KIB

GROUP_ROWS = 64  # Of one math warp group.
_L2_BUDGET = 16 * KIB * KIB  # For keys and values. Hopper's L2 is two halves of 25 MiB or more.
_FEWEST_PROCESSORS = 114  # Of any Hopper GPU.
_MOST_SORTED_BLOCKS = 64  # Sorting 64 saves 13% of both passes. Sorting 640 adds 27%.


@dataclasses.dataclass(frozen=True)
class Tiles:
    groups: int  # Math warp groups. Three hide each other's softmax. Each of two hides its own.
    columns: int  # Keys of one step forward, and queries of one step backward.
    head: int
    value_head: int
    stages: int
    staging_tiles: int = 1  # For a group's outputs. With 0, they leave through its queries' tile.
    promotion_blocks: int | None = None


def _padded_heads(call: Call) -> list[int]:
    return [padded_tile(size, at_least=64) for size in call.head_sizes]


def forward_tiles(call: Call) -> Tiles:
    tiles, interval = _forward_sizes(call), call.promotion_interval
    blocks = None if interval is None else cdiv(interval, tiles.columns)
    return dataclasses.replace(tiles, promotion_blocks=blocks)


def _forward_sizes(call: Call) -> Tiles:
    head, value_head = _padded_heads(call)
    widest = max(head, value_head)
    if widest == 256:
        return Tiles(2, 64, head, value_head, 2, staging_tiles=int(head != value_head))
    # Three groups have registers for the plain softmax only. At head size 128 they gain little, and
    # lose it to the spills of a band's edge or of promotion, or in a ragged tile, where one waits.
    queries, band = call.arrays["query"].shape[1], visibility.band_of(call.options, call.arrays)
    is_whole_blocks = band.is_static() and band.columns % 128 == 0
    has_edges = call.bounds("lowest") or call.bounds("highest") or not is_whole_blocks
    never_waits = not has_edges and -queries % (3 * GROUP_ROWS) < queries / 50
    is_plain = not call.has_term_arrays and call.options.soft_cap is None
    takes_three = is_plain and (widest == 64 or (never_waits and not call.promotion_interval))
    has_room = widest == 64 or not takes_three
    staging_tiles = 2 if call.makes_out_low and has_room else 1
    groups, stages = 3 if takes_three else 2, 3 if widest == 64 else 2
    return Tiles(groups, 128, head, value_head, stages, staging_tiles)


def backward_tiles(call: Call) -> Tiles | None:
    """None where the portable kernels are faster, or alone able.

    They prefetch a dense bias or mask, which this kernel would read transposed and wait for. And
    past head size 128, a group's registers cannot hold the gradients of 64 keys.
    """
    if call.has_dense_terms:
        return None
    head = max(_padded_heads(call))
    return {64: Tiles(2, 128, 64, 64, 2), 128: Tiles(2, 64, 128, 128, 2)}.get(head)


def backward_run(call: Call, blocks: int) -> int:
    """How many blocks of keys a head does in a row. Under a causal mask their costs differ."""
    return cdiv(blocks, 4) if call.bounds("lowest") != call.bounds("highest") else blocks


def sorts_packed_blocks(grid: tuple[int, ...]) -> bool:
    """Sorting evens out the last wave, but parts the neighbours that share queries in L2."""
    return _may_take_several_waves(grid) and grid[-1] <= _MOST_SORTED_BLOCKS


def heads_per_section(heads: int, group: int, bytes_per_key_head: int) -> int:
    """The most query heads, dividing `heads`, whose keys and values stay in L2 together."""
    fitting = max(_L2_BUDGET // bytes_per_key_head, 1) * group
    return next(count for count in range(min(fitting, heads), 0, -1) if heads % count == 0)


def counter(grid: tuple[int, ...]) -> jax.ShapeDtypeStruct | None:
    """For the work queue, unless each item gets a processor to itself."""
    return jax.ShapeDtypeStruct((1,), jnp.int32) if _may_take_several_waves(grid) else None


def _may_take_several_waves(grid: tuple[int, ...]) -> bool:
    return math.prod(grid) > _FEWEST_PROCESSORS
