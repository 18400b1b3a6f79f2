"""Tile sizes for the adapted matmul: static tables, by target, dtype and shape."""

import dataclasses
from typing import Any

from jax_fused._kernel.arguments import cdiv, padded_tile
from jax_fused._ops.lora.options import Options
from jax_fused._ops.lora.problem import Size
from jax_fused._runtime.targets import Target

HOPPER_PROCESSORS = 132  # Guides the choice of tile only. The handler sizes the grid.


@dataclasses.dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    band: int = 8  # Row tiles that go through the columns together, to share w in L2.
    output_parts: int = 1  # Hopper: the output leaves in 1 or 2 slices of columns.
    projectors: int = 0  # Hopper: programs that compute `hidden` for the others.

    def count(self, size: Size) -> int:
        return cdiv(size.rows, self.rows) * cdiv(size.outputs, self.columns)


@dataclasses.dataclass(frozen=True)
class SpanTiles:
    """For a kernel that splits its sum across programs."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    rank: int
    span: int  # One program's part of the sum: a multiple of the depth.
    reads_pairs: bool = False


def portable_tiles(target: Target, dtype: Any, is_crowded: bool = False) -> Tiles:
    """`is_crowded`: converted weights or a mask need registers beside the sums."""
    if dtype.itemsize == 4:
        return Tiles(64, 64, 32, warps=4, stages=2)
    if is_crowded:
        return Tiles(128, 128, 64, warps=8, stages=3 if target.platform == "cuda" else 2)
    if target.takes_large_tiles:
        return Tiles(128, 256, 64, warps=8, stages=3)
    return Tiles(128, 128, 32, warps=4, stages=3 if target.platform == "cuda" else 2)


# Each with the microseconds that one step takes on a full H200.
_HOPPER = {
    Tiles(128, 256, 64, warps=8, stages=4, output_parts=2): 0.64,
    Tiles(128, 128, 64, warps=8, stages=6): 0.345,
    Tiles(64, 128, 64, warps=4, stages=8): 0.21,
    Tiles(64, 64, 64, warps=4, stages=8): 0.16,
}


def fastest_on_hopper(size: Size) -> tuple[Tiles, float]:
    """The tile whose waves over the GPU end first, and after how many microseconds."""

    def duration(tiles: Tiles) -> float:
        steps = cdiv(size.inputs, tiles.depth) + cdiv(size.rank, tiles.depth)
        waves = cdiv(tiles.count(size), HOPPER_PROCESSORS)
        return waves * steps * _HOPPER[tiles] * (_slowdown(tiles, size) if waves > 1 else 1)

    tiles = min(_HOPPER, key=duration)
    return dataclasses.replace(tiles, projectors=_projectors(tiles, size)), duration(tiles)


def _slowdown(tiles: Tiles, size: Size) -> float:
    """Measured over several waves: narrow tiles pay twice for padding, and flat ones lose more."""
    if tiles.columns == 256:
        return 1
    padding = cdiv(size.rows, tiles.rows) * tiles.rows / size.rows
    return padding * (1.2 if tiles.rows == 64 else 1)


def hopper_tiles(size: Size) -> Tiles:
    return fastest_on_hopper(size)[0]


def _projectors(tiles: Tiles, size: Size) -> int:
    """Enough to stay ahead of every wave, if the waves leave so many processors idle."""
    if not 0 < size.rank <= tiles.depth:
        return 0
    count, row_tiles = tiles.count(size), cdiv(size.rows, tiles.rows)
    per_wave = cdiv(count, cdiv(count, HOPPER_PROCESSORS))
    bands = cdiv(per_wave, tiles.band * cdiv(size.outputs, tiles.columns))
    in_one_wave = max(tiles.columns // 128, 1)  # The projections that one program gets through.
    needed = cdiv(min(bands * tiles.band, row_tiles), in_one_wave)
    return needed if per_wave + needed <= HOPPER_PROCESSORS else 0


_SHORTEST_SPAN = 256
NORM_RANK = 64  # Smaller ranks are padded, since Hopper's matrix units take no fewer rows.


def has_few_rows(size: Size) -> bool:
    is_wide = size.w_bytes > 1 and size.outputs >= 64 * HOPPER_PROCESSORS  # It needs no spans.
    return size.rows <= (32 if is_wide else 64)


def span_length(length: int, depth: int, programs: int, per_processor: int, most: int = 16) -> int:
    """Splits a sum that has so many programs, until they fill the GPU."""
    spans = min(per_processor * HOPPER_PROCESSORS // programs, length // _SHORTEST_SPAN, most)
    return cdiv(length, max(spans, 1) * depth) * depth


def fitting_stages(target: Target, stage_bytes: int, most: int) -> int:
    fitting = max(target.shared_memory // stage_bytes, 1)
    return min(fitting, most if target.platform == "cuda" else 2)


def span_tiles(target: Target, size: Size, options: Options) -> SpanTiles:
    # 64 rows take wgmma. It is slow on converted weights, and `ptxas` may race it on a masked x.
    is_plain = size.w_bytes == 2 and not options.dropout_rate
    rows = min(padded_tile(size.rows, 16), 64 if is_plain else 32)
    rank = min(padded_tile(size.rank, 16), 64)
    if size.w_bytes > 1:
        columns, step_bytes, warps, most_stages = 64, 128, 4, 6 if rows < 64 else 3
    elif size.inputs * size.outputs > 2**24 or rows > 16:
        columns, step_bytes, warps, most_stages = 128, 128, 4, 5
    else:  # Narrow tiles need fewer spans, whose sum shows where w is small.
        columns, step_bytes, warps, most_stages = 64, 256, 2, 4
    depth = step_bytes // size.x_bytes
    programs = (cdiv(size.outputs, columns) + cdiv(size.rank, rank)) * cdiv(size.rows, rows)
    span = span_length(size.inputs, depth, programs, per_processor=2, most=256 // rows)
    stage_bytes = depth * (rows * size.x_bytes + max(columns * size.w_bytes, rank * 4))
    stages = fitting_stages(target, stage_bytes, most_stages)
    reads_pairs = size.w_bytes == 1 and not options.transposed and size.outputs % 2 == 0
    return SpanTiles(rows, columns, depth, warps, stages, rank, span, reads_pairs)


def sum_tiles(size: Size) -> Tiles:
    return Tiles(16, 32, min(padded_tile(size.rank, 16), 64), warps=2, stages=1)


def dropped_tiles(target: Target, dtype: Any, rows: int, length: int, rank: int) -> SpanTiles:
    """One warp, since several would each work out the whole mask."""
    columns, depth = min(padded_tile(rank, 16), 64), 128 // dtype.itemsize
    span = span_length(
        length, depth, cdiv(rows, 16) * cdiv(rank, columns), per_processor=16, most=32
    )
    return SpanTiles(16, columns, depth, 1, 3 if target.platform == "cuda" else 2, columns, span)


def norm_tiles(target: Target, dtype: Any, inputs: int, outputs: int) -> SpanTiles:
    columns, depth = 64, 64 if dtype.itemsize == 2 else 16
    span = span_length(inputs, depth, cdiv(outputs, columns), per_processor=2)
    stages = fitting_stages(target, dtype.itemsize * depth * (columns + NORM_RANK), most=4)
    return SpanTiles(NORM_RANK, columns, depth, 4, stages, NORM_RANK, span)
