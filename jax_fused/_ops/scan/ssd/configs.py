"""The SSD scan's kernels, and their heuristics. A problem is x's type and the state size."""

import dataclasses
import functools
from typing import Any

from jax_fused._kernel.arguments import Box, cdiv, next_power_of_2
from jax_fused._kernel.kernel import Config, Kernel, joined, sweep
from jax_fused._op.checks import exceeds
from jax_fused._ops.scan.common import tma
from jax_fused._ops.scan.common.time_slices import slice_length
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.scan.ssd.kernels"
_SMALLEST_DOT = 16
_PROGRAMS_PER_SM = 2
_SHORTEST_SLICE = 256


def chunk_size(dtype: Any, state_size: int) -> int:
    """Steps in one product, which keeps a chunk of B within 16 KiB.

    It fixes the shape of a result, so it cannot depend on the target.
    """
    usual = 64 if dtype.itemsize == 2 else 32
    return usual // 2 if exceeds(state_size, 128) else usual


@dataclasses.dataclass(frozen=True)
class SsdConfig(Config):
    chunk: int  # Always `chunk_size`.
    block_p: int  # Of the head size.
    block_n: int  # Of the state size.
    slice_chunks: int = 1  # For the kernels that carry a state through a time slice.


def _block(size: int, most: int) -> int:
    return min(next_power_of_2(size, _SMALLEST_DOT), most)


def _scan(backend: Backend, x: Any, state_size: int) -> SsdConfig:
    """It holds the whole of n."""
    batch, length, groups, heads, head_size = x.shape
    chunk, block_n = chunk_size(x.dtype, state_size), next_power_of_2(state_size, _SMALLEST_DOT)
    block_p = _block(head_size, min(64, 16384 // x.dtype.itemsize // block_n))
    slice_len = slice_length(
        length,
        batch * groups * heads * cdiv(head_size, block_p),
        filling=_PROGRAMS_PER_SM * backend.target.sms,
        repeated=0.45,
        chunk=chunk,
        shortest=_SHORTEST_SLICE,
    )
    # Shared memory should hold two programs.
    stages = (2 if block_n > 64 else 3) if backend.target.takes_large_tiles else 1
    return SsdConfig(chunk, block_p, block_n, slice_len // chunk, num_stages=stages)


def _supports_sm90(backend: Backend, x: Any, state_size: int) -> bool:
    """Where the portable kernel has this one's tiles, and so the summary has its grid."""
    config = SCAN.config(backend, x, state_size)
    has_tiles = config.chunk == config.block_p == tma.TILE and config.block_n >= tma.TILE
    is_bfloat16 = x.dtype == "bfloat16"
    return has_tiles and is_bfloat16 and backend.fits_sm90(x.dtype, x.shape[-1], state_size)


def _scan_sm90(backend: Backend, x: Any, state_size: int) -> SsdConfig:
    return dataclasses.replace(SCAN.config(backend, x, state_size), num_warps=4, num_stages=2)


def _boxes(config: SsdConfig, **_: Any) -> dict[str, Box]:
    by_step = tma.by_step("x y", tma.TILE) | tma.by_step("B C", config.block_n)
    return by_step | {"decays": tma.FIELDS, "checkpoints": Box(tma.TILE, config.block_n)}


def _backward_pairs(backend: Backend, x: Any, state_size: int) -> SsdConfig:
    """It reads the whole of n, once."""
    whole = next_power_of_2(state_size, _SMALLEST_DOT)
    return dataclasses.replace(_backward_states(backend, x, state_size), block_n=whole)


def _backward_states(backend: Backend, x: Any, state_size: int) -> SsdConfig:
    """It takes n in blocks."""
    block_p, block_n = (_block(n, 128 // x.dtype.itemsize) for n in (x.shape[-1], state_size))
    stages = 3 if backend.target.takes_large_tiles else 1
    return SsdConfig(chunk_size(x.dtype, state_size), block_p, block_n, num_stages=stages)


def head_splits(backend: Backend, heads: int, programs: int) -> int:
    """Among how many programs a group's heads are shared, where the chunks are too few."""
    most = min(cdiv(_PROGRAMS_PER_SM * backend.target.sms, programs), heads)
    return max(splits for splits in range(1, most + 1) if heads % splits == 0)


# b is the batch, t time, w time in whole chunks, c its chunks, s its slices, and h the splits of a
# group's heads.
_AXES = {
    "bt": "x marks y d_ungated",
    "bw": "B C",
    "hbt": "d_B d_C",
    "bc": "checkpoints d_checkpoints",
    "hbc": "d_overlaps",
    "b..c": "decays gains",
    ".b..c": "d_step d_exponent from_start to_end",
    "bs": "entering sums slice_decays",
    "b": "final_state",
    "*": "d_D",
}
_by_chunks = functools.partial(Kernel, multiples=lambda config, _: {"w": [config.chunk]})
_through_time = functools.partial(_by_chunks, axes=_AXES | {"**": "grid"}, scalars=["slice_chunks"])
_through_heads = functools.partial(_by_chunks, axes=_AXES | {"**.*": "grid"})

SCAN = _through_time(
    f"{_KERNELS}.scan:ssd_scan_chunks",
    _scan,
    candidates=[
        *sweep(block_p=(32, 64), num_warps=(4, 8), num_stages=(1, 2, 3)),
        *sweep(block_p=(32,), num_warps=(2,)),  # Too few warps for wgmma.
        *sweep(slice_chunks=(4, 16)),
    ],
    multiples=lambda config, _: {x: [config.chunk] for x in "tw"},  # Masks make it spill.
    only_kept=["checkpoints"],
)
SCAN_SM90 = Kernel(
    f"{_KERNELS}.scan_sm90:ssd_scan_sm90",
    _scan_sm90,
    supports=_supports_sm90,
    axes=joined(SCAN.axes, {"bt": "B C", "b*": "decays checkpoints"}),
    scalars=SCAN.scalars,
    tma_boxes=_boxes,
    only_kept=SCAN.only_kept,
)
SUMMARY = _through_time(f"{_KERNELS}.summary:ssd_scan_summary", SCAN.config)
BACKWARD_PAIRS = _through_heads(
    f"{_KERNELS}.backward_pairs:ssd_scan_backward_pairs",
    _backward_pairs,
    candidates=sweep(block_p=(32, 64), num_stages=(2, 3, 4)),
)
BACKWARD_STATES = _through_heads(
    f"{_KERNELS}.backward_states:ssd_scan_backward_states",
    _backward_states,
    candidates=sweep(block_p=(32, 64), block_n=(32, 64), num_stages=(2, 3)),
)
