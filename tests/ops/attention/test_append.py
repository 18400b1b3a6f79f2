import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from accuracy import (
    assert_close,
    assert_same_bits,
    normal,
)
from catalog import with_gradients
from jax_fused import (
    append_to_pages,
    paged_attention,
    ragged_append_to_pages,
    ragged_paged_attention,
)
from meshes import for_each_axis_type, make_mesh, on, placed
from programs import moved_shapes


def appended(key, value, key_pages, value_pages, page_table, lengths, counts=None):
    """Token by token."""
    pools, page_size = [np.array(key_pages), np.array(value_pages)], key_pages.shape[1]
    for b, t in np.ndindex(key.shape[:2]):
        behind = key.shape[1] - t
        entry, slot = divmod(int(lengths[b]) - behind, page_size)
        is_new = (counts is None or behind <= counts[b]) and 0 <= entry < len(page_table[b])
        if is_new and 0 <= (page := page_table[b][entry]) < len(key_pages):
            pools[0][page, slot], pools[1][page, slot] = key[b, t], value[b, t]
    return tuple(pools)


def append_inputs():
    return {
        "key": normal(1, (4, 6, 2, 8)),
        "value": normal(2, (4, 6, 2, 3)),
        "key_pages": normal(3, (9, 4, 2, 8)),
        "value_pages": normal(4, (9, 4, 2, 3)),
        "page_table": np.int32([[7, 2, 0], [5, 8, 8], [-1, 1, 9], [8, 6, 3]]),
        "lengths": np.int32([11, 2, 9, 14]),
    }


@pytest.mark.parametrize("counts", [None, [1, 6, 0, 4]])
def test_append_writes_new_tokens_and_drops_the_rest(counts):
    arrays = append_inputs()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = append_to_pages(**arrays, counts=counts)
    assert_same_bits(actual, appended(**arrays, counts=counts))
    assert not np.array_equal(actual[0], arrays["key_pages"])


def test_append_updates_donated_pages_in_place():
    # On a CPU, device_put may share NumPy's memory, which cannot be donated.
    arrays = jax.tree.map(jax.numpy.copy, jax.device_put(append_inputs()))
    addresses = [arrays[x].unsafe_buffer_pointer() for x in ("key_pages", "value_pages")]
    append = jax.jit(append_to_pages, donate_argnums=(2, 3))
    compiled = append.lower(*(arguments := [arrays[name] for name in append_inputs()])).compile()
    assert not re.search(r"\[9,4,2,\d\]\S* copy\(", compiled.as_text())
    assert [x.unsafe_buffer_pointer() for x in compiled(*arguments)] == addresses


def test_append_under_vmap_and_grad():
    arrays = append_inputs()
    pools, gradients = with_gradients(
        lambda **floats: jax.vmap(lambda x: append_to_pages(**arrays | x))(floats)
    )({name: np.stack([arrays[name], -arrays[name]]) for name in ("key", "key_pages")})
    expected = appended(**arrays)[0]
    assert_same_bits(pools[0], np.stack([expected, -expected]))
    is_kept = expected == arrays["key_pages"]
    assert_same_bits(gradients["key_pages"], np.where(is_kept, pools[0], 0))
    is_written = np.isin(arrays["key"], expected)
    assert_same_bits(gradients["key"][0], np.where(is_written, arrays["key"], 0))


