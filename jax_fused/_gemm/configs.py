"""The GEMM's kernels, and the heuristics that configure them."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from jax_fused._gemm.formats import INT4, PAIR_TABLE_BYTES
from jax_fused._gemm.options import Options
from jax_fused._gemm.problem import Problem, Size
from jax_fused._kernel.arguments import Box, cdiv, next_power_of_2
from jax_fused._kernel.kernel import Config, Kernel, sweep
from jax_fused._kernel.layouts import Multiples
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import Target

_KERNELS = "jax_fused._gemm.kernels"
_BY_ROW = "x unrounded token_scales token_noise hidden y total"
FEW_ROWS = {"M": f"{_BY_ROW} base_parts hidden_parts"}


@dataclasses.dataclass(frozen=True)
class GemmConfig(Config):
    block_m: int
    block_n: int
    block_k: int
    _: dataclasses.KW_ONLY
    group_m: int = 8  # Row tiles that go through the columns together, to share w in L2.
    slice_k: int = 0  # Of a block-scaled w: the inputs of a step that share their scales.

    def tile_count(self, size: Size) -> int:
        return cdiv(size.rows, self.block_m) * cdiv(size.outputs, self.block_n)


def whole_row_tiles(config: GemmConfig, arrays: Collection[str]) -> Multiples:
    return {"m": [config.block_m]}


# Portable


def _portable(backend: Backend, size: Size, is_crowded: bool) -> GemmConfig:
    """`is_crowded`: decoded weights or a dropout mask need registers beside the accumulator."""
    stages = 3 if backend.target.platform == "cuda" else 2
    if size.x_bytes == 4:
        return GemmConfig(64, 64, 32, num_warps=4, num_stages=2)
    if is_crowded:
        return GemmConfig(128, 128, 64, num_warps=8, num_stages=stages)
    if backend.target.takes_large_tiles:
        return GemmConfig(128, 256, 64, num_warps=8, num_stages=3)
    return GemmConfig(128, 128, 32, num_warps=4, num_stages=stages)


PORTABLE = Kernel(
    f"{_KERNELS}.portable:gemm",
    _portable,
    candidates=[
        *sweep(
            block_m=(64, 128), block_n=(128,), block_k=(32, 64), num_warps=(4,), num_stages=(3, 4)
        ),
        *sweep(
            block_m=(128,), block_n=(128, 256), block_k=(32, 64), num_warps=(8,), num_stages=(3,)
        ),
    ],
    axes={"m": _BY_ROW, "*": "grid"},
    multiples=whole_row_tiles,
)


# Hopper


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sm90Config(GemmConfig):
    stages: int  # Of the TMA pipelines.
    epilogue_subtiles: int = 1  # The output is stored in 1 or 2 slices of columns.
    projector_ctas: int = 0  # They compute `hidden` for the others.


# Each with the microseconds that one step of K takes on a full H200.
_STEP_TIMES = {
    Sm90Config(128, 256, 64, num_warps=8, stages=4, epilogue_subtiles=2): 0.64,
    Sm90Config(128, 128, 64, num_warps=8, stages=6): 0.345,
    Sm90Config(64, 128, 64, num_warps=4, stages=8): 0.21,
    Sm90Config(64, 64, 64, num_warps=4, stages=8): 0.16,
}


def sm90_time(target: Target, config: Sm90Config, size: Size) -> float:
    """The microseconds that the waves of one of `_STEP_TIMES` take."""
    steps = cdiv(size.inputs, config.block_k) + cdiv(size.rank, config.block_k)
    waves = cdiv(config.tile_count(size), target.sms)
    step_time = _STEP_TIMES[dataclasses.replace(config, projector_ctas=0)]
    return waves * steps * step_time * (_slowdown(config, size) if waves > 1 else 1)


def _slowdown(config: Sm90Config, size: Size) -> float:
    """Measured over several waves: narrow tiles pay twice for padding, and flat ones lose more."""
    if config.block_n == 256:
        return 1
    padding = cdiv(size.rows, config.block_m) * config.block_m / size.rows
    return padding * (1.2 if config.block_m == 64 else 1)


def _projector_ctas(target: Target, config: Sm90Config, size: Size) -> int:
    """Enough to stay ahead of every wave, if the waves leave so many SMs idle."""
    if not 0 < size.rank <= config.block_k:
        return 0
    count, row_tiles = config.tile_count(size), cdiv(size.rows, config.block_m)
    per_wave = cdiv(count, cdiv(count, target.sms))
    groups = cdiv(per_wave, config.group_m * cdiv(size.outputs, config.block_n))
    in_one_wave = max(config.block_n // 128, 1)  # The projections that one CTA gets through.
    needed = cdiv(min(groups * config.group_m, row_tiles), in_one_wave)
    return needed if per_wave + needed <= target.sms else 0


def _sm90(backend: Backend, size: Size) -> Sm90Config:
    config = min(_STEP_TIMES, key=lambda x: sm90_time(backend.target, x, size))
    return dataclasses.replace(config, projector_ctas=_projector_ctas(backend.target, config, size))


def _sm90_boxes(config: Sm90Config, problem: Problem, **_: Any) -> dict[str, Box]:
    m, n, k = config.block_m, config.block_n, config.block_k
    left, right = Box(m, k), Box(n, k) if problem.transposed else Box(k, n)
    y = Box(m, n // config.epilogue_subtiles)
    return {"x": left, "hidden": left, "w": right, "a": Box(k, k), "b": right, "y": y, "total": y}


SM90 = Kernel(
    f"{_KERNELS}.sm90:gemm_sm90",
    _sm90,
    supports=lambda backend, w: backend.fits_sm90(w.dtype, *w.shape),
    candidates=[
        *sweep(group_m=(4, 16), projector_ctas=(0, 4)),
        *sweep(block_n=(128,), epilogue_subtiles=(1, 2)),
    ],
    axes={"m": f"{_BY_ROW} addend", "*": "ready grid", "**": "a"},
    tma_boxes=_sm90_boxes,
    persistent=True,
    zeroed=["ready"],
    in_place={"y": "addend"},
    updated=["addend"],
)


# Split-K

MAXNREG = 255  # With fewer, ptxas would make one load wait for another.
_SHORTEST_SPLIT = 256
_MMA_K = 16
MMA_ROWS = 32  # More take wgmma, which is slow on decoded weights, and may race on a masked x.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitKConfig(GemmConfig):
    block_r: int  # Of the rank.
    k_per_split: int
    reads_pairs: bool = False  # Two 8-bit columns are loaded as one int16.

    def __post_init__(self) -> None:
        if self.k_per_split % self.block_k:
            raise ValueError(f"k_per_split must be a multiple of block_k, but is not in {self}.")


def has_few_rows(backend: Backend, size: Size) -> bool:
    is_wide = size.w_bytes > 1 and size.outputs >= 64 * backend.target.sms  # It needs no split.
    return size.rows <= (32 if is_wide else 64)


def k_per_split(length: int, block_k: int, programs: int, filling: int, most: int = 16) -> int:
    """Splits a sum that has so many `programs`, until there are as many as are `filling`."""
    splits = min(filling // programs, length // _SHORTEST_SPLIT, most)
    return cdiv(length, max(splits, 1) * block_k) * block_k


def fitting_stages(target: Target, stage_bytes: int, most: int) -> int:
    fitting = max(target.shared_memory // stage_bytes, 1)
    return min(fitting, most if target.platform == "cuda" else 2)


def rank_block(rank: int, most: int = 64) -> int:
    return min(next_power_of_2(rank, 16), most)


def reads_words(options: Options, size: Size, base: Collection[str], halves: int = 1) -> bool:
    """Whether `block_scaled_product` can. The outputs may come in two `halves`, as gate and up."""
    is_whole = size.group_size % _MMA_K == size.outputs % (halves * (2 << size.is_packed)) == 0
    return is_whole and size.x_bytes == 2 and not (options.transposed or "input_scales" in base)


def block_scaled(backend: Backend, size: Size, block_m: int, row_tiles: int) -> dict[str, Any]:
    """The fields of a config for `block_scaled_product`."""
    target, block_k = backend.target, math.gcd(size.inputs, 128)
    has_table = size.is_packed and size.w_format != INT4.name and backend.has_own_shared_memory
    # Triton splits a square plane by rows, and then every warp would decode all of it.
    is_wide = block_m > 16 or 4 * row_tiles * cdiv(size.outputs, 256) >= target.sms
    block_n = 256 if size.is_packed and is_wide else 128
    stage_bytes = block_k * (2 * block_m + (block_n >> size.is_packed))
    return {
        "block_n": block_n,
        "block_k": block_k,
        "slice_k": math.gcd(size.group_size, block_k),
        "num_warps": 4,
        "num_stages": fitting_stages(target, stage_bytes, 3),
        "maxnreg": MAXNREG,
        "own_shared_bytes": PAIR_TABLE_BYTES * has_table,
    }


def _block_scaled_split_k(backend: Backend, size: Size) -> SplitKConfig:
    block_m = min(next_power_of_2(size.rows, 16), MMA_ROWS)
    row_tiles, block_r = cdiv(size.rows, block_m), rank_block(size.rank)
    fields = block_scaled(backend, size, block_m, row_tiles)
    programs, per_sm = cdiv(size.outputs, fields["block_n"]) * row_tiles, 2
    if fields["own_shared_bytes"] and (block_m, fields["block_n"]) == (16, 256):
        # Shorter steps leave room for a third program, which hides more of the table's latency.
        fields |= {name: min(fields[name], 64) for name in ("block_k", "slice_k")}
        fields["num_stages"], per_sm = 4, 3
    length = k_per_split(size.inputs, fields["block_k"], programs, per_sm * backend.target.sms)
    return SplitKConfig(block_m=block_m, block_r=block_r, k_per_split=length, **fields)


def _split_k(backend: Backend, size: Size, options: Options) -> SplitKConfig:
    if size.group_size:
        return _block_scaled_split_k(backend, size)
    is_plain = size.w_bytes == 2 and not options.dropout_rate
    block_m = min(next_power_of_2(size.rows, 16), 64 if is_plain else MMA_ROWS)
    if size.w_bytes > 1:
        block_n, step_bytes, warps, most_stages = 64, 128, 4, 6 if block_m < 64 else 3
    elif size.inputs * size.outputs > 2**24 or block_m > 16:
        block_n, step_bytes, warps, most_stages = 128, 128, 4, 5
    else:  # Narrow tiles need fewer splits, whose reduction shows where w is small.
        block_n, step_bytes, warps, most_stages = 64, 256, 2, 4
    block_k, block_r, target = step_bytes // size.x_bytes, rank_block(size.rank), backend.target
    programs = (cdiv(size.outputs, block_n) + cdiv(size.rank, block_r)) * cdiv(size.rows, block_m)
    stage_bytes = block_k * (block_m * size.x_bytes + max(block_n * size.w_bytes, block_r * 4))
    return SplitKConfig(
        block_m,
        block_n,
        block_k,
        block_r=block_r,
        k_per_split=k_per_split(size.inputs, block_k, programs, 2 * target.sms, 256 // block_m),
        reads_pairs=size.w_bytes == 1 and not options.transposed and size.outputs % 2 == 0,
        num_warps=warps,
        num_stages=fitting_stages(target, stage_bytes, most_stages),
        maxnreg=MAXNREG,
    )


SPLIT_K = Kernel(
    f"{_KERNELS}.split_k:gemm_split_k",
    _split_k,
    supports=has_few_rows,
    candidates=sweep(
        block_n=(64, 128), k_per_split=(512, 1024, 2048), block_k=(64, 128), num_warps=(2, 4)
    ),
    axes=FEW_ROWS,
    multiples=whole_row_tiles,
)
REDUCE = Kernel(
    f"{_KERNELS}.split_k:gemm_reduce",
    lambda _, size: GemmConfig(16, 32, rank_block(size.rank), num_warps=2, maxnreg=MAXNREG),
    axes=FEW_ROWS,
    multiples=whole_row_tiles,
)


# Dequantisation


def _dequantize(backend: Backend, group_size: int) -> GemmConfig:
    """A tile within one group needs only one row of scales."""
    return GemmConfig(0, 256, max(math.gcd(group_size, 32), _MMA_K))


DEQUANTIZE = Kernel(
    f"{_KERNELS}.block_scaled:dequantize",
    _dequantize,
    candidates=sweep(block_n=(128, 256, 512), block_k=(16, 32), num_warps=(4, 8)),
)
