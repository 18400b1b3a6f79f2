"""How the kernels divide their work: output tiles in a grouped order, and splits of K."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates


@triton.jit
def tile_origin(
    grid: tl.constexpr, work: tl.tensor, output: tl.constexpr, config: tl.constexpr
) -> tl.tuple:
    """A work item's first row and column. `group_m` row tiles share each tile of w in L2."""
    row_tiles: tl.constexpr = (output.shape[0] + config.block_m - 1) // config.block_m
    per_group: tl.constexpr = config.group_m * (
        (output.shape[1] + config.block_n - 1) // config.block_n
    )
    index = coordinates(grid, work)[0]
    first = index // per_group * config.group_m
    height = tl.minimum(row_tiles - first, config.group_m)
    within = index % per_group
    return (first + within % height) * config.block_m, within // height * config.block_n


@triton.jit
def k_range(split: tl.tensor, length: tl.constexpr, config: tl.constexpr) -> tl.tuple:
    return split * config.k_per_split, tl.minimum((split + 1) * config.k_per_split, length)
