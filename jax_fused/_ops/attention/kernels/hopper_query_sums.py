"""The queries' gradient in the Hopper backward kernel.

The two warp groups pass their d_logits to each other through shared memory. Each multiplies out
one 64 x 64 half of the step's gradient, and the copy engine adds it to a float32 array. Programs
reach that array in no fixed order, so its last bits vary.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

from jax_fused._device.sm90.pipeline import Ring, allocate_barriers, as_matrix, write
from jax_fused._device.sm90.wgmma import GROUP_ROWS, zeros
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.scores import Place

_GROUPS = gl.constexpr(2)


class Exchange(NamedTuple):
    """Even and odd turns have a slot each.

    A group stores a turn's d_logits only when it is done with the turn before. So once both have,
    the other slot is free.
    """

    d_logits: Any
    stored: Any
    staging: Any


@gluon.jit
def allocate(dtype: gl.constexpr, queries: gl.constexpr) -> Exchange:
    halves: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    floats: gl.constexpr = gl.NVMMASharedLayout(128, 32, rank=5)
    return Exchange(
        gl.allocate_shared_memory(dtype, [2 * _GROUPS, GROUP_ROWS, queries], halves),
        allocate_barriers(2, _GROUPS),
        gl.allocate_shared_memory(gl.float32, [_GROUPS, 1, 1, 1, 64, 64], floats),
    )


@gluon.jit
def share(exchange: Exchange, turn: gl.tensor, d_logits: gl.tensor, group: gl.constexpr) -> None:
    tile = exchange.d_logits.index((turn & 1) * _GROUPS + group)
    tile.store(d_logits.to(tile.dtype))
    fence_async_shared()
    mbarrier.arrive(exchange.stored.index(turn & 1))


@gluon.jit
def start(
    exchange: Exchange, turn: gl.tensor, key_ring: Ring, first_slot: gl.tensor, group: gl.constexpr
) -> Any:
    """A group takes half of the queries at head size 64, and else half of the features."""
    mbarrier.wait(exchange.stored.index(turn & 1), turn >> 1 & 1)
    total = zeros(64)
    for owner in gl.static_range(_GROUPS):
        d_logits = exchange.d_logits.index((turn & 1) * _GROUPS + owner)
        keys = as_matrix(key_ring.tiles.index(first_slot + owner))
        if keys.shape[1] == 64:
            d_logits = d_logits.slice(64 * group, 64, 1)
        else:
            keys = keys.slice(64 * group, 64, 1)
        total = warpgroup_mma(
            d_logits.permute((1, 0)), keys, total, use_acc=owner > 0, is_async=True
        )
    return total


@gluon.jit
def _in_thread_order(half: gl.tensor) -> gl.tensor:
    """Puts a thread's 8 of every 32 columns side by side, for stores without bank conflicts."""
    return half.reshape([64, 2, 4, 4, 2]).permute([0, 1, 3, 2, 4]).reshape([64, 64])


@gluon.jit
def add(
    d_query: View,
    at: Place,
    row: gl.tensor,
    exchange: Exchange,
    half: gl.tensor,
    tiles: gl.constexpr,
    group: gl.constexpr,
) -> None:
    down: gl.constexpr = 64 * group if tiles.head == 64 else 0
    corner = (at.batch, at.head, row + down, 64 * group - down)
    tma.store_wait(0)
    write(d_query, corner, at.work, exchange.staging.index(group), _in_thread_order(half), True)