@for_each_axis_type
def test_a_sharded_append_moves_no_pool(axis_type, on_the_cpu):
    mesh, pool = make_mesh((2, 2), axis_type), P(None, None, "model")
    specs = dict.fromkeys(["key", "value"], P("data", None, "model"))
    specs |= {"key_pages": pool, "value_pages": pool, "page_table": P("data"), "lengths": P("data")}
    arrays = placed(append_inputs(), mesh, specs)
    with jax.set_mesh(mesh):
        append = jax.jit(lambda x: append_to_pages(**x), out_shardings=on(mesh, (pool, pool)))
        compiled = append.lower(arrays).compile()
    assert_same_bits(compiled(arrays), appended(**append_inputs()))
    moved = [shape for shapes in moved_shapes(compiled).values() for shape in shapes]
    assert moved
    assert not any(shape[0] == 9 for shape in moved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_pages": np.zeros((9, 4, 16), "f4")}, r"key_pages has shape .*\[pages, page_size, K"),
        ({"value_pages": np.zeros((8, 4, 2, 3), "f4")}, "value_pages has shape"),
        ({"value_pages": np.zeros((9, 4, 2, 3), "f2")}, "has dtype .* Cast them to one"),
        ({"page_table": np.zeros((4, 3))}, "page_table has dtype float32. It must hold integers"),
        ({"page_table": np.zeros((3, 3), "i4")}, r"page_table has shape .*\[B, max_pages\]"),
        ({"page_table": np.full((4, 3), 2**40)}, "page_table holds values that do not fit"),
        ({"lengths": 5}, r"lengths has shape \(\). It must be \[B\]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arrays = append_inputs() | changes
    with pytest.raises(ValueError, match=message):
        append_to_pages(**arrays)
    del arrays["value"]
    with pytest.raises(ValueError, match=message):
        paged_attention(arrays.pop("key"), **arrays)


@pytest.mark.parametrize("counts", [[1, 6, 0, 4], [6, 6, 6, 6], [0, 0, 0, 0]])
@pytest.mark.parametrize("rows", [9, 30])
def test_a_ragged_append_writes_what_a_padded_one_does(counts, rows):
    """With too few rows, the tokens at the end are left out."""
    arrays, names = append_inputs(), ("key", "value")
    is_new = np.arange(6) >= 6 - np.c_[counts]
    flat = {x: np.resize(arrays[x][is_new], (rows, *arrays[x].shape[2:])) for x in names}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = ragged_append_to_pages(**arrays | flat, query_lengths=counts)
    cut = (is_new & (is_new.cumsum().reshape(4, 6) > rows)).sum(1)
    moved = {x: np.stack([np.roll(arrays[x][b], cut[b], 0) for b in range(4)]) for x in names}
    moved |= {"lengths": arrays["lengths"] - cut, "counts": counts - cut}
    assert_same_bits(actual, appended(**arrays | moved))


@pytest.mark.parametrize("tokens", [6, 600], ids=["compared", "sorted"])
def test_the_last_of_several_tokens_for_one_slot_is_written(tokens):
    arrays = append_inputs() | {"lengths": np.int32([tokens, tokens + 1, tokens - 2, tokens + 3])}
    arrays |= {"key": normal(1, (4, tokens, 2, 8)), "value": normal(2, (4, tokens, 2, 3))}
    arrays["page_table"] = np.random.default_rng(0).integers(0, 3, (4, tokens), np.int32)
    assert_same_bits(append_to_pages(**arrays), appended(**arrays))


@pytest.mark.parametrize(
    "scale", [None, 0.25, np.float32([2**-9, 4])], ids=["none", "pool", "head"]
)
def test_an_fp8_pool_gets_the_nearest_code_and_saturates(scale):
    arrays = append_inputs()
    arrays["key"][0, -1, :, :3] = np.inf, -1e9, np.nan
    codes = np.clip(arrays["key"] / np.reshape(1 if scale is None else scale, (-1, 1)), -448, 448)
    pool = arrays["key_pages"].astype("float8_e4m3fn")
    expected = appended(**arrays | {"key": np.float32(codes), "key_pages": pool})[0]
    latent = {"key_pages": pool, "value": None, "value_pages": None}
    actual, nothing = append_to_pages(**arrays | latent, key_scale=scale)
    assert (actual.dtype, nothing) == (pool.dtype, None)
    np.testing.assert_array_equal(np.float32(actual), np.float32(expected))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_scale": 2.0}, "key_scale is for a pool of float8_e4m3fn, but key_pages has dtype"),
        ({"key_pages": np.zeros((9, 4, 2, 8), "float8_e5m2")}, "An fp8 pool must be float8_e4m3fn"),
        ({"value_pages": None}, "value_size=None must say|pass None for both"),
        ({"query_lengths": [1, 2]}, r"query_lengths has shape \(2,\). It must be \[B\] = \[4\]"),
        ({"key": np.zeros((4, 6, 2, 8), "f4")}, r"It must be \[tokens, [KN], H\]"),
    ],
)
def test_bad_ragged_arguments_are_named(changes, message):
    arrays = append_inputs() | {"query_lengths": [1, 1, 1, 1]}
    arrays |= {name: arrays[name][0] for name in ("key", "value")} | changes
    with pytest.raises(ValueError, match=message):
        ragged_append_to_pages(**arrays)
    del arrays["value"]
    with pytest.raises(ValueError, match=message):
        ragged_paged_attention(arrays.pop("key"), **arrays)


@for_each_axis_type
@pytest.mark.parametrize("shards", [2, 4])
def test_a_ragged_step_in_fp8_with_sharded_heads(axis_type, shards, on_the_cpu):
    """Four shards are more than the kv heads, so the pools are replicated."""
    arrays = append_inputs() | {"query_lengths": np.int32([1, 2, 0, 3])}
    arrays |= {"query": normal(5, (7, 4, 8)), "key": normal(6, (7, 2, 8)), "value": None}
    arrays |= {"key_pages": arrays["key_pages"].astype("float8_e4m3fn"), "value_pages": None}
    arrays["key_scale"] = np.float32([0.5, 2])

    def step(query, key, value, **cache):
        pool, _ = ragged_append_to_pages(key, value, **cache)
        options = {"key_pages": pool, "value_size": 4, "implementation": "interpret"}
        return ragged_paged_attention(query, **cache | options), pool

    mesh, of_keys = make_mesh((1, shards), axis_type), "model" if shards == 2 else None
    specs = dict.fromkeys(arrays, P()) | {"query": P(None, "model"), "key": P(None, of_keys)}
    specs["key_pages"] = P(None, None, of_keys)
    sharded = {
        name: x if x is None else jax.device_put(x, on(mesh, specs[name]))
        for name, x in arrays.items()
    }
    with jax.set_mesh(mesh):
        actual = jax.jit(step)(**sharded)
    assert_close(actual, step(**arrays))
