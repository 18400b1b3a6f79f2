"""What the scan's kernels compute for each step, and how they walk a tile's time axis.

Tiles are [steps, n, channels]. Triton spreads the last axes over threads, so a thread holds all the
steps of its entries, and the recurrence is plain arithmetic on registers in either direction.
"""

import triton
import triton.language as tl

from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.tokens import (
    RESTARTS,
    decay,
    precise_softplus,
    without_padding,
)


@triton.jit
def unstack(tile: tl.tensor) -> tl.tuple:
    """A tile as a tuple of its steps, each [1, n, channels]. It compiles to no instruction."""
    time = tl.arange(0, tile.shape[0])[:, None, None]
    bits = tile.to(tl.int32, bitcast=True)  # The compiler may not drop the addition of a float 0.
    steps: tl.tuple = ()
    for t in tl.static_range(tile.shape[0]):
        picked = tl.sum(tl.where(time == t, bits, 0), 0, keep_dims=True)
        steps = steps + (picked.to(tl.float32, bitcast=True),)
    return steps


@triton.jit
def stack(steps: tl.tuple) -> tl.tensor:
    """Undoes `unstack`."""
    time = tl.arange(0, len(steps))[:, None, None]
    tile = steps[0]
    for t in tl.static_range(1, len(steps)):
        tile = tl.where(time == t, steps[t], tile)
    return tile


@triton.jit
def step_size(
    biased_dt: tl.tensor,
    time: tl.tensor,
    mark: tl.tensor,
    dt: View,
    softplus: tl.constexpr,
) -> tl.tensor:
    """At padding and past the end it is 0, which leaves the state as it is."""
    step = precise_softplus(biased_dt) if softplus else biased_dt
    if dt.layout.multiples[1] % time.numel.value != 0:
        step = tl.where(time < dt.layout.shape[1], step, 0.0)
    return without_padding(step, mark)


@triton.jit
def advance(
    state: tl.tensor,
    rates: tl.tensor,
    step: tl.tensor,
    mark: tl.tensor,
    x: tl.tensor,
    B: tl.tensor,
) -> tl.tuple:
    """Returns the state after each step, each step's decay, and whether it starts a document.

    `state` and `rates`, which is A * log2(e), are [1, n, channels]. `step` and `x` are
    [steps, channels], `mark` is [steps, 1] and B is [steps, n].
    """
    factors = decay(step[:, None, :] * rates)
    decays, inputs = unstack(factors), unstack((step * x)[:, None, :] * B[:, :, None])
    marks = unstack(tl.broadcast_to(mark.to(tl.float32)[:, :, None], factors.shape))
    states: tl.tuple = ()
    restarts: tl.tuple = ()
    for t in tl.static_range(len(decays)):
        restarts = restarts + (marks[t] == RESTARTS,)
        # A decay of 0 would let a NaN through.
        state = tl.where(restarts[t], inputs[t], decays[t] * state + inputs[t])
        states = states + (state,)
    return states, decays, restarts
