"""../portable/scan.py for Hopper. Each warpgroup holds 64 columns of the state.

A chunk's products take less time than its bytes, so no warp has a role of its own. One thread
starts the loads of a later chunk as soon as a stage is free, and one barrier for each stage counts
their bytes.

Budget
    A stage is 74 KiB for 128 columns and 66 for 64. The results pass through up to 64 KiB more.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from jax_fused._device.addressing import coordinates, store
from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import allocate_barriers, allocate_tiles, as_matrix
from jax_fused._device.sm90.wgmma import accumulator_layout
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.sm90 import (
    TILE,
    allocate_stages,
    chunk_marks,
    expect_boxes,
    fence_and_sync,
    field,
    has_padding,
    is_mixed,
    merged_head,
    start_tile_load,
    start_tile_store,
    zero_padding,
)
from jax_fused._ops.scan.common.kernels.time_slices import (
    load_entering,
    nth,
    slice_bounds,
    summarised_slice,
)
from jax_fused._ops.scan.common.kernels.tokens import RESTARTS
from jax_fused._ops.scan.delta.kernels.sm90.advance import advance


class Inputs(NamedTuple):
    """A stage in shared memory has the same fields."""

    value: Any
    query: Any
    key: Any
    writers: Any
    weights: Any
    gains: Any
    kept: Any


@gluon.jit
def _load_chunk(
    inputs: Inputs,
    smem: Inputs,
    barriers: gl.shared_memory_descriptor,
    done: gl.tensor,
    chunk: gl.tensor,
    coords: gl.tuple,
) -> None:
    batch, key_head, head, column, chunks = coords
    stage, start, item = done % barriers.shape[0], chunk * TILE, head * chunks + chunk
    full = barriers.index(stage)
    expect_boxes(full, inputs)
    start_tile_load(inputs.gains, (batch, item, 0, 0), full, smem.gains.index(stage))
    start_tile_load(inputs.kept, (batch, item, 0, 0), full, smem.kept.index(stage))
    start_tile_load(inputs.key, (batch, key_head, start, 0), full, smem.key.index(stage))
    start_tile_load(inputs.query, (batch, key_head, start, 0), full, smem.query.index(stage))
    start_tile_load(inputs.value, (batch, head, start, column), full, smem.value.index(stage))
    start_tile_load(inputs.writers, (batch, head, start, 0), full, smem.writers.index(stage))
    start_tile_load(inputs.weights, (batch, item, 0, 0), full, smem.weights.index(stage))


@gluon.jit
def delta_scan_sm90(
    grid: Record,
    inputs: Inputs,
    marks: View,
    entering: View,
    y: View,
    final_state: View,
    checkpoints: View,
    errors: View,
    summaries: View,
    is_open: View,
    reverse: gl.constexpr,
    config: Record,
) -> None:
    """For `summaries`, TMA reads the values past the last column as zeros."""
    chunks = (inputs.writers.layout.shape[1] + TILE - 1) // TILE
    batch, time_slice, group, head, block = coordinates(grid, gl.program_id(0))
    layout: gl.constexpr = accumulator_layout(gl.num_warps(), config.block_k)
    first_column = block * config.block_v
    column = (first_column + gl.arange(0, config.block_v, gl.SliceLayout(1, layout)))[:, None]
    channel = gl.arange(0, config.block_k, gl.SliceLayout(0, layout))[None, :]
    in_state, merged = (group, head, channel, column), merged_head(grid, group, head)
    has_own_keys: gl.constexpr = inputs.key.layout.shape[2] == inputs.value.layout.shape[2]
    coords = (batch, merged if has_own_keys else group, merged, first_column, chunks)
    if summaries is None:
        first, end = slice_bounds(time_slice, config.slice_chunks, chunks)
    else:
        first, end = summarised_slice(time_slice, summaries, config.slice_chunks, chunks, reverse)

    own = allocate_stages(inputs, config.num_stages)
    smem = Inputs(own[0], own[1], own[2], own[3], own[4], own[5], own[6])
    barriers = allocate_barriers(config.num_stages, 1)
    y_tile = None if y is None else allocate_tiles(y, 1).index(0)
    error_tile = None if errors is None else allocate_tiles(errors, 1).index(0)
    state_tile = None if checkpoints is None else allocate_tiles(checkpoints, 1).index(0)
    fence_and_sync()
    for ahead in range(gl.minimum(config.num_stages, end - first)):
        _load_chunk(inputs, smem, barriers, ahead, nth(ahead, first, end, reverse), coords)
    if summaries is None:
        state = load_entering(entering, (batch, time_slice) + in_state)
    else:
        state = gl.where(column - inputs.value.layout.shape[3] == channel, 1.0, 0.0)
    in_each_warp: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [gl.num_warps(), 1], [1, 0])
    passes = gl.full([1, config.block_k], 1.0, gl.float32, in_each_warp)
    if marks is not None:
        mark = chunk_marks(marks, batch, nth(0, first, end, reverse) * TILE)

    for done in range(end - first):
        chunk, stage = nth(done, first, end, reverse), done % config.num_stages
        narrow = state.to(gl.bfloat16)
        if checkpoints is not None:
            as_matrix(state_tile).store(narrow)
            fence_and_sync()
            item = chunk * inputs.value.layout.shape[2] + merged
            start_tile_store(checkpoints, (batch, item, first_column, 0), state_tile)
        mbarrier.wait(barriers.index(stage), done // config.num_stages & 1)
        tiles: gl.tuple = ()
        for n in gl.static_range(5):
            tiles = tiles + (as_matrix(own[n].index(stage)),)
        gains, kept = smem.gains.index(stage), smem.kept.index(stage)
        selects = None if marks is None else is_mixed(mark)
        keeps = True if marks is None else gl.max(mark, 0) != RESTARTS
        if marks is not None:
            if has_padding(mark):
                zero_padding(tiles[:3], marks, batch, chunk * TILE)
            following = nth(gl.minimum(done + 1, end - first - 1), first, end, reverse)
            mark = chunk_marks(marks, batch, following * TILE)
        decay = field(kept, 0, 1, layout, config.block_k)
        state, out, found = advance(state, narrow, tiles, gains, decay, keeps, selects, reverse)
        if summaries is not None:
            passes = gl.where(field(kept, 0, 1, in_each_warp, config.block_k) == 0, 0.0, passes)
        tma.store_wait(0)
        tl.debug_barrier()
        later = done + config.num_stages
        if later < end - first:
            _load_chunk(inputs, smem, barriers, later, nth(later, first, end, reverse), coords)
        if y is not None:
            as_matrix(y_tile).permute((1, 0)).store(out)
            if errors is not None:
                as_matrix(error_tile).permute((1, 0)).store(found)
            fence_and_sync()
            start_tile_store(y, (batch, merged, chunk * TILE, first_column), y_tile)
            if errors is not None:
                start_tile_store(errors, (batch, merged, chunk * TILE, first_column), error_tile)
    tma.store_wait(0)
    if summaries is None:
        is_last = first == 0 if reverse else end == chunks
        store(final_state, (batch,) + in_state, state, when=is_last)
    else:
        tl.debug_barrier()
        store(summaries, (batch, time_slice) + in_state, state)
        store(is_open, (batch, time_slice, group, head), gl.max(passes), when=block == 0)
