"""prepare.py and scan.py in one kernel, so that no solved chunk goes through memory.

A CTA takes a whole sequence of one head, which has one decay for all its channels.

Warp roles
    Two warpgroups, each with 64 columns of the state. They take two chunks at a time: each solves
    one, and then both take their columns through both. The first also loads the chunks.

Barriers            arrives                 waits
    has_chunk       TMA                     both
    has_values      TMA                     the warpgroup whose columns they are
    sync            both                    both, before either uses the other's tiles

Budget
    Shared memory is 26 tiles of 8 KiB. A thread may have every register. Each warpgroup has its
    own copy of the code, and the two must fit in the instruction cache: past about 7000
    instructions in the loops, the kernel takes half as long again.

    queries, keys   2 each, for each of three stages
    values          2 for each warpgroup: its columns of both chunks, then their errors
    weights         1 for each warpgroup
    writers         2 for each warpgroup: scratch, its chunk's writers, then that chunk's y
    staging         2 for each warpgroup: `solved`, then checkpoints
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from jax_fused._device.addressing import coordinates, store
from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import allocate_barriers, allocate_tiles
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.sm90 import (
    TILE,
    TILE_BYTES,
    allocate,
    allocate_stacks,
    boundaries_of,
    decay_across,
    fence_and_sync,
    fields_of,
    indices,
    merged_head,
    opaque,
    side_by_side,
    stack_at,
    start_tile_load,
    start_tile_store,
    unstacked,
    zero_padding_within,
)
from jax_fused._ops.scan.common.kernels.time_slices import load_entering, nth
from jax_fused._ops.scan.delta.kernels.formulas import store_fields
from jax_fused._ops.scan.delta.kernels.sm90.advance import advance
from jax_fused._ops.scan.delta.kernels.sm90.solve import (
    Chunk,
    Workspace,
    load_chunk,
    open_chunk,
    solve,
)

_STAGES = gl.constexpr(3)


class Results(NamedTuple):
    y: View
    final_state: View
    checkpoints: View
    errors: View
    norms: View
    solved: View


class SharedStorage(NamedTuple):
    chunks: Any  # A `Chunk` of stages.
    value_tiles: Any
    weights: Any
    writers: Any
    gains: Any
    staging: Any
    has_chunk: Any
    has_values: Any
    sync: Any


class Head(NamedTuple):
    batch: gl.tensor
    group: gl.tensor
    member: gl.tensor
    merged: gl.tensor
    chunks: gl.tensor


@gluon.jit
def _sync_warpgroups(smem: SharedStorage, phase: gl.tensor) -> gl.tensor:
    """Returns the next phase."""
    tl.debug_barrier()
    mbarrier.arrive(smem.sync)
    mbarrier.wait(smem.sync, phase)
    return phase ^ 1


@gluon.jit
def _nth_chunk(head: Head, n: gl.tensor, reverse: gl.constexpr) -> gl.tensor:
    """In the order of the pass. The last one stands in for any later one."""
    return nth(gl.minimum(n, head.chunks - 1), 0, head.chunks, reverse)


@gluon.jit
def _stage(smem: SharedStorage, done: gl.tensor) -> Chunk:
    queries, keys, decays, boundaries = smem.chunks
    stage = done % _STAGES
    queries, keys = stack_at(queries, stage), stack_at(keys, stage)
    return Chunk(queries, keys, decays.index(stage), boundaries.index(stage))


@gluon.jit
def _load_stage(
    views: Chunk, smem: SharedStorage, head: Head, done: gl.tensor, reverse: gl.constexpr
) -> None:
    chunk = nth(done, 0, head.chunks, reverse)
    at = (head.batch, head.group, chunk, head.merged * head.chunks + chunk)
    load_chunk(views, _stage(smem, done), smem.has_chunk.index(done % _STAGES), at)


@gluon.jit
def _wait_for_chunk(smem: SharedStorage, done: gl.tensor) -> Chunk:
    mbarrier.wait(smem.has_chunk.index(done % _STAGES), done // _STAGES & 1)
    return _stage(smem, done)


@gluon.jit
def _solve_own(
    arrays: gl.tuple,
    smem: SharedStorage,
    head: Head,
    pair: gl.tensor,
    phase: gl.tensor,
    own: gl.constexpr,
    scale: gl.tensor,
    normalize: gl.constexpr,
    reverse: gl.constexpr,
) -> gl.tensor:
    """And starts to load the pair's values. If the pair has one chunk, both solve that."""
    views, value, _, results = arrays
    is_packed: gl.constexpr = views.boundaries is not None
    tiles = _wait_for_chunk(smem, gl.minimum(pair + own, head.chunks - 1))
    overlaps, norms, gains = open_chunk(tiles, scale, normalize, is_packed, reverse)
    for n in gl.static_range(len(gains)):
        fields_of(smem.gains.index(own)).index(n).store(gains[n].reshape([TILE]))
    tma.store_wait(0)
    phase = _sync_warpgroups(smem, phase)

    full = smem.has_values.index(own)
    mbarrier.expect(full, 2 * TILE_BYTES)
    for n in gl.static_range(2):
        at = (head.batch, head.merged, _nth_chunk(head, pair + n, reverse) * TILE, own * TILE)
        start_tile_load(value, at, full, smem.value_tiles.index(2 * own + n))
    scratch = unstacked(stack_at(smem.writers, opaque(own)))
    solved = unstacked(stack_at(smem.staging, opaque(own)))
    out = Workspace(scratch, smem.weights.index(opaque(own)), scratch, solved)
    solve(tiles, overlaps, norms, None, out, scale, normalize, is_packed, reverse)
    if reverse and pair + own < head.chunks:
        chunk = _nth_chunk(head, pair + own, reverse)
        store_fields(
            results.norms, (head.batch, head.group, head.member, chunk), indices()[0], norms
        )
        for n in gl.static_range(2):
            item = 2 * (head.merged * head.chunks + chunk) + n
            start_tile_store(results.solved, (head.batch, item, 0, 0), solved[n])
    return _sync_warpgroups(smem, phase)


