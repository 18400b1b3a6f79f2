"""The scans and the convolution with time sharded over CPU devices, against float64."""

import functools

import jax
import numpy as np
import pytest

import jax_fused
from accuracy import assert_accurate, assert_same_bits, conv_inputs, document_ids
from recurrences import CONV, for_each_recurrence, for_each_scan, required, slice_of
from split_time import shards, split

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("on_the_cpu", "in_full_precision")]

# Four shards of five tokens each.
IDS = np.concatenate(
    [
        document_ids(5, 9, 1, 5),  # Documents start on a shard's first token, and on its last.
        np.where(np.isin(np.arange(20), [3, 11, 16, 17]), 7, -1)[None],  # One, across padding.
        document_ids(-7, 3, -5, 2, -3),  # A new one after a shard of padding.
        document_ids(-20),
    ]
)
for_each_kind = pytest.mark.parametrize("path", ["interpret", None])


def check(op, path, way, arrays, count=4, **options):
    function = split(op.using(path), way, timed_outputs=(True, False))
    oracle = functools.partial(op.definition, **op.options, return_final_state=True)
    with shards(count):
        assert_accurate(function, oracle, arrays, **options)


@pytest.mark.each_value
@for_each_recurrence
@pytest.mark.parametrize(
    ("path", "way"),
    [
        ("interpret", "explicit"),
        (None, "shard_map-unchecked"),
        ("xla", "shard_map"),
    ],
)
def test_documents_and_padding_at_the_shards_ends(op, path, way):
    check(op, path, way, op.inputs(4, 20), segment_ids=IDS)


@pytest.mark.each_value
@for_each_recurrence
@for_each_kind
@pytest.mark.parametrize(("count", "length"), [(3, 15), (5, 5)], ids=["long", "one-token"])
def test_a_state_crosses_every_shard(op, path, count, length):
    check(op, path, "explicit", op.inputs(1, length), count)


@pytest.mark.each_value
@for_each_recurrence
@for_each_kind
def test_without_options_in_float16(op, path):
    check(op, path, "shard_map", required(op.inputs(1, 8, dtype="float16")), 2)


@for_each_scan
def test_shards_that_split_time_again_into_ragged_slices(op, short_slices):
    arrays = op.inputs(1, 2 * (slice_of(op) + 3), groups=1)
    with jax_fused.check_bounds():
        check(op, "interpret", "explicit", arrays | {"A": arrays["A"] / 30}, 2)


@pytest.mark.each_value
@for_each_recurrence
@for_each_kind
def test_padding_may_hold_nan(op, path):
    arrays = op.inputs(4, 20) | {"segment_ids": IDS}
    padded = np.expand_dims(IDS < 0, list(range(2, arrays[op.x].ndim)))
    function = jax.jit(split(op.using(path), "explicit", timed_outputs=(True, False)))
    with shards(4):
        expected = function(**arrays)
        actual = function(**arrays | {op.x: np.where(padded, np.nan, arrays[op.x])})
    assert_same_bits(actual, expected)


@pytest.mark.each_value
@for_each_recurrence
@for_each_kind
def test_a_document_that_overflows_stays_apart_on_later_shards(op, path):
    ids, arrays = document_ids(7, 13), op.inputs(1, 20)
    is_first = np.expand_dims(ids == ids[0, 0], list(range(2, arrays[op.x].ndim)))
    if "beta" in arrays:  # With a usual one, the state would stay within the values' range.
        arrays["beta"] = np.where(is_first[..., 0], 1e10, arrays["beta"])
    function = jax.jit(split(op.using(path), "explicit", timed_outputs=(True, False)))
    with shards(4):
        results = [
            jax.device_get(function(**arrays | {op.x: x}, segment_ids=ids))
            for x in (np.where(is_first, np.float32(3e38), arrays[op.x]), arrays[op.x])
        ]
    assert not np.isfinite(results[0][0]).all()
    assert_same_bits(*((y[:, 7:], state) for y, state in results))


def test_a_restart_empties_a_window_that_is_longer_than_its_shard():
    check(CONV, None, "explicit", CONV.inputs(1, 8), segment_ids=document_ids(5, 3))


def test_a_width_past_the_kernels_limit():
    check(CONV, None, "explicit", conv_inputs(4, 20, 3, 9), segment_ids=IDS)


@for_each_recurrence
def test_an_empty_sequence_is_refused(op):
    with pytest.raises(ValueError, match=f"cannot have time sharded, since {op.x} is empty"):
        check(op, None, "explicit", op.inputs(2, 0))
