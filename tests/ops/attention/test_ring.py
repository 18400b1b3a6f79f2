"""Attention with time sharded over CPU devices, against the whole sequence in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import oracles
from accuracy import (
    assert_accurate,
    assert_close,
    assert_same_bits,
    attention_inputs,
    document_ids,
    normal,
)
from catalog import with_gradients
from hard_inputs import (
    results_with,
    with_heavy_sinks,
    with_means,
    with_one_heavy_key,
)
from jax_fused import dot_product_attention, from_balanced_order, to_balanced_order
from meshes import AUTO, make_mesh, placed
from mod_recipes import closing_over, recipes
from programs import lowered_for
from split_time import WAYS, for_each_path, shards, split

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("on_the_cpu")]

T = 24
IDS = np.concatenate([document_ids(2, 14, -7, 1), document_ids(-3, 5, 1, 15)])
IDS[1, -2:] = IDS[1, 4]  # A document that comes back on the last shard.


def check(path, way, arrays, balanced_order, count=3, **options):
    attend = functools.partial(dot_product_attention, implementation=path)
    ring = functools.partial(split(attend, way), balanced_order=balanced_order)
    with shards(count):
        assert_accurate(ring, oracles.attention, arrays, return_residual=True, **options)


def inputs(keys=T, dtype="float32"):
    return attention_inputs(2, T, keys, 2, 1, 8, dtype, value_size=4)


@pytest.mark.parametrize(
    ("path", "way", "balanced_order"),
    [
        ("interpret", "explicit", True),
        (None, "shard_map", False),
        ("xla", "shard_map-unchecked", False),
    ],
)
def test_causal_packed_documents(path, way, balanced_order):
    check(
        path,
        way,
        inputs(),
        balanced_order,
        count=3 - balanced_order,
        is_causal=True,
        segment_ids=IDS,
    )


MASKS = {
    "full": {},
    "causal": {"is_causal": True},
    "left-window": {"is_causal": True, "local_window_size": 5},
    "wide-window": {"local_window_size": (9, 2)},
    "offset-window": {"local_window_size": 1, "query_offset": -10},
    "nothing": {"is_causal": True, "query_offset": -T},
    "traced-offset": {"is_causal": True, "query_offset": np.int32([7, -9])},
    "lengths": {"query_seq_lengths": np.int32([9, 24]), "key_value_seq_lengths": np.int32([17, 0])},
    "unsigned-ids": {"segment_ids": np.abs(IDS).astype(np.uint32)},
    "mask": {"mask": normal(0, (2, 1, T, T)) > 0},
    "mask-of-keys": {"mask": normal(0, (2, 1, 1, T)) > 0},
}


@pytest.mark.each_value
@pytest.mark.parametrize("masking", MASKS)
@pytest.mark.parametrize(
    ("path", "way", "balanced_order"), [("interpret", "explicit", False), (None, "shard_map", True)]
)
def test_each_mask(masking, path, way, balanced_order):
    """Both passes share the hops and the masks, so two cases have gradients for all."""
    forward_only = masking not in ("wide-window", "lengths")
    check(path, way, inputs(), balanced_order, forward_only=forward_only, **MASKS[masking])


@pytest.mark.parametrize(
    ("path", "bias", "way", "balanced_order"),
    [
        ("interpret", (1, 2, T, T), "explicit", False),
        (None, (2, 1, 1, T), "shard_map", True),
        ("xla", (1, 1, T, 1), "explicit", False),
    ],
)
def test_each_term_of_a_score_has_its_gradient(path, way, balanced_order, bias):
    terms = {"bias": normal(4, bias), "sinks": normal(5, 2), "alibi_slopes": np.float32([0.1, 0.3])}
    options = {"logits_soft_cap": 4.0, "is_causal": True, "query_offset": -2}
    check(path, way, inputs() | terms, balanced_order, count=2, **options)


@pytest.mark.parametrize(
    ("path", "way", "balanced_order"),
    [("interpret", "explicit", True), ("interpret", "shard_map", False), (None, "shard_map", True)],
)
def test_mods_see_global_positions(path, way, balanced_order):
    def score_mod(table):
        return lambda s, b, h, q, k: s + table[b, h, q] * table[b, h, k]

    def mask_mod():
        return recipes.prefix_lm(jnp.array([15, 4]))

    attend = functools.partial(dot_product_attention, implementation=path)
    attend, oracle = (
        closing_over(x, score_mod=score_mod, mask_mod=mask_mod) for x in (attend, oracles.attention)
    )
    ring = functools.partial(split(attend, way), balanced_order=balanced_order)
    arrays = inputs() | {"table": normal(5, (2, 2, T + 3))}
    with shards(2):
        assert_accurate(ring, oracle, arrays, return_residual=True, query_offset=3)


def test_cross_attention_in_float16_with_shards_too_long_to_decode():
    ids = document_ids(14, 22), document_ids(9, 3)
    arrays = attention_inputs(1, 36, 12, 2, 2, 8, "float16")
    check("interpret", "explicit", arrays, False, count=2, segment_ids=ids)


@for_each_path
def test_scores_too_large_for_one_log_sum_exp(path):
    """All are equal, so each output is the mean of the values that it sees."""
    arrays = inputs()
    arrays |= {name: np.full_like(arrays[name], 49152) for name in ("query", "key")}
    attend = functools.partial(dot_product_attention, implementation=path, return_residual=True)
    with shards(3):
        out, _ = jax.jit(split(attend, "explicit"))(**arrays)
    assert_close(out, np.broadcast_to(arrays["value"].mean(1, keepdims=True), out.shape))


def test_dropout_drops_what_one_device_does():
    dropout = {"dropout_rate": 0.4, "dropout_key": jax.random.key(1), "return_residual": True}
    attend = functools.partial(dot_product_attention, **dropout)
    expected = jax.jit(with_gradients(functools.partial(attend, implementation="xla")))(inputs())
    with shards(2):
        ring = split(functools.partial(attend, implementation="interpret"), "shard_map")
        assert_close(jax.jit(with_gradients(ring))(inputs()), expected)


def test_shards_of_one_token():
    check(None, "explicit", attention_inputs(1, 4, 4, 1, 1, 8), False, count=4, is_causal=True)


@pytest.mark.parametrize(
    ("path", "skewed"), [("interpret", with_means), (None, with_one_heavy_key)]
)
def test_skewed_data(path, skewed):
    check(path, "shard_map", skewed(attention_inputs(1, 72, 72, 2, 1, 64, "bfloat16")), False)


@pytest.mark.parametrize("path", ["interpret", None])
def test_sinks_that_take_nearly_all_the_weight(path):
    """A residual's gradient would drown the error."""
    ring = split(functools.partial(dot_product_attention, implementation=path), "explicit")
    with shards(2):
        assert_accurate(
            lambda **arguments: ring(**arguments, return_residual=True)[0],
            oracles.attention,
            with_heavy_sinks(inputs(dtype="float16")),
            query_seq_lengths=np.int32([9, 24]),
        )