@gluon.jit
def _advance_own(
    state: gl.tensor,
    arrays: gl.tuple,
    smem: SharedStorage,
    head: Head,
    done: gl.tensor,
    phase: gl.tensor,
    own: gl.constexpr,
    reverse: gl.constexpr,
) -> gl.tuple:
    views, value, _, results = arrays
    is_packed: gl.constexpr = views.boundaries is not None
    chunk, owner, narrow = nth(done, 0, head.chunks, reverse), done & 1, state.to(gl.bfloat16)
    if results.checkpoints is not None:
        tma.store_wait(0)
        tl.debug_barrier()
        staging = stack_at(smem.staging, opaque(own))
        side_by_side(staging).store(narrow)
        fence_and_sync()
        item = chunk * value.layout.shape[2] + head.merged
        for n in gl.static_range(2):
            start_tile_store(
                results.checkpoints, (head.batch, item, own * TILE, n * TILE), staging.index(n)
            )
    given = _wait_for_chunk(smem, done)
    values, writers = stack_at(smem.value_tiles, 2 * own + owner), stack_at(smem.writers, owner)
    is_mixed = boundaries_of(given.boundaries).is_mixed if is_packed else None
    if is_packed and boundaries_of(given.boundaries).has_padding:
        zero_padding_within(values, given.boundaries)
    queries, keys = side_by_side(given.query), side_by_side(given.key)
    tiles = (values.index(0), queries, keys, side_by_side(writers), smem.weights.index(owner))
    gains, kept = smem.gains.index(owner), decay_across(given.decays)
    keeps = kept != 0 if is_packed else True
    state, y, errors = advance(state, narrow, tiles, gains, kept, keeps, is_mixed, reverse)
    phase = _sync_warpgroups(smem, phase)

    if own == 0 and done + _STAGES < head.chunks:
        _load_stage(views, smem, head, done + _STAGES, reverse)
    writers.index(own).permute((1, 0)).store(y)
    if results.errors is not None:
        values.index(0).permute((1, 0)).store(errors)
    fence_and_sync()
    at = (head.batch, head.merged, chunk * TILE, own * TILE)
    start_tile_store(results.y, at, writers.index(own))
    if results.errors is not None:
        start_tile_store(results.errors, at, values.index(0))
    return state, phase


@gluon.jit
def _in_state(head: Head, own: gl.constexpr) -> gl.tuple:
    column, channel = indices(2 * TILE)
    return head.group, head.member, channel, own * TILE + column + opaque(0)


@gluon.jit
def _warpgroup(
    arrays: gl.tuple,
    smem: SharedStorage,
    head: Head,
    own: gl.constexpr,
    scale: gl.tensor,
    normalize: gl.constexpr,
    reverse: gl.constexpr,
) -> None:
    _, _, entering, results = arrays
    state, phase = load_entering(entering, (head.batch, head.batch * 0) + _in_state(head, own)), 0
    for pair in range(0, head.chunks, 2):
        phase = _solve_own(arrays, smem, head, pair, phase, own, scale, normalize, reverse)
        mbarrier.wait(smem.has_values.index(own), pair >> 1 & 1)
        for done in range(pair, gl.minimum(pair + 2, head.chunks)):
            state, phase = _advance_own(state, arrays, smem, head, done, phase, own, reverse)
    tma.store_wait(0)
    store(results.final_state, (head.batch,) + _in_state(head, own), state)


@gluon.jit
def delta_fused_sm90(
    grid: Record,
    views: Chunk,
    value: View,
    entering: View,
    results: Results,
    scale: gl.tensor,
    normalize: gl.constexpr,
    reverse: gl.constexpr,
    config: Record,
) -> None:
    batch, _, group, member, _ = coordinates(grid, gl.program_id(0))
    chunks = (value.layout.shape[1] + TILE - 1) // TILE
    head = Head(batch, group, member, merged_head(grid, group, member), chunks)
    queries, keys = allocate_stacks(_STAGES, 2), allocate_stacks(_STAGES, 2)
    decays, boundaries = (
        allocate_tiles(views.decays, _STAGES),
        allocate_tiles(views.decays, _STAGES),
    )
    smem = SharedStorage(
        Chunk(queries, keys, decays, boundaries),
        allocate_stacks(4, 1),
        allocate(2),
        allocate_stacks(2, 2),
        allocate_tiles(views.decays, 2),
        allocate_stacks(2, 2),
        allocate_barriers(_STAGES, 1),
        allocate_barriers(2, 1),
        allocate_barriers(1, 2).index(0),
    )
    fence_and_sync()
    for ahead in range(gl.minimum(_STAGES, chunks)):
        _load_stage(views, smem, head, ahead, reverse)
    arrays = (views, value, entering, results)
    gl.warp_specialize(
        [
            (_warpgroup, (arrays, smem, head, 0, scale, normalize, reverse)),
            (_warpgroup, (arrays, smem, head, 1, scale, normalize, reverse)),
        ],
        [4],
        [256],
    )
