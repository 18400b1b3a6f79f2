"""From `q @ k.T` to scores and back, and dropout. Every kernel shares these.

A logit is `problem.unit` times a score. softmax.py applies that last factor.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load, load_broadcast
from jax_fused._device.compat import Record, shared_with_jax
from jax_fused._device.numerics import tanh
from jax_fused._op import dropout
from jax_fused._ops.attention.kernels.coords import TileCoords, global_indices

_random_bits = shared_with_jax(dropout.random_bits)


class ScoreArgs(NamedTuple):
    """The arrays that change the scores or p. Each is a `View` or None."""

    bias: Any
    query_noise: Any
    key_noise: Any
    score_floats: Any  # What `score_mod` closes over.
    score_ints: Any
    batch_index: Any  # These four are for `global_indices`.
    head_index: Any
    query_offset: Any
    key_offset: Any


class Slopes(NamedTuple):
    """The derivatives of a tile's logits."""

    qk: Any  # By the scaled product.
    bias: Any
    captured: Any  # The bias's again, then an index and a slope for each read of `score_floats`.


@triton.jit
def compute_scores(
    qk: tl.tensor, score_args: ScoreArgs, coords: TileCoords, problem: Record
) -> tl.tuple:
    """The scores, and their `Slopes`."""
    scores, cap_slope = qk, 1.0
    if problem.soft_cap is not None:
        scores = tanh(scores * problem.cap_scale, problem.has_rough_tanh)
        cap_slope = 1 - scores * scores
        if problem.is_biased:
            scores *= problem.soft_cap
    elif problem.is_biased:
        scores *= problem.scale
    if score_args.bias is not None:
        at = (coords.batch, coords.head, coords.query, coords.key)
        scores += load_broadcast(score_args.bias, at, coords.work).to(tl.float32)
    if problem.score_mod is None:
        return scores, Slopes(cap_slope, 1.0, (1.0,))
    else:
        batch, head, query, key = global_indices(score_args, coords, problem)
        floats, ints = score_args.score_floats, score_args.score_ints
        found = problem.score_mod(
            floats, ints, coords.work, problem.has_rough_tanh, scores, batch, head, query, key
        )
        scores = tl.broadcast(found[0], scores)[0]
        return scores, Slopes(cap_slope * found[1], found[1], found[1:])


@triton.jit
def apply_dropout(
    p: tl.tensor, score_args: ScoreArgs, coords: TileCoords, problem: Record
) -> tl.tensor:
    """Zeroes what dropout drops. The caller applies `problem.dropout_factor`."""
    if score_args.query_noise is not None:
        query_words = load(
            score_args.query_noise, (coords.batch, coords.head, coords.query), coords.work
        )
        key_words = load(score_args.key_noise, (coords.batch, coords.head, coords.key), coords.work)
        is_kept = _random_bits(query_words, key_words) >= problem.dropout_threshold
        p = tl.where(is_kept, p, 0.0)
    return p


@triton.jit
def compute_ds(
    p: tl.tensor,
    dp: tl.tensor,
    delta: tl.tensor,
    score_args: ScoreArgs,
    coords: TileCoords,
    problem: Record,
) -> tl.tensor:
    """The gradient of the logits. `Slopes` takes it further."""
    dp = apply_dropout(dp, score_args, coords, problem) * problem.dropout_factor
    return p * (dp - delta)
