"""KDA's decays in one warpgroup. ../portable/channel_decays.py has the method."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from jax_fused._device.addressing import load
from jax_fused._device.numerics import rounded
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.running_sums import in_base_two
from jax_fused._ops.scan.common.kernels.sm90 import (
    TILE,
    fence_and_sync,
    indices,
    mma,
    ones_where,
    opaque,
    wait_for_mma,
    widened,
)
from jax_fused._ops.scan.common.kernels.tokens import PADDING
from jax_fused._ops.scan.delta.kernels.formulas import is_in_span

LEVELS = gl.constexpr(6)
_BY_COLUMN = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [1, 4], [1, 0]))  # A warp sums its own.


@gluon.jit
def stage_exponents(
    g: View, marks: View, at: gl.tuple, first: gl.tensor, tile: gl.shared_memory_descriptor
) -> gl.tuple:
    """Rounds 64 channels from `first` on into the tile. Returns them, and their whole decay."""
    batch, group, head, chunk = at
    time = (chunk * TILE, gl.arange(0, TILE, gl.SliceLayout(1, _BY_COLUMN))[:, None])
    channel = first + gl.arange(0, TILE, gl.SliceLayout(0, _BY_COLUMN))[None, :]
    is_real = True if marks is None else load(marks, (batch, time)) != PADDING
    exponents = in_base_two(load(g, (batch, time, group, head, channel), when=is_real))
    tile.store(exponents.to(gl.float16))
    return channel, gl.exp2(gl.sum(exponents, 0, keep_dims=True))


@gluon.jit
def factors(span: gl.tensor, exponents: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.exp2(wait_for_mma(mma(span, exponents), (span,)))


@gluon.jit
def decayed_overlaps(
    overlaps: gl.tuple,
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    exponents: gl.shared_memory_descriptor,
    scratch: gl.tuple,
) -> gl.tuple:
    """Puts decayed `overlaps` in the place of all but the diagonal. `scratch` is two tiles.

    Rows are j and columns i. A level needs two terms of a key at j, and the key and the query at i.
    So one tile has first terms of keys, and the other has second terms or queries.
    """
    j, i = indices()
    with_queries, with_keys = overlaps
    first, second = scratch
    for level in range(LEVELS):
        half = 1 << level
        span, is_reader = ones_where(is_in_span(j, i, half), gl.float16), j & half != 0
        running: gl.tuple = ()
        for n in gl.static_range(gl.constexpr(keys.shape[0])):
            exponent = mma(span, exponents.index(opaque(n)))
            key, query = widened(keys.index(n)), widened(queries.index(n))
            done = warpgroup_mma_wait(0, deps=(exponent, span) + running)
            decay = gl.exp2(done[0])
            key *= decay
            other = gl.where(is_reader, query * decay, key - rounded(key, gl.bfloat16, True))
            tl.debug_barrier()
            first.store(key.to(gl.bfloat16))
            second.store(other.to(gl.bfloat16))
            fence_and_sync()
            of_keys = mma(first, first.permute((1, 0)), None if n == 0 else done[3])
            of_queries = mma(first, second.permute((1, 0)), None if n == 0 else done[2])
            running = mma(second, second.permute((1, 0)), of_queries), of_keys
        of_queries, of_keys = warpgroup_mma_wait(0, deps=running)
        differs = (j ^ i) & half != 0  # A higher level takes over its own pairs later.
        with_queries = gl.where(differs, of_queries, with_queries)
        with_keys = gl.where(differs, of_keys, with_keys)
    return with_queries, with_keys
