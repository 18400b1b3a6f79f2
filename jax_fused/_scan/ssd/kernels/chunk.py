"""One chunk of time as matrix products. The state is [columns, n], and tiles are [steps, ...].

The state's gradient obeys the scan's own recurrence, backwards in time and with B and C swapped.
So a `writer` puts values into the state and a `reader` takes them out, in either direction.
"""

import triton
import triton.language as tl

from jax_fused._scan.ssd import decays as rows
from jax_fused._triton.addressing import load
from jax_fused._triton.arguments import View
from jax_fused._triton.numerics import dot

_STEP, _COARSE, _FINE = map(tl.constexpr, (rows.STEP, rows.COARSE, rows.FINE))


@triton.jit
def _load_row(decays: View, at: tl.tuple, row: tl.constexpr) -> tl.tensor:
    """`decays` is from `running_sums`, and `at` is (batch, group, head, chunk)."""
    batch, group, head, chunk = at
    return load(decays, (batch, group, head, chunk, row, tl.arange(0, decays.layout.shape[5])))


@triton.jit
def load_steps(decays: View, at: tl.tuple) -> tl.tensor:
    return _load_row(decays, at, _STEP)


@triton.jit
def decays_to_ends(decays: View, at: tl.tuple) -> tl.tuple:
    """From the chunk's start to each step, from each step to its end, and across all of it."""
    batch, group, head, chunk = at
    last: tl.constexpr = decays.layout.shape[5] - 1
    coarse, fine = _load_row(decays, at, _COARSE), _load_row(decays, at, _FINE)
    all_coarse = load(decays, (batch, group, head, chunk, _COARSE, last))
    all_fine = load(decays, (batch, group, head, chunk, _FINE, last))
    until_end = tl.exp2((all_coarse - coarse) + (all_fine - fine))
    return tl.exp2(coarse + fine), until_end, tl.exp2(all_coarse + all_fine)


@triton.jit
def decays_between(decays: View, at: tl.tuple, reverse: tl.constexpr) -> tl.tensor:
    """From each column's step to each row's, and 0 against the direction of time."""
    coarse, fine = _load_row(decays, at, _COARSE), _load_row(decays, at, _FINE)
    time = tl.arange(0, coarse.shape[0])
    exponent = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    if reverse:
        return tl.exp2(tl.where(time[:, None] <= time[None, :], -exponent, float("-inf")))
    else:
        return tl.exp2(tl.where(time[:, None] >= time[None, :], exponent, float("-inf")))


@triton.jit
def read(
    state: tl.tensor,
    reader: tl.tensor,
    writer: tl.tensor,
    signal: tl.tensor,
    of_state: tl.tensor,
    of_signal: tl.tensor,
    tf32: tl.constexpr,
) -> tl.tensor:
    """Each step's output: shares [steps] of the state, and [steps, steps] of the signal."""
    weights = dot(reader, tl.trans(writer), None, tf32) * of_signal
    out = dot(reader, tl.trans(state.to(reader.dtype)), None, tf32) * of_state[:, None]
    return dot(weights, signal.to(reader.dtype), out, tf32)


@triton.jit
def write(
    state: tl.tensor,
    writer: tl.tensor,
    signal: tl.tensor,
    of_state: tl.tensor,
    of_signal: tl.tensor,
    tf32: tl.constexpr,
) -> tl.tensor:
    """The state after the chunk: one share of the state, and shares [steps] of the signal."""
    drive = (signal.to(tl.float32) * of_signal[:, None]).to(writer.dtype)
    return dot(tl.trans(drive), writer, state * of_state, tf32)
