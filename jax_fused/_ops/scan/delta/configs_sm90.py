"""The gated delta rule's kernels for Hopper, and their heuristics."""

import dataclasses
import functools
from typing import Any

from jax_fused._kernel.arguments import Box
from jax_fused._kernel.kernel import Kernel, joined, sweep
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common import tma
from jax_fused._ops.scan.common.tma import TILE
from jax_fused._ops.scan.delta.configs import (
    AXES,
    CHANNELS_IN_PLACE,
    SCAN_AXES,
    DeltaConfig,
    decays_by_channel,
    slice_chunks,
    whole_heads,
)
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.scan.delta.kernels.sm90"
_KEYS = "query key writers decayed_query decayed_key d_query d_key"
_THROUGH_STATE = "d_reading_query d_reading_key d_writing_key"
_VALUES = "value y errors d_y d_errors"
_MATRICES = "weights solved d_pairs checkpoints d_checkpoints"


def _square_boxes(config: DeltaConfig, **_: Any) -> dict[str, Box]:
    by_step = tma.by_step(f"{_KEYS} {_THROUGH_STATE} {_VALUES}", TILE)
    return by_step | tma.stacked(_MATRICES, Box(TILE, TILE))


def _solving_boxes(config: DeltaConfig, **_: Any) -> dict[str, Box]:
    return _square_boxes(config) | tma.stacked("decays boundaries", tma.FIELDS)


def _scan_boxes(config: DeltaConfig, **_: Any) -> dict[str, Box]:
    return {
        **tma.by_step(_KEYS, config.block_k),
        **tma.by_step(_VALUES, config.block_v),
        "weights": Box(TILE, TILE),
        "checkpoints": Box(config.block_v, config.block_k),
        "gains": tma.FIELDS,
        "kept": Box(1, config.block_k),
    }


def _supports(backend: Backend, arrays: Arrays) -> bool:
    """Heads of 32 and less would leave most of a tile empty."""
    sizes = arrays["key"].shape[-1], arrays["value"].shape[-1]
    return backend.fits_sm90(arrays["value"].dtype, *sizes) and all(32 < x <= 128 for x in sizes)


def prepare_programs(backend: Backend, chunks: int) -> int:
    """An SM's registers hold two."""
    return min(chunks, 2 * backend.target.sms)


def _whole_heads(backend: Backend, arrays: Arrays) -> DeltaConfig:
    return whole_heads(arrays)


def _supports_fused(backend: Backend, arrays: Arrays) -> bool:
    """Where the scan would give each head one CTA anyway."""
    if not _supports(backend, arrays) or decays_by_channel(arrays):
        return False
    config = SCAN.config(backend, arrays)
    is_whole = config.slice_chunks * TILE >= arrays["value"].shape[1]
    return is_whole and config.block_k == config.block_v == 2 * TILE


def _scan(backend: Backend, arrays: Arrays) -> DeltaConfig:
    """Two warpgroups share a head's loads, unless that would leave half of the SMs idle."""
    config, (batch, _, groups, heads, _) = whole_heads(arrays), arrays["value"].shape
    block_v = TILE if 2 * batch * groups * heads <= backend.target.sms else config.block_v
    config = dataclasses.replace(config, block_v=block_v, num_warps=block_v // 16, num_stages=2)
    return dataclasses.replace(config, slice_chunks=slice_chunks(backend, arrays, config))


_AXES = joined(AXES, {"b*": _MATRICES})
_kernel = functools.partial(Kernel, supports=_supports, axes=_AXES, tma_boxes=_square_boxes)

PREPARE = _kernel(
    f"{_KERNELS}.prepare:delta_prepare_sm90",
    _whole_heads,
    axes=joined(_AXES, {"b*": "decays boundaries", "*": "grid"}),
    tma_boxes=_solving_boxes,
)
SCAN = _kernel(
    f"{_KERNELS}.scan:delta_scan_sm90",
    _scan,
    candidates=sweep(slice_chunks=(16, 64, 256)),
    axes=joined(SCAN_AXES, {"b*": f"{_MATRICES} gains kept"}),
    scalars=["slice_chunks"],
    tma_boxes=_scan_boxes,
    only_kept=["checkpoints", "errors"],
)
FUSED = _kernel(
    f"{_KERNELS}.fused:delta_fused_sm90",
    _whole_heads,
    supports=_supports_fused,
    axes=joined(_AXES, {"b*": "decays boundaries"}),
    tma_boxes=_solving_boxes,
    only_kept=SCAN.only_kept,
)
GRADIENTS = _kernel(f"{_KERNELS}.gradients:delta_gradients_sm90", _whole_heads)
CHANNEL_GRADIENTS = _kernel(
    f"{_KERNELS}.channel_gradients:delta_channel_gradients_sm90",
    lambda _, arrays: dataclasses.replace(whole_heads(arrays), block_k=TILE),
    in_place=CHANNELS_IN_PLACE,
)
