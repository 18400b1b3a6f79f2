"""Gluon device code that hands a persistent kernel's work to whichever program is free.

A program starts on the item of its own number. Its loading warp draws each further one, and tells
the math warp groups. Without a counter, items are dealt out in turn, which suits equal costs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jax_fused._device.sm90.pipeline import Ring, allocate_barriers, release, slot_and_phase
from jax_fused._device.view import View

_SLOTS = gl.constexpr(2)


@gluon.jit
def allocate_tickets(groups: gl.constexpr) -> Ring:
    tickets = gl.allocate_shared_memory(
        gl.int32, [_SLOTS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    return Ring(tickets, allocate_barriers(_SLOTS, 1), allocate_barriers(_SLOTS, groups))


@gluon.jit
def draw_work(tickets: Ring, counter: View, round_: gl.tensor, work: gl.tensor) -> gl.tensor:
    """The item that follows `work`. `counter` is a zeroed int32, which all vmap elements share."""
    if counter is not None:
        work = gl.atomic_add(counter.data, 1, sem="relaxed")
        slot, phase = slot_and_phase(tickets, round_)
        mbarrier.wait(tickets.consumed.index(slot), phase ^ 1)
        layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
        tickets.tiles.index(slot).store(gl.full([1], work, gl.int32, layout))
        mbarrier.arrive(tickets.filled.index(slot))
    return work + gl.num_programs(0)


@gluon.jit
def follow_work(tickets: Ring, counter: View, round_: gl.tensor, work: gl.tensor) -> gl.tensor:
    """What `draw_work` returned in this round."""
    if counter is not None:
        slot, phase = slot_and_phase(tickets, round_)
        mbarrier.wait(tickets.filled.index(slot), phase)
        work = gl.sum(tickets.tiles.index(slot).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
        release(tickets, round_)
    return work + gl.num_programs(0)
