"""Promotion in the Hopper forward kernel: small accumulators lose little to truncation.

No registers are left for a second accumulator. So every `tiles.promotion_blocks`, a warp group
takes its total apart as `mean * weight + rest`. The 16-bit mean waits in the group's staging tile,
or in `promoted` if it has none. The weight is the second total, which starts again from 0.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_fused._device.addressing import load, store
from jax_fused._device.numerics import rounded
from jax_fused._device.sm90.pipeline import as_matrix
from jax_fused._device.sm90.wgmma import GROUP_ROWS, scale_rows


class Home(NamedTuple):
    """Where a group's mean waits."""

    tile: Any
    promoted: Any  # [B, N, blocks of queries, a mean's entries], or None.
    at: Any
    work: Any


@gluon.jit
def _indices(home: Home, total: gl.tensor) -> gl.tuple:
    """In strips of 8 columns, so that each of a warp's accesses is one cache line."""
    rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, total.type.layout))[:, None]
    columns = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))[None, :]
    return home.at + ((columns // 8 * GROUP_ROWS + rows) * 8 + columns % 8,)


@gluon.jit
def _for_rows(weight: gl.tensor, total: gl.tensor) -> gl.tensor:
    return gl.convert_layout(weight, gl.SliceLayout(1, total.type.layout))[:, None]


@gluon.jit
def with_promoted(
    totals: gl.tuple, weight: gl.tensor, home: Home, summed: gl.tensor, tiles: gl.constexpr
) -> gl.tuple:
    """The whole totals of the `summed` blocks."""
    total, row_sums = totals
    if summed > tiles.promotion_blocks:
        if home.promoted is None:
            mean = as_matrix(home.tile).load(total.type.layout)
        else:
            mean = load(home.promoted, _indices(home, total), home.work)
        total += mean.to(gl.float32) * _for_rows(weight, total)
        row_sums += _for_rows(weight, row_sums)
    return total, row_sums


@gluon.jit
def promote_if_due(
    totals: gl.tuple, weight: gl.tensor, home: Home, summed: gl.tensor, tiles: gl.constexpr
) -> gl.tuple:
    """Before another block is added to the `summed` ones. Returns the totals and the weight."""
    if (summed > 0) & (summed.to(gl.uint32) % tiles.promotion_blocks == 0):
        total, row_sums = with_promoted(totals, weight, home, summed, tiles)
        weight = gl.convert_layout(gl.max(row_sums, 1), weight.type.layout)
        mean = scale_rows(total, gl.where(weight == 0, 0.0, 1 / weight))
        if home.promoted is None:
            tma.store_wait(0)
            as_matrix(home.tile).store(mean.to(home.tile.dtype))
        else:
            store(home.promoted, _indices(home, total), mean, home.work)
        rest = total - rounded(mean, home.tile.dtype, True) * _for_rows(weight, total)
        totals = (rest, gl.zeros_like(row_sums))
    return totals, weight
