"""The online softmax of every forward kernel, and the recomputation of p for the backward ones.

p is 2 ** `_exponents`, and is not normalised in the forward pass.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from jax_fused._device.addressing import load, store
from jax_fused._device.compat import Record, shared_with_jax
from jax_fused._device.numerics import dot, rounded
from jax_fused._device.view import View
from jax_fused._ops.attention.reference import float16_low_scale

# From here on, neighbouring floats differ by 16 or more in the exponent.
_HUGE = tl.constexpr(2.0**28)
# The weights' sum for `out_low` is their product with this, so it is rounded as the values' sum is.
# Tensor cores also truncate what they add, and would truncate less of a constant with fewer bits.
CONSTANT = tl.constexpr(255 / 128)

_float16_low_scale = shared_with_jax(float16_low_scale)


class Softmax(NamedTuple):
    """Each row's state, over the keys so far."""

    row_max: Any
    row_sum: Any


@triton.jit
def _factor_and_shift(row_max: tl.tensor, problem: Record) -> tl.tuple:
    """An exponent is `score * factor - shift`, in one fused instruction.

    What rounding takes from the shift stays in the top exponent. That is harmless until scores are
    huge. There, only equal scores have any weight, and a power of two serves, which rounds nothing.
    """
    factor = problem.exponent.factor
    factors = tl.where(tl.abs(row_max) * factor < _HUGE, factor, problem.exponent.huge_factor)
    return factors, tl.fma(row_max, factors, 0.0)  # A plain product could be fused into its uses.


@triton.jit
def _exponents(scores: tl.tensor, row_max: tl.tensor, problem: Record) -> tl.tensor:
    if problem.is_biased:  # A bias may be the lowest float, which a factor would overflow.
        return (scores - row_max) * problem.exponent.factor
    else:
        factors, shift = _factor_and_shift(row_max, problem)
        return tl.fma(scores, factors, -shift)


@triton.jit
def _rescale(old_max: tl.tensor, new_max: tl.tensor, problem: Record) -> tl.tensor:
    if problem.is_biased:
        return tl.exp2(_exponents(old_max, new_max, problem))
    else:
        return tl.exp2(
            _factor_and_shift(old_max, problem)[1] - _factor_and_shift(new_max, problem)[1]
        )


@triton.jit
def init_softmax(
    zeros: tl.tensor, sinks: View, head: tl.tensor, problem: Record, work: tl.tensor = None
) -> Softmax:
    """The maximum starts finite, so that a fully masked block gives weights of 0, not NaN."""
    row_max, row_sum = zeros + problem.exponent.lowest_score, zeros
    if sinks is not None:
        sink = zeros + load(sinks, (head,), work).to(tl.float32) / problem.unit
        row_max = tl.maximum(row_max, sink)
        row_sum = tl.exp2(_exponents(sink, row_max, problem))
    return Softmax(row_max, row_sum)


@triton.jit
def softmax_step(
    scores: tl.tensor, softmax: Softmax, problem: Record, is_lazy: tl.constexpr = False
) -> tl.tuple:
    """Adds a block to a running softmax. Returns its weights, and the factor for earlier ones.

    A lazy maximum ignores small rises, so that the factor is nearly always 1.
    """
    row_max, row_sum = softmax
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    if is_lazy:
        new_max = tl.where(new_max - row_max > problem.exponent.slack, new_max, row_max)
    p = tl.exp2(_exponents(scores, new_max[:, None], problem))
    rescale = _rescale(row_max, new_max, problem)
    return p, rescale, Softmax(new_max, row_sum * rescale + tl.sum(p, 1))


@triton.jit
def init_accs(softmax: Softmax, features: tl.constexpr, problem: Record) -> tl.tuple:
    """Each row's sum of weighted values, and for `out_low` that of its weights times `CONSTANT`."""
    accs: tl.tuple = (tl.zeros([softmax.row_sum.shape[0], features], tl.float32),)
    if problem.makes_out_low:
        columns: tl.constexpr = 8 if problem.has_ptx else 16  # The fewest that tensor cores take.
        accs = accs + (softmax.row_sum[:, None] * tl.full([1, columns], CONSTANT, tl.float32),)
    return accs