@pytest.mark.parametrize("path", ["interpret", "xla"])
def test_outputs_at_the_bottom_of_float16s_range(path):
    ring = split(functools.partial(dot_product_attention, implementation=path), "shard_map")
    arrays = inputs(dtype="float16")
    arrays["value"] *= 2**-15
    with shards(2):
        assert_accurate(
            lambda **arguments: ring(**arguments, return_residual=True)[0],
            oracles.attention,
            arrays,
            loss_scale=1024,
        )


@pytest.mark.parametrize("path", ["interpret", "xla"])
def test_padding_may_hold_nan(path):
    attend = split(functools.partial(dot_product_attention, implementation=path), "shard_map")
    lengths = np.int32([19, 24])
    options = {"segment_ids": IDS, "query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    ring = functools.partial(attend, **options, return_residual=True)
    is_padding = (IDS < 0) | (np.arange(T) >= lengths[:, None])
    with shards(2):
        results = results_with(ring, inputs() | {"sinks": normal(5, 2)}, is_padding, is_padding)
        assert_same_bits(results(np.nan), results(1))


def test_slopes_whose_keys_are_far_away():
    arrays = with_means(inputs(dtype="bfloat16")) | {"alibi_slopes": np.float32([2**-2, 2**-4])}
    ring = split(functools.partial(dot_product_attention, implementation="interpret"), "explicit")

    def output(**arguments):
        return ring(**arguments, balanced_order=True, return_residual=True)[0]

    with shards(2):
        assert_accurate(output, oracles.attention, arrays, query_offset=3000)


@pytest.mark.parametrize(("window", "promotes"), [(None, True), (1000, False)])
def test_a_block_promotes_its_sums_if_the_whole_row_is_long(window, promotes, calls_lowered):
    attend = functools.partial(dot_product_attention, implementation="triton")
    ring = functools.partial(split(attend, WAYS[0]), local_window_size=window)
    with shards(3):
        arrays = attention_inputs(1, 3 * 4096, 3 * 4096, 1, 1, 64, "bfloat16")
        lowered_for("sm_90", with_gradients(ring), arrays)
    forward = [dict(x.constants)["problem"] for x in calls_lowered if "forward" in x.name]
    assert {problem.promotes for problem in forward} == {promotes}


@pytest.mark.each_value
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("count", "keys", "low", "measures"),
    [(2, 2**17, "bfloat16", False), (8, 2**20, "float32", False), (2, 2**19, "float32", True)],
)
def test_a_long_ring_saves_more_bits_before_it_measures(
    way, count, keys, low, measures, calls_lowered
):
    attend = functools.partial(dot_product_attention, implementation="triton")
    ring = functools.partial(split(attend, way), return_residual=True)
    arrays = attention_inputs(1, 24 * count, keys, 1, 1, 8, "bfloat16")
    with shards(count):
        _, pull_back = jax.eval_shape(lambda x: jax.vjp(lambda x: ring(**x), x), arrays)
        lowered_for("sm_90", with_gradients(ring), arrays)
    assert low == max(x.dtype.name for x in jax.tree.leaves(pull_back) if x.shape[-1:] == (8,))
    assert measures == any(x.name == "d_logit_sums" for call in calls_lowered for x in call.outputs)


