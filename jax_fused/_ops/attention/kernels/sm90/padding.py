"""Zeroes the padding in a tile that TMA has loaded, since a weight of 0 would not hide a NaN.

Every warpgroup that multiplies the tile does this for itself. All write the same values, so none
has to wait for another.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from jax_fused._device.sm90.rows import ROW_LAYOUT, keep_rows
from jax_fused._device.view import View
from jax_fused._ops.attention.kernels.masking import is_real

_ENTRIES_AT_ONCE = gl.constexpr(4096)  # They take 16 registers in each thread.


@gluon.jit
def zero_padding(
    tiles: gl.tuple,
    first: gl.tensor,
    ids: View,
    length: gl.tensor,
    batch: gl.tensor,
    work: gl.tensor,
) -> None:
    """Each of the `tiles` has a row for each token from `first` on."""
    tokens: gl.constexpr = tiles[0].shape[0]
    if ids is None:
        has_padding = first + tokens > length
    else:
        in_each_warp: gl.constexpr = gl.BlockedLayout([tokens // 32], [32], [4], [0])
        at = first + gl.arange(0, tokens, in_each_warp)
        has_padding = gl.min(is_real(ids, length, batch, at, work).to(gl.int32), 0) == 0
    if has_padding:
        rows: gl.constexpr = min(_ENTRIES_AT_ONCE // tiles[0].shape[1], tokens)
        for start in gl.static_range(0, tokens, rows):
            own = first + start + gl.arange(0, rows, gl.SliceLayout(1, ROW_LAYOUT))
            if ids is not None:
                # A part may start past the end, where `load` masks nothing if the parts are whole.
                if ids.layout.multiples[1] % tokens != 0 and ids.layout.multiples[1] % rows == 0:
                    own = gl.minimum(own, ids.layout.shape[1] - 1)
            keep_rows(tiles, start, is_real(ids, length, batch, own, work))
        fence_async_shared()
        tl.debug_barrier()


@gluon.jit
def zero_unseen(tiles: gl.tuple, first: gl.tensor, seen: gl.tuple) -> None:
    """The same for a cache, which may hold anything outside the range that is `seen`."""
    tokens: gl.constexpr = tiles[0].shape[0]
    if (first < seen[0]) | (first + tokens > seen[1]):
        rows: gl.constexpr = min(_ENTRIES_AT_ONCE // tiles[0].shape[1], tokens)
        for start in gl.static_range(0, tokens, rows):
            own = first + start + gl.arange(0, rows, gl.SliceLayout(1, ROW_LAYOUT))
            keep_rows(tiles, start, (own >= seen[0]) & (own < seen[1]))
        fence_async_shared()
        tl.debug_barrier()
