"""Attention's kernels for Hopper, and the heuristics that configure them for a `Call`."""

import dataclasses
from collections.abc import Collection

from jax_fused._kernel.arguments import Box
from jax_fused._kernel.kernel import Kernel, joined, sweep
from jax_fused._ops.attention import visibility
from jax_fused._ops.attention.configs import (
    BY_KEY,
    BY_QUERY,
    KERNELS,
    MOST_COLUMNS,
    AttentionConfig,
    whole_tiles_of_scores,
)
from jax_fused._ops.attention.problem import Call, Sm90Problem
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import KIB

WGMMA_M = 64  # The rows that one consumer warpgroup owns.
_HEAD_DIMS = (64, 128, 192, 256, 512)
_TILE_BYTES = 224 * KIB  # The shared memory that barriers and row statistics leave.


@dataclasses.dataclass(frozen=True)
class Sm90Config(AttentionConfig):
    """Forward, `block_q` is one warpgroup's queries. Backward, `block_kv` is one's keys."""

    warpgroups: int  # Consumers.
    stages: int  # Of the TMA pipelines that the main loop streams.


def _head_dims(call: Call) -> list[int]:
    return [next(x for x in _HEAD_DIMS if x >= size) for size in call.head_sizes]


def _box(rows: int, head_dim: int) -> Box:
    """As wide as the last of the tile's parts. _device/sm90/parts.py has them."""
    return Box(rows, min(head_dim & -head_dim, MOST_COLUMNS), row_axis=1)


# Forward


@dataclasses.dataclass(frozen=True)
class ForwardConfig(Sm90Config):
    staging_tiles: int  # For each warpgroup's output. With 0, it is stored from registers.
    value_splits: int  # Each takes `head_dim_v` of the values' features.

    def __post_init__(self) -> None:
        if self.warpgroups == 3 and self.head_dim_v > 128:
            raise ValueError(f"Three warpgroups lack the registers for {self}.")


def _takes_three_warpgroups(call: Call, head_dim: int) -> bool:
    """Three have registers for the plain softmax only.

    At head size 128 they gain little. They lose that to register spills where the band has an edge
    or the accumulator is promoted, and to an idle warpgroup in a ragged tile.
    """
    if call.has_score_args or call.options.soft_cap is not None:
        return False
    queries, band = call.arrays["query"].shape[1], visibility.band_of(call.options, call.arrays)
    is_whole_blocks = band.is_static() and band.columns % 128 == 0
    has_edges = call.bounds("lowest") or call.bounds("highest") or not is_whole_blocks
    rarely_idles = -queries % (3 * WGMMA_M) < queries / 50
    return head_dim == 64 or (rarely_idles and not has_edges and not call.promotion_interval)


