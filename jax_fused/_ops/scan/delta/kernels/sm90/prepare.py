"""../portable/prepare.py for Hopper.

A CTA is one warpgroup. It takes every n-th chunk, and loads the next while it solves one. Two
CTAs on an SM hide each other's waits.

Budget
    Shared memory is 9 tiles of 8 KiB, and 2 more for KDA's exponents. Each serves in turn:

    queries     2: the queries, and in KDA then the decayed ones
    keys        2 for each of two stages: the keys, in KDA then their first terms, then the writers
    scratch     2: KDA's levels, the inverse's operands, the query overlaps' second term, `solved`
    staged      1: the query overlaps' first term, then the weights
    exponents   2: KDA's exponents, then the keys' second terms
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from jax_fused._device.addressing import coordinates, prefetch_entries, store
from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import allocate_barriers, allocate_tiles
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.sm90 import (
    TILE,
    allocate,
    allocate_stacks,
    decay_across,
    fence_and_sync,
    indices,
    merged_head,
    nth_tile,
    ones_where,
    opaque,
    relative_indices,
    stack_at,
    start_tile_store,
    store_terms,
    unstacked,
    viewed_as,
    widened,
)
from jax_fused._ops.scan.delta.kernels.formulas import store_fields
from jax_fused._ops.scan.delta.kernels.sm90.channel_decays import (
    decayed_overlaps,
    factors,
    stage_exponents,
)
from jax_fused._ops.scan.delta.kernels.sm90.solve import (
    Chunk,
    Workspace,
    load_chunk,
    open_chunk,
    solve,
)


@gluon.jit
def _chunk_coords(chunks: Record, work: gl.tensor) -> gl.tuple:
    batch, chunk, group, head = coordinates(chunks, work)
    return batch, group, chunk, merged_head(chunks, group, head) * chunks.shape[1] + chunk


@gluon.jit
def _stage(smem: Chunk, stage: gl.tensor) -> Chunk:
    queries, keys, decays, boundaries = smem
    return Chunk(queries, stack_at(keys, stage), decays.index(stage), boundaries.index(stage))


@gluon.jit
def _prefetch_exponents(g: View, chunks: Record, work: gl.tensor) -> None:
    batch, chunk, group, head = coordinates(chunks, work)
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])
    time = chunk * TILE + gl.arange(0, TILE, gl.SliceLayout(1, layout))[:, None]
    channel = 32 * gl.arange(0, 4, gl.SliceLayout(0, layout))[None, :]
    time = gl.minimum(time, g.layout.shape[1] - 1)
    channel = gl.minimum(channel, g.layout.shape[4] - 1)
    prefetch_entries(g, (batch, time, group, head, channel))


@gluon.jit
def _decay_to_ends(
    decayed_query: View,
    decayed_key: View,
    at: gl.tuple,
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    exponents: gl.shared_memory_descriptor,
    scratch: gl.tuple,
) -> None:
    """Stores both as decayed since the start, and leaves the keys as decayed until the end."""
    j, i = relative_indices()
    tl.debug_barrier()
    for n in gl.static_range(gl.constexpr(keys.shape[0])):
        from_start = factors(ones_where(i <= j, gl.float16), exponents.index(opaque(n)))
        until_end = factors(ones_where(i > j, gl.float16), exponents.index(opaque(n)))
        key, query = widened(keys.index(n)), widened(queries.index(n))
        tl.debug_barrier()
        queries.index(n).store((query * from_start).to(gl.bfloat16))
        scratch[n].store((key * from_start).to(gl.bfloat16))
        store_terms(key * until_end, keys.index(n), viewed_as(exponents.index(n), gl.bfloat16))
        fence_and_sync()
        start_tile_store(decayed_query, nth_tile(at, n), queries.index(n))
        start_tile_store(decayed_key, nth_tile(at, n), scratch[n])
    tma.store_wait(0)
    tl.debug_barrier()


@gluon.jit
def delta_prepare_sm90(
    grid: Record,
    query: View,
    key: View,
    g: View,
    decays: View,
    marks: View,
    boundaries: View,
    weights: View,
    writers: View,
    gains: View,
    kept: View,
    decayed_query: View,
    decayed_key: View,
    norms: View,
    solved: View,
    chunks: Record,
    scale: gl.tensor,
    normalize: gl.constexpr,
    config: Record,
) -> None:
    """`chunks` is the portable kernel's grid."""
    is_packed: gl.constexpr = marks is not None
    reverse: gl.constexpr = solved is not None
    count: gl.constexpr = config.block_k // TILE
    views, spare = Chunk(query, key, decays, boundaries), allocate(3)
    fields = allocate_tiles(decays, 2), allocate_tiles(decays, 2)
    smem = Chunk(allocate(count), allocate_stacks(2, count), fields[0], fields[1])
    exponents = None if g is None else allocate(count, gl.float16)
    full = allocate_barriers(1, 1).index(0)
    first, stride, stage = coordinates(grid, gl.program_id(0))[0], grid.shape[0], 0
    fence_and_sync()
    load_chunk(views, _stage(smem, stage), full, _chunk_coords(chunks, first))
    for work in range(first, chunks.total, stride):
        batch, chunk, group, head = coordinates(chunks, work)
        at, item = (batch, group, head, chunk), _chunk_coords(chunks, work)[3]
        by_head = (batch, merged_head(chunks, group, head), chunk * TILE)
        own, following = _stage(smem, stage), work + stride
        scratch, staged = (spare.index(opaque(0)), spare.index(opaque(1))), spare.index(opaque(2))
        mbarrier.wait(full, stage)
        across = decay_across(own.decays)
        if g is None:
            channel = gl.arange(0, config.block_k, gl.BlockedLayout([1], [32], [4], [0]))
            store(kept, at + (channel,), across + gl.zeros_like(channel).to(gl.float32))
        else:
            for n in gl.static_range(count):
                channels, decay = stage_exponents(g, marks, at, n * TILE, exponents.index(n))
                store(kept, at + (channels,), across * decay)
            _prefetch_exponents(g, chunks, gl.minimum(following, chunks.total - 1))
            tma.store_wait(0)
            fence_and_sync()

        overlaps, own_norms, own_gains = open_chunk(own, scale, normalize, is_packed, reverse)
        store_fields(gains, at, indices()[0], own_gains)
        if reverse:
            store_fields(norms, at, indices()[0], own_norms)
        if g is not None:
            overlaps = decayed_overlaps(overlaps, own.query, own.key, exponents, scratch)
            _decay_to_ends(
                decayed_query, decayed_key, by_head, own.query, own.key, exponents, scratch
            )
        tma.store_wait(0)
        tl.debug_barrier()
        stage ^= 1
        if following < chunks.total:
            load_chunk(views, _stage(smem, stage), full, _chunk_coords(chunks, following))

        out = Workspace(scratch, staged, unstacked(own.key), scratch)
        solve(own, overlaps, own_norms, exponents, out, scale, normalize, is_packed, reverse)
        start_tile_store(weights, (batch, item, 0, 0), staged)
        for n in gl.static_range(count):
            start_tile_store(writers, nth_tile(by_head, n), own.key.index(n))
        if reverse:
            for n in gl.static_range(2):
                start_tile_store(solved, (batch, 2 * item + n, 0, 0), scratch[n])
    tma.store_wait(0)
