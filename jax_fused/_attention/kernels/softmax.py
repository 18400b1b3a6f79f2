"""The running softmax of every forward kernel, and its weights again for the backward ones.

A row's state is its largest score so far, and its sum of weights. A weight is 2 ** `_exponents`.
"""

import math

import triton
import triton.language as tl

from jax_fused._triton.addressing import load
from jax_fused._triton.arguments import View
from jax_fused._triton.numerics import LOG2_E

# From here on, neighbouring floats differ by 16 or more in the exponent.
_HUGE = tl.constexpr(2.0**28)
_SLACK = tl.constexpr(6)  # With the 8 that rounding may add, weights still fit in float16.
_FLOAT32_MAX = 3.4028234663852886e38


@triton.constexpr_function
def _power_of_two_above(x: float) -> float:
    return 2.0 ** math.ceil(math.log2(x))


@triton.constexpr_function
def _lowest_score(factor: float) -> float:
    return -_FLOAT32_MAX / max(factor, 1)


@triton.jit
def _factor_and_shift(row_max: tl.tensor, problem: tl.constexpr) -> tl.tuple:
    """An exponent is `score * factor - shift`, in one fused instruction.

    What rounding takes from the shift stays in the top exponent. That is harmless until scores are
    huge. There, only equal scores have any weight, and a power of two serves, which rounds nothing.
    """
    factor: tl.constexpr = problem.unit * LOG2_E
    factors = tl.where(tl.abs(row_max) * factor < _HUGE, factor, _power_of_two_above(factor))
    return factors, tl.fma(row_max, factors, 0.0)  # A plain product could be fused into its uses.


@triton.jit
def _exponents(scores: tl.tensor, row_max: tl.tensor, problem: tl.constexpr) -> tl.tensor:
    if problem.is_biased:  # A bias may be the lowest float, which a factor would overflow.
        return (scores - row_max) * (problem.unit * LOG2_E)
    else:
        factors, shift = _factor_and_shift(row_max, problem)
        return tl.fma(scores, factors, -shift)


@triton.jit
def _rescale(old_max: tl.tensor, new_max: tl.tensor, problem: tl.constexpr) -> tl.tensor:
    if problem.is_biased:
        return tl.exp2(_exponents(old_max, new_max, problem))
    else:
        return tl.exp2(
            _factor_and_shift(old_max, problem)[1] - _factor_and_shift(new_max, problem)[1]
        )


@triton.jit
def first_state(
    zeros: tl.tensor, sinks: View, head: tl.tensor, problem: tl.constexpr, work: tl.tensor = None
) -> tl.tuple:
    """The maximum starts finite, so that a fully masked block gives weights of 0, not NaN."""
    factor: tl.constexpr = 1 if problem.is_biased else _power_of_two_above(problem.unit * LOG2_E)
    row_max, row_sum = zeros + _lowest_score(factor), zeros
    if sinks is not None:
        sink = zeros + load(sinks, (head,), work).to(tl.float32) / problem.unit
        row_max = tl.maximum(row_max, sink)
        row_sum = tl.exp2(_exponents(sink, row_max, problem))
    return row_max, row_sum


@triton.jit
def softmax_step(
    scores: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    problem: tl.constexpr,
    is_lazy: tl.constexpr = False,
) -> tl.tuple:
    """Adds a block to a running softmax. Returns its weights, and the factor for earlier ones.

    A lazy maximum ignores small rises, so that the factor is nearly always 1.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    if is_lazy:
        new_max = tl.where(new_max - row_max > _SLACK / (problem.unit * LOG2_E), new_max, row_max)
    weights = tl.exp2(_exponents(scores, new_max[:, None], problem))
    rescale = _rescale(row_max, new_max, problem)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def last_state(row_max: tl.tensor, row_sum: tl.tensor, problem: tl.constexpr) -> tl.tuple:
    """The factor for a row's output, and the log2 of its sum where the top score weighs 1."""
    factor = tl.where(row_sum == 0, 0.0, problem.dropout_factor / row_sum)
    return factor, tl.log2(row_sum) - _exponents(row_max, row_max, problem)


@triton.jit
def recomputed_weights(
    below_max: tl.tensor, log2_sum: tl.tensor, problem: tl.constexpr, clamps: tl.constexpr
) -> tl.tensor:
    """A kernel `clamps` if it may sum a score in another order than the forward pass did."""
    exponents = below_max * (problem.unit * LOG2_E) - log2_sum
    return tl.exp2(tl.minimum(exponents, 0.0) if clamps else exponents)
