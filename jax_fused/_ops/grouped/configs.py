"""The grouped kernels, and the heuristics that configure them."""

import dataclasses
import math
from typing import Any

from jax_fused._gemm.configs import (
    MAXNREG,
    PORTABLE,
    GemmConfig,
    Sm90Config,
    block_scaled,
    fitting_stages,
)
from jax_fused._gemm.problem import Size
from jax_fused._kernel.arguments import Box, cdiv, next_power_of_2
from jax_fused._kernel.kernel import Config, Kernel, sweep
from jax_fused._ops.grouped.problem import GroupedProblem
from jax_fused._runtime.settings import Backend

_KERNELS = "jax_fused._ops.grouped.kernels"
_FEW_ROWS = 16  # In a group, on average.
_THIN = 64  # An adapter's side of a product.
_SM90_ROWS, _SM90_STEP = 128, 64
_PROJECTOR_SPEED = 2.3  # Its steps, in the time of one of a tile of 256 columns.
_MOST_PROJECTED_COLUMNS = 4096  # Beyond, a launch of its own costs less than the SMs.


@dataclasses.dataclass(frozen=True)
class BlockConfig(Config):
    block_m: int
    block_n: int = 0


TILES = Kernel(
    f"{_KERNELS}.tiles:grouped_tiles",
    lambda _, block_m: BlockConfig(block_m, num_warps=1),
    axes={"*": "tiles"},
)


def has_few_rows(size: Size, groups: int) -> bool:
    """Then the time goes to reading each weight, and many small programs keep more in flight."""
    return size.rows <= max(_FEW_ROWS * groups, _SM90_ROWS)


def _streaming(backend: Backend, size: Size, block_m: int, block_n: int) -> GemmConfig:
    block_k = (256 if block_n <= _THIN else 128) // size.x_bytes
    stage_bytes = block_k * (block_m * size.x_bytes + block_n * max(size.w_bytes, 2))
    most = 5 if block_n > _THIN else 4
    stages = fitting_stages(backend.target, 2 * stage_bytes, most)  # For two programs on an SM.
    return GemmConfig(block_m, block_n, block_k, num_stages=stages, maxnreg=MAXNREG)


def _gemm(backend: Backend, size: Size, groups: int) -> GemmConfig:
    if size.group_size:
        return GemmConfig(_FEW_ROWS, **block_scaled(backend, size, _FEW_ROWS, groups))
    if has_few_rows(size, groups):  # Under gating, half a tile's row is one cache line.
        return _streaming(backend, size, _FEW_ROWS, 128)
    return PORTABLE.heuristic(backend, size, size.w_bytes == 1)


def _projection(backend: Backend, size: Size, groups: int) -> GemmConfig:
    block_n = min(next_power_of_2(size.outputs, 16), _THIN)
    return _streaming(backend, size, _FEW_ROWS if has_few_rows(size, groups) else 64, block_n)


_OF_GEMM = {"m": "order y total", "*": "x hidden ready tiles grid"}
GEMM = Kernel(
    f"{_KERNELS}.portable.gemm:grouped_gemm",
    _gemm,
    candidates=[
        *sweep(block_m=(16, 32), block_n=(64, 128), block_k=(64, 128), num_warps=(4,)),
        *PORTABLE.candidates,
    ],
    axes=_OF_GEMM,
)
PROJECTION = dataclasses.replace(
    GEMM,
    source=f"{_KERNELS}.portable.gemm:grouped_projection",
    heuristic=_projection,
    candidates=sweep(block_m=(32, 64, 128), block_k=(64, 128), num_stages=(3, 4)),
)


def _sm90(backend: Backend, size: Size, groups: int) -> Sm90Config:
    block_n, stages = (256, 4) if size.outputs > 128 else (128, 6)
    config = Sm90Config(_SM90_ROWS, block_n, _SM90_STEP, num_warps=8, stages=stages, group_m=4)
    if not size.rank or size.outputs > _MOST_PROJECTED_COLUMNS:
        return config
    served = _PROJECTOR_SPEED * cdiv(size.outputs, block_n) * block_n / 256  # By each projector.
    return dataclasses.replace(config, projector_ctas=math.ceil(backend.target.sms / (served + 1)))


