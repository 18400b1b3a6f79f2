"""A dynamic tile scheduler, which gives a persistent kernel's next work item to a free CTA.

A CTA starts on the item of its own index. Its producer warp takes each further one from an atomic
counter, and passes it to the consumers through a pipeline. With an empty counter, which needs no
zeroing, the scheduler is static and strides by the grid.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from jax_fused._device.sm90.pipeline import (
    Pipeline,
    allocate_barriers,
    consumer_release,
    stage_and_phase,
)
from jax_fused._device.view import View

_STAGES = gl.constexpr(2)


@gluon.jit
def allocate_scheduler(warpgroups: gl.constexpr) -> Pipeline:
    items = gl.allocate_shared_memory(gl.int32, [_STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Pipeline(items, allocate_barriers(_STAGES, 1), allocate_barriers(_STAGES, warpgroups))


@gluon.jit
def producer_next_work(
    scheduler: Pipeline, counter: View, iteration: gl.tensor, work: gl.tensor
) -> gl.tensor:
    """The item that follows `work`. `counter` is a zeroed int32, which all vmap elements share."""
    if counter.layout.shape[0] > 0:
        work = gl.atomic_add(counter.data, 1, sem="relaxed")
    work += gl.num_programs(0)
    stage, phase = stage_and_phase(scheduler, iteration)
    mbarrier.wait(scheduler.empty.index(stage), phase ^ 1)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    scheduler.tiles.index(stage).store(gl.full([1], work, gl.int32, layout))
    mbarrier.arrive(scheduler.full.index(stage))
    return work


@gluon.jit
def consumer_next_work(scheduler: Pipeline, iteration: gl.tensor) -> gl.tensor:
    """What `producer_next_work` returned in this iteration."""
    stage, phase = stage_and_phase(scheduler, iteration)
    mbarrier.wait(scheduler.full.index(stage), phase)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    work = gl.sum(scheduler.tiles.index(stage).load(layout), 0)
    consumer_release(scheduler, iteration)
    return work
