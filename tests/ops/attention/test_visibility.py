"""Which keys a query sees: windows, offsets, lengths, documents and masks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oracles
from accuracy import attention_inputs, check_attention, document_ids, normal
from catalog import with_gradients
from covers import gpu_sized
from jax_fused import dot_product_attention
from jax_fused._ops.attention import segments
from jax_fused._ops.attention.visibility import Band

assert_alike = functools.partial(np.testing.assert_allclose, atol=1e-6, equal_nan=False)

_SCATTERED = np.random.default_rng(0).integers(-1, 3, (2, 300), dtype=np.int32)
_PACKED = np.concatenate([document_ids(270, 1, -9, 20), document_ids(-70, 100, 130)])

# For two sequences of 300 queries and keys: several tiles, and a ragged one.
MASKS = {
    "window": {"local_window_size": (150, 20)},
    "narrow": {"local_window_size": 0},
    "causal-window": {"is_causal": True, "local_window_size": 200},
    "window-ahead": {"local_window_size": (-5, 140)},
    "offset": {"is_causal": True, "query_offset": 77},
    "offsets": {"local_window_size": (140, 3), "query_offset": np.int32([-150, 60])},
    "lengths": {"query_seq_lengths": [129, 300], "key_value_seq_lengths": [256, 37]},
    "packed": {"segment_ids": _PACKED},
    "packed-causal": {"segment_ids": _PACKED, "is_causal": True},
    "interrupted": {"segment_ids": np.int32(np.arange(300) // 3 == [[25], [66]])},
    "scattered": {"segment_ids": _SCATTERED},
    "pair": {"segment_ids": (_PACKED, _PACKED[::-1, ::-1])},
    "mask": {"mask": normal(0, (2, 1, 300, 300)) > 1.5, "is_causal": True},
}


@pytest.mark.parametrize("name", MASKS)
def test_each_rule(kernel, name):
    check_attention(kernel, attention_inputs(2, 300, 300, 1, 1, 16, "float16"), **MASKS[name])


@pytest.mark.each_value
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("is_causal", [False, True])
def test_all_rules_over_more_blocks_than_sms(gpu_kernel, head_size, is_causal):
    ids = [document_ids(700, 1, 399), document_ids(-300, 520, -10, 270), document_ids(1100)]
    check_attention(
        gpu_kernel,
        attention_inputs(3, 1100, 1100, 15, 5, head_size, "bfloat16"),
        is_causal=is_causal,
        local_window_size=(500, 270),
        query_offset=np.int32([0, 33, -200]),
        query_seq_lengths=[1100, 900, 1023],
        key_value_seq_lengths=[1000, 1100, 641],
        segment_ids=np.concatenate(ids),
    )


@pytest.mark.parametrize("shape", [(70,), (40, 1), (2, 1, 70), (2, 1, 40, 70), (2, 2, 1, 1), ()])
def test_a_mask_broadcasts(kernel, shape):
    arrays = attention_inputs(2, 40, 70, 2, 1, 8, "float16")
    check_attention(kernel, arrays, mask=normal(1, shape) > -0.3)


@pytest.mark.parametrize(
    "ids",
    [np.int8([3, 0, -1]), np.uint32([2**31, 2**32 - 1, 1]), np.int64([2**32, 2**33, -(2**32)])],
    ids=lambda ids: ids.dtype.name,
)
def test_ids_of_any_width(implementation, ids):
    arrays = attention_inputs(1, 12, 12, 1, 1, 8)
    attend = functools.partial(dot_product_attention, **arrays, implementation=implementation)
    expected = attend(segment_ids=document_ids(4, 4, -4 if ids[2] < 0 else 4))
    with jax.enable_x64():
        assert_alike(attend(segment_ids=ids.repeat(4)[None]), expected)


def test_a_window_may_be_traced(implementation):
    arrays = attention_inputs(1, 20, 30, 1, 1, 8)
    attend = functools.partial(dot_product_attention, **arrays, implementation=implementation)
    traced = jax.jit(lambda *sides: attend(local_window_size=sides, is_causal=True))(4, 2)
    assert_alike(traced, attend(local_window_size=(4, 0)))


@pytest.mark.each_value
@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": 2**40},
        {"is_causal": True, "query_offset": np.int32([2**31 - 1])},
        {"query_seq_lengths": [2**31 - 1], "key_value_seq_lengths": jnp.uint32([2**32 - 1])},
    ],
    ids=["window", "offset", "lengths"],
)
@pytest.mark.parametrize("queries", [9, 19])
def test_huge_bounds_hide_nothing(implementation, options, queries):
    arrays = attention_inputs(1, queries, 11, 1, 1, 8)
    attend = functools.partial(dot_product_attention, **arrays, implementation=implementation)
    assert_alike(attend(**options), attend())


@pytest.mark.parametrize(
    ("sizes", "query_lengths", "key_lengths"),
    [
        ((2, 128, 128, 2, 2, 32), [128, 37], [128, 37]),
        ((3, 64, 64, 1, 1, 64), [0, 64, 5], [64, 0, -5]),
        gpu_sized((3, 64, 64, 1, 1, 256), [0, 64, 5], [64, 0, 5]),
    ],
)
def test_padding_gets_exact_zeros(implementation, sizes, query_lengths, key_lengths):
    """The residual of an empty row is its own cotangent here, and that is -inf."""
    lengths = {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}
    attend = functools.partial(
        dot_product_attention, **lengths, implementation=implementation, return_residual=True
    )
    (out, residual), gradients = jax.jit(with_gradients(attend))(
        attention_inputs(*sizes, "float16")
    )
    sees = np.asarray(oracles.visible((sizes[0], 1, *sizes[1:3]), **lengths))[:, 0]
    for array, is_used in [
        *((x, sees.any(2)) for x in (out, gradients["query"])),
        *((gradients[name], sees.any(1)) for name in ("key", "value")),
    ]:
        assert np.isfinite(array).all()
        np.testing.assert_array_equal(np.asarray(array).any((2, 3)), is_used)
    np.testing.assert_array_equal(np.isneginf(residual).all(2), ~sees.any(2))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        gpu_sized({"local_window_size": 40}),
        {"local_window_size": (300, 0), "query_offset": np.int32([-60])},
        {"query_seq_lengths": [256], "key_value_seq_lengths": [256]},
        {"segment_ids": document_ids(100, 156, 300, 212)},
        gpu_sized({"segment_ids": document_ids(256, -512)}),
    ],
    ids=["causal", "window", "offset", "lengths", "documents", "padding"],
)
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_hidden_blocks_are_skipped(kernel, options):
    """A block that was computed and masked would spread its NaN, as a product with 0."""
    arrays = attention_inputs(1, 768, 768, 1, 1, 8, "float16")
    attend = functools.partial(dot_product_attention, **options, implementation=kernel)
    both = jax.jit(with_gradients(attend))
    late = (np.arange(768) >= 640)[:, None, None]

    out, gradients = both(arrays | {"value": np.where(late, np.nan, arrays["value"])})
    assert np.isfinite(out[:, :256]).all()
    assert np.isfinite(gradients["query"][:, :256]).all()
    _, gradients = both(arrays | {"query": np.where(late[::-1], np.nan, arrays["query"])})
    assert np.isfinite(gradients["key"][:, 512:]).all()


@pytest.mark.parametrize("options", [{"is_causal": True}, {"key_value_seq_lengths": [1100, 600]}])
def test_more_packed_keys_than_sms(gpu_kernel, options):
    """Hopper's backward kernel then takes their blocks in another order."""
    ids = np.concatenate([document_ids(70, 130, -200, 700), document_ids(600, 30, 470)])
    arrays = attention_inputs(2, 1100, 1100, 16, 8, 32, "float16")
    check_attention(gpu_kernel, arrays, segment_ids=ids, **options)


def test_tiles_that_see_most_come_first():
    ids = np.concatenate([document_ids(7, 13, -20, 70), document_ids(60, 3, 47)])
    band = Band(110, np.int32([110, 90]), 0, 110)
    order = segments.slowest_first(segments.document_ranges(ids, ids, 4), band, rows=4, groups=3)
    sees = np.triu(ids[:, :, None] == ids[:, None]) & (ids[:, None] >= 0)
    sees[1, :, 90:] = False
    counts = np.add.reduceat(sees, np.arange(0, 110, 12), axis=1).astype(bool).sum(2)
    np.testing.assert_array_equal(np.sort(order), [range(10)] * 2)
    np.testing.assert_array_equal(np.take_along_axis(counts, order, 1), -np.sort(-counts))
