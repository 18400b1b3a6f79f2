"""Tile sizes for a LoRA per token. They follow from shapes and memory, tuned on an H200.

No slot has 64 rows. That would take wgmma, which `ptxas` may race on an operand in registers.
"""

import dataclasses

from jax_fused._kernel.arguments import cdiv, padded_tile
from jax_fused._ops.lora.options import Options
from jax_fused._ops.lora.problem import Size
from jax_fused._ops.lora.tiles import (
    HOPPER_PROCESSORS,
    SpanTiles,
    Tiles,
    fitting_stages,
    span_length,
    span_tiles,
)
from jax_fused._runtime.targets import Target

_MOST_IDS = 4096
_IDS_PER_WARP = 256
_PROJECTED_PER_WARP = 2048  # Entries of a, in one step.
_WEIGHT_BYTES = 4  # Adapters may be float32 beside 16-bit tokens.


@dataclasses.dataclass(frozen=True)
class RouteTiles:
    rows: int  # In a slot.
    slots: int
    ids: int  # That a program looks at in one step.
    warps: int


def route_tiles(tokens: int, adapters: int) -> RouteTiles:
    """They depend on nothing else, so that XLA can route once for all of a layer's matmuls."""
    rows = 32 if tokens >= 64 * adapters else 16  # An adapter's last slot is half empty.
    ids = min(padded_tile(tokens, at_least=32), _MOST_IDS)
    slots = min(tokens, tokens // rows + adapters + 1)
    return RouteTiles(rows, slots, ids, warps=min(cdiv(ids, _IDS_PER_WARP), 8))


def shrink_tiles(target: Target, size: Size, route: RouteTiles) -> SpanTiles:
    rank = min(padded_tile(size.rank, 16), 64)
    depth = (256 if rank <= 32 else 128) // size.x_bytes
    programs = route.slots * cdiv(size.rank, rank)
    span = span_length(size.inputs, depth, programs, per_processor=6, most=8)
    stage_bytes = depth * (route.rows * size.x_bytes + rank * _WEIGHT_BYTES)
    stages = fitting_stages(target, stage_bytes, most=4)
    return SpanTiles(route.rows, rank, depth, 2 if rank == 16 else 4, stages, rank, span)


def expand_tiles(size: Size, route: RouteTiles) -> Tiles:
    depth = min(padded_tile(size.rank, 16), 32)
    columns = min(padded_tile(size.outputs, 16), 128)
    return Tiles(route.rows, columns, depth, warps=2 if route.rows == depth == 16 else 4, stages=1)


def token_span_tiles(target: Target, size: Size, options: Options) -> SpanTiles:
    """Few tokens split their ranks too, or their programs would outlast the base's."""
    tiles = span_tiles(target, size, options)
    rank_tiles = max(2 * HOPPER_PROCESSORS // (size.rows * cdiv(size.inputs, tiles.span)), 1)
    rank = padded_tile(cdiv(size.rank, rank_tiles), 16)
    return dataclasses.replace(tiles, rank=min(rank, tiles.rank))


def token_depth(tiles: SpanTiles) -> int:
    """The inputs that one token's projection takes in a step, beside a base with these tiles."""
    return min(tiles.warps * _PROJECTED_PER_WARP // tiles.rank, padded_tile(tiles.span))


def token_sum_tiles(size: Size) -> Tiles:
    depth = min(padded_tile(size.rank, 16), 64)
    return Tiles(1, 128 if depth < 64 else 64, depth, warps=1, stages=1)


def gradient_tiles(target: Target, adapters: int, rank: int, x_bytes: int) -> Tiles:
    columns, step_bytes = (128, 64) if adapters >= 16 else (64, 128)  # Few need more programs.
    # Triton shares the stages out between the tokens' indices and the loads that wait for them.
    stages = 5 if target.platform == "cuda" else 2
    return Tiles(min(padded_tile(rank, 16), 32), columns, step_bytes // x_bytes, 4, stages)
