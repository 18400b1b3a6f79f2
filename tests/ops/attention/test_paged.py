import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import oracles
from accuracy import (
    assert_accurate,
    assert_close,
    assert_same_bits,
    attention_inputs,
    normal,
    paged_inputs,
    shuffled_table,
)
from catalog import with_gradients
from jax_fused import append_to_pages, check_bounds, paged_attention
from meshes import make_mesh
from programs import lowered_for


def check(implementation, arrays, page_table, lengths, **options):
    options |= {"page_table": np.int32(page_table), "lengths": np.int32(lengths)}
    function = functools.partial(paged_attention, implementation=implementation)
    compare = functools.partial(assert_accurate, function, oracles.paged_attention, arrays)
    compare(return_residual=True, **options | {"forward_only": True})  # It has its own kernels.
    if not options.get("forward_only"):
        compare(return_residual=True, **options)


@pytest.mark.parametrize(
    ("page_size", "dtype"),
    [(16, "bfloat16"), (64, "float32"), (256, "float16"), (48, "float16"), (1, "float16")],
)
def test_page_sizes(kernel, page_size, dtype):
    max_pages = 768 // page_size
    arrays = paged_inputs(3, 1, 3 * max_pages, page_size, 2, 1, 32, dtype)
    check(
        kernel,
        arrays,
        shuffled_table(3, max_pages),
        [768, 0, 257],
        forward_only=kernel == "interpret" and page_size != 48,
    )


@pytest.mark.parametrize("queries", [4, 17, 150])
def test_several_new_tokens(kernel, queries):
    """The second sequence is shorter than its queries, so its first ones see nothing."""
    arrays = paged_inputs(2, queries, 30, 16, 3, 1, 20, "float16")
    check(kernel, arrays, shuffled_table(2, 15), [233, 3])


@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": 100},
        {"local_window_size": (20, 2), "is_causal": False},
        {"is_causal": False},
        {"logits_soft_cap": 2.0, "scale": 0.7},
        {"sinks": normal(1, 4, scale=4)},
        {"alibi_slopes": normal(2, 4, scale=0.01)},
    ],
    ids="-".join,
)
def test_options(implementation, options):
    arrays = paged_inputs(2, 5, 36, 32, 4, 2, 8, "float16")
    arrays |= {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    arrays["value_pages"] = normal(3, (36, 32, 2, 24), "float16")
    static = {name: x for name, x in options.items() if name not in arrays}
    forward_only = implementation == "interpret" and "local_window_size" not in options
    check(
        implementation, arrays, shuffled_table(2, 18), [570, 3], forward_only=forward_only, **static
    )


def test_shared_pages_sum_their_gradients(implementation):
    table = [[3, 0, 1], [3, 0, 4], [3, 3, 2]]
    check(implementation, paged_inputs(3, 2, 6, 16, 2, 1, 8, "float16"), table, [48, 40, 33])


def test_a_page_that_does_not_exist_is_hidden(implementation):
    table = [[1, -1, 0], [3, 2, 2**31 - 1], [-(2**31), 3, -3], [0, 1, 2]]
    with check_bounds():
        check(
            implementation, paged_inputs(4, 2, 3, 16, 2, 1, 8, "float16"), table, [48, 48, 48, 49]
        )


@pytest.mark.parametrize("dtype", ["int64", "uint32", "uint64"])
def test_a_wide_id_does_not_wrap_into_the_pool(implementation, dtype):
    attend = functools.partial(
        paged_attention, **paged_inputs(1, 1, 2, 16, 1, 1, 8), implementation=implementation
    )
    with jax.enable_x64():
        table = np.array([[1, min(2**32, np.iinfo(dtype).max)]], dtype)
        assert_same_bits(*(attend(page_table=x, lengths=[32]) for x in (table, [[1, -1]])))


@pytest.mark.parametrize(("queries", "window"), [(3, 20), (20, 3)])  # Both see the same keys.
def test_unused_memory_may_hold_anything(implementation, queries, window):
    clean = paged_inputs(2, queries, 8, 16, 2, 1, 8, "float16")
    table, lengths = np.int32([[5, 2, 7, 1], [4, 0, 0, 0]]), np.int32([60, 5])
    is_seen = np.zeros((8, 16, 1, 1), bool)
    is_seen[7, 5:], is_seen[1, :12], is_seen[4, :5] = True, True, True
    dirty = {x: np.where(is_seen, clean[x], np.nan) for x in ("key_pages", "value_pages")}
    options = {"page_table": table, "lengths": lengths, "local_window_size": window}
    attend = functools.partial(paged_attention, **options, implementation=implementation)
    results = jax.jit(with_gradients(attend))(clean | dirty)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))
    assert_same_bits(results, jax.jit(with_gradients(attend))(clean))
    assert_same_bits(attend(**clean | dirty), attend(**clean))


