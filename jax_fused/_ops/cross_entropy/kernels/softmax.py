"""The epilogue of the logits' GEMM: the softmax of each tile on its own.

A tile gives each token its largest logit, and the sum of `exp(logit - largest)`. From those of all
tiles follows the LSE. For the gradient, it also stores the exps, which a second kernel normalises.
So a logit is never rounded to 16 bits, and never read back for the loss.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load, store
from jax_fused._device.compat import Record
from jax_fused._device.numerics import LOG2_E, tanh


class Addends(NamedTuple):
    """Each is a `View` of [V], or None."""

    bias: Any
    padding: Any  # 0, or -inf past the vocabulary. Unlike the bias, it follows the soft cap.


class Statistics(NamedTuple):
    maxima: Any  # [column tiles, tokens]
    sums: Any  # Likewise.
    of_label: Any  # [tokens]. Only a tile that has the label writes it.


@triton.jit
def tile_softmax(
    logits: tl.tensor,
    addends: Addends,
    statistics: Statistics,
    labels: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    offsets: tl.tensor,
    work: tl.tensor,
    problem: Record,
) -> tl.tensor:
    """Returns the exps, times the soft cap's slope. `offsets` count from the tile's `column`."""
    width: tl.constexpr = logits.shape[1]
    if addends.bias is not None:
        logits += load(addends.bias, (column + offsets,), work).to(tl.float32)[None, :]
    if problem.soft_cap is not None:
        logits = problem.soft_cap * tanh(logits * (1 / problem.soft_cap), False)
    if addends.padding is not None:
        logits += load(addends.padding, (column + offsets,), work)[None, :]
    if problem.words % offsets.numel.value != 0:
        logits = tl.where(offsets[None, :] < problem.words - column, logits, float("-inf"))

    places = labels - column
    of_label = tl.sum(tl.where(offsets[None, :] == places[:, None], logits, 0.0), 1)
    store(statistics.of_label, (rows,), of_label, work, (places >= 0) & (places < width))
    largest = tl.max(logits, 1)
    # Subtracted before it is scaled, or the largest entry would not give exactly 1.
    exps = tl.exp2((logits - tl.where(largest == float("-inf"), 0.0, largest)[:, None]) * LOG2_E)
    store(statistics.maxima, (column // width, rows), largest, work)
    store(statistics.sums, (column // width, rows), tl.sum(exps, 1), work)
    if problem.soft_cap is not None:
        ratios = logits * (1 / problem.soft_cap)
        exps *= tl.maximum(1 - ratios * ratios, 0.0)
    return exps
