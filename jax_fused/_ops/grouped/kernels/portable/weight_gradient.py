"""The gradient of each group's weight: a sum over its own rows, in their order."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View


@triton.jit
def grouped_weight_gradient(
    grid: Record,
    edges: View,
    order: View,
    left: View,
    right: View,
    d_w: View,
    problem: Record,
    config: Record,
) -> None:
    """`left.T @ right`. With an `order`, one side is gathered. An empty group gets 0."""
    group, row_tile, column_tile = coordinates(grid, tl.program_id(0))
    inputs = row_tile * config.block_m + tl.arange(0, config.block_m)
    outputs = column_tile * config.block_n + tl.arange(0, config.block_n)
    first, stop = load(edges, (group,)), load(edges, (group + 1,))
    acc = tl.zeros([config.block_m, config.block_n], tl.float32)
    for start in range(first, stop, config.block_k):
        rows = start + tl.arange(0, config.block_k)
        is_row, tokens = rows < stop, rows
        if order is not None:
            tokens = load(order, (rows,), when=is_row, covers=0) // problem.choices
        in_left = tokens if problem.gathered_side == 0 else rows
        in_right = tokens if problem.gathered_side == 1 else rows
        of_left = load(left, (in_left[:, None], inputs[None, :]), when=is_row[:, None], covers=0)
        of_right = load(
            right, (in_right[:, None], outputs[None, :]), when=is_row[:, None], covers=0
        )
        acc = dot(tl.trans(of_left), of_right, acc, problem.tf32)
    store(d_w, (group, inputs[:, None], outputs[None, :]), acc)
