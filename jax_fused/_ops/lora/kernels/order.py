"""How the kernels divide their work: tiles of the output, and spans of a sum."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates


@triton.jit
def tile_origin(
    grid: tl.constexpr, work: tl.tensor, output: tl.constexpr, tiles: tl.constexpr
) -> tl.tuple:
    """The first row and column of a work item. The last band of rows may be shorter."""
    row_tiles: tl.constexpr = (output.shape[0] + tiles.rows - 1) // tiles.rows
    per_band: tl.constexpr = tiles.band * ((output.shape[1] + tiles.columns - 1) // tiles.columns)
    index = coordinates(grid, work)[0]
    first = index // per_band * tiles.band
    height = tl.minimum(row_tiles - first, tiles.band)
    within = index % per_band
    return (first + within % height) * tiles.rows, within // height * tiles.columns


@triton.jit
def span_range(span: tl.tensor, length: tl.constexpr, tiles: tl.constexpr) -> tl.tuple:
    return span * tiles.span, tl.minimum((span + 1) * tiles.span, length)
