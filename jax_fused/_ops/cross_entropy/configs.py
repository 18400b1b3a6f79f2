"""The loss's kernels, and the heuristics that configure them."""

import dataclasses
from typing import Any

from jax_fused._gemm import configs as gemm
from jax_fused._gemm.configs import GemmConfig, Sm90Config
from jax_fused._gemm.problem import Problem, Size
from jax_fused._kernel.arguments import Box
from jax_fused._kernel.kernel import Kernel, sweep
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.cross_entropy.kernels"
_AXES = {
    "m": "x hidden labels of_label exps d_logits d_label",
    ".m": "maxima sums factors",
    "*": "grid",
}

LOGITS = Kernel(
    f"{_KERNELS}.portable:cross_entropy_logits",
    lambda backend, size: gemm.PORTABLE.heuristic(backend, size, True),
    candidates=gemm.PORTABLE.candidates,
    axes=_AXES,
)


def _sm90(backend: Backend, size: Size) -> Sm90Config:
    """A vocabulary always has the columns to fill the GPU."""
    return Sm90Config(128, 256, 64, num_warps=8, stages=4, epilogue_subtiles=2, group_m=16)


def _sm90_boxes(config: Sm90Config, problem: Problem) -> dict[str, Box]:
    boxes = gemm.SM90.tma_boxes(config, problem=problem)
    return {**boxes, "exps": boxes["y"]}


LOGITS_SM90 = dataclasses.replace(
    gemm.SM90,
    source=f"{_KERNELS}.sm90:cross_entropy_logits_sm90",
    heuristic=_sm90,
    candidates=sweep(group_m=(4, 8, 32)),
    axes=_AXES,
    tma_boxes=_sm90_boxes,
)


def _normalize(_: Any, width: int) -> GemmConfig:
    return GemmConfig(4096 // width, width, 0)


NORMALIZE = Kernel(
    f"{_KERNELS}.portable:cross_entropy_normalize",
    _normalize,
    candidates=sweep(block_m=(8, 32), num_warps=(4, 8)),
    axes=_AXES,
    in_place={"d_logits": "exps"},
)
