"""The kernels that read a cache, and their heuristics. kernels/split_kv.py has their work items."""

import dataclasses
import math
from typing import NamedTuple

from jax_fused._kernel.arguments import Box, cdiv, next_power_of_2
from jax_fused._kernel.kernel import Config, Kernel, joined, sweep
from jax_fused._ops.attention import configs, visibility
from jax_fused._ops.attention.configs import KERNELS, MOST_COLUMNS, OF_INPUTS
from jax_fused._ops.attention.configs_sm90 import WGMMA_M
from jax_fused._ops.attention.problem import Call
from jax_fused._runtime.settings import Backend

MMA_M = 16  # The rows of the smallest tile.
_MOST_SPLITS = 64
_COMBINED_PER_PROGRAM = 2048  # It has one warp, which needs no barrier.
_MAXNREG = 255  # With fewer, ptxas would make one load wait for another.
_MAXNREG_OF_THREE = 168
_SWIZZLE_ROWS, _SWIZZLE_BYTES = 8, 128
_MLA_ROTARY = 64


@dataclasses.dataclass(frozen=True)
class SplitKvConfig(Config):
    block_m: int  # Packed rows.
    block_kv: int
    head_dim: int  # Both are padded.
    head_dim_v: int
    value_splits: int  # Each takes `head_dim_v` of the values' features.
    kv_splits: int  # At most.
    min_blocks_per_split: int  # In each split but the last.

    @property
    def widest_block(self) -> int:
        return self.block_kv


def may_be_ragged(call: Call) -> bool:
    is_static = visibility.band_of(call.options, call.arrays).is_static()
    return call.options.is_ragged or (call.batch > 1 and not is_static)


class _Splitting(NamedTuple):
    """What a kernel's KV splits are worth."""

    resident: int  # Work items on one SM at a time.
    ragged_items: int  # For each SM, so that a long decode is spread among short ones.
    shortest: int  # Keys.
    long: int  # So many keys are worth a work item however large the batch, up to 4 of them.


