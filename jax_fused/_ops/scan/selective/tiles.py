"""Tile sizes for the scan: static, by target and shape.

One warp holds a whole tile where it can, since sums across warps are slow. A call splits time to
fill the GPU, and takes narrower tiles if it is still too small.
"""

import dataclasses

from jax_fused._kernel.arguments import cdiv, padded_tile
from jax_fused._ops.scan.common.time_slices import span_length
from jax_fused._runtime.targets import Target

# The forward pass saves the state before each chunk of this many steps. It fixes the shape of a
# result, so it cannot depend on the target.
CHUNK = 16

_ENOUGH_PROGRAMS = 512  # About one for each warp scheduler of a large GPU.
_FILLING_WARPS = 1056  # As many as its registers hold.
_SHORTEST_SPAN = 128
_STATE_PER_THREAD = 16


@dataclasses.dataclass(frozen=True)
class Tiles:
    span: int  # Steps for one program.
    steps: int  # Loaded at once. It divides CHUNK.
    channels: int
    state: int
    warps: int
    stages: int


def forward_tiles(target: Target, x_shape: tuple[int, ...], state_size: int) -> Tiles:
    state = padded_tile(state_size)
    per_warp = _STATE_PER_THREAD * target.warp_size
    widest = max(min(target.warp_size, per_warp // state), 4)
    warps = max(widest * state // per_warp, 1)
    span, channels = _span_and_channels(x_shape, widest, warps, repeated=0.85)
    channels = max(channels, 4)
    steps = 8 if channels * state >= per_warp else CHUNK
    return Tiles(span, steps, channels, state, max(channels * state // per_warp, 1), stages=4)


def backward_tiles(target: Target, x_shape: tuple[int, ...], state_size: int) -> Tiles:
    """Each thread takes one channel and one entry of n at a time."""
    span, channels = _span_and_channels(x_shape, target.warp_size, warps=1, repeated=0.25)
    channels = max(channels, 8)
    return Tiles(span, CHUNK, channels, target.warp_size // channels, warps=1, stages=4)


def _span_and_channels(
    x_shape: tuple[int, ...], widest: int, warps: int, repeated: float
) -> tuple[int, int]:
    batch, length, groups, channels = x_shape
    programs = batch * groups * cdiv(channels, widest)
    filling = _FILLING_WARPS // warps
    span = span_length(
        length, programs, filling=filling, repeated=repeated, chunk=CHUNK, shortest=_SHORTEST_SPAN
    )
    in_all = batch * cdiv(length, span) * groups * channels
    return span, min(padded_tile(cdiv(in_all, _ENOUGH_PROGRAMS)), padded_tile(channels), widest)
