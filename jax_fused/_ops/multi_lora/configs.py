"""The kernels for a LoRA per token, and their heuristics, which were tuned on an H200."""

import dataclasses
from collections.abc import Collection

from jax_fused._gemm import configs as gemm
from jax_fused._gemm import routing
from jax_fused._gemm.configs import GemmConfig, SplitKConfig, rank_block
from jax_fused._gemm.options import Options
from jax_fused._gemm.problem import Size
from jax_fused._kernel.arguments import cdiv, next_power_of_2
from jax_fused._kernel.kernel import Kernel, joined, sweep
from jax_fused._kernel.layouts import Multiples
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.multi_lora.kernels"
_PROJECTED_PER_WARP = 2048  # Entries of a, in one step.
_WEIGHT_BYTES = 4  # Adapters may be float32 beside 16-bit tokens.


# Many tokens, sorted into slots of `block_m` rows


def _shrink(backend: Backend, size: Size, slots: int, block_m: int) -> SplitKConfig:
    block_r, target = rank_block(size.rank), backend.target
    block_k = (256 if block_r <= 32 else 128) // size.x_bytes
    programs = slots * cdiv(size.rank, block_r)
    # Each pair of a slot size and a count costs two binaries a pass.
    splits = 8 if block_m == 16 and programs <= 4 * target.sms else 2
    stage_bytes = block_k * (block_m * size.x_bytes + block_r * _WEIGHT_BYTES)
    return SplitKConfig(
        block_m,
        block_r,
        block_k,
        block_r=block_r,
        k_per_split=gemm.k_per_split(size.inputs, block_k, 1, splits),
        num_warps=2 if block_r == 16 else 4,
        num_stages=gemm.fitting_stages(target, stage_bytes, most=4),
        maxnreg=routing.MAXNREG,
    )


def _expand(backend: Backend, size: Size, block_m: int) -> GemmConfig:
    block_n, block_k = min(next_power_of_2(size.outputs, 16), 128), rank_block(size.rank, 32)
    warps = 2 if block_m == block_k == 16 else 4
    return GemmConfig(block_m, block_n, block_k, num_warps=warps, maxnreg=routing.MAXNREG)


def _gradient(backend: Backend, adapters: int, rank: int, x_bytes: int) -> GemmConfig:
    block_n, step_bytes = (128, 64) if adapters >= 16 else (64, 128)  # Few need more programs.
    # Triton divides the stages between the tokens' indices and the loads that wait for them.
    stages = 5 if backend.target.platform == "cuda" else 2
    return GemmConfig(rank_block(rank, 32), block_n, step_bytes // x_bytes, num_stages=stages)


# m is the tokens, and p their places in the slots.
_SORTED = {"m": "x base y hidden thin wide", "p": "tokens", "*": "slot_groups parts"}


def _whole_slots(config: GemmConfig, arrays: Collection[str]) -> Multiples:
    return {"p": [config.block_m]}


SHRINK = Kernel(
    f"{_KERNELS}.sgmv:multi_lora_shrink",
    _shrink,
    candidates=sweep(k_per_split=(512, 1024, 4096), block_k=(64, 128, 256), num_stages=(3, 5)),
    axes=joined(_SORTED, {"*": "grid"}),
    multiples=_whole_slots,
)
EXPAND = Kernel(
    f"{_KERNELS}.sgmv:multi_lora_expand",
    _expand,
    candidates=sweep(block_n=(64, 128, 256), num_warps=(2, 4, 8)),
    axes=joined(_SORTED, {"*": "grid"}),
    multiples=_whole_slots,
    in_place={"y": "base"},
)
GRADIENT = Kernel(
    f"{_KERNELS}.gradient:multi_lora_gradient",
    _gradient,
    candidates=sweep(block_n=(64, 128), block_k=(32, 64), num_stages=(3, 5)),
    axes=_SORTED,
)


# Few tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenSplitKConfig(SplitKConfig):
    token_block_k: int  # The inputs that one token's projection takes in a step.


def _split_k(backend: Backend, size: Size, options: Options) -> TokenSplitKConfig:
    """Few tokens split their ranks too, or their programs would outlast the base's."""
    base = gemm.SPLIT_K.heuristic(backend, size, options)
    programs = size.rows * cdiv(size.inputs, base.k_per_split)
    rank_tiles = max(2 * backend.target.sms // programs, 1)
    block_r = rank_block(cdiv(size.rank, rank_tiles), base.block_r)
    step = min(base.num_warps * _PROJECTED_PER_WARP // block_r, next_power_of_2(base.k_per_split))
    return TokenSplitKConfig(**vars(dataclasses.replace(base, block_r=block_r)), token_block_k=step)


def _reduce(backend: Backend, size: Size) -> GemmConfig:
    block_k = rank_block(size.rank)
    return GemmConfig(1, 128 if block_k < 64 else 64, block_k, num_warps=1, maxnreg=gemm.MAXNREG)


_FEW_TOKENS = joined(gemm.FEW_ROWS, {"M": "adapter_ids"})
SPLIT_K = Kernel(
    f"{_KERNELS}.split_k:multi_lora_split_k",
    _split_k,
    supports=gemm.has_few_rows,
    axes=_FEW_TOKENS | {"*": "grid"},
    multiples=gemm.whole_row_tiles,
)
REDUCE = Kernel(
    f"{_KERNELS}.split_k:multi_lora_reduce",
    _reduce,
    candidates=sweep(block_n=(64, 128, 256)),
    axes=_FEW_TOKENS | {".*": "grid"},
)
