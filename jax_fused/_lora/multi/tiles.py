"""Tile sizes for a LoRA per token. They follow from shapes and memory, and are not tuned yet.

No product has 64 rows. That would take wgmma, which `ptxas` may race on an operand in registers.
"""

import dataclasses

from jax_fused._abi.targets import Target
from jax_fused._lora.problem import Size
from jax_fused._lora.tiles import SpanTiles, Tiles, fitting_stages, span_length
from jax_fused._triton.arguments import cdiv, padded_tile

_MOST_IDS = 4096
_IDS_PER_WARP = 256
_EXPANDED_BYTES = 8192  # Of b in one step. Twice as many spill registers.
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
    span = span_length(size.inputs, depth, programs, per_processor=8, most=8)
    stage_bytes = depth * (route.rows * size.x_bytes + rank * _WEIGHT_BYTES)
    stages = fitting_stages(target, stage_bytes, most=4)
    return SpanTiles(route.rows, rank, depth, 2 if rank == 16 else 4, stages, rank, span)


def expand_tiles(size: Size, route: RouteTiles) -> Tiles:
    depth = min(padded_tile(size.rank, 16), 32)
    columns = min(padded_tile(size.outputs, 16), _EXPANDED_BYTES // (depth * size.x_bytes))
    return Tiles(route.rows, columns, depth, warps=4, stages=1)


def gradient_tiles(target: Target, rank: int, x_bytes: int) -> Tiles:
    # Triton shares the stages out between the tokens' indices and the loads that wait for them.
    stages = 5 if target.platform == "cuda" else 2
    return Tiles(min(padded_tile(rank, 16), 32), 64, 128 // x_bytes, warps=4, stages=stages)
