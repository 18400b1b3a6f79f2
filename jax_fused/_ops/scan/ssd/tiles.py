"""Tile sizes for Mamba-2's scan: static, by target, dtype and shape."""

import dataclasses
from typing import Any

from jax_fused._kernel.arguments import cdiv, padded_tile
from jax_fused._op.checks import exceeds
from jax_fused._ops.scan.common.time_slices import span_length
from jax_fused._runtime.targets import Target

_SMALLEST_DOT = 16
_FILLING_PROGRAMS = 264  # Two for each processor of a large GPU.
_SHORTEST_SPAN = 256


def chunk_size(dtype: Any, state_size: int) -> int:
    """Steps in one product, which keeps a chunk of B within 16 KiB.

    It fixes the shape of a result, so it cannot depend on the target.
    """
    usual = 64 if dtype.itemsize == 2 else 32
    return usual // 2 if exceeds(state_size, 128) else usual


@dataclasses.dataclass(frozen=True)
class Tiles:
    chunk: int
    columns: int  # Of the head size.
    state: int
    warps: int
    stages: int


def walk_tiles(target: Target, x: Any, state_size: int) -> Tiles:
    """For kernels that carry a state through time. They hold the whole of n."""
    state = padded_tile(state_size, _SMALLEST_DOT)
    columns = min(padded_tile(x.shape[-1], _SMALLEST_DOT), 64, 16384 // x.dtype.itemsize // state)
    # Shared memory should hold two programs.
    stages = (2 if state > 64 else 3) if target.takes_large_tiles else 1
    return Tiles(chunk_size(x.dtype, state_size), columns, state, 4, stages)


def chunks_per_span(x: Any, tiles: Tiles) -> int:
    batch, length, groups, heads, head_size = x.shape
    programs = batch * groups * heads * cdiv(head_size, tiles.columns)
    sizes = {"filling": _FILLING_PROGRAMS, "chunk": tiles.chunk, "shortest": _SHORTEST_SPAN}
    return span_length(length, programs, repeated=0.45, **sizes) // tiles.chunk


def pair_tiles(target: Target, x: Any, state_size: int) -> Tiles:
    """For the paths within a chunk. It reads the whole of n, once."""
    columns = min(padded_tile(x.shape[-1], _SMALLEST_DOT), 128 // x.dtype.itemsize)
    state, stages = padded_tile(state_size, _SMALLEST_DOT), 3 if target.takes_large_tiles else 1
    return Tiles(chunk_size(x.dtype, state_size), columns, state, 4, stages)


def state_tiles(target: Target, x: Any, state_size: int) -> Tiles:
    """For the paths through a chunk's ends. It takes n in blocks."""
    widest = 128 // x.dtype.itemsize
    columns, state = (min(padded_tile(n, _SMALLEST_DOT), widest) for n in (x.shape[-1], state_size))
    stages = 3 if target.takes_large_tiles else 1
    return Tiles(chunk_size(x.dtype, state_size), columns, state, 4, stages)


def head_parts(heads: int, programs: int) -> int:
    """Among how many programs a group's heads are shared, where the chunks are too few."""
    most = min(cdiv(_FILLING_PROGRAMS, programs), heads)
    return max(parts for parts in range(1, most + 1) if heads % parts == 0)
