"""Padding and other documents reach no real result of attention, whatever they hold."""

import functools

import jax
import numpy as np
import pytest

import oracles
from accuracy import (
    assert_close,
    assert_same_bits,
    attention_inputs,
    document_ids,
    normal,
    paged_inputs,
    shuffled_table,
)
from covers import gpu_sized
from hard_inputs import results_with
from jax_fused import dot_product_attention, paged_attention


def padding(kind, queries, keys):
    """The options, and which queries and keys they make padding."""
    if kind == "lengths":
        lengths = [np.int32([n * 3 // 4, n // 3]) for n in (queries, keys)]
        options = {"query_seq_lengths": lengths[0], "key_value_seq_lengths": lengths[1]}
        return (
            options,
            np.arange(queries) >= lengths[0][:, None],
            np.arange(keys) >= lengths[1][:, None],
        )
    ids = np.concatenate([document_ids(-5, 60, -3, keys - 70, -2), document_ids(keys - 3, -3)])
    return {"segment_ids": (ids[:, -queries:], ids)}, ids[:, -queries:] < 0, ids < 0


@pytest.mark.each_pair
@pytest.mark.parametrize("kind", ["lengths", "ids"])
@pytest.mark.parametrize("queries", [4, 17, 140])
@pytest.mark.parametrize("has_terms", [False, True], ids=["plain", "terms"])
def test_padding_may_hold_anything(implementation, kind, queries, has_terms):
    arrays = attention_inputs(2, queries, 140, 2, 1, 16, "float16")
    options, *marks = padding(kind, queries, 140)
    if has_terms:
        options["logits_soft_cap"] = 5.0
        arrays |= {"bias": normal(4, (2, 1, queries, 140)), "scale": np.float32(0.25)}
        arrays |= {"sinks": normal(5, 2), "alibi_slopes": normal(6, 2, scale=0.01)}
    options |= {"return_residual": True, "deterministic_backward": True}
    attend = functools.partial(dot_product_attention, **options, implementation=implementation)
    results = results_with(attend, arrays, *marks)
    assert_same_bits([results(x) for x in (np.nan, np.inf, 6e4)], [results(1)] * 3)


@pytest.mark.each_value
@pytest.mark.parametrize("kind", ["lengths", "ids"])
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("is_causal", [False, True])
def test_padding_in_every_tile_of_a_gpu(gpu_kernel, kind, head_size, is_causal):
    options, *marks = padding(kind, 900, 900)
    attend = functools.partial(dot_product_attention, is_causal=is_causal, **options)
    arrays = attention_inputs(2, 900, 900, 12, 4, head_size, "bfloat16")
    oracle = functools.partial(oracles.attention, is_causal=is_causal, **options)
    expected = results_with(oracle, jax.tree.map(np.float32, arrays), *marks)(0)
    actual = results_with(functools.partial(attend, implementation=gpu_kernel), arrays, *marks)
    assert_close(actual(np.nan), expected, 2e-2)


@pytest.mark.each_value
@pytest.mark.parametrize(
    ("dtype", "huge"), [("float16", 6e4), gpu_sized("bfloat16", 1e30), ("bfloat16", 3e38)]
)
@pytest.mark.parametrize("cap", [None, 5.0])
def test_huge_values_stay_in_their_document(implementation, dtype, huge, cap):
    ids, options = (
        document_ids(30, 50, 60),
        {"logits_soft_cap": cap, "deterministic_backward": True},
    )
    attend = functools.partial(
        dot_product_attention, segment_ids=ids, **options, implementation=implementation
    )
    is_huge = ids == ids[0, 30]
    results = results_with(attend, attention_inputs(1, 140, 140, 2, 1, 16, dtype), is_huge, is_huge)
    assert_same_bits(*(jax.tree.map(lambda x: x[~is_huge], results(x)) for x in (huge, 1)))


def test_queries_before_a_paged_sequences_start_may_hold_anything(implementation):
    arrays, lengths = paged_inputs(2, 20, 4, 16, 2, 1, 8, "float16"), np.int32([5, 0])
    where = {"page_table": shuffled_table(2, 2), "lengths": lengths}
    attend = functools.partial(paged_attention, **where, implementation=implementation)
    results = results_with(
        attend, arrays, np.arange(20) < 20 - lengths[:, None], np.False_[None, None]
    )
    assert_same_bits(results(np.nan), results(1))
