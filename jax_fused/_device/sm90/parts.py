"""Tiles that are a tuple of parts, side by side.

Gluon's shapes are powers of two, and a wgmma has at most 256 columns. So 192 columns are parts of
128 and 64, and 512 are two of 256. An array's TMA box must be as wide as its last part.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from jax_fused._device.sm90.pipeline import (
    Pipeline,
    allocate_barriers,
    allocate_tiles,
    as_matrix,
    stage_and_phase,
    start_load,
)
from jax_fused._device.sm90.wgmma import as_operand, start_mma, zeros
from jax_fused._device.view import View


@gluon.constexpr_function
def _part_count(width: int) -> int:
    return 2 if width in (192, 512) else 1


@gluon.constexpr_function
def _part_width(width: int, part: int) -> int:
    return {192: (128, 64), 512: (256, 256)}.get(width, (width,))[part]


@gluon.jit
def allocate_parts(
    view: View, width: gl.constexpr, stages: gl.constexpr, consumers: gl.constexpr
) -> Pipeline:
    rows: gl.constexpr = view.data.block_type.shape[-2]
    parts: gl.tuple = ()
    for part in gl.static_range(_part_count(width)):
        if _part_width(width, part) == view.data.block_type.shape[-1]:
            parts = parts + (allocate_tiles(view, stages),)
        else:
            tiles = gl.allocate_shared_memory(
                view.data.dtype,
                [stages, rows, _part_width(width, part)],
                gl.NVMMASharedLayout(128, 16),
            )
            parts = parts + (tiles,)
    return Pipeline(parts, allocate_barriers(stages, 1), allocate_barriers(stages, consumers))


@gluon.constexpr_function
def _columns_before(tiles: Any, part: int) -> int:
    return sum(x.shape[-1] for x in tiles.types[:part])


@gluon.jit
def producer_load_parts(
    pipeline: Pipeline, state: gl.tensor, view: View, at: gl.tuple, work: gl.tensor
) -> None:
    """As `producer_load`, for an array of four axes."""
    stage, phase = stage_and_phase(pipeline, state)
    mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)
    full = pipeline.full.index(stage)
    box: gl.constexpr = view.data.block_type.shape[-1]
    boxes: gl.constexpr = _columns_before(pipeline.tiles.type, len(pipeline.tiles)) // box
    mbarrier.expect(full, boxes * view.data.block_type.nbytes)
    for part in gl.static_range(len(pipeline.tiles)):
        for nth in gl.static_range(pipeline.tiles[part].shape[-1] // box):
            column = at[3] + _columns_before(pipeline.tiles.type, part) + nth * box
            corner = (at[0], at[1], at[2], column)
            start_load(view, corner, work, full, pipeline.tiles[part].index(stage), nth)


@gluon.jit
def parts_at(pipeline: Pipeline, stage: gl.tensor) -> gl.tuple:
    parts: gl.tuple = ()
    for part in gl.static_range(len(pipeline.tiles)):
        parts = parts + (as_matrix(pipeline.tiles[part].index(stage)),)
    return parts


@gluon.jit
def consumer_wait_parts(pipeline: Pipeline, state: gl.tensor) -> gl.tuple:
    stage, phase = stage_and_phase(pipeline, state)
    mbarrier.wait(pipeline.full.index(stage), phase)
    return parts_at(pipeline, stage)


@gluon.jit
def start_mma_parts(left: gl.tuple, right: gl.tuple) -> Any:
    """Starts `left @ right.T`, as one group of wgmmas for each part."""
    acc = start_mma(left[0], right[0])
    for part in gl.static_range(1, len(left)):
        acc = warpgroup_mma(left[part], right[part].permute((1, 0)), acc, is_async=True)
    return acc


@gluon.jit
def zeros_for(parts: gl.tuple) -> gl.tuple:
    """An accumulator as wide as each."""
    accs: gl.tuple = ()
    for part in gl.static_range(len(parts)):
        accs = accs + (zeros(parts[part].shape[-1]),)
    return accs


@gluon.jit
def accumulate_parts(accs: gl.tuple, left: gl.tensor, right: gl.tuple) -> gl.tuple:
    """`accs + left @ right`. It waits for all wgmmas."""
    left = left.to(right[0].dtype)
    running: gl.tuple = ()
    operands: gl.tuple = ()
    for part in gl.static_range(len(accs)):
        operands = operands + (as_operand(left, accs[part], left.dtype),)
    for part in gl.static_range(len(accs)):
        running = running + (warpgroup_mma(operands[part], right[part], accs[part], is_async=True),)
    done = warpgroup_mma_wait(0, deps=running + operands)
    return (done[0],) if len(accs) == 1 else (done[0], done[1])
