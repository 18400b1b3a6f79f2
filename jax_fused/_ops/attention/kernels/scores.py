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

_random_bits = shared_with_jax(dropout.random_bits)


class ScoreArgs(NamedTuple):
    """The arrays that change the scores or p. Each is a `View` or None."""

    bias: Any
    mask: Any
    alibi_slopes: Any
    query_offset: Any
    query_noise: Any
    key_noise: Any


class TileCoords(NamedTuple):
    """Where a tile of scores lies. Of `query` and `key`, one is a column and one a row.

    `head` is a scalar, or is shaped like `query`.
    """

    batch: Any
    head: Any
    query: Any
    key: Any
    work: Any


@triton.jit
def distances(score_args: ScoreArgs, coords: TileCoords, problem: Record) -> tl.tensor:
    position = coords.query + problem.query_offset
    if score_args.query_offset is not None:
        position += load(score_args.query_offset, (coords.batch,), coords.work)
    return tl.abs(position - coords.key).to(tl.float32)


@triton.jit
def compute_scores(
    qk: tl.tensor, score_args: ScoreArgs, coords: TileCoords, problem: Record
) -> tl.tuple:
    """The scores, with -inf where the dense mask is False, and the soft cap's gradient."""
    scores, cap_grad = qk, 1.0
    if problem.soft_cap is not None:
        scores = tanh(scores * problem.cap_scale, problem.has_rough_tanh)
        cap_grad = 1 - scores * scores
        if problem.is_biased:
            scores *= problem.soft_cap
    elif problem.is_biased:
        scores *= problem.scale
    if score_args.bias is not None:
        bias = load_broadcast(
            score_args.bias, (coords.batch, coords.head, coords.query, coords.key), coords.work
        )
        scores += bias.to(tl.float32)
    if score_args.alibi_slopes is not None:
        slope = load(score_args.alibi_slopes, (coords.head,), coords.work).to(tl.float32)
        scores -= slope * distances(score_args, coords, problem)
    if score_args.mask is not None:
        is_kept = (
            load_broadcast(
                score_args.mask, (coords.batch, coords.head, coords.query, coords.key), coords.work
            )
            != 0
        )
        scores = tl.where(is_kept, scores, float("-inf"))
    return scores, cap_grad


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
    """The gradient of the logits, and so of a bias. Times `cap_grad`, it is that of scaled qk."""
    dp = apply_dropout(dp, score_args, coords, problem) * problem.dropout_factor
    return p * (dp - delta)
