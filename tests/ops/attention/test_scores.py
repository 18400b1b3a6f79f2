"""What changes scores and weights: bias, ALiBi, soft cap, sinks and dropout."""

import functools

import jax
import numpy as np
import pytest

import oracles
from accuracy import (
    assert_accurate,
    assert_close,
    assert_same_bits,
    attention_dropout_factors,
    attention_inputs,
    check_attention,
    document_ids,
    normal,
)
from catalog import total
from covers import gpu_sized
from jax_fused import dot_product_attention


@pytest.mark.parametrize(
    "shape",
    [(2, 2, 70, 90), (1, 2, 70, 90), (2, 1, 70, 90), (90,), (2, 1, 1, 90), (2, 70, 1), ()],
    ids=str,
)
def test_a_bias_broadcasts(kernel, shape):
    arrays = attention_inputs(2, 70, 90, 2, 1, 8, "float16") | {"bias": normal(4, shape, "float16")}
    check_attention(kernel, arrays, is_causal=True)


def test_a_bias_shared_by_more_sequences_than_programs(gpu_kernel):
    arrays = attention_inputs(1030, 49, 49, 3, 3, 32, "bfloat16")
    check_attention(gpu_kernel, arrays | {"bias": normal(4, (1, 3, 49, 49))})


def test_a_program_sums_several_sequences_and_heads_into_a_bias(kernel, on_a_tiny_gpu):
    arrays = attention_inputs(8, 9, 11, 2, 1, 8, "float16") | {"bias": normal(4, (9, 11))}
    check_attention(kernel, arrays, key_value_seq_lengths=[11, 0, 5, 9] * 2)


def test_a_float32_bias_on_bfloat16_inputs(implementation):
    arrays = attention_inputs(2, 128, 128, 4, 4, 32, "bfloat16")
    check_attention(implementation, arrays | {"bias": normal(4, (1, 4, 128, 128))})


