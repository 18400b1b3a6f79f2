"""`documents.marks_of` for some tokens of one row."""

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, store
from jax_fused._device.compat import Record
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.tokens import CONTINUES, PADDING, RESTARTS


@triton.jit
def scan_marks(grid: Record, ids: View, marks: View, config: Record) -> None:
    batch, block = coordinates(grid, tl.program_id(0))
    start, steps = block * config.block, tl.arange(0, config.block)
    own = load(ids, (batch, (start, steps)), other=-1)
    is_earlier = (own >= 0)[None, :] & (steps[None, :] < steps[:, None])
    previous = tl.max(tl.where(is_earlier, start + steps[None, :], -1), 1)
    # Only a block with a real token looks back, so each run of padding is read once.
    first, before = tl.where(tl.max(own) >= 0, start, 0), start * 0 - 1
    while (first > 0) & (before < 0):
        first -= config.block
        before = tl.max(tl.where(load(ids, (batch, (first, steps))) >= 0, first + steps, -1))
    previous = tl.maximum(previous, before)
    restarts = (previous >= 0) & (load(ids, (batch, previous), when=previous >= 0) != own)
    mark = tl.where(own < 0, PADDING, tl.where(restarts, RESTARTS, CONTINUES))
    store(marks, (batch, (start, steps)), mark)