def _supports_sm90(backend: Backend, size: Size, groups: int, dtype: Any, width: int) -> bool:
    """`width` is that of y, which under gating is half that of w."""
    return backend.fits_sm90(dtype, size.inputs, width) and not has_few_rows(size, groups)


def _gemm_boxes(config: Sm90Config, problem: GroupedProblem) -> dict[str, Box]:
    half, k = config.block_n // 2, config.block_k
    left, right = (
        Box(config.block_m, k, windowed=True),
        Box(half, k) if problem.transposed else Box(k, half),
    )
    boxes = {"w": right, "a": Box(k, k), "hidden": left, "b": right}
    return boxes if problem.gathers else boxes | {"x": left}


GEMM_SM90 = Kernel(
    f"{_KERNELS}.sm90.gemm:grouped_gemm_sm90",
    _sm90,
    supports=_supports_sm90,
    candidates=[
        *sweep(group_m=(1, 16)),
        *sweep(projector_ctas=(0, 4, 12)),
        {"block_n": 128, "stages": 6},
    ],
    axes=_OF_GEMM,
    tma_boxes=_gemm_boxes,
    persistent=True,
    zeroed=["ready"],
)


def _weight_gradient(backend: Backend, size: Size, gathers: bool) -> GemmConfig:
    """Its tiles are of the weight, and its steps of the rows."""
    widest = 128 if size.x_bytes == 2 else 64
    block_m, block_n = (min(next_power_of_2(x, 16), widest) for x in (size.inputs, size.outputs))
    is_thin = min(block_m, block_n) < _THIN
    block_k = (128 if is_thin else 64) // size.x_bytes
    stages = fitting_stages(backend.target, 2 * block_k * (block_m + block_n) * size.x_bytes, 4)
    if gathers and backend.target.platform == "cuda" and not backend.settings.checks_bounds:
        stages = 2 * stages - 1  # Triton divides them between the order and the loads that wait.
    return GemmConfig(block_m, block_n, block_k, num_stages=stages)


WEIGHT_GRADIENT = Kernel(
    f"{_KERNELS}.portable.weight_gradient:grouped_weight_gradient",
    _weight_gradient,
    candidates=sweep(block_k=(32, 64), num_warps=(4, 8), num_stages=(3, 5)),
    axes={"*": "order left right"},
)


def _supports_weight_gradient_sm90(backend: Backend, size: Size, dtype: Any) -> bool:
    """`dtype` is the result's. A windowed matrix needs two steps of rows."""
    fits = size.x_bytes == 2 and backend.fits_sm90(dtype, size.inputs, size.outputs)
    return fits and size.rows >= 2 * _SM90_STEP and min(size.inputs, size.outputs) > _THIN


def _weight_gradient_boxes(config: Sm90Config, problem: GroupedProblem) -> dict[str, Box]:
    boxes = {
        "left": Box(config.block_k, config.block_m, windowed=True),
        "right": Box(config.block_k, config.block_n, windowed=True),
        "d_w": Box(config.block_m, config.block_n // 2),
    }
    return {
        name: box for side, (name, box) in enumerate(boxes.items()) if side != problem.gathered_side
    }


WEIGHT_GRADIENT_SM90 = Kernel(
    f"{_KERNELS}.sm90.weight_gradient:grouped_weight_gradient_sm90",
    lambda backend, size, _: _sm90(backend, size, 1),
    supports=_supports_weight_gradient_sm90,
    candidates=[{"block_n": 128, "stages": 6}],
    axes={"*": "order left right"},
    tma_boxes=_weight_gradient_boxes,
    persistent=True,
)

COMBINE = Kernel(
    f"{_KERNELS}.portable.layer:moe_combine",
    lambda _, width: BlockConfig(1, min(next_power_of_2(width), 1024)),
    candidates=sweep(block_n=(512, 2048), num_warps=(2, 4)),
    axes={"t": "parts experts weights out", "*": "grid"},
)
GATING_BACKWARD = Kernel(
    f"{_KERNELS}.portable.layer:moe_gating_backward",
    lambda _, width: BlockConfig(4, min(next_power_of_2(width), 256)),
    candidates=sweep(block_m=(2, 8), block_n=(256, 512)),
    axes={"m": "order weights total d_hidden d_total weighted_hidden d_weights", "*": "grid"},
)
