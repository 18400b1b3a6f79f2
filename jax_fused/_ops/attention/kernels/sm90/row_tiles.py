"""What both backward kernels do with the rows that a CTA owns, and with queries' statistics."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fused._device.compat import reinterpret
from jax_fused._device.sm90.pipeline import Pipeline
from jax_fused._device.sm90.wgmma import WGMMA_M, accumulator_layout
from jax_fused._device.view import View
from jax_fused._ops.attention.visibility import Band


@gluon.jit
def own_rows(first: gl.tensor, band: Band, array: View, columns: gl.constexpr) -> gl.tuple:
    """A warpgroup past the last row still takes every step, on row 0 and fully masked."""
    is_past = first >= array.layout.shape[1]
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator_layout(4, columns))
    idx = gl.where(is_past, 0, first) + gl.arange(0, WGMMA_M, by_row)
    return idx, Band(gl.where(is_past, 0, band.rows), band.columns, band.lowest, band.highest)


@gluon.jit
def query_statistic(pipeline_rows: Pipeline, state: gl.tensor, which: gl.constexpr) -> gl.tensor:
    """One of the three that `rows` holds, for queries as columns. Each of two stages has four."""
    queries: gl.constexpr = pipeline_rows.tiles.shape[-1]
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    rows = reinterpret(pipeline_rows.tiles, gl.float32, [2 * 4, queries], plain)
    by_column: gl.constexpr = gl.SliceLayout(0, accumulator_layout(4, queries))
    return rows.index((state & 1) * 4 + which).load(by_column)[None, :]
