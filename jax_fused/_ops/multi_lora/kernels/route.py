"""Sorts the tokens by adapter, into slots: tiles of rows that each have one adapter.

Tokens without an adapter are one more group, the last. Within a group the order is kept, so every
sum over tokens has a fixed order. For slots of 2 rows, and 2 adapters:

    adapter_ids   1 0 1 7 1
    tokens        1 .   0 2   4 .   . .   3 .       a dot is -1
    adapters      0     1     1     .     2
    extents       [0, 1)  [2, 5)  [8, 9)            each group's part of `tokens`
"""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.view import View


@triton.jit
def _groups(adapter_ids: View, at: tl.tensor, adapters: tl.constexpr) -> tl.tensor:
    ids = load(adapter_ids, (at,))
    groups = tl.where((ids >= 0) & (ids < adapters), ids, adapters)
    return tl.where(at < adapter_ids.layout.shape[0], groups, adapters + 1)


@triton.jit
def _first_slot(earlier_tokens: tl.tensor, group: tl.tensor, tiles: tl.constexpr) -> tl.tensor:
    """Either bound leaves room for the earlier groups, however their tokens are shared out."""
    return tl.minimum(earlier_tokens, earlier_tokens // tiles.rows + group)


@triton.jit
def _fill(
    view: View, first: tl.tensor, stop: tl.tensor, value: tl.tensor, tiles: tl.constexpr
) -> None:
    for start in range(first, stop, tiles.ids):
        at = start + tl.arange(0, tiles.ids)
        store(view, (at,), tl.zeros_like(at) + value, when=at < stop)


@triton.jit
def multi_lora_route(
    grid: tl.constexpr,
    adapter_ids: View,
    tokens: View,
    adapters: View,
    extents: View,
    tiles: tl.constexpr,
) -> None:
    """Each group's program reads all the ids, so that none has to wait for another."""
    group = coordinates(grid, tl.program_id(0))[0]
    last_group: tl.constexpr = grid.shape[0] - 1
    is_earlier = tl.zeros([tiles.ids], tl.int32)
    is_own = tl.zeros([tiles.ids], tl.int32)
    for start in range(0, adapter_ids.layout.shape[0], tiles.ids):
        groups = _groups(adapter_ids, start + tl.arange(0, tiles.ids), last_group)
        is_earlier += (groups < group).to(tl.int32)
        is_own += (groups == group).to(tl.int32)
    earlier, count = tl.sum(is_earlier), tl.sum(is_own)
    first_slot = _first_slot(earlier, group, tiles)
    slot_stop = _first_slot(earlier + count, group + 1, tiles)

    stop = first_slot * tiles.rows
    store(extents, (group, 0), stop)
    for start in range(0, tl.where(count > 0, adapter_ids.layout.shape[0], 0), tiles.ids):
        at = start + tl.arange(0, tiles.ids)
        is_own = (_groups(adapter_ids, at, last_group) == group).to(tl.int32)
        store(tokens, (stop + tl.cumsum(is_own) - 1,), at, when=is_own != 0)
        stop += tl.sum(is_own)
    store(extents, (group, 1), stop)

    first_empty = tl.cdiv(stop, tiles.rows)
    _fill(tokens, stop, slot_stop * tiles.rows, -1, tiles)
    _fill(adapters, first_slot, first_empty, group, tiles)
    _fill(adapters, first_empty, slot_stop, -1, tiles)