def _forward(backend: Backend, call: Call) -> ForwardConfig:
    head_dim, all_values = _head_dims(call)
    head_dim_v = all_values if all_values <= 128 else MOST_COLUMNS
    widest = max(head_dim, head_dim_v)
    if widest <= 128:
        block_kv, warpgroups = 128, 3 if _takes_three_warpgroups(call, widest) else 2
        staging_tiles = 2 if call.makes_out_low and (widest == 64 or warpgroups == 2) else 1
    else:
        block_kv, warpgroups, staging_tiles = {192: 128, 256: 64, 512: 32}[widest], 2, 0
    return ForwardConfig(
        WGMMA_M,
        block_kv,
        head_dim,
        head_dim_v,
        warpgroups,
        stages=4 if widest == 64 else 2,
        staging_tiles=staging_tiles,
        value_splits=max(all_values // head_dim_v, 1),
    )


def _forward_boxes(config: ForwardConfig, **_: object) -> dict[str, Box]:
    staged = ["out", "out_low"] if config.staging_tiles else []
    return {
        "query": _box(config.block_q, config.head_dim),
        "key": _box(config.block_kv, config.head_dim),
        "value": _box(config.block_kv, config.head_dim_v),
        **dict.fromkeys(staged, _box(config.block_q, config.head_dim_v)),
    }


FORWARD = Kernel(
    f"{KERNELS}.sm90.forward:attention_forward_sm90",
    _forward,
    supports=lambda _, call: call.fits_sm90,
    candidates=sweep(warpgroups=(2, 3), block_kv=(64, 128), stages=(2, 3, 4)),
    axes=joined(BY_QUERY, {"b.*": "promoted", "***": "grid"}),
    multiples=whole_tiles_of_scores,
    tma_boxes=_forward_boxes,
    persistent=True,
    zeroed=["counter"],
    only_kept=["out_low"],
)


# Backward, all gradients at once


def _supports_backward(backend: Backend, call: Call) -> bool:
    """Past head size 128, a warpgroup's registers cannot hold dk, dv and a part of dq."""
    return call.fits_sm90 and max(call.head_sizes) <= 128


def _backward(backend: Backend, call: Call) -> Sm90Config:
    head_dim = max(_head_dims(call))
    block_q = 128 if head_dim == 64 else 64
    return Sm90Config(block_q, WGMMA_M, head_dim, head_dim, warpgroups=2, stages=2)


def _backward_boxes(config: Sm90Config, **_: object) -> dict[str, Box]:
    queries, keys = (_box(x, config.head_dim) for x in (config.block_q, config.block_kv))
    return {
        **dict.fromkeys(["query", "d_out"], queries),
        **dict.fromkeys(["key", "value", "d_key", "d_value"], keys),
        "rows": Box(4, config.block_q),
        "d_query": Box(64, 64, row_axis=1),
    }


BACKWARD = Kernel(
    f"{KERNELS}.sm90.backward:attention_backward_sm90",
    _backward,
    supports=_supports_backward,
    candidates=sweep(stages=(2, 3)),
    axes=joined(BY_KEY, {"bsh": "d_key d_value", ".**": "grid"}),
    multiples=whole_tiles_of_scores,
    tma_boxes=_backward_boxes,
    persistent=True,
    zeroed=["d_query", "counter"],
    zeroed_after="rows",
)


# Backward, one side at a time


@dataclasses.dataclass(frozen=True)
class RowsConfig(Sm90Config):
    """`block_q` is one warpgroup's rows and `block_kv` a step's columns, on either side."""

    stages_v: int  # `stages` is for the columns' queries or keys.
    splits_features: bool  # Both warpgroups then own the same rows.

    @property
    def groups(self) -> int:
        """The blocks of rows in a work item."""
        return 1 if self.splits_features else 2


def fuses_dk_dv(call: Call) -> bool:
    """Their accumulators leave few registers, so p is kept in 16 bits, where float16 underflows."""
    head_dim, head_dim_v = _head_dims(call)
    options = call.options
    is_plain = not (options.is_biased(call.arrays) or options.soft_cap or options.dropout_rate)
    return is_plain and call.dtype == "bfloat16" and head_dim <= 192 and head_dim_v <= 128


def _backward_rows(backend: Backend, call: Call, gradients: Collection[str]) -> RowsConfig:
    head_dim, head_dim_v = _head_dims(call)
    if splits_features := max(head_dim, head_dim_v) > MOST_COLUMNS:
        head_dim = head_dim_v = max(head_dim, head_dim_v)
    is_dv_alone = list(gradients) == ["d_value"]
    rows = WGMMA_M if splits_features else 2 * WGMMA_M
    owned = rows * (head_dim + head_dim_v * (not is_dv_alone))
    room = _TILE_BYTES // 2 - owned  # In entries.
    columns = 32 if splits_features and not is_dv_alone else 64
    stages_v = min(room // (columns * (head_dim + head_dim_v)), 3)
    stages = min((room - stages_v * columns * head_dim_v) // (columns * head_dim), max(stages_v, 2))
    return RowsConfig(
        WGMMA_M,
        columns,
        head_dim,
        head_dim_v,
        warpgroups=2,
        stages=stages,
        stages_v=stages_v,
        splits_features=splits_features,
    )


def _rows_boxes(config: RowsConfig, problem: Sm90Problem) -> dict[str, Box]:
    return {
        "own_qk": _box(config.block_q, config.head_dim),
        "own_v": _box(config.block_q, config.head_dim_v),
        "qk": _box(config.block_kv, config.head_dim),
        "v": _box(config.block_kv, config.head_dim_v),
    } | ({"rows": Box(4, config.block_kv)} if problem.rows_are_keys else {})


BACKWARD_QUERY = Kernel(
    f"{KERNELS}.sm90.backward_rows:attention_backward_rows_sm90",
    _backward_rows,
    supports=lambda _, call: call.fits_sm90,
    axes=joined(BY_QUERY, {"bt": "own_qk own_v d_qk", "bs": "qk v", "***": "grid"}),
    multiples=whole_tiles_of_scores,
    tma_boxes=_rows_boxes,
    persistent=True,
    zeroed=["counter"],
)
BACKWARD_KEY_VALUE = dataclasses.replace(
    BACKWARD_QUERY,
    axes=joined(BY_KEY, {"bs": "own_qk own_v", "bt": "qk v", "bsh": "d_qk d_value", ".**": "grid"}),
)
