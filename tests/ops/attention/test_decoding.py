"""`dot_product_attention` with few queries, whose kernel packs heads and splits the keys."""

import functools

import jax
import numpy as np
import pytest

from accuracy import assert_same_bits, attention_inputs, check_attention, document_ids, normal
from catalog import with_gradients
from covers import large
from jax_fused import dot_product_attention


def check(kernel, arrays, **options):
    """The backward kernels are those of many queries, and take long to interpret on these keys."""
    check_attention(kernel, arrays, forward_only=kernel == "interpret", **options)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        pytest.param((2, 1, 800, 8, 2, 64), "bfloat16", id="three-splits"),
        pytest.param((1, 1, 1030, 1, 1, 20), "float32", id="one-row"),
        pytest.param((1, 5, 70, 14, 2, 128), "float16", id="groups-of-7"),
        pytest.param((1, 16, 300, 11, 1, 8), "float16", id="several-tiles-of-queries"),
        pytest.param((1, 2, 40, 71, 1, 8), "float32", id="several-tiles-of-heads"),
        pytest.param((1, 3, 600, 2, 1, 256), "float16", id="wide"),
    ],
)
def test_shapes(kernel, sizes, dtype):
    offset = sizes[2] - sizes[1]
    check(kernel, attention_inputs(*sizes, dtype), is_causal=True, query_offset=offset)


_LENGTHS = np.int32([800, 2, 0, 301])
OPTIONS = {
    "lengths": {"key_value_seq_lengths": _LENGTHS, "query_seq_lengths": [3, 1, 3, 0]},
    "window": {"query_offset": _LENGTHS - 3, "local_window_size": (300, 0)},
    "documents": {
        "segment_ids": (
            document_ids(1, 1, -1).repeat(4, 0),
            document_ids(290, 500, -10).repeat(4, 0),
        )
    },
    "mask": {"mask": normal(0, (4, 4, 3, 800)) > 1},
    "soft-cap": {"logits_soft_cap": 2.0},
}
TERMS = {"bias": (4, 3, 800), "sinks": 4, "alibi_slopes": 4}


@pytest.mark.parametrize("name", [*OPTIONS, *TERMS])
def test_options_hold_across_splits(kernel, name):
    batch = 4 if name in OPTIONS else 1
    arrays = attention_inputs(
        batch, 3, 800, 4, 1 if name in OPTIONS else 2, 8, "float16", value_size=24
    )
    if name in TERMS:
        arrays[name] = normal(5, TERMS[name], scale=0.003 if name == "alibi_slopes" else 4)
    check(kernel, arrays, **OPTIONS.get(name, {}))


def test_dropout_drops_what_xla_drops(kernel, in_full_precision):
    attend = functools.partial(
        dot_product_attention,
        **attention_inputs(1, 3, 800, 4, 2, 8),
        dropout_rate=0.5,
        dropout_key=jax.random.key(0),
    )
    np.testing.assert_allclose(attend(implementation=kernel), attend(implementation="xla"), 0, 1e-5)


@pytest.mark.each_value
@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"key_value_seq_lengths": [0, 300]}, [(0, 0), (0, 300)]),
        ({"is_causal": True, "query_offset": np.int32([5, 300])}, [(0, 21), (0, 316)]),
        ({"local_window_size": (70, 1), "query_offset": 200}, [(130, 217)] * 2),
    ],
    ids=["lengths", "causal", "window"],
)
def test_what_no_query_sees_may_hold_anything(implementation, options, seen, junk):
    clean = attention_inputs(2, 16, 530, 1, 1, 8, "float16")
    is_seen = np.array([[start <= s < stop for s in range(530)] for start, stop in seen])
    dirty = {x: np.where(is_seen[..., None, None], clean[x], junk) for x in ("key", "value")}
    attend = functools.partial(dot_product_attention, implementation=implementation, **options)
    run = jax.jit(with_gradients(functools.partial(attend, deterministic_backward=True)))
    results = run(clean | dirty)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))
    assert_same_bits(results, run(clean))


@pytest.mark.parametrize("name", ["key", "value"])
def test_a_nan_that_is_seen_shows(implementation, name):
    arrays = attention_inputs(2, 1, 800, 2, 1, 8, "float16")
    arrays[name][0, 400] = np.nan
    out = dot_product_attention(**arrays, implementation=implementation)
    assert np.isnan(out[0]).all()
    assert np.isfinite(out[1]).all()


def test_a_sequence_does_not_depend_on_the_others_lengths(kernel):
    arrays = attention_inputs(2, 1, 800, 2, 1, 8, "float16")
    attend = functools.partial(dot_product_attention, **arrays, implementation=kernel)
    assert_same_bits(*(attend(key_value_seq_lengths=[700, other])[0] for other in (1, 800)))


def test_work_follows_the_lengths(products):
    """Each kv head reads a block of 64 keys once, for two products."""
    arrays = attention_inputs(3, 1, 4096, 8, 2, 8, "float16")
    attend = jax.jit(functools.partial(dot_product_attention, implementation="interpret"))
    attend(**arrays, key_value_seq_lengths=np.int32([0, 64, 1000])).block_until_ready()
    assert sorted(products.values()) == [2 * 1] * 2 + [2 * 4] * 8


@pytest.mark.parametrize("sizes", [large((32, 1, 8192, 32, 8, 128)), (1, 4, 32768, 8, 2, 64)])
def test_long_ragged_caches(gpu_kernel, sizes):
    lengths = np.random.default_rng(0).integers(0, sizes[2], sizes[0], np.int32)
    arrays = attention_inputs(*sizes, "bfloat16")
    attend = functools.partial(dot_product_attention, **arrays, key_value_seq_lengths=lengths)
    first, second = (attend(implementation=gpu_kernel) for _ in range(2))
    assert_same_bits(first, second)
    np.testing.assert_allclose(
        *(np.float32(x) for x in (first, attend(implementation="xla"))), 0, 1e-2
    )
