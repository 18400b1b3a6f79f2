"""The running sums of one chunk, for some heads. ../decays.py has the method."""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import LOG2_E
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.tokens import (
    CONTINUES,
    PADDING,
    RESTARTS,
    load_marks,
    load_real,
)

# In base 2. This decay is exactly 0, so a document's start needs no mask. A chunk's sum is within
# 2^14, which leaves float32 room for the coarse part's bits.
LOWEST = tl.constexpr(-256.0)
_COARSE_UNIT = tl.constexpr(2.0**-9)
_FINE_UNIT = tl.constexpr(2.0**-28)  # A chunk's sum of fine parts is within 2^-4.


@triton.jit
def in_base_two(exponent: tl.tensor) -> tl.tensor:
    """Finite too, since a difference or a product with 0 would make NaN of -inf."""
    exponent = exponent.to(tl.float32) * LOG2_E
    return tl.where(exponent < LOWEST, LOWEST, exponent)


@triton.jit
def _rounded(x: tl.tensor, unit: tl.constexpr) -> tl.tensor:
    return tl.floor(x * (1 / unit) + 0.5) * unit


class Boundaries(NamedTuple):
    """The fields of `boundaries`, in order. The last two are the same for all steps of a chunk."""

    is_real: tl.tensor
    reach: tl.tensor  # How many steps from this one on are in its document.
    has_padding: tl.tensor
    is_mixed: tl.tensor  # It has padding or a restart.


@triton.jit
def _boundaries(mark: tl.tensor, steps: tl.tensor) -> Boundaries:
    later = tl.trans(steps)
    ends = tl.where((tl.trans(mark) == RESTARTS) & (later > steps), later, steps.shape[1])
    has_padding = tl.min(mark, 1, keep_dims=True) == PADDING
    is_mixed = tl.max(mark ^ CONTINUES, 1, keep_dims=True) != 0
    return Boundaries(
        mark != PADDING, tl.min(ends, 0, keep_dims=True) - steps, has_padding, is_mixed
    )


@triton.jit
def scan_running_sums(
    grid: Record,
    step: View,
    exponent: View,
    marks: View,
    decays: View,
    boundaries: View,
    config: Record,
) -> None:
    batch, chunk, block = coordinates(grid, tl.program_id(0))
    steps = tl.arange(0, config.chunk)[None, :]
    head = (block * config.block_h + tl.arange(0, config.block_h))[:, None]
    time = (chunk * config.chunk, steps)
    mark = load_marks(marks, batch, time)
    size = load_real(step, (batch, time, head), mark)
    own = (
        tl.zeros_like(size) if exponent is None else load_real(exponent, (batch, time, head), mark)
    )
    own = tl.where(mark == RESTARTS, LOWEST, in_base_two(own))
    coarse = _rounded(own, _COARSE_UNIT)
    fine = _rounded(own - coarse, _FINE_UNIT)
    coarse_total, fine_total = tl.sum(coarse, 1, keep_dims=True), tl.sum(fine, 1, keep_dims=True)
    coarse, fine = tl.cumsum(coarse, 1), tl.cumsum(fine, 1)
    fields = (size, coarse, fine, tl.exp2((coarse_total - coarse) + (fine_total - fine)))
    for n in tl.static_range(4):
        store(decays, (batch, head, chunk, n, steps), fields[n])
    if boundaries is not None and block == 0:
        found = _boundaries(mark, steps)
        for n in tl.static_range(4):
            store(boundaries, (batch, chunk, n, steps), found[n].to(tl.float32))
