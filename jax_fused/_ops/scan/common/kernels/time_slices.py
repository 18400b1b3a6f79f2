"""Device code for time slices. ../time_slices.py has the method."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, load_broadcast, loop_stages, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.tokens import decayed


@triton.jit
def slice_bounds(time_slice: tl.tensor, size: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The start and the end of a slice, in the unit of its `size`."""
    start = time_slice * size
    end = start + tl.minimum(size, total - start)
    tl.assume(start >= 0)
    tl.assume(start < end)
    return start, end


@triton.jit
def nth(n: tl.tensor, start: tl.tensor, end: tl.tensor, reverse: tl.tensor) -> tl.tensor:
    return tl.where(reverse != 0, end - 1 - n, start + n)


@triton.jit
def summarised_slice(
    index: tl.tensor, sums: View, size: tl.tensor, total: tl.tensor, reverse: tl.tensor
) -> tl.tuple:
    """The `slice_bounds` of a slice that `sums` has. With `reverse`, it has the last ones."""
    if reverse:
        index += (total - 1) // size + 1 - sums.layout.shape[1]
    return slice_bounds(index, size, total)


@triton.jit
def load_entering(entering: View, indices: tl.tuple) -> tl.tensor:
    """From `time_slices.entering_states`, where no slices stand for zeros."""
    return load(entering, indices, when=entering.layout.shape[1] > 0)


@triton.jit
def scan_chain_slices(
    grid: Record,
    first: View,
    sums: View,
    decays: View,
    entering: View,
    reverse: tl.tensor,
    config: Record,
) -> None:
    """`reverse` is 0 or 1, and an empty `first` stands for zeros."""
    count = sums.layout.shape[1]
    batch, row, block = coordinates(grid, tl.program_id(0))
    column = block * config.block + tl.arange(0, config.block)
    state = load(first, (batch, row, column), when=first.layout.shape[0] > 0)
    store(entering, (batch, count * reverse, row, column), state)
    for done in tl.range(count, num_stages=loop_stages(sums.layout, 4)):
        index = nth(done, 0, count, reverse)
        at = (batch, index, row, column)
        state = decayed(state, load_broadcast(decays, at), True) + load(sums, at)
        store(entering, (batch, index + 1 - reverse, row, column), state)