@pytest.mark.parametrize(
    "sizes",
    [(0, 1, 2, 16, 2), (2, 0, 2, 16, 2), (2, 1, 0, 16, 2), (2, 1, 2, 0, 2), (2, 1, 2, 16, 0)],
)
def test_empty_arrays(implementation, sizes):
    batch, queries, pages, page_size, max_pages = sizes
    arrays = paged_inputs(batch, queries, pages, page_size, 1, 1, 8)
    where = {"page_table": np.zeros((batch, max_pages), np.int32), "lengths": np.full(batch, 5)}
    attend = functools.partial(paged_attention, **where, implementation=implementation)
    assert_same_bits(
        with_gradients(attend)(arrays), jax.tree.map(np.zeros_like, (arrays["query"], arrays))
    )
    new, pools = arrays["query"], (arrays["key_pages"], arrays["value_pages"])
    assert_same_bits(append_to_pages(new, new, *pools, **where), pools)


def test_work_follows_the_lengths_and_the_window(products):
    """A block of 64 keys takes two products."""
    arrays = paged_inputs(2, 1, 4, 16, 4, 1, 8, "float16")
    where = {"page_table": np.zeros((2, 4096), np.int32), "lengths": [100, 64 * 900]}
    out = paged_attention(**arrays, **where, local_window_size=639, implementation="interpret")
    out.block_until_ready()
    assert products.total() == 2 * (2 + 10)


@pytest.mark.large
def test_a_pool_past_2_to_the_31_elements(gpu_kernel):
    arrays = paged_inputs(1, 1, 2, 256, 8, 8, 128, "bfloat16")
    pool, table = jax.numpy.zeros((8200, 256, 8, 128), "bfloat16"), np.int32([[8198, 8199]])
    new = arrays["key_pages"].reshape(1, 512, 8, 128)
    pools = append_to_pages(new, -new, pool, pool, table, [512])
    attend = functools.partial(paged_attention, arrays["query"], implementation=gpu_kernel)
    expected = attend(arrays["key_pages"], -arrays["key_pages"], [[0, 1]], [512])
    assert_same_bits(attend(*pools, table, [512]), expected)


def test_the_forward_pass_gathers_nothing():
    arrays = paged_inputs(2, 1, 8, 16, 2, 1, 8, "float16")
    text = lowered_for("sm_90", paged_attention, *arrays.values(), shuffled_table(2, 4), [9, 9])
    assert "gather" not in text.as_text()


def test_each_shard_may_have_its_own_pool(on_the_cpu):
    mesh, arrays = (
        make_mesh((2, 1), jax.sharding.AxisType.Explicit),
        paged_inputs(2, 1, 4, 16, 2, 1, 8),
    )
    new, table, lengths = normal(5, (2, 1, 1, 8)), np.int32([[1, 0], [0, 1]]), np.int32([20, 32])

    def step(query, key_pages, value_pages, new, table, lengths):
        pools = append_to_pages(new, new, key_pages, value_pages, table, lengths)
        return paged_attention(query, *pools, table, lengths, implementation="interpret")

    with jax.set_mesh(mesh):
        sharded = jax.device_put((*arrays.values(), new, table, lengths), P("data"))
        actual = jax.jit(jax.shard_map(step, out_specs=P("data")))(*sharded)
    assert_close(actual, step(*arrays.values(), new, table + np.int32([[0], [2]]), lengths))


def test_prefill_in_chunks_and_then_decoding_equal_one_call(implementation, in_full_precision):
    arrays, table = attention_inputs(2, 43, 43, 4, 2, 8), shuffled_table(2, 3)
    pools, outs = [np.full((6, 16, 2, 8), np.nan, np.float32)] * 2, []
    for start, stop in [(0, 19), (19, 38), (38, 42), (42, 43)]:
        query, *new = (x[:, start:stop] for x in arrays.values())
        pools = append_to_pages(*new, *pools, table, [stop] * 2)
        outs.append(
            paged_attention(query, *pools, table, [stop] * 2, implementation=implementation)
        )
    assert_close(np.concatenate(outs, 1), oracles.attention(**arrays, is_causal=True))
