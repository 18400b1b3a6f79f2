"""scan.py for Hopper, in bfloat16. A CTA is one warpgroup, and holds 64 columns of a head's state.

x and y are transposed, [columns, steps], so the state is a left operand and stays in registers.
One thread starts the loads of a later chunk as soon as a stage is free.

Budget
    Two CTAs share an SM. Each has two stages of 41 KiB, a tile that holds the weights and then y,
    and 16 KiB for a checkpoint.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import allocate_barriers, allocate_tiles, as_matrix
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import decay_between, since_start
from jax_fused._ops.scan.common.kernels.sm90 import (
    LAYOUT,
    TILE,
    allocate,
    allocate_stages,
    chunk_marks,
    decay_across,
    expect_boxes,
    fence_and_sync,
    has_padding,
    indices,
    is_mixed,
    merged_head,
    mma,
    opaque,
    operand,
    relative_indices,
    start_tile_load,
    start_tile_store,
    steps_along,
    zero_padding,
)
from jax_fused._ops.scan.common.kernels.time_slices import load_entering, nth, slice_bounds
from jax_fused._ops.scan.common.kernels.tokens import decayed


class Inputs(NamedTuple):
    x: View
    B: View
    C: View
    decays: View


@gluon.jit
def _load_chunk(
    inputs: Inputs,
    smem: gl.tuple,
    barriers: gl.shared_memory_descriptor,
    done: gl.tensor,
    chunk: gl.tensor,
    coords: gl.tuple,
) -> None:
    batch, group, head, column, chunks = coords
    stage, start = done % barriers.shape[0], chunk * TILE
    full = barriers.index(stage)
    expect_boxes(full, inputs)
    start_tile_load(inputs.x, (batch, head, start, column), full, smem[0].index(stage))
    start_tile_load(inputs.B, (batch, group, start, 0), full, smem[1].index(stage))
    start_tile_load(inputs.C, (batch, group, start, 0), full, smem[2].index(stage))
    start_tile_load(inputs.decays, (batch, head * chunks + chunk, 0, 0), full, smem[3].index(stage))


@gluon.jit
def _advance(
    state: gl.tensor,
    narrow: gl.tensor,
    skip: gl.tensor,
    tiles: gl.tuple,
    weights: gl.shared_memory_descriptor,
    has_documents: gl.constexpr,
    reverse: gl.constexpr,
) -> gl.tuple:
    """Returns the state after a chunk, and its y. In the weights, step j writes and i reads."""
    x_tile, B, C, decays = tiles
    j, i = relative_indices()
    overlaps = mma(B, C.permute((1, 0)))
    left = operand(narrow)
    y = mma(left, C.permute((1, 0)))
    rows, columns = steps_along(decays, 0, LAYOUT), steps_along(decays, 1, LAYOUT)
    if reverse:
        shares = decay_between(rows, columns, i <= j) * columns.size
        reading, writing = columns.until_end * columns.size, since_start(columns)
    else:
        shares = decay_between(columns, rows, j <= i) * rows.size
        reading, writing = since_start(columns), columns.until_end * columns.size
    overlaps = decayed(warpgroup_mma_wait(1, deps=[overlaps]), shares, has_documents)
    tma.store_wait(0)
    tl.debug_barrier()
    weights.store(overlaps.to(gl.bfloat16))
    fence_and_sync()

    x = x_tile.permute((1, 0)).load(LAYOUT)
    written = operand((x.to(gl.float32) * writing).to(gl.bfloat16), state.shape[1])
    state = decayed(state, decay_across(decays), has_documents)
    y, _ = warpgroup_mma_wait(0, deps=[y, left])
    state = mma(written, B, state)
    y = decayed(y, reading, has_documents)
    if skip is not None:
        y += skip * x.to(gl.float32)
    x = operand(x)
    state, y, _, _ = warpgroup_mma_wait(0, deps=[state, mma(x, weights, y), written, x])
    return state, y


@gluon.jit
def ssd_scan_sm90(
    grid: Record,
    inputs: Inputs,
    D: View,
    marks: View,
    entering: View,
    y: View,
    final_state: View,
    checkpoints: View,
    reverse: gl.constexpr,
    config: Record,
) -> None:
    chunks = (y.layout.shape[1] + TILE - 1) // TILE
    batch, time_slice, group, head, block = coordinates(grid, gl.program_id(0))
    merged, first_column = merged_head(grid, group, head), block * TILE
    coords = (batch, group, merged, first_column, chunks)
    first, end = slice_bounds(time_slice, config.slice_chunks, chunks)
    smem = allocate_stages(inputs, config.num_stages)
    barriers, spare = allocate_barriers(config.num_stages, 1), allocate(1)
    state_tile = None if checkpoints is None else allocate_tiles(checkpoints, 1).index(0)
    fence_and_sync()
    for ahead in range(gl.minimum(config.num_stages, end - first)):
        _load_chunk(inputs, smem, barriers, ahead, nth(ahead, first, end, reverse), coords)
    row, n = indices(config.block_n)
    in_state = (group, head, first_column + row, n)
    state = load_entering(entering, (batch, time_slice) + in_state)
    skip = None if D is None else load(D, (group, head, first_column + indices()[0]))
    if marks is not None:
        mark = chunk_marks(marks, batch, nth(0, first, end, reverse) * TILE)

    for done in range(end - first):
        chunk, stage = nth(done, first, end, reverse), done % config.num_stages
        narrow = state.to(gl.bfloat16)
        if checkpoints is not None:
            as_matrix(state_tile).store(narrow)
            fence_and_sync()
            item = chunk * y.layout.shape[2] + merged
            start_tile_store(checkpoints, (batch, item, first_column, 0), state_tile)
        x_tile, B_tile = as_matrix(smem[0].index(stage)), as_matrix(smem[1].index(stage))
        tiles = (x_tile, B_tile, as_matrix(smem[2].index(stage)), smem[3].index(stage))
        mbarrier.wait(barriers.index(stage), done // config.num_stages & 1)
        if marks is None:
            state, out = _advance(
                state, narrow, skip, tiles, spare.index(opaque(0)), False, reverse
            )
        else:
            is_plain, is_padded = not is_mixed(mark), has_padding(mark)
            following = nth(gl.minimum(done + 1, end - first - 1), first, end, reverse)
            mark = chunk_marks(marks, batch, following * TILE)
            if is_plain:
                state, out = _advance(
                    state, narrow, skip, tiles, spare.index(opaque(0)), False, reverse
                )
            else:
                if is_padded:
                    zero_padding(tiles[:3], marks, batch, chunk * TILE)
                state, out = _advance(
                    state, narrow, skip, tiles, spare.index(opaque(0)), True, reverse
                )
        tl.debug_barrier()
        later = done + config.num_stages
        if later < end - first:
            _load_chunk(inputs, smem, barriers, later, nth(later, first, end, reverse), coords)
        tile = spare.index(opaque(0))
        tile.permute((1, 0)).store(out.to(gl.bfloat16))
        fence_and_sync()
        start_tile_store(y, (batch, merged, chunk * TILE, first_column), tile)
    tma.store_wait(0)
    store(final_state, (batch,) + in_state, state, when=first == 0 if reverse else end == chunks)
