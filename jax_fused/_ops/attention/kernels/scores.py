"""From products to scores and back, and dropout. Every kernel shares these.

A logit is `problem.unit` times a score. softmax.py applies that last factor.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load, load_broadcast
from jax_fused._device.compat import shared_with_jax
from jax_fused._device.numerics import tanh
from jax_fused._op import dropout

_random_bits = shared_with_jax(dropout.random_bits)


class Terms(NamedTuple):
    """The arrays that change scores or weights. Each is a `View` or None."""

    bias: Any
    mask: Any
    alibi_slopes: Any
    query_offset: Any
    query_noise: Any
    key_noise: Any


class Place(NamedTuple):
    """Where a tile of scores lies. Of `query` and `key`, one is a column and one a row.

    `head` is a scalar, or is shaped like `query`.
    """

    batch: Any
    head: Any
    query: Any
    key: Any
    work: Any


@triton.jit
def distances(terms: Terms, at: Place, problem: tl.constexpr) -> tl.tensor:
    position = at.query + problem.query_offset
    if terms.query_offset is not None:
        position += load(terms.query_offset, (at.batch,), at.work)
    return tl.abs(position - at.key).to(tl.float32)


@triton.jit
def scores_of(products: tl.tensor, terms: Terms, at: Place, problem: tl.constexpr) -> tl.tuple:
    """The scores, with -inf where the dense mask is False, and the slope of the soft cap."""
    scores, cap_slope = products, 1.0
    if problem.soft_cap is not None:
        scores = tanh(scores * (problem.scale / problem.soft_cap), problem.has_rough_tanh)
        cap_slope = 1 - scores * scores
        if problem.is_biased:
            scores *= problem.soft_cap
    elif problem.is_biased:
        scores *= problem.scale
    if terms.bias is not None:
        bias = load_broadcast(terms.bias, (at.batch, at.head, at.query, at.key), at.work)
        scores += bias.to(tl.float32)
    if terms.alibi_slopes is not None:
        slope = load(terms.alibi_slopes, (at.head,), at.work).to(tl.float32)
        scores -= slope * distances(terms, at, problem)
    if terms.mask is not None:
        is_kept = load_broadcast(terms.mask, (at.batch, at.head, at.query, at.key), at.work) != 0
        scores = tl.where(is_kept, scores, float("-inf"))
    return scores, cap_slope


@triton.jit
def dropped(weights: tl.tensor, terms: Terms, at: Place, problem: tl.constexpr) -> tl.tensor:
    """Zeroes what dropout drops. The caller applies `problem.dropout_factor`."""
    if terms.query_noise is not None:
        query_words = load(terms.query_noise, (at.batch, at.head, at.query), at.work)
        key_words = load(terms.key_noise, (at.batch, at.head, at.key), at.work)
        is_kept = _random_bits(query_words, key_words) >= problem.dropout_threshold
        weights = tl.where(is_kept, weights, 0.0)
    return weights


@triton.jit
def logit_gradients(
    weights: tl.tensor,
    d_weights: tl.tensor,
    row_offset: tl.tensor,
    terms: Terms,
    at: Place,
    problem: tl.constexpr,
) -> tl.tensor:
    """Of the logits, and so of a bias. Times the cap's slope, they are of the scaled products."""
    d_weights = dropped(d_weights, terms, at, problem) * problem.dropout_factor
    return weights * (d_weights - row_offset)