@triton.jit
def with_sinks(
    accs: tl.tuple,
    softmax: Softmax,
    sinks: View,
    head: tl.tensor,
    when: tl.tensor,
    problem: Record,
    work: tl.tensor = None,
) -> tl.tuple:
    """Adds the sinks last, so that a heavy one takes no p out of float16's range.

    Returns the factor for `accs[0]`, then `accs` with any other one updated, and the softmax.
    """
    own = init_softmax(head * 0.0, sinks, head, problem, work)
    row_max = tl.where(when, tl.maximum(softmax.row_max, own.row_max), softmax.row_max)
    rescale = _rescale(softmax.row_max, row_max, problem)
    weight = tl.where(when, own.row_sum * _rescale(own.row_max, row_max, problem), 0.0)
    if problem.makes_out_low:
        accs = (accs[0], accs[1] * rescale[:, None] + weight[:, None] * CONSTANT)
    return rescale, accs, Softmax(row_max, softmax.row_sum * rescale + weight)


@triton.jit
def _accumulate(
    acc: tl.tensor, rescale: tl.tensor, a: tl.tensor, b: tl.tensor, problem: Record
) -> tl.tensor:
    """A kernel `promotes` where one chain of additions over all keys would lose too much."""
    if problem.promotes:  # Triton would fold a plain sum back into the product.
        return tl.fma(acc, rescale[:, None], dot(a, b, None, problem.tf32))
    else:
        return dot(a, b, acc * rescale[:, None], problem.tf32)


@triton.jit
def accumulate_pv(
    accs: tl.tuple,
    rescale: tl.tensor,
    p: tl.tensor,
    p_kept: tl.tensor,
    values: tl.tensor,
    problem: Record,
) -> tl.tuple:
    """`p_kept` are the `p` after dropout."""
    added: tl.tuple = (_accumulate(accs[0], rescale, p_kept, values, problem),)
    if problem.makes_out_low:
        constants = tl.full([values.shape[0], accs[1].shape[1]], CONSTANT, values.dtype)
        added = added + (_accumulate(accs[1], rescale, p, constants, problem),)
    return added


@triton.jit
def normalizer(row_sum: tl.tensor, problem: Record) -> tl.tensor:
    """The factor for a row's sum of weighted values."""
    return tl.where(row_sum == 0, 0.0, problem.dropout_factor / row_sum)


@triton.jit
def saved_sum(softmax: Softmax, problem: Record) -> tl.tensor:
    """The sum of weights on the scale where a score of `row_max` weighs exactly 1."""
    # This changes nothing, but stops LLVM from sharing work with the main loop's last pass. That
    # would add a block on the path round an empty loop, for which `ptxas` serialises every wgmma.
    row_max = tl.maximum(softmax.row_max, problem.exponent.lowest_score)
    return softmax.row_sum * tl.exp2(-_exponents(row_max, row_max, problem))


@triton.jit
def precise_normalizer(accs: tl.tuple, problem: Record) -> tl.tensor:
    """Under this one, the weights add up to 1 as the product with the values saw them."""
    return normalizer(tl.max(accs[1], 1), problem) * CONSTANT


@triton.jit
def low_bits(precise: tl.tensor, out: tl.tensor, dtype: tl.constexpr, problem: Record) -> tl.tensor:
    """`out_low`: what `out` lacks of `precise`, once it is stored in `dtype`."""
    stored = rounded(out, dtype, problem.has_ptx)
    low = precise - stored
    if dtype == tl.float16:
        low *= _float16_low_scale(stored)
    return low


@triton.jit
def store_output(
    out: View,
    out_low: View,
    at: tl.tuple,
    accs: tl.tuple,
    softmax: Softmax,
    problem: Record,
    when: tl.tensor = True,
) -> None:
    mean = accs[0] * normalizer(softmax.row_sum, problem)[:, None]
    store(out, at, mean, when=when)
    if out_low is not None:
        precise = accs[0] * precise_normalizer(accs, problem)[:, None]
        store(out_low, at, low_bits(precise, mean, out.data.dtype.element_ty, problem), when=when)


@triton.jit
def recompute_p(
    below_max: tl.tensor, log2_sum: tl.tensor, problem: Record, clamps: tl.constexpr
) -> tl.tensor:
    """A kernel `clamps` if it may sum a score in another order than the forward pass did."""
    exponents = below_max * problem.exponent.factor - log2_sum
    return tl.exp2(tl.minimum(exponents, 0.0) if clamps else exponents)
