"""How the kernels divide their work: output tiles in a grouped order, and splits of K."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, divide
from jax_fused._device.compat import Record


@triton.jit
def tile_origin(
    grid: Record, work: tl.tensor, shape: tl.tuple, problem: Record, config: Record
) -> tl.tuple:
    """A work item's first row and column. `group_m` row tiles share each tile of w in L2."""
    per_group: tl.constexpr = config.group_m * ((shape[1] + config.block_n - 1) // config.block_n)
    index = coordinates(grid, work)[0]
    first, within = index // per_group * config.group_m, index % per_group
    is_last = (first + problem.last_group.size) * config.block_m >= shape[0]
    column, row = divide(within, problem.last_group)
    row = tl.where(is_last, row, within % config.group_m)
    column = tl.where(is_last, column, within // config.group_m)
    return (first + row) * config.block_m, column * config.block_n


@triton.jit
def k_range(split: tl.tensor, length: tl.tensor, config: Record) -> tl.tuple:
    return split * config.k_per_split, tl.minimum((split + 1) * config.k_per_split, length)