def test_the_balanced_order_pairs_an_early_part_with_a_late_one():
    tokens = np.arange(12)
    balanced = to_balanced_order(tokens, 3, axis=0)
    assert isinstance(balanced, np.ndarray)
    assert balanced.tolist() == [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]
    np.testing.assert_array_equal(from_balanced_order(balanced, 3, axis=-1), tokens)


@pytest.mark.each_value
@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("reorder", [to_balanced_order, from_balanced_order])
def test_shards_reorder_as_the_whole_does(reorder, count):
    x, spec = normal(0, (2, T, 3)), P("model", "data")
    with shards(count, 2) as mesh:
        (sharded,) = placed({"x": x}, mesh, {"x": spec}).values()
        inside = functools.partial(reorder, sequence_axis="data")
        for function in (reorder, jax.shard_map(inside, in_specs=spec, out_specs=spec)):
            actual = function(sharded)
            np.testing.assert_array_equal(actual, reorder(x, count))
            assert actual.sharding.is_equivalent_to(sharded.sharding, 3)
            assert "all-gather" not in jax.jit(function).lower(sharded).compile().as_text()


def _sharded(length=8, keys=8, key_axis="data"):
    specs = {"query": P(None, "data"), "key": P(None, key_axis), "value": P(None, key_axis)}
    return placed(attention_inputs(1, length, keys, 1, 1, 8), jax.sharding.get_mesh(), specs)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: dot_product_attention(**inputs(), balanced_order=True),
            "needs to know the shards",
        ),
        (lambda: dot_product_attention(**_sharded(), sequence_axis="data"), "Or leave it out"),
        (lambda: dot_product_attention(**_sharded(4), balanced_order=True), "a multiple of 8"),
        (lambda: dot_product_attention(**_sharded(8, 6, None)), "key has length 6 over 4 shards"),
        (lambda: dot_product_attention(**_sharded(8, 8, "model")), "operands differ"),
        (lambda: dot_product_attention(**_sharded(8, 0)), "since key is empty"),
        (lambda: to_balanced_order(_sharded()["query"], 2), "time is sharded 4 ways"),
        (lambda: to_balanced_order(np.zeros((1, 8))), "shards=None must be how many"),
        (lambda: to_balanced_order(np.zeros((1, 8)), 3), "a multiple of 2 x 3"),
        (lambda: to_balanced_order(np.zeros(8), 2), "axis=1 is no dimension"),
        (lambda: to_balanced_order([0, 1], 1), "array is list"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with shards(4, 2), pytest.raises(ValueError, match=message):
        mistake()


def test_auto_axes_cannot_hide_the_balanced_order():
    arrays = placed(inputs(), make_mesh((2, 1), AUTO), {"query": P(None, "data")})
    with pytest.raises(ValueError, match="needs to know the shards"):
        dot_product_attention(**arrays, balanced_order=True)


@pytest.mark.parametrize("seed", range(4))
def test_random_bands(seed):
    """Which hops are made, and which blocks are skipped, for unequal T and S."""
    draw = functools.partial(np.random.default_rng(seed).integers, endpoint=True)
    count, is_balanced = int(draw(2, 6)), bool(seed % 2)
    queries, keys = (draw(1, 3, 2) * count * (1 + is_balanced)).tolist()
    options = {
        "local_window_size": tuple(draw(-1, keys // 2, 2).tolist()),
        "query_offset": int(draw(-queries // 2, keys // 2)),
        "is_causal": bool(draw(0, 1)),
        "return_residual": True,
    }
    arrays = attention_inputs(1, queries, keys, 1, 1, 4)
    expected, _ = jax.jit(functools.partial(oracles.attention, **options))(**arrays)
    ring = functools.partial(split(dot_product_attention, "explicit"), **options)
    with shards(count):
        assert_close(
            jax.jit(functools.partial(ring, balanced_order=is_balanced))(**arrays)[0], expected
        )
