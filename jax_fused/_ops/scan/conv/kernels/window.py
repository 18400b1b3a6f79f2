"""Finds and weighs the inputs in a token's window. `neighbours.py` explains slots."""

import triton
import triton.language as tl

from jax_fused._device.addressing import is_within, load
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.tokens import load_or_zero


@triton.jit
def load_rows(view: View, batch: tl.tensor, row: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """Any rows of an array [b, rows, d], as float32. Those that it lacks are 0."""
    has_row = is_within(row, view.layout.shape[1])
    return load(view, (batch, row, channel), when=has_row, covers=1).to(tl.float32)


@triton.jit
def neighbour(table: View, batch: tl.tensor, slot: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """The slot that is `distance` tokens on. Without documents there is no table."""
    if table is None:
        return slot + distance
    else:
        row: tl.constexpr = distance if distance > 0 else -distance
        return load(table, (batch, row, slot), when=slot < table.layout.shape[2])


@triton.jit
def load_inputs(
    x: View,
    initial_state: View,
    batch: tl.tensor,
    slot: tl.tensor,
    channel: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    inputs = load_rows(x, batch, slot - width, channel)
    if initial_state is not None:
        inputs += load_rows(initial_state, batch, slot - 1, channel)
    return inputs


@triton.jit
def load_window(
    x: View,
    initial_state: View,
    earlier: View,
    batch: tl.tensor,
    time: tl.tensor,
    channel: tl.tensor,
    width: tl.constexpr,
) -> tl.tuple:
    """A tuple of each token's inputs, oldest first, and whether the token is real."""
    inputs: tl.tuple = ()
    for distance in tl.static_range(1 - width, 1):
        slot = neighbour(earlier, batch, time + width, distance)
        inputs = inputs + (load_inputs(x, initial_state, batch, slot, channel, width),)
    return inputs, True if earlier is None else slot != 0  # Padding is not its own neighbour.


@triton.jit
def load_weights(weight: View, bias: View, channel: tl.tensor) -> tl.tuple:
    """A tuple of the weight's rows, and the bias."""
    rows: tl.tuple = ()
    for k in tl.static_range(weight.layout.shape[0]):
        rows = rows + (load(weight, (k, channel)).to(tl.float32),)
    return rows, load_or_zero(bias, (channel,))


@triton.jit
def convolve_window(inputs: tl.tuple, weights: tl.tuple, bias: tl.tensor) -> tl.tensor:
    """A window's output, before its activation."""
    acc = bias + weights[0] * inputs[0]
    for k in tl.static_range(1, len(weights)):
        acc += weights[k] * inputs[k]
    return acc
