"""How the grouped kernels for Hopper bring rows into shared memory, by TMA or gathered.

Rows past a tile's stop become zeros. Unlike the next group's rows, they cost little power.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fused._device.addressing import load
from jax_fused._device.compat import Record
from jax_fused._device.sm90.pipeline import (
    Pipeline,
    allocate_barriers,
    producer_gather,
    producer_load,
)
from jax_fused._device.view import View
from jax_fused._ops.grouped.kernels.tiles import Tile

GATHERING_WARPS = gl.constexpr(4)
_GATHERED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.constexpr_function
def producer_warps(gathers: bool) -> list[int]:
    return [GATHERING_WARPS.value if gathers else 1]


@gluon.jit
def allocate_operand(
    dtype: gl.constexpr, shape: gl.constexpr, stages: gl.constexpr, is_gathered: gl.constexpr
) -> Pipeline:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    tiles = gl.allocate_shared_memory(dtype, [stages, shape[0], shape[1]], layout)
    full = allocate_barriers(stages, 32 * GATHERING_WARPS if is_gathered else 1)
    return Pipeline(tiles, full, allocate_barriers(stages, 1))


@gluon.jit
def load_choices(
    order: View, first: gl.tensor, rows: gl.tuple, height: gl.constexpr, work: gl.tensor
) -> gl.tuple:
    """For `gather`: the `order` from `first` on, and which of it is between a start and a stop."""
    at = first + gl.arange(0, height, gl.SliceLayout(1, _GATHERED))
    is_row = (rows[0] <= at) & (at < rows[1])
    return load(order, (at,), work, is_row, 0), is_row


@gluon.jit
def gather(
    pipeline: Pipeline,
    state: gl.tensor,
    view: View,
    choices: gl.tuple,
    column: gl.tensor,
    work: gl.tensor,
    problem: Record,
) -> None:
    tokens = (choices[0].to(gl.uint32) // problem.choices).to(gl.int32)
    columns = column + gl.arange(0, pipeline.tiles.shape[2], gl.SliceLayout(0, _GATHERED))
    at = (tokens[:, None], columns[None, :])
    producer_gather(pipeline, state, view, at, work, choices[1][:, None])


@gluon.jit
def find_rows_of_x(
    order: View, tile: Tile, work: gl.tensor, problem: Record, config: Record
) -> gl.tuple:
    """For `load_x`: the choices to gather, or a window and the tile's first row within it."""
    if problem.gathers:
        return load_choices(order, tile.first, (tile.first, tile.stop), config.block_m, work)
    else:
        window = gl.maximum(tile.stop - config.block_m, 0)
        return window, tile.first - window


@gluon.jit
def load_x(
    pipeline: Pipeline,
    state: gl.tensor,
    x: View,
    rows: gl.tuple,
    k_idx: gl.tensor,
    work: gl.tensor,
    problem: Record,
) -> None:
    if problem.gathers:
        gather(pipeline, state, x, rows, k_idx, work, problem)
    else:
        producer_load(pipeline, state, x, (rows[0], rows[1], k_idx), work)


@gluon.jit
def corner_in_hidden(tile: Tile, rank: gl.tensor, config: Record) -> gl.tuple:
    """`hidden` starts with `block_m` rows of padding, so a window ends at every stop."""
    return tile.stop, config.block_m - (tile.stop - tile.first), rank
