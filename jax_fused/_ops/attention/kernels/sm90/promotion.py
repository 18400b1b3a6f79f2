"""Promotion for the forward kernel: moves the accumulator's high bits out of the tensor cores.

They truncate each addition, which costs little while the accumulator is small. No registers are
left for a second one. So every `problem.promotion_blocks`, a warpgroup splits its accumulator into
`mean * mean_weight + rest`, and goes on from the rest. The 16-bit mean waits in the warpgroup's
staging tile, or in `promoted` if it has none. Its weight is the row sum, which restarts from 0.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from jax_fused._device.addressing import divide, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import rounded
from jax_fused._device.sm90.pipeline import as_matrix
from jax_fused._device.sm90.wgmma import WGMMA_M, scale_rows


class MeanBuffer(NamedTuple):
    """Where a warpgroup's mean waits."""

    tile: Any  # Or None.
    promoted: Any  # [B, N, blocks of queries, a mean's entries], or None.
    coords: Any
    work: Any


@gluon.jit
def _indices(buffer: MeanBuffer, acc: gl.tensor) -> gl.tuple:
    """In strips of 8 columns, so that each of a warp's accesses is one cache line."""
    rows = gl.arange(0, WGMMA_M, gl.SliceLayout(1, acc.type.layout))[:, None]
    columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))[None, :]
    return buffer.coords + ((columns // 8 * WGMMA_M + rows) * 8 + columns % 8,)


@gluon.jit
def _for_rows(mean_weight: gl.tensor, acc: gl.tensor) -> gl.tensor:
    return gl.convert_layout(mean_weight, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def with_promoted(
    accs: gl.tuple,
    mean_weight: gl.tensor,
    buffer: MeanBuffer,
    summed: gl.tensor,
    problem: Record,
) -> gl.tuple:
    """The whole accumulators of the `summed` blocks."""
    acc, row_sums = accs
    if summed > problem.promotion_blocks.size:
        if buffer.promoted is None:
            mean = as_matrix(buffer.tile).load(acc.type.layout)
        else:
            mean = load(buffer.promoted, _indices(buffer, acc), buffer.work)
        acc += mean.to(gl.float32) * _for_rows(mean_weight, acc)
        row_sums += _for_rows(mean_weight, row_sums)
    return acc, row_sums


@gluon.jit
def promote_if_due(
    accs: gl.tuple,
    mean_weight: gl.tensor,
    buffer: MeanBuffer,
    summed: gl.tensor,
    problem: Record,
) -> gl.tuple:
    """Before another block is added to the `summed` ones. Returns `accs` and the weight."""
    if (summed > 0) & (divide(summed, problem.promotion_blocks)[1] == 0):
        acc, row_sums = with_promoted(accs, mean_weight, buffer, summed, problem)
        mean_weight = gl.convert_layout(gl.max(row_sums, 1), mean_weight.type.layout)
        mean = scale_rows(acc, gl.where(mean_weight == 0, 0.0, 1 / mean_weight))
        if buffer.promoted is None:
            tma.store_wait(0)
            dtype: gl.constexpr = buffer.tile.dtype
            as_matrix(buffer.tile).store(mean.to(dtype))
        else:
            dtype: gl.constexpr = buffer.promoted.data.dtype.element_ty  # type: ignore[no-redef]
            store(buffer.promoted, _indices(buffer, acc), mean, buffer.work)
        rest = acc - rounded(mean, dtype, True) * _for_rows(mean_weight, acc)
        accs = (rest, gl.zeros_like(row_sums))
    return accs, mean_weight
