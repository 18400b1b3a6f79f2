"""KDA's overlaps, `sum over c of x[i, c] * key[j, c] * decay[c](j to i)`, as matrix products.

A product needs the decay as one factor for i and one for j. Dividing by a running decay would
overflow unless the gate were bounded. But two steps always lie in different halves of exactly one
block of 2, 4, 8 or more steps, and their decay is that from j to the block's middle, times that
from there to i. Neither is above 1. So there is one product for each size of block, called a level.

A factor's exponent is the sum of g over a span of steps. That is a product with zeros and ones,
in which nothing cancels.
"""

import triton
import triton.language as tl

from jax_fused._device.numerics import dot
from jax_fused._ops.scan.delta.kernels.formulas import is_across, is_in_span
from jax_fused._ops.scan.delta.kernels.portable.products import dot_of_terms, split


@triton.constexpr_function
def levels(steps: int) -> int:
    return steps.bit_length() - 1


@triton.jit
def for_products(exponents: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Beside bfloat16 inputs, float16 has digits to spare."""
    return exponents if dtype == tl.float32 else exponents.to(tl.float16)


@triton.jit
def factors(span: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    return tl.exp2(dot(tl.where(span, 1.0, 0.0), exponents, None, False))


@triton.jit
def end_factors(exponents: tl.tensor) -> tl.tuple:
    """Each step's decay since the chunk's start, and until its end."""
    steps = tl.arange(0, exponents.shape[0])
    is_later = steps[None, :] > steps[:, None]
    return factors(~is_later, exponents), factors(is_later, exponents)


@triton.jit
def across_chunk(exponents: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.sum(exponents, 0, keep_dims=True))


@triton.jit
def add_overlaps(
    with_queries: tl.tensor,
    with_keys: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    exponents: tl.tensor,
) -> tl.tuple:
    """For a block of channels. Rows are j and columns i. Entries with i < j mean nothing."""
    dtype: tl.constexpr = key.dtype
    steps = tl.arange(0, key.shape[0])
    rows, columns = steps[:, None], steps[None, :]
    with_queries += tl.where(rows == columns, dot(key, tl.trans(query), None, False), 0.0)
    for level in range(levels(key.shape[0])):
        half = 1 << level
        decay = factors(is_in_span(rows, columns, half), exponents)
        keys = split(key.to(tl.float32) * decay, dtype)
        queries = (query.to(tl.float32) * decay).to(dtype)
        is_own = is_across(rows, columns, half)
        with_queries += tl.where(is_own, dot_of_terms(keys, (tl.trans(queries),), None), 0.0)
        with_keys += tl.where(is_own, dot(keys[0], tl.trans(keys[0]), None, False), 0.0)
    return with_queries, with_keys
