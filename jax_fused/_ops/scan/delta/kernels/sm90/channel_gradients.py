"""../portable/channel_gradients.py for Hopper. A CTA is one warpgroup, and takes 64 channels.

Budget
    Two CTAs share an SM, each with 11 tiles of 8 KiB:

    inputs      the queries and the keys, then their gradients
    pairs       both terms of the query overlaps' gradient, and the key overlaps'
    operands    the three gradients through the state, then a level's right operands
    the rest    the exponents, a level's paths, and its span
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import allocate_barriers
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.sm90 import (
    LAYOUT,
    TILE,
    TILE_BYTES,
    allocate,
    chunk_marks,
    fence_and_sync,
    has_padding,
    indices,
    merged_head,
    mma,
    mma_of_terms,
    ones_where,
    opaque,
    operand,
    start_tile_load,
    start_tile_store,
    store_terms,
    wait_for_mma,
    widened,
    zero_padding,
)
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed
from jax_fused._ops.scan.delta.kernels.formulas import finite, is_across, is_in_span
from jax_fused._ops.scan.delta.kernels.sm90.channel_decays import (
    LEVELS,
    factors,
    stage_exponents,
)


@gluon.jit
def _mirror(pairs: gl.shared_memory_descriptor) -> gl.tensor:
    """Makes each tile symmetric. Returns the diagonal of the query overlaps' gradient."""
    i, j = indices()
    own = gl.sum(gl.where(i == j, widened(pairs.index(0)) + widened(pairs.index(1)), 0.0), 1)
    for n in gl.static_range(3):
        both = pairs.index(n).load(LAYOUT) + pairs.index(n).permute((1, 0)).load(LAYOUT)
        tl.debug_barrier()
        pairs.index(n).store(both)
    return own[:, None]


@gluon.jit
def _either(inputs: gl.shared_memory_descriptor, is_reader: gl.tensor) -> gl.tensor:
    """A reader's query, and a writer's key. A selection would take each pair of entries apart."""
    is_reader = is_reader.to(gl.bfloat16)
    queries, keys = inputs.index(0).load(LAYOUT), inputs.index(1).load(LAYOUT)
    return (queries * is_reader + keys * (1 - is_reader).to(gl.bfloat16)).to(gl.float32)


@gluon.jit
def _add_level(
    gradients: gl.tuple, half: gl.tensor, tiles: gl.tuple, is_packed: gl.constexpr
) -> gl.tuple:
    dq, dk, dg = gradients
    inputs, pairs, operands, exponents, others = tiles
    paths, spans = others.index(opaque(0)), others.index(opaque(1))
    i, j = indices()
    is_reader, span = (i & half != 0).to(gl.float32), gl.where(is_in_span(i, j, half), 1.0, 0.0)
    ones = operand(span.to(gl.float16))
    decay = mma(ones, exponents)
    tl.debug_barrier()
    spans.store(span.to(gl.bfloat16))
    either = _either(inputs, is_reader)
    decay = gl.exp2(wait_for_mma(decay, (ones,)))
    store_terms(either * decay, operands.index(0), operands.index(1))
    operands.index(2).store((widened(inputs.index(1)) * decay).to(gl.bfloat16))
    fence_and_sync()

    is_own = gl.where(is_across(i, j, half), 1.0, 0.0).to(gl.bfloat16)
    high = operand(pairs.index(0).load(LAYOUT) * is_own)
    low = operand(pairs.index(1).load(LAYOUT) * is_own)
    d_either = mma_of_terms((high, low), (operands.index(opaque(0)), operands.index(opaque(1))))
    of_keys = operand(pairs.index(2).load(LAYOUT) * is_own)
    d_either = wait_for_mma(d_either, (high, low))
    d_keys = mma(of_keys, operands.index(opaque(2)))
    d_either *= decay
    dq, dk = dq + d_either * is_reader, dk + d_either * (1 - is_reader)
    d_keys = wait_for_mma(d_keys, (of_keys,)) * decay
    passing = d_either * _either(inputs, is_reader) + d_keys * widened(inputs.index(1))
    paths.store(finite(passing, is_packed).to(gl.bfloat16))
    fence_and_sync()
    dg = mma(spans.permute((1, 0)), paths, dg)
    return dq, dk + d_keys, wait_for_mma(dg)


