"""A counting sort of tokens by group, such as their adapter, into slots: tiles of one group each.

Tokens whose id names no group are one more group, the last. Within a group the order is kept, so
every sum over tokens has a fixed order. For slots of 2 rows, and 2 groups:

    ids           1 0 1 7 1
    tokens        1 .   0 2   4 .   . .   3 .       a dot is -1
    slot_groups   0     1     1     .     2
    extents       [0, 1)  [2, 5)  [8, 9)            each group's part of `tokens`
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View


@triton.jit
def _groups(ids: View, at: tl.tensor, count: tl.constexpr) -> tl.tensor:
    found = load(ids, (at,))
    groups = tl.where((found >= 0) & (found < count), found, count)
    return tl.where(at < ids.layout.shape[0], groups, count + 1)


@triton.jit
def _first_slot(earlier_tokens: tl.tensor, group: tl.tensor, config: Record) -> tl.tensor:
    """Either bound leaves room for the earlier groups, however their tokens are shared out."""
    return tl.minimum(earlier_tokens, earlier_tokens // config.block_m + group)


@triton.jit
def _fill(view: View, first: tl.tensor, stop: tl.tensor, value: tl.tensor, config: Record) -> None:
    for start in range(first, stop, config.block_ids):
        at = start + tl.arange(0, config.block_ids)
        store(view, (at,), tl.zeros_like(at) + value, when=at < stop)


@triton.jit
def route_tokens(
    grid: Record,
    ids: View,
    tokens: View,
    slot_groups: View,
    extents: View,
    steps: tl.tensor,
    config: Record,
) -> None:
    """Each group's program reads all the ids, so that none has to wait for another."""
    group = coordinates(grid, tl.program_id(0))[0]
    last_group: tl.constexpr = grid.shape[0] - 1
    is_earlier = tl.zeros([config.block_ids], tl.int32)
    is_own = tl.zeros([config.block_ids], tl.int32)
    for step in range(steps):
        groups = _groups(ids, step * config.block_ids + tl.arange(0, config.block_ids), last_group)
        is_earlier += (groups < group).to(tl.int32)
        is_own += (groups == group).to(tl.int32)
    earlier, count = tl.sum(is_earlier), tl.sum(is_own)
    first_slot = _first_slot(earlier, group, config)
    slot_stop = _first_slot(earlier + count, group + 1, config)

    stop = first_slot * config.block_m
    store(extents, (group, 0), stop)
    for step in range(tl.where(count > 0, steps, 0)):
        at = step * config.block_ids + tl.arange(0, config.block_ids)
        is_own = (_groups(ids, at, last_group) == group).to(tl.int32)
        store(tokens, (stop + tl.cumsum(is_own) - 1,), at, when=is_own != 0)
        stop += tl.sum(is_own)
    store(extents, (group, 1), stop)

    first_empty = tl.cdiv(stop, config.block_m)
    _fill(tokens, stop, slot_stop * config.block_m, -1, config)
    _fill(slot_groups, first_slot, first_empty, group, config)
    _fill(slot_groups, first_empty, slot_stop, -1, config)
