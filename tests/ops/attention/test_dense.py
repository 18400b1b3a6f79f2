import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracles
from accuracy import assert_accurate, assert_close, attention_inputs, normal
from accuracy import check_attention as check
from covers import gpu_sized
from jax_fused import dot_product_attention


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_dtypes(implementation, dtype, is_causal):
    check(implementation, attention_inputs(1, 150, 150, 2, 1, 64, dtype), is_causal=is_causal)


@pytest.mark.each_value
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "head_size"),
    [
        (1, 1, 8),
        (1, 257, 40),
        (127, 129, 72),
        (192, 192, 20),
        (140, 70, 128),
        gpu_sized(300, 70, 128),
        gpu_sized(200, 330, 256),
    ],
)
def test_ragged_lengths_and_head_sizes(kernel, queries, keys, head_size, is_causal):
    arrays = attention_inputs(1, queries, keys, 1, 1, head_size, "float16")
    check(kernel, arrays, is_causal=is_causal)


@pytest.mark.parametrize(("heads", "key_heads"), [(6, 2), (7, 1)])
def test_grouped_heads(implementation, heads, key_heads):
    check(
        implementation, attention_inputs(2, 40, 40, heads, key_heads, 16, "float16"), is_causal=True
    )


@pytest.mark.each_value
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_more_blocks_than_sms(gpu_kernel, head_size, is_causal):
    arrays = attention_inputs(3, 1100, 1000, 15, 5, head_size, "bfloat16")
    check(gpu_kernel, arrays, is_causal=is_causal)


@pytest.mark.each_value
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "query_offset": 254}])
@pytest.mark.parametrize(("queries", "head_size"), [(130, 64), (100, 128), (381, 128), (70, 256)])
def test_whole_blocks_of_keys(gpu_kernel, queries, head_size, options):
    """Hopper's kernel then has no mask, unless it must hide the last key from the first query."""
    arrays = attention_inputs(2, queries, 256, 2, 1, head_size, "float16")
    arrays["key"][:, -1] = arrays["query"][:, 0, :1]  # So that this pair would weigh the most.
    check(gpu_kernel, arrays, **options)


@pytest.mark.parametrize("head_size", [24, gpu_sized(128), 256])
def test_highest_precision(kernel, head_size):
    with jax.default_matmul_precision("highest"):
        check(kernel, attention_inputs(1, 37, 45, 2, 1, head_size), is_causal=True)


@pytest.mark.parametrize("scale", [0.7, -0.3, 0.0, 1e-50])
def test_scale(implementation, scale):
    check(implementation, attention_inputs(1, 20, 24, 1, 1, 16), scale=scale, is_causal=True)


def test_traced_scale_has_a_gradient(implementation):
    """Eight cotangents, since twice one sample of plain JAX's error is no bound for a scalar."""

    def at_each_scale(attend):
        each = functools.partial(attend, return_residual=True)
        return lambda scale, **arrays: jax.vmap(lambda x: each(**arrays, scale=x))(scale)

    arrays = attention_inputs(1, 20, 24, 1, 1, 16, "float16") | {"scale": np.float32([0.5] * 8)}
    attend = functools.partial(dot_product_attention, implementation=implementation)
    assert_accurate(at_each_scale(attend), at_each_scale(oracles.attention), arrays)


@pytest.mark.parametrize("is_causal", [False, True])
def test_matches_jax_without_a_batch(implementation, is_causal):
    arrays = {name: x[0] for name, x in attention_inputs(1, 9, 14, 4, 2, 16).items()}
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(**arrays, is_causal=is_causal)
        actual = dot_product_attention(**arrays, is_causal=is_causal, implementation=implementation)
    assert_close(actual, expected)


@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (1, 300)])
def test_causal_mask_is_aligned_top_left(implementation, queries, keys):
    query = jnp.zeros((queries, 1, 8), "float16")
    value = jnp.broadcast_to(jnp.arange(keys, dtype="float16")[:, None, None], (keys, 1, 8))
    out = dot_product_attention(query, value, value, is_causal=True, implementation=implementation)
    assert_close(out[:, 0, 0], np.minimum(np.arange(queries), keys - 1) / 2, 1e-3)


@pytest.mark.parametrize("length", [16, 32])
def test_huge_equal_scores_give_the_mean(implementation, length):
    query, value = (
        jnp.full((1, length, 1, 16), 49152, "bfloat16"),
        normal(0, (1, length, 1, 16), "bfloat16"),
    )
    attend = functools.partial(dot_product_attention, query, query, implementation=implementation)
    out, pull_back = jax.vjp(attend, value)
    assert_close(out, np.broadcast_to(value.astype(float).mean(1, keepdims=True), out.shape), 1e-2)
    assert_close(pull_back(jnp.ones_like(out))[0], np.ones(value.shape), 1e-2)


@pytest.mark.each_value
@pytest.mark.parametrize("size", [gpu_sized(8), 2**11, gpu_sized(2**12), 2**20])
@pytest.mark.parametrize(("queries", "keys", "is_causal"), [(200, 300, True), (8, 800, False)])
def test_scores_of_any_size(implementation, size, queries, keys, is_causal):
    """Products of small integers are exact, so the top scores tie, and the oracle is sharp."""
    arrays = attention_inputs(1, queries, keys, 1, 1, 64, "bfloat16")
    query, key = (jnp.round(arrays[name]) * size for name in ("query", "key"))
    options = {"scale": 0.37, "is_causal": is_causal}
    d_out = normal(4, query.shape, "bfloat16")

    @functools.partial(jax.jit, static_argnums=0)
    def run(attend):
        out, pull_back = jax.vjp(functools.partial(attend, **options), query, key, arrays["value"])
        return out, *pull_back(d_out)

    out, *others, d_value = run(
        functools.partial(dot_product_attention, implementation=implementation)
    )
    expected = run(oracles.attention)
    assert_close((out, d_value), (expected[0], expected[3]), 2e-2)
    assert all(jnp.isfinite(x).all() for x in others)


@pytest.mark.parametrize(("queries", "keys"), [(20, 13), (10, 13), (1, 800)])
def test_scores_far_below_zero(kernel, queries, keys):
    """The zeros that pad a ragged block would outweigh these keys, were they not masked."""
    arrays = attention_inputs(1, queries, keys, 1, 1, 16, "float16")
    check(kernel, {**arrays, "query": arrays["query"] + 8, "key": arrays["key"] - 8})


def test_no_keys_give_zero(implementation):
    arrays = attention_inputs(1, 3, 0, 2, 1, 8)
    attend = functools.partial(dot_product_attention, implementation=implementation)
    out, residual = attend(**arrays, return_residual=True)
    np.testing.assert_array_equal(out, np.zeros((1, 3, 2, 8), np.float32), strict=True)
    np.testing.assert_array_equal(residual, np.full((1, 3, 2), -np.inf, np.float32), strict=True)
    d_query = jax.grad(lambda *x: attend(*x).sum())(*arrays.values())
    np.testing.assert_array_equal(d_query, 0)


@pytest.mark.parametrize(("batch", "queries"), [(0, 4), (2, 0)])
def test_no_queries(implementation, batch, queries):
    check(implementation, attention_inputs(batch, queries, 4, 2, 1, 8))
