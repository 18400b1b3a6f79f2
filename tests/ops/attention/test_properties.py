"""Seeded random calls: against `jax.nn`, and with the options that it lacks against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracles
from accuracy import assert_close, attention_inputs, check_attention, normal
from jax_fused import dot_product_attention
from overrides import small_attention_tiles


def random_call(seed, longest, dtype, head_sizes):
    """Arrays, and options that `jax.nn.dot_product_attention` takes too."""
    random = np.random.default_rng(seed)
    batch, key_heads, group = random.integers(1, [3, 3, 4]).tolist()
    queries, keys = random.integers(1, longest, 2).tolist()
    head_size = int(random.choice(head_sizes))
    arrays = attention_inputs(batch, queries, keys, key_heads * group, key_heads, head_size, dtype)

    def broadcast_shape():
        sizes = np.where(random.random(4) < 0.6, (batch, key_heads * group, queries, keys), 1)
        return tuple(sizes[random.choice(5, p=[0.6, 0.1, 0.1, 0.1, 0.1]) :])

    window = tuple(random.integers(-3, longest, 2).tolist())
    candidates = {
        "bias": normal(seed, broadcast_shape(), random.choice(["float32", dtype])),
        "mask": random.random(broadcast_shape()) < np.array(0.8),
        "scale": float(random.uniform(-0.5, 0.5)),
        "is_causal": True,
        "query_seq_lengths": random.integers(0, queries + 9, batch, np.int32),
        "key_value_seq_lengths": random.integers(0, keys + 9, batch, np.int32),
        "local_window_size": window if random.random() < 0.7 else window[0],
    }
    options = {name: x for name, x in candidates.items() if random.random() < 0.4}
    if "bias" in options:
        arrays["bias"] = options.pop("bias")
    return random, arrays, options


@pytest.mark.parametrize("seed", range(6))
def test_a_call_that_jax_takes_gives_the_same_result(implementation, seed):
    random, arrays, options = random_call(seed, 40, "float32", [1, 8, 20])
    batch, queries, heads, _ = arrays["query"].shape
    masking = {name: x for name, x in options.items() if name != "scale"}
    sees_a_key = (
        oracles.visible((batch, heads, queries, arrays["key"].shape[1]), **masking).any(-1).mT
    )
    for name in ("query", "key"):
        if batch == 1 and random.random() < 0.5:
            arrays |= {
                x: arrays[x][0] for x in (["query"] if name == "query" else ["key", "value"])
            }
    sees_a_key = sees_a_key.reshape(arrays["query"].shape[:-1])
    d_out = normal(9, arrays["query"].shape) * sees_a_key[..., None]

    @functools.partial(jax.jit, static_argnums=0)
    def run(attend):
        with jax.default_matmul_precision("highest"):
            out, pull_back, residual = jax.vjp(
                lambda x: attend(**x, **options, return_residual=True), arrays, has_aux=True
            )
            return out, residual, pull_back(d_out)[0]

    out, residual, gradients = run(
        functools.partial(dot_product_attention, implementation=implementation)
    )
    expected = run(jax.nn.dot_product_attention)
    assert_close(out, jnp.where(sees_a_key[..., None], expected[0], 0))
    np.testing.assert_allclose(residual, jnp.where(sees_a_key, expected[1], -jnp.inf), 1e-5, 1e-5)
    for name, gradient in gradients.items():
        tolerance = 1e-4 if gradient.dtype == jnp.float32 else 1e-2
        np.testing.assert_allclose(gradient, expected[2][name], tolerance, tolerance, strict=True)


def test_a_bias_may_be_anything_that_jax_takes(implementation):
    arrays = attention_inputs(1, 3, 4, 2, 2, 8)
    for bias in (
        2,
        [0.5, 1, 2, 3],
        np.arange(4),
        np.eye(3, 4, dtype=bool),
        jnp.ones(4, "float8_e5m2"),
    ):
        with jax.default_matmul_precision("highest"):
            actual = dot_product_attention(*arrays.values(), bias, implementation=implementation)
            wide = jnp.asarray(bias).astype("float32")
            assert_close(actual, jax.nn.dot_product_attention(*arrays.values(), wide))


def random_ids(random, batch, length, is_packed):
    if not is_packed:
        return random.integers(-1, 3, (batch, length), np.int32)
    starts = random.random((batch, length)) < 3 / length
    return np.int32([7, 2, -1, 5, 2, 0])[starts.cumsum(1) % 6]


@pytest.fixture
def longest(kernel):
    """The interpreter gets small tiles, so that short sequences have many."""
    if kernel != "interpret":
        yield 700
        return
    with small_attention_tiles():
        yield 90


@pytest.mark.parametrize("seed", range(100, 106))
def test_any_mix_of_options(kernel, longest, seed):
    head_sizes = [8] if kernel == "interpret" else [24, 64, 96, 128, 160]
    random, arrays, options = random_call(seed, longest, "float16", head_sizes)
    (batch, queries, heads, _), keys = arrays["query"].shape, arrays["key"].shape[1]
    is_packed = random.random() < 0.8
    offsets = random.integers(-queries // 2, keys, batch, np.int32)
    candidates = {
        "segment_ids": tuple(random_ids(random, batch, n, is_packed) for n in (queries, keys)),
        "query_offset": offsets if random.random() < 0.5 else int(offsets[0]),
        "logits_soft_cap": 3.0,
        "deterministic_backward": True,
    }
    options |= {name: x for name, x in candidates.items() if random.random() < 0.45}
    per_head = {"sinks": normal(1, heads), "alibi_slopes": normal(2, heads, scale=1 / longest)}
    arrays |= {name: x for name, x in per_head.items() if random.random() < 0.25}
    check_attention(kernel, arrays, **options)
