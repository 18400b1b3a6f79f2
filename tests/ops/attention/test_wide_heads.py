"""Head sizes above 128, whose gradients take a kernel each, and above 256, whose values split."""

import functools

import numpy as np
import pytest

import oracles
from accuracy import (
    assert_accurate,
    attention_inputs,
    check_attention,
    document_ids,
    paged_inputs,
    shuffled_table,
)
from hard_inputs import with_means, with_one_heavy_key
from jax_fused import dot_product_attention, paged_attention


@pytest.mark.parametrize(
    ("queries", "keys", "head_size", "value_size"),
    [(20, 40, 192, 128), (20, 20, 264, 328), (1, 600, 8, 512)],
)
def test_head_sizes(kernel, queries, keys, head_size, value_size):
    arrays = attention_inputs(1, queries, keys, 2, 1, head_size, "float16", value_size)
    check_attention(kernel, arrays, forward_only=queries == 1)


def test_pages_with_split_values(kernel):
    attend = functools.partial(paged_attention, implementation=kernel)
    where = {"page_table": shuffled_table(2, 3), "lengths": np.int32([48, 19])}
    arrays = paged_inputs(2, 2, 6, 16, 2, 1, 328, "bfloat16")
    assert_accurate(attend, oracles.paged_attention, arrays, forward_only=True, **where)


@pytest.mark.each_value
@pytest.mark.parametrize("skewed", [with_means, with_one_heavy_key])
@pytest.mark.parametrize(("head_size", "value_size"), [(192, 128), (512, 512)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_skewed_packed_data_in_more_tiles_than_sms(
    gpu_kernel, skewed, head_size, value_size, dtype
):
    arrays = skewed(attention_inputs(1, 1100, 1100, 18, 6, head_size, dtype, value_size))
    attend = functools.partial(dot_product_attention, implementation=gpu_kernel)
    ids = document_ids(700, -30, 370)
    assert_accurate(attend, oracles.attention, arrays, segment_ids=ids)


@pytest.mark.parametrize(("head_size", "value_size"), [(192, 128), (512, 512)])
def test_skewed_rows_that_promote_their_sums(gpu_kernel, head_size, value_size):
    arrays = with_means(attention_inputs(1, 20, 2**15, 2, 1, head_size, "bfloat16", value_size))
    attend = functools.partial(dot_product_attention, implementation=gpu_kernel)
    assert_accurate(attend, oracles.attention, arrays)
