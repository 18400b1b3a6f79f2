"""The kernels that are LoRA's own, and their heuristics. The GEMM's are in _gemm/configs.py."""

import dataclasses
import functools
from typing import Any

from jax_fused._gemm.configs import SplitKConfig, fitting_stages, k_per_split, rank_block
from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.kernel import Kernel, sweep
from jax_fused._op.rule import Arrays
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.lora.kernels"
_NORM_RANK = 64  # Smaller ranks are padded, since wgmma takes no fewer rows.
_LONG_NORM_SPLIT = 2048  # In shorter ones, the epilogues of a third program on each SM cost more.


def _dropout(backend: Backend, dtype: Any, rows: int, length: int, rank: int) -> SplitKConfig:
    """One warp, since several would each work out the whole mask."""
    block_n, block_k, target = rank_block(rank), 128 // dtype.itemsize, backend.target
    programs = cdiv(rows, 16) * cdiv(rank, block_n)
    return SplitKConfig(
        16,
        block_n,
        block_k,
        block_r=block_n,
        k_per_split=k_per_split(length, block_k, programs, 16 * target.sms, most=32),
        num_warps=1,
        num_stages=3 if target.platform == "cuda" else 2,
    )


def _norm(backend: Backend, w: Any) -> SplitKConfig:
    (inputs, outputs), size, target = w.shape, w.dtype.itemsize, backend.target
    block_n, block_k = 64, 64 if size == 2 else 16
    split_for = functools.partial(k_per_split, inputs, block_k, cdiv(outputs, block_n))
    programs_per_sm = 3 if split_for(3 * target.sms) >= _LONG_NORM_SPLIT else 2
    return SplitKConfig(
        _NORM_RANK,
        block_n,
        block_k,
        block_r=_NORM_RANK,
        k_per_split=split_for(programs_per_sm * target.sms),
        num_stages=fitting_stages(target, size * block_k * (block_n + _NORM_RANK), most=4),
    )


def _supports_norm(backend: Backend, arrays: Arrays) -> bool:
    return "scales" not in arrays and len(arrays["b"]) <= _NORM_RANK


DROPOUT_MATMUL = Kernel(
    f"{_KERNELS}.dropout:lora_dropout_matmul",
    _dropout,
    candidates=sweep(block_m=(16, 32), block_k=(32, 64), num_warps=(1, 2)),
    axes={"m": "x token_noise", "*m": "parts", "**": "grid"},
    multiples=lambda config, _: {"m": [config.block_m], "k_per_split": [config.block_k]},
    scalars=["k_per_split"],
)
# For a's gradient, where the sum runs over the tokens.
DROPOUT_GRADIENT = dataclasses.replace(
    DROPOUT_MATMUL,
    axes={"m": "x token_noise thin", "*": "parts grid"},
    multiples=lambda config, _: {"m": [config.block_k], "k_per_split": [config.block_k]},
)
NORM = Kernel(
    f"{_KERNELS}.norm:dora_norm_squares",
    _norm,
    supports=_supports_norm,
    candidates=sweep(block_n=(64, 128), k_per_split=(1024, 4096), num_stages=(3, 5)),
)
