"""Device code for time slices. ../time_slices.py has the method."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, load_broadcast, loop_stages, store
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.tokens import decayed, load_or_zero


@triton.jit
def slice_bounds(time_slice: tl.tensor, size: tl.constexpr, total: tl.constexpr) -> tl.tuple:
    """The start and the end of a slice, in the unit of its `size`."""
    return time_slice * size, time_slice * size + tl.minimum(size, total - time_slice * size)


@triton.jit
def summarised_slice(
    index: tl.tensor, sums: View, size: tl.constexpr, total: tl.constexpr, reverse: tl.constexpr
) -> tl.tuple:
    """The `slice_bounds` of a slice that `sums` has. With `reverse`, it has the last ones."""
    left_out: tl.constexpr = (total + size - 1) // size - sums.layout.shape[1]
    return slice_bounds(index + (left_out if reverse else 0), size, total)


@triton.jit
def scan_chain_slices(
    grid: tl.constexpr,
    first: View,
    sums: View,
    decays: View,
    entering: View,
    reverse: tl.constexpr,
    config: tl.constexpr,
) -> None:
    count: tl.constexpr = sums.layout.shape[1]
    batch, row, block = coordinates(grid, tl.program_id(0))
    column = block * config.block + tl.arange(0, config.block)
    state = tl.zeros([config.block], tl.float32) + load_or_zero(first, (batch, row, column))
    store(entering, (batch, count if reverse else 0, row, column), state)
    for done in tl.range(count, num_stages=loop_stages(sums.layout, 4)):
        index = count - 1 - done if reverse else done
        at = (batch, index, row, column)
        state = decayed(state, load_broadcast(decays, at), True) + load(sums, at)
        store(entering, (batch, index + (0 if reverse else 1), row, column), state)
