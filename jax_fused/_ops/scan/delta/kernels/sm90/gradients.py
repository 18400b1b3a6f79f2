"""../portable/gradients.py for Hopper. A CTA is one warpgroup.

Budget
    Two CTAs share an SM, so that one computes while the other loads. That leaves 14 tiles of 8 KiB:

    queries, keys       2 each: the inputs, then their gradients. KDA's results pass through them.
    d_outs, d_errors    2 each
    corrections         2: the errors, then their corrections' first terms
    states, d_states    2 each: 64 channels at a time. Before that, `solved` and the second terms.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import allocate_barriers
from jax_fused._device.sm90.rows import ROW_LAYOUT
from jax_fused._device.sm90.wgmma import materialize
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import (
    across,
    decay_between,
    load_steps,
    since_start,
)
from jax_fused._ops.scan.common.kernels.sm90 import (
    LAYOUT,
    TILE,
    TILE_BYTES,
    allocate,
    as_row,
    chunk_marks,
    fence_and_sync,
    has_padding,
    indices,
    merged_head,
    mma,
    mma_of_terms,
    nth_tile,
    ones_where,
    opaque,
    operand,
    relative_indices,
    split_operand,
    start_tile_load,
    start_tile_store,
    store_terms,
    sum_of_products,
    unstacked,
    wait_for_mma,
    widened,
    zero_padding,
)
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed
from jax_fused._ops.scan.delta.kernels.formulas import finite


@gluon.jit
def _row_sums(x: gl.tensor) -> gl.tensor:
    return gl.sum(x, 1, keep_dims=True)


@gluon.jit
def _load_tiles(
    view: View, at: gl.tuple, full: gl.shared_memory_descriptor, tiles: gl.shared_memory_descriptor
) -> None:
    for n in gl.static_range(gl.constexpr(tiles.shape[0])):
        start_tile_load(view, nth_tile(at, n), full, tiles.index(n))


@gluon.jit
def _load_states(
    views: gl.tuple,
    tiles: gl.tuple,
    at: gl.tuple,
    count: gl.constexpr,
    full: gl.shared_memory_descriptor,
) -> None:
    batch, item, channel = at
    mbarrier.expect(full, 2 * count * TILE_BYTES)
    for which in gl.static_range(2):
        for n in gl.static_range(count):
            start_tile_load(
                views[which], (batch, item, n * TILE, channel), full, tiles[which].index(n)
            )


@gluon.jit
def _store_d_value(
    d_value: View, decays: View, d_errors: gl.shared_memory_descriptor, at: gl.tuple
) -> None:
    batch, group, head, chunk = at
    step = gl.arange(0, TILE, gl.SliceLayout(1, ROW_LAYOUT))[:, None]
    beta = load_steps(decays, at, step).size
    for n in gl.static_range(gl.constexpr(d_errors.shape[0])):
        column = n * TILE + gl.arange(0, TILE, gl.SliceLayout(0, ROW_LAYOUT))[None, :]
        tile = beta * d_errors.index(n).load(ROW_LAYOUT).to(gl.float32)
        store(d_value, (batch, (chunk * TILE, step), group, head, column), tile)


@gluon.jit
def _through_overlaps(
    d_with_queries: gl.tensor,
    d_with_keys: gl.tensor,
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    scratch: gl.tuple,
    is_packed: gl.constexpr,
) -> gl.tuple:
    """The keys' gradient is the first result times the queries, plus the second times the keys.

    The third is, for each step, the sum over the paths that start before it and end at it or later.
    """
    i, j = relative_indices()
    with_queries = sum_of_products(queries, keys, None, True)
    with_keys = sum_of_products(keys, keys, None, True)
    tl.debug_barrier()
    scratch[0].store(d_with_queries.to(gl.bfloat16))
    scratch[1].store(d_with_keys.to(gl.bfloat16))
    with_queries, with_keys = warpgroup_mma_wait(0, deps=[with_queries, with_keys])
    paths = d_with_queries * with_queries + d_with_keys * with_keys
    store_terms(finite(paths, is_packed), scratch[2], scratch[3])
    fence_and_sync()
    earlier = ones_where(j < i, gl.bfloat16)
    started = mma_of_terms((earlier,), (scratch[2].permute((1, 0)), scratch[3].permute((1, 0))))
    of_queries = operand(scratch[0].permute((1, 0)).load(LAYOUT))
    of_keys = operand((d_with_keys + widened(scratch[1].permute((1, 0)))).to(gl.bfloat16))
    passing = _row_sums(gl.where(j < i, 0.0, wait_for_mma(started, (earlier,))))
    fence_and_sync()
    return of_queries, of_keys, passing


@gluon.jit
def delta_gradients_sm90(
    grid: Record,
    query: View,
    key: View,
    decays: View,
    marks: View,
    norms: View,
    solved: View,
    errors: View,
    checkpoints: View,
    d_y: View,
    d_errors: View,
    d_checkpoints: View,
    d_query: View,
    d_key: View,
    d_value: View,
    d_beta: View,
    d_exponent: View,
    d_pairs: View,
    d_reading_query: View,
    d_reading_key: View,
    d_writing_key: View,
    d_kept: View,
    config: Record,
) -> None:
    is_packed: gl.constexpr = marks is not None
    k_tiles: gl.constexpr = config.block_k // TILE
    v_tiles: gl.constexpr = config.block_v // TILE
    batch, chunk, group, head = coordinates(grid, gl.program_id(0))
    at, start, merged = (batch, group, head, chunk), chunk * TILE, merged_head(grid, group, head)
    by_head, in_states = (batch, merged, start), (batch, chunk * d_y.layout.shape[2] + merged)
    staged: gl.constexpr = 2 if key is None else k_tiles
    queries, keys = allocate(staged), allocate(staged)
    d_outs, d_errs, corrections = allocate(v_tiles), allocate(v_tiles), allocate(v_tiles)
    states, d_states = allocate(2), allocate(2)
    barriers = allocate_barriers(4, 1)
    has_errors, has_cotangents, has_keys = barriers.index(0), barriers.index(1), barriers.index(2)
    has_states = barriers.index(3)
    fence_and_sync()
    mbarrier.expect(has_errors, (2 + v_tiles) * TILE_BYTES)
    item = merged * grid.shape[1] + chunk
    for n in gl.static_range(2):
        start_tile_load(solved, (batch, 2 * item + n, 0, 0), has_errors, states.index(n))
    _load_tiles(errors, by_head, has_errors, corrections)
    mbarrier.expect(has_cotangents, 2 * v_tiles * TILE_BYTES)
    _load_tiles(d_y, by_head, has_cotangents, d_outs)
    _load_tiles(d_errors, by_head, has_cotangents, d_errs)
    if key is not None:
        mbarrier.expect(has_keys, 2 * k_tiles * TILE_BYTES)
        _load_tiles(query, (batch, group, start), has_keys, queries)
        _load_tiles(key, (batch, group, start), has_keys, keys)

    i, j = indices()
    rows = load_steps(decays, at, i)
    is_real = load(marks, (batch, (start, i))) != PADDING if is_packed else i >= 0
    needs_zeros = has_padding(chunk_marks(marks, batch, start)) if is_packed else False
    query_norm = load(norms, (batch, group, head, chunk, 0, i))
    writer = rows.size * load(norms, (batch, group, head, chunk, 1, i))
    late, early = relative_indices()
    kept = across(decays, at)

    mbarrier.wait(has_errors, 0)
    left = (states.index(0).permute((1, 0)), states.index(1).permute((1, 0)))
    for n in gl.static_range(v_tiles):
        corrected = wait_for_mma(mma_of_terms(left, (corrections.index(n),)))
        tl.debug_barrier()
        store_terms(corrected, corrections.index(n), d_states.index(n))
    fence_and_sync()
    mbarrier.wait(has_cotangents, 0)
    if is_packed and needs_zeros:
        zero_padding(unstacked(d_outs) + unstacked(d_errs), marks, batch, start)
    d_with_queries = sum_of_products(d_outs, corrections, None, True)
    d_with_queries = sum_of_products(d_outs, d_states, d_with_queries, True)
    d_with_keys = sum_of_products(d_errs, corrections, None, True)
    d_with_keys = sum_of_products(d_errs, d_states, d_with_keys, True)
    columns = load_steps(decays, at, j)
    shares = decay_between(rows, columns, early <= late)
    is_joined = shares != 0 if is_packed else early <= late
    writing = shares * (columns.size * load(norms, (batch, group, head, chunk, 1, j)))
    d_with_queries, d_with_keys = warpgroup_mma_wait(0, deps=[d_with_queries, d_with_keys])
    store(d_beta, at + (i,), _row_sums(gl.where((early == late) & is_real, d_with_keys, 0.0)))
    d_with_queries = gl.where(is_joined, d_with_queries * writing * query_norm, 0.0)
    d_with_keys = gl.where(is_joined & (early < late), d_with_keys * writing * -writer, 0.0)

    views, tiles = (checkpoints, d_checkpoints), (states, d_states)
    if key is None:
        store_terms(d_with_queries, queries.index(0), queries.index(1))
        keys.index(0).store(d_with_keys.to(gl.bfloat16))
        fence_and_sync()
        terms = (queries.index(0), queries.index(1), keys.index(0))
        for n in gl.static_range(3):
            start_tile_store(d_pairs, (batch, 3 * item + n, 0, 0), terms[n])
    else:
        mbarrier.wait(has_keys, 0)
        if is_packed and needs_zeros:
            zero_padding(unstacked(queries) + unstacked(keys), marks, batch, start)
        scratch = unstacked(states) + unstacked(d_states)
        of_queries, of_keys, passing = _through_overlaps(
            d_with_queries, d_with_keys, queries, keys, scratch, is_packed
        )
        pairs = split_operand(d_with_queries)
    _load_states(views, tiles, in_states + (start * 0,), v_tiles, has_states)
    _store_d_value(d_value, decays, d_errs, at)

    query_gain = decayed(query_norm, since_start(rows), is_packed)
    reading_gain = decayed(-writer, since_start(rows), is_packed)
    writing_gain = decayed(writer, rows.until_end, is_packed)
    zeros = gl.zeros_like(writer)
    from_start, to_end, through = zeros, zeros, zeros
    for n in range(k_tiles):
        mbarrier.wait(has_states, n)
        overlap = mma(states.index(opaque(0)).permute((1, 0)), d_states.index(opaque(0)))
        if v_tiles > 1:
            overlap = mma(
                states.index(opaque(1)).permute((1, 0)), d_states.index(opaque(1)), overlap
            )
        dk = sum_of_products(corrections, d_states, None, False)
        reading = sum_of_products(d_errs, states, None, False)
        overlap = warpgroup_mma_wait(2 * v_tiles, deps=[overlap])
        overlap = _row_sums(gl.where(early == late, overlap, 0.0))
        dk, reading = warpgroup_mma_wait(0, deps=[dk, reading])
        dq = sum_of_products(d_outs, states, None, False)
        reading = decayed(reading, reading_gain, is_packed)
        dk = decayed(dk, writing_gain, is_packed)
        if key is not None:
            query_tile, key_tile = queries.index(n), keys.index(n)
            through += overlap
            from_start += _row_sums(reading * widened(key_tile))
            to_end += _row_sums(dk * widened(key_tile))
            dk = materialize(dk + reading)
        dq = decayed(wait_for_mma(dq), query_gain, is_packed)
        if key is None:
            tma.store_wait(0)
            query_tile, key_tile = queries.index(0), keys.index(0)
        tl.debug_barrier()
        if n + 1 < k_tiles:
            _load_states(views, tiles, in_states + ((n + 1) * TILE,), v_tiles, has_states)
        if key is None:
            store(d_kept, at + (n * TILE + i,), overlap)
            keys.index(1).store(reading.to(gl.bfloat16))
        else:
            from_start += _row_sums(dq * widened(query_tile))
            dq = mma_of_terms(pairs, (key_tile,), dq)
            dk = mma(of_keys, key_tile, mma(of_queries, query_tile, dk))
            dq, dk = warpgroup_mma_wait(0, deps=[dq, dk])
            tl.debug_barrier()
        query_tile.store(dq.to(gl.bfloat16))
        key_tile.store(dk.to(gl.bfloat16))
        fence_and_sync()
        start_tile_store(
            d_reading_query if key is None else d_query, nth_tile(by_head, n), query_tile
        )
        start_tile_store(d_writing_key if key is None else d_key, nth_tile(by_head, n), key_tile)
        if key is None:
            start_tile_store(d_reading_key, nth_tile(by_head, n), keys.index(1))
    tma.store_wait(0)
    if key is not None:
        tl.debug_barrier()
        through = decayed(through, kept, is_packed)
        from_start, to_end = as_row(from_start + through), as_row(to_end + through)
        passing += _row_sums(gl.where(early < late, to_end, from_start))
        store(d_exponent, at + (i,), gl.where(is_real, passing, 0.0))
