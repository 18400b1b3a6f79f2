"""The accuracy contract where `d_weights - delta` cancels, as it does on real activations."""

import functools

import jax
import numpy as np
import pytest

import oracles
from accuracy import (
    assert_accurate,
    assert_same_bits,
    attention_dropout_factors,
    attention_inputs,
    check_attention,
    normal,
    outputs_and_gradients,
    shuffled_table,
)
from contract import rounding, violation
from covers import gpu_sized, large
from hard_inputs import (
    results_with,
    with_heavy_sinks,
    with_means,
    with_one_heavy_key,
    with_small_values,
)
from jax_fused import dot_product_attention, paged_attention

for_each_skew = pytest.mark.parametrize("skewed", [with_means, with_one_heavy_key])
MOST_KEYS_WITHOUT_MEASURING = {"bfloat16": 2**17, "float16": 2**15, "float32": 2**14}


@pytest.mark.each_pair
@for_each_skew
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (16, 600)], ids=["many", "decoding"])
def test_skewed_data(implementation, skewed, dtype, queries, keys):
    arrays = skewed(attention_inputs(1, queries, keys, 2, 1, 64, dtype))
    attend = functools.partial(dot_product_attention, implementation=implementation)
    assert_accurate(attend, oracles.attention, arrays)


@pytest.mark.each_value
@for_each_skew
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("is_causal", [False, True])
def test_skewed_data_in_every_tile_of_a_gpu(gpu_kernel, skewed, head_size, is_causal):
    arrays = skewed(attention_inputs(2, 768, 768, 8, 2, head_size, "bfloat16"))
    attend = functools.partial(dot_product_attention, implementation=gpu_kernel)
    assert_accurate(attend, oracles.attention, arrays, is_causal=is_causal)


@pytest.mark.each_value
@pytest.mark.parametrize(("head_size", "factor"), [(64, 1), (128, 1), (256, 1), (64, 4)])
@pytest.mark.parametrize(("dtype", "keys"), MOST_KEYS_WITHOUT_MEASURING.items())
def test_skewed_data_over_many_keys(gpu_kernel, head_size, dtype, keys, factor):
    """The tensor cores truncate their sums, which the interpreter does not."""
    arrays = with_means(attention_inputs(1, 20, keys * factor, 2, 1, head_size, dtype))
    attend = functools.partial(dot_product_attention, implementation=gpu_kernel)
    assert_accurate(attend, oracles.attention, arrays)


@pytest.mark.parametrize("head_size", [64, 128, large(256)])
def test_rows_that_end_at_a_promotion(gpu_kernel, head_size):
    """Float16 promotes every 1024 of these keys. A program takes several tiles in turn."""
    lengths = [4096, 0, 1023, 1024, 1025, 2048, 2049]
    arrays = attention_inputs(len(lengths), 20, 4096, 24, 1, head_size, "float16")
    check_attention(gpu_kernel, arrays, key_value_seq_lengths=lengths)


@pytest.mark.parametrize("head_size", [64, gpu_sized(128), gpu_sized(256)])
def test_promoted_sums_follow_a_rising_maximum(kernel, head_size):
    """ALiBi peaks in the middle, so it rises in either order. The first keys are all hidden."""
    arrays = attention_inputs(1, 20, 4096, 2, 1, head_size, "float16")
    arrays |= {"sinks": np.float32([3, -20]), "alibi_slopes": np.float32([0.001, 0.02])}
    dropout = {"dropout_rate": 0.5, "dropout_key": jax.random.key(0)}
    factors = np.float32(attention_dropout_factors((1, 2, 20, 4096), *dropout.values()) > 0) * 2
    assert_accurate(
        functools.partial(dot_product_attention, **dropout, implementation=kernel),
        functools.partial(oracles.attention, dropout_factors=factors),
        arrays,
        mask=np.arange(4096) < np.linspace(2500, 4096, 20)[:, None],
        query_offset=1500,
        forward_only=kernel == "interpret",
    )


@for_each_skew
def test_skewed_pages(kernel, skewed):
    query, key, value = skewed(attention_inputs(2, 40, 96, 4, 2, 64, "bfloat16")).values()
    arrays = {"query": query, "key_pages": key, "value_pages": value}
    where = {"page_table": shuffled_table(2, 1), "lengths": [96, 80]}
    attend = functools.partial(paged_attention, implementation=kernel)
    assert_accurate(attend, oracles.paged_attention, arrays, **where)


@pytest.mark.parametrize("skewed", [with_means, gpu_sized(with_one_heavy_key)])
@pytest.mark.usefixtures("in_full_precision")
def test_skewed_data_in_float32(kernel, skewed):
    check_attention(kernel, skewed(attention_inputs(1, 20, 2500, 1, 1, 120, "float32")))


@pytest.mark.parametrize("head_size", [64, 128])
def test_a_sink_that_the_first_block_outweighs(kernel, head_size):
    arrays = attention_inputs(1, 62, 62, 2, 1, head_size, "bfloat16")
    arrays |= {"query": arrays["query"] * 4, "sinks": np.float32([0, -1])}
    check_attention(kernel, arrays | {"alibi_slopes": np.float32([0.1, 0.2])})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("queries", "keys"), [(62, 62), (3, 600)], ids=["many", "decoding"])