def _kv_splits(
    call: Call, queries: range, block_m: int, block_kv: int, costs: _Splitting
) -> dict[str, int]:
    """For sequences of so many `queries`. Equal ones are fastest as one wave."""
    rows_of_batch, tokens, heads, _ = call.arrays["query"].shape
    is_ragged = call.options.is_ragged
    kv_heads, keys = call.arrays["key"].shape[2], visibility.key_count(call.arrays)
    decodes = queries.start <= (1 if is_ragged else visibility.DECODING_QUERIES)
    rows = heads // kv_heads * (1 if is_ragged and decodes else tokens)
    items = kv_heads * cdiv(rows, block_m) * (call.batch if decodes else rows_of_batch)
    sms = call.backend.target.even_sms
    if decodes and may_be_ragged(call):
        wanted = max(costs.ragged_items * sms // items, min(cdiv(keys, costs.long), 4))
    elif may_be_ragged(call) or items > costs.resident * sms:
        wanted = cdiv(3 * costs.resident * sms, items)
    else:
        wanted = costs.resident * sms // items
    # Taller tiles have more results to combine.
    shortest = max(costs.shortest, MMA_M * min(next_power_of_2(rows), block_m, WGMMA_M))
    return {
        "kv_splits": max(min(wanted, keys // shortest, _MOST_SPLITS), 1),
        "min_blocks_per_split": shortest // block_kv,
    }


# Portable


def _decode(backend: Backend, call: Call, queries: range) -> SplitKvConfig:
    group = call.arrays["query"].shape[2] // call.arrays["key"].shape[2]
    dense = configs.FORWARD.heuristic(backend, call)
    fewest = 32 if call.is_fp8 else 16  # Features: fp8 is two planes.
    head_dim, head_dim_v = max(dense.head_dim, fewest), max(dense.head_dim_v, fewest)
    tallest = dense.block_q
    if call.options.value_size:  # The features that follow the values are a second, smaller tile.
        head_dim_v = max(next_power_of_2(call.options.value_size, fewest), head_dim // 2)
        rest = call.head_sizes[0] - head_dim_v
        head_dim = head_dim_v + (next_power_of_2(rest, fewest) if rest > 0 else 0)
        tallest = MMA_M if head_dim_v > MOST_COLUMNS else tallest
    block_m = min(next_power_of_2(queries[-1] * group, at_least=MMA_M), tallest)
    block_kv, stages, maxnreg = dense.block_kv, dense.num_stages, _MAXNREG
    costs = _Splitting(2, 12, 256, 2048)
    if call.is_fp8 and block_m == MMA_M and call.dtype.itemsize == 2 and head_dim <= MOST_COLUMNS:
        # Widening makes it compute-bound, so it needs few steps, and three programs on an SM.
        block_kv, stages = 2 * block_kv if head_dim <= 128 else block_kv, min(stages, 2)
        maxnreg, costs = _MAXNREG_OF_THREE, _Splitting(3, 12, 256, 3072)
    if "page_table" in call.arrays and backend.target.platform == "cuda":
        # Triton divides the stages between the page table and the loads that wait for it. Tall
        # tiles are compute-bound, and gain more from room for another program.
        stages = 2 * (stages if block_m < 64 else min(stages, 2)) - 1
    if call.mods_read_tiles("query", "head"):
        stages = 1
    return SplitKvConfig(
        block_m,
        block_kv,
        head_dim,
        head_dim_v,
        cdiv(call.head_sizes[1], head_dim_v),
        **_kv_splits(call, queries, block_m, block_kv, costs),
        num_warps=dense.num_warps if block_m == dense.block_q else 4,
        num_stages=stages,
        maxnreg=maxnreg,
    )


# u is the batch or, if that is ragged, 1. q is the queries that may have KV splits.
_OF_RESULTS = {
    "uT": "query out out_low earlier_out earlier_out_low",
    "u.T": "row_max row_sum earlier_row_max earlier_row_sum",
    "cQ.k": "out_parts out_low_parts",
    "c.Qk": "row_max_parts row_sum_parts",
    "n": "sequences band",
    "*": "items",
}
_OF_CACHES = {"bT": "row_ids", "bs": "column_ids", "b.T": "query_noise", "b*": "page_table"}
_AXES = joined(OF_INPUTS, _OF_RESULTS, _OF_CACHES)
_POOLS = {"p": "key value"}
_IN_PLACE = {name: f"earlier_{name}" for name in ("out", "out_low", "row_max", "row_sum")}

DECODE = Kernel(
    f"{KERNELS}.portable.decode:attention_decode",
    _decode,
    candidates=[
        *sweep(block_kv=(32, 64, 128), num_warps=(2, 4), num_stages=(3, 5)),
        *sweep(kv_splits=(2, 4, 8, 16, 32)),
    ],
    axes=joined(_AXES, {"**R": "grid"}),
    multiples=configs.whole_tiles_of_scores,
    scalars=["kv_splits"],
    in_place=_IN_PLACE,
    updated=_IN_PLACE.values(),
)


# Hopper


@dataclasses.dataclass(frozen=True)
class Sm90Config(SplitKvConfig):
    stages: int
    fp8_stages: int  # Of the bytes that wait to be widened.
    box_rows: int  # No TMA box reaches over a page's end.


def _fits_sm90(call: Call) -> bool:
    key = call.arrays["key"]
    is_aligned = all(size * key.itemsize % 16 == 0 for size in call.head_sizes)
    has_boxes = "page_table" in call.arrays and key.shape[1] % _SWIZZLE_ROWS == 0
    return call.fits_sm90 and is_aligned and has_boxes


def _supports_paged(backend: Backend, call: Call) -> bool:
    has_room = not call.is_fp8 or max(call.head_sizes) <= MOST_COLUMNS
    return _fits_sm90(call) and has_room and not call.options.value_size


def _paged(backend: Backend, call: Call, queries: range) -> Sm90Config:
    head_dim, all_values = (next_power_of_2(size, 64) for size in call.head_sizes)
    head_dim_v = min(all_values, MOST_COLUMNS)
    widest = max(head_dim, head_dim_v)
    block_kv, stages = {64: (128, 5), 128: (128, 3), 256: (64, 2), 512: (32, 2)}[widest]
    return Sm90Config(
        2 * WGMMA_M,
        block_kv,
        head_dim,
        head_dim_v,
        all_values // head_dim_v,
        **_kv_splits(call, queries, 2 * WGMMA_M, block_kv, _Splitting(1, 12, 512, 2048)),
        stages=2 if call.is_fp8 else stages,
        fp8_stages=stages - 1 if call.is_fp8 else 0,
        box_rows=math.gcd(block_kv, call.arrays["key"].shape[1]),
    )


def _boxes(config: Sm90Config, **_: object) -> dict[str, Box]:
    columns = _SWIZZLE_BYTES // (1 if config.fp8_stages else 2)
    widths = {"key": config.head_dim, "value": config.head_dim_v}
    return {name: Box(config.box_rows, min(x, columns), row_axis=1) for name, x in widths.items()}


PAGED_SM90 = Kernel(
    f"{KERNELS}.sm90.paged:attention_paged_sm90",
    _paged,
    supports=_supports_paged,
    candidates=sweep(kv_splits=(1, 2, 4, 8, 16, 32)),
    axes=joined(_AXES, {"*": "grid items"}),
    scalars=["kv_splits"],
    tma_boxes=_boxes,
    persistent=True,
    in_place=_IN_PLACE | {"counter": "zero"},
    updated=[*_IN_PLACE.values(), "zero"],
)


def _supports_mla(backend: Backend, call: Call) -> bool:
    head_size, value_size = call.head_sizes
    has_parts = value_size in (128, 256, 512) and 0 < head_size - value_size <= _MLA_ROTARY
    return bool(call.options.value_size) and has_parts and _fits_sm90(call) and not call.is_fp8


def _mla(backend: Backend, call: Call, queries: range) -> Sm90Config:
    block_kv, value_size = 64, call.head_sizes[1]
    return Sm90Config(
        WGMMA_M,
        block_kv,
        value_size + _MLA_ROTARY,
        value_size,
        value_splits=1,
        **_kv_splits(call, queries, WGMMA_M, block_kv, _Splitting(1, 2, 512, 3072)),
        stages=2 if value_size == 512 else 4,
        fp8_stages=0,
        box_rows=math.gcd(block_kv, call.arrays["key"].shape[1]),
    )


MLA_SM90 = dataclasses.replace(
    PAGED_SM90,
    source=f"{KERNELS}.sm90.mla:attention_mla_sm90",
    heuristic=_mla,
    supports=_supports_mla,
)


def for_call(kernel: Kernel, call: Call, is_planned: bool) -> Kernel:
    """A pool's pages have a constant size, and a plan's items are one axis."""
    axes = joined(kernel.axes, _POOLS if "page_table" in call.arrays else {})
    return dataclasses.replace(kernel, axes=joined(axes, {"*": "grid"} if is_planned else {}))


# Before and after


@dataclasses.dataclass(frozen=True)
class CombineConfig(Config):
    block_splits: int  # All of them.
    block_v: int  # Features.


def _combine(backend: Backend, splits: int, features: int) -> CombineConfig:
    block_splits = next_power_of_2(splits, at_least=4)
    block_v = min(_COMBINED_PER_PROGRAM // block_splits, next_power_of_2(features, at_least=16))
    return CombineConfig(block_splits, block_v, num_warps=1, maxnreg=_MAXNREG)


PLAN = Kernel(
    f"{KERNELS}.portable.plan:attention_plan",
    lambda _: Config(num_warps=4),
    axes={"n": "band sequences", "n*": "grid", "**": "page_table", "*": "items"},
)
COMBINE = Kernel(
    f"{KERNELS}.portable.combine:attention_combine",
    _combine,
    axes=joined(_OF_RESULTS, {"**": "grid"}),
    in_place=_IN_PLACE,
    updated=_IN_PLACE.values(),
)