@gluon.jit
def delta_channel_gradients_sm90(
    grid: Record,
    query: View,
    key: View,
    g: View,
    marks: View,
    d_pairs: View,
    d_reading_query: View,
    d_reading_key: View,
    d_writing_key: View,
    d_kept: View,
    kept: View,
    d_query: View,
    d_key: View,
    d_g: View,
    config: Record,
) -> None:
    is_packed: gl.constexpr = marks is not None
    batch, chunk, group, head, block = coordinates(grid, gl.program_id(0))
    at, start, first = (batch, group, head, chunk), chunk * TILE, block * TILE
    by_head = (batch, merged_head(grid, group, head), start, first)
    inputs, pairs, operands, others = allocate(2), allocate(3), allocate(3), allocate(2)
    exponents, full = allocate(1, gl.float16).index(0), allocate_barriers(1, 1).index(0)
    fence_and_sync()
    mbarrier.expect(full, 8 * TILE_BYTES)
    start_tile_load(query, (batch, group, start, first), full, inputs.index(0))
    start_tile_load(key, (batch, group, start, first), full, inputs.index(1))
    through_state = (d_reading_query, d_reading_key, d_writing_key)
    for n in gl.static_range(3):
        item = 3 * (by_head[1] * grid.shape[1] + chunk) + n
        start_tile_load(d_pairs, (batch, item, 0, 0), full, pairs.index(n))
        start_tile_load(through_state[n], by_head, full, operands.index(n))
    stage_exponents(g, marks, at, first, exponents)
    fence_and_sync()
    i, j = indices()
    dg = decayed(load(d_kept, at + (first + j,)), load(kept, at + (first + j,)), is_packed)
    needs_zeros = has_padding(chunk_marks(marks, batch, start)) if is_packed else False
    from_start = factors(ones_where(j <= i, gl.float16), exponents)
    until_end = factors(ones_where(j > i, gl.float16), exponents)
    mbarrier.wait(full, 0)
    if is_packed and needs_zeros:
        zero_padding((inputs.index(0), inputs.index(1)), marks, batch, start)

    own = _mirror(pairs)
    queries, keys = widened(inputs.index(0)), widened(inputs.index(1))
    dq, reading = widened(operands.index(0)) * from_start, widened(operands.index(1)) * from_start
    dk = widened(operands.index(2)) * until_end
    others.index(0).store(finite(dq * queries + reading * keys, is_packed).to(gl.bfloat16))
    others.index(1).store(finite(dk * keys, is_packed).to(gl.bfloat16))
    dq, dk = dq + own * keys, dk + reading + own * queries
    fence_and_sync()
    later, earlier = ones_where(j >= i, gl.bfloat16), ones_where(j < i, gl.bfloat16)
    dg = mma(earlier, others.index(1), mma(later, others.index(0), dg + gl.zeros_like(dq)))
    dg = wait_for_mma(dg, (later, earlier))

    tiles = (inputs, pairs, operands, exponents, others)
    for level in range(LEVELS):
        dq, dk, dg = _add_level((dq, dk, dg), 1 << level, tiles, is_packed)
    inputs.index(0).store(dq.to(gl.bfloat16))
    inputs.index(1).store(dk.to(gl.bfloat16))
    fence_and_sync()
    start_tile_store(d_query, by_head, inputs.index(0))
    start_tile_store(d_key, by_head, inputs.index(1))
    if is_packed:
        dg = gl.where(load(marks, (batch, (start, i))) != PADDING, dg, 0.0)
    store(d_g, (batch, (start, i), group, head, first + j), dg)
    tma.store_wait(0)