@pytest.mark.parametrize("low", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_a_bias_that_stands_for_a_mask(kernel, low):
    """The first block of some rows holds nothing else."""
    bias = np.where(np.arange(200) < np.arange(0, 200, 10)[:, None], low, 0).astype(np.float32)
    arrays = attention_inputs(1, 20, 200, 1, 1, 8, "float16")
    check_attention(kernel, arrays | {"bias": bias})


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("cap", [0.5, 30.0, 1e6])
def test_soft_cap(implementation, cap, dtype):
    arrays = attention_inputs(1, 64, 140, 1, 1, 32, dtype)
    arrays["query"] = arrays["query"] * arrays["query"].dtype.type(20 if cap == 30 else 1)
    with jax.default_matmul_precision("highest"):
        check_attention(implementation, arrays, logits_soft_cap=cap)


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_soft_cap_without_the_residual(gpu_kernel, head_size):
    """Hopper takes a faster tanh then."""
    arrays = attention_inputs(1, 300, 300, 2, 2, head_size, "float16")
    attend = functools.partial(dot_product_attention, implementation=gpu_kernel)
    arrays["query"] *= 30
    assert_accurate(attend, oracles.attention, arrays, logits_soft_cap=64, is_causal=True)


def test_interpreted_scores_do_not_depend_on_the_order_of_their_sums():
    """The host's BLAS chooses that order, and the two passes must agree on a score."""
    arrays = attention_inputs(1, 64, 140, 2, 2, 32)
    mirrored = arrays | {name: arrays[name][..., ::-1] for name in ("query", "key")}
    attend = functools.partial(dot_product_attention, implementation="interpret")
    assert_same_bits(attend(**mirrored), attend(**arrays))


def test_soft_cap_comes_before_the_bias_and_the_mask(implementation):
    arrays = attention_inputs(1, 64, 64, 2, 2, 32, "float16")
    arrays |= {"query": arrays["query"] * 20, "bias": normal(4, (2, 64, 64), scale=10)}
    check_attention(implementation, arrays, logits_soft_cap=30, is_causal=True)


@pytest.mark.each_value
@pytest.mark.parametrize("low", [-np.inf, np.finfo(np.float32).min, -1e4])
@pytest.mark.parametrize("queries", [1, 20])
def test_an_additive_mask_hides_under_a_soft_cap(implementation, low, queries):
    query, key = (np.ones((1, length, 1, 8), "float16") for length in (queries, 2))
    value = np.float16([1, 1000]).repeat(8).reshape(1, 2, 1, 8)
    options = {"logits_soft_cap": 5, "implementation": implementation}
    out = dot_product_attention(query, key, value, np.float32([0, low]), **options)
    np.testing.assert_array_equal(out, np.ones_like(query))


@pytest.mark.parametrize("extra", [{"logits_soft_cap": 2.0}, {"scale": 3.0}], ids=str)
def test_sinks(implementation, extra):
    arrays = attention_inputs(2, 20, 70, 4, 2, 16, "float16")
    arrays["sinks"] = np.float32([1.5, -np.inf, 200, -3])
    check_attention(implementation, arrays, key_value_seq_lengths=[70, 0], **extra)


@pytest.mark.parametrize("offset", [gpu_sized(0), 25, np.int32([-7, 60])], ids=str)
def test_alibi(implementation, offset):
    arrays = attention_inputs(2, 70, 140, 2, 1, 16, "float16")
    arrays["alibi_slopes"] = np.float32([0.3, -0.02])
    check_attention(implementation, arrays, query_offset=offset)


@pytest.mark.parametrize(
    ("head_size", "value_size"), [(192, 128), (16, 72), gpu_sized(128, 64), gpu_sized(64, 256)]
)
def test_value_head_size(kernel, head_size, value_size):
    arrays = attention_inputs(1, 140, 150, 2, 1, head_size, "float16", value_size)
    check_attention(kernel, arrays, is_causal=True)


def test_dropout_drops_the_same_weights_everywhere(kernel):
    expected = attention_dropout_factors((2, 3, 70, 130), 0.3, jax.random.key(1))
    assert_close(np.unique(expected.round(5)), [0, 1 / 0.7])
    assert_close(
        attention_dropout_factors(expected.shape, 0.3, jax.random.PRNGKey(1), kernel), expected
    )


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_independent_along_every_axis(rate):
    keys = jax.random.split(jax.random.key(2))
    kept = np.stack([attention_dropout_factors((2, 2, 256, 256), rate, key) > 0 for key in keys])
    draws = (kept - (1 - rate)) / np.sqrt(rate * (1 - rate))

    def assert_unbiased(samples):
        assert abs(samples.mean()) < 4.5 / np.sqrt(samples.size)

    def paired(x, axis):
        return x.take(range(0, x.shape[axis], 2), axis) * x.take(range(1, x.shape[axis], 2), axis)

    assert_unbiased(draws)
    for axis in range(5):
        assert_unbiased(paired(draws, axis))
    assert_unbiased(paired(paired(draws, 3), 4))  # The words at a rectangle's corners cancel.
    for axis in (3, 4):
        assert draws.sum(axis).var() / 256 == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("dtype", "head_size"), [("bfloat16", 64), gpu_sized("float16", 128), gpu_sized("float32", 8)]
)
def test_every_option_at_once(implementation, dtype, head_size):
    arrays = attention_inputs(2, 140, 170, 2, 1, head_size, dtype, value_size=24) | {
        "bias": normal(4, (2, 140, 170), dtype),
        "sinks": normal(5, (2,)),
        "alibi_slopes": normal(6, (2,), scale=0.05),
    }
    dropout = {"dropout_rate": 0.2, "dropout_key": jax.random.key(3)}
    factors = np.float32(attention_dropout_factors((2, 2, 140, 170), *dropout.values()) > 0) * 1.25
    assert_accurate(
        functools.partial(dot_product_attention, **dropout, implementation=implementation),
        functools.partial(oracles.attention, dropout_factors=factors),
        arrays,
        mask=normal(7, (2, 1, 140, 170)) > -1,
        is_causal=True,
        query_seq_lengths=[140, 133],
        key_value_seq_lengths=[160, 170],
        local_window_size=(100, 9),
        segment_ids=tuple(document_ids(30, -4, n - 34).repeat(2, 0) for n in (140, 170)),
        query_offset=np.int32([30, 4]),
        logits_soft_cap=4.0,
        return_residual=True,
    )


@pytest.mark.parametrize("name", ["query", "key", "value", "bias", "sinks", "alibi_slopes"])
def test_one_gradient_alone(kernel, name):
    arrays = attention_inputs(1, 20, 30, 2, 1, 8, "float16")
    arrays |= {"bias": normal(4, (30,)), "sinks": normal(5, (2,)), "alibi_slopes": normal(6, (2,))}

    def gradient(attend, **options):
        with jax.default_matmul_precision("highest"):
            grad = jax.grad(lambda x: total(attend(**arrays | {name: x}, **options)))
            return jax.jit(grad)(arrays[name])

    assert_close(
        gradient(dot_product_attention, implementation=kernel), gradient(oracles.attention), 5e-3
    )
