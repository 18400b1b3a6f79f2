"""Carries some columns of a head's state through a time slice, from the chunks as prepared.

The state is transposed, [columns, k], and so are the values and the outputs. Every left operand is
then the result of a product, and every right operand comes straight from memory.

With `reverse` the state is the state's gradient, the values are y's gradient, and y is the errors'
gradient before beta.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import coordinates, load, loop_stages, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import dot
from jax_fused._device.view import View
from jax_fused._ops.scan.common.kernels.decays import four_rows
from jax_fused._ops.scan.common.kernels.slots import close_slice, open_slice
from jax_fused._ops.scan.common.kernels.time_slices import nth, summarised_slice
from jax_fused._ops.scan.common.kernels.tokens import PADDING, decayed, load_marks
from jax_fused._ops.scan.delta.kernels.formulas import finite


class Chunks(NamedTuple):
    """KDA's queries and keys are decayed since their chunk's start, for each value head."""

    query: View
    key: View
    weights: View
    writers: View
    gains: View
    kept: View
    marks: View


@triton.jit
def _advance(
    state: tl.tensor,
    values: tl.tensor,
    chunks: Chunks,
    at: tl.tuple,
    reverse: tl.constexpr,
    tf32: tl.constexpr,
) -> tl.tuple:
    """Returns the state after a chunk, its y, and its errors."""
    is_packed: tl.constexpr = chunks.marks is not None
    batch, group, head, chunk = at
    steps, channel = tl.arange(0, values.shape[1]), tl.arange(0, state.shape[1])[None, :]
    time = (chunk * values.shape[1], steps[:, None])
    by_head = (batch, time, group, head, channel)
    of_keys = by_head if len(chunks.key.layout.shape) == 5 else (batch, time, group, channel)
    is_real = load_marks(chunks.marks, batch, time) != PADDING
    queries, keys = (
        load(chunks.query, of_keys, when=is_real),
        load(chunks.key, of_keys, when=is_real),
    )
    writers = load(chunks.writers, by_head)
    weights = load(chunks.weights, at + (steps[:, None], steps[None, :]))
    query_gain, key_gain, until_end, _ = four_rows(chunks.gains, at)
    narrow = state.to(keys.dtype)
    state = decayed(state, load(chunks.kept, at + (channel,)), is_packed)
    if reverse:
        y = dot(narrow, tl.trans(writers), None, tf32)
        y = tl.where(until_end == 0, 0.0, y) if is_packed else y
        y = dot(values, tl.trans(weights), y, tf32)
        state = dot(values.to(tl.float32) * query_gain, queries, state, tf32)
        return dot(decayed(y, -key_gain, is_packed), keys, state, tf32), y, y
    else:
        erased = dot(narrow, tl.trans(keys), None, tf32) * key_gain
        errors = (values.to(tl.float32) - finite(erased, is_packed)).to(keys.dtype)
        y = decayed(dot(narrow, tl.trans(queries), None, tf32), query_gain, is_packed)
        y = dot(errors, weights, y, tf32)
        return dot(errors, writers, state, tf32), y, errors


@triton.jit
def delta_scan(
    grid: Record,
    value: View,
    chunks: Chunks,
    documents: View,
    entering: View,
    y: View,
    final_state: View,
    checkpoints: View,
    errors: View,
    summaries: View,
    is_open: View,
    reverse: tl.constexpr,
    tf32: tl.constexpr,
    config: Record,
) -> None:
    """With `summaries` and `is_open`, it makes those alone. ../../transitions.py has the method."""
    count, width = chunks.gains.layout.shape[3], value.layout.shape[4]
    batch, time_slice, group, head, block = coordinates(grid, tl.program_id(0))
    column = (block * config.block_v + tl.arange(0, config.block_v))[:, None]
    channel = tl.arange(0, config.block_k)[None, :]
    in_state = (group, head, channel, column)
    if summaries is None:
        first, end, row, state = open_slice(
            documents, entering, (batch, time_slice), in_state, config.slice_chunks, count
        )
    else:
        first, end = summarised_slice(time_slice, summaries, config.slice_chunks, count, reverse)
        state = tl.where(column - width == channel, 1.0, 0.0)
    passes = tl.full([1, config.block_k], 1.0, tl.float32)

    stages: tl.constexpr = loop_stages(value.layout, config.num_stages)
    for done in tl.range(end - first, num_stages=stages, disable_licm=True):  # Hoisting spills.
        chunk = nth(done, first, end, reverse)
        if checkpoints is not None:
            store(checkpoints, (batch, chunk, group, head, column, channel), state)
        at = (batch, group, head, chunk)
        time = (chunk * config.chunk, tl.arange(0, config.chunk)[None, :])
        mark = load_marks(chunks.marks, batch, time)
        by_column = (batch, time if documents is None else mark - 1, group, head, column)
        has_value = mark != PADDING if summaries is None else (mark != PADDING) & (column < width)
        values = load(value, by_column, when=has_value)
        state, out, found = _advance(state, values, chunks, at, reverse, tf32)
        if summaries is None:
            store(y, by_column, out, when=True if documents is None else has_value)
        else:
            passes = tl.where(load(chunks.kept, at + (channel,)) == 0, 0.0, passes)
        if errors is not None:
            store(errors, by_column, found)
    if summaries is None:
        is_last = first == 0 if reverse else end == count
        close_slice(documents, final_state, (row,) + in_state, state, first < end, is_last)
    else:
        store(summaries, (batch, time_slice) + in_state, state)
        store(is_open, (batch, time_slice, group, head), tl.max(passes), when=block == 0)