def test_sinks_that_take_nearly_all_the_weight(kernel, dtype, queries, keys):
    arrays = with_heavy_sinks(attention_inputs(1, queries, keys, 2, 1, 64, dtype))
    attend = functools.partial(dot_product_attention, implementation=kernel)
    assert_accurate(attend, oracles.attention, arrays)


@pytest.mark.each_pair
@pytest.mark.parametrize(
    ("skewed", "loss_scale"), [(dict, 1e-5), (with_means, 1e-4), (with_small_values, 1024)]
)
@pytest.mark.parametrize(
    "sizes", [(3, 600, 2, 1, 64), (300, 40, 2, 2, 64), gpu_sized((200, 900, 4, 2, 128))], ids=str
)
def test_the_bottom_of_float16s_range(kernel, skewed, loss_scale, sizes):
    arrays = skewed(attention_inputs(1, *sizes, "float16"))
    attend = functools.partial(dot_product_attention, implementation=kernel)
    assert_accurate(attend, oracles.attention, arrays, loss_scale=loss_scale)


def test_each_backward_kernel_scales_float16_for_itself(gpu_kernel):
    """Hopper's takes dk and dv, and portable ones take dq, the slopes and the bias."""
    arrays = attention_inputs(2, 150, 150, 2, 1, 64, "float16")
    arrays |= {"alibi_slopes": np.float32([0.1, 0.02]), "bias": normal(4, 150)}
    attend = functools.partial(dot_product_attention, implementation=gpu_kernel)
    assert_accurate(attend, oracles.attention, arrays, loss_scale=1e-3)


@pytest.mark.parametrize("head_size", [64, gpu_sized(128)])
def test_small_gradients_beside_large_ones_in_float16(kernel, head_size):
    """Two documents take turns, and the large one changes with the sequence and the kv head."""
    ids = np.int32([0, 1, -1, 0]).repeat([90, 150, 3, 57])
    ids = np.stack([ids, ids[::-1]])
    arrays = with_means(attention_inputs(2, 300, 300, 4, 2, head_size, "float16"))
    is_large = (ids[:, :, None] + np.arange(4) // 2 + np.arange(2)[:, None, None]) % 2 == 1
    d_out = normal(9, (2, 300, 4, head_size)) * np.where(is_large, 100, 1e-4)[..., None]

    def gradients(function, arrays, d_out):
        attend = functools.partial(function, segment_ids=ids)
        return jax.jit(outputs_and_gradients, static_argnums=0)(attend, arrays, d_out)["gradients"]

    attend = functools.partial(dot_product_attention, implementation=kernel)
    given = arrays, np.float16(d_out)
    actual, plain = gradients(attend, *given), gradients(oracles.attention, *given)
    with jax.enable_x64(), jax.default_device("cpu"):
        exact = jax.device_get(gradients(oracles.attention, *jax.tree.map(np.float64, given)))
    for name, x in jax.device_get(actual).items():
        among = is_large if name == "query" else is_large[:, :, ::2]
        for part in (among, ~among):
            plain_error = (np.float64(plain[name]) - exact[name])[part]
            assert not violation(x[part], exact[name][part], plain_error, rounding(x.dtype)), name


def test_heavy_sinks_alone_are_trained_over_pages(kernel):
    *frozen, sinks, _ = with_heavy_sinks(attention_inputs(2, 20, 48, 2, 1, 64, "float16")).values()

    def of_sinks(attend, sinks):
        is_exact = sinks.dtype == np.float64
        arrays = map(np.float64, frozen) if is_exact else frozen
        return attend(*arrays, shuffled_table(2, 1), [48, 30], sinks=sinks)

    sides = functools.partial(paged_attention, implementation=kernel), oracles.paged_attention
    assert_accurate(*(functools.partial(of_sinks, x) for x in sides), {"sinks": sinks})


def test_padding_stays_out_of_a_heavy_sinks_gradient(kernel):
    arrays = with_heavy_sinks(attention_inputs(2, 40, 40, 2, 1, 64, "float16"))
    lengths = np.int32([40, 23])
    attend = functools.partial(
        dot_product_attention,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        deterministic_backward=True,
        implementation=kernel,
    )
    del arrays["bias"]
    results = results_with(attend, arrays, *[np.arange(40) >= lengths[:, None]] * 2)
    assert_same_bits(results(np.nan), results(1))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_slopes_whose_keys_are_far_away(implementation, dtype):
    """The distance multiplies any error in delta. A residual's gradient would drown that."""
    arrays = attention_inputs(1, 20, 100, 2, 1, 64, dtype)
    arrays |= {"alibi_slopes": np.float32([2**-2, 2**-4])}
    attend = functools.partial(dot_product_attention, implementation=implementation)
    assert_accurate(attend, oracles.attention, arrays, query_offset=3000)


def test_training_and_inference_give_the_same_bits_in_short_rows(kernel):
    arrays = attention_inputs(1, 150, 150, 2, 1, 64, "bfloat16")
    attend = functools.partial(dot_product_attention, is_causal=True, implementation=kernel)
    assert_same_bits(jax.vjp(lambda x: attend(**x), arrays)[0], attend(**arrays))
