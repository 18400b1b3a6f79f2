"""Attention with every option under meshes, vmap and export. catalog.py has the plain call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_fused
import oracles
from accuracy import assert_close, attention_inputs, normal
from catalog import with_gradients
from covers import gpu_sized
from meshes import AUTO, EXPLICIT, make_mesh, placed
from mod_recipes import closing_over
from programs import collectives, interpreted_launches, lowered_for, moved_shapes
from transformed import COPIES

BATCH, HEADS = P("data"), P("model")
SPECS = dict.fromkeys(["query", "key", "value"], P("data", None, "model"))
SPECS |= {"bias": P(None, "model"), "sinks": HEADS, "alibi_slopes": HEADS, "mask": BATCH}
SPECS |= dict.fromkeys(["segment_ids", "query_offset", "key_value_seq_lengths"], BATCH)


def inputs(dtype="float32", batch=4, length=10, heads=4):
    random = np.random.default_rng(0)
    return attention_inputs(batch, length, length, heads, 2, 8, dtype) | {
        "bias": normal(4, (1, heads, length, length)),
        "sinks": normal(5, heads),
        "alibi_slopes": normal(6, heads, scale=0.1),
        "mask": random.random((batch, 1, length, length)) < 0.8,
        "segment_ids": np.sort(random.integers(-1, 3, (batch, length), np.int32)),
        "query_offset": random.integers(0, 4, batch, np.int32),
        "key_value_seq_lengths": random.integers(length // 2, length, batch, np.int32),
    }


def attend(implementation, arrays, key_kind="threefry2x32"):
    dropout = {"dropout_rate": 0.3, "dropout_key": jax.random.key(5, impl=key_kind)}
    options = {"is_causal": True, "logits_soft_cap": 5.0, "precision": "highest", **dropout}
    return jax_fused.dot_product_attention(**arrays, **options, implementation=implementation)


def both(function, arrays):
    """The integers are differentiated too, as `allow_int` does."""
    out, pull_back = jax.vjp(function, arrays)
    gradients = pull_back(out)[0]
    return out, {name: x for name, x in gradients.items() if x.dtype != jax.dtypes.float0}


def jitted(implementation, **options):
    return jax.jit(functools.partial(both, functools.partial(attend, implementation, **options)))


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    ("axis_type", "implementation", "key_kind"),
    [
        (AUTO, "interpret", "rbg"),
        (EXPLICIT, "xla", "threefry2x32"),
    ],
    ids=["auto-rbg", "explicit-xla"],
)
def test_sharding_changes_nothing_and_gathers_only_a_closure(axis_type, implementation, key_kind):
    expected = jitted("xla", key_kind=key_kind)(inputs())
    with jax.set_mesh(mesh := make_mesh((2, 2), axis_type)):
        arrays = placed(inputs(), mesh, SPECS)
        compiled = jitted(implementation, key_kind=key_kind).lower(arrays).compile()
        assert_close(compiled(arrays), expected)
    if implementation == "interpret":
        # The sums are for the bias, the sinks and the slopes. Every shard holds all the slopes.
        assert collectives(compiled) == {"all-reduce": 3, "all-gather": 1}
        assert moved_shapes(compiled)["all-gather"] == [[4]]
        launches = [x for x in interpreted_launches(compiled) if "block_lists:" not in x]
        assert {'"heads": 2' in launch for launch in launches} == {True}


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    ("axis_type", "sizes"),
    [(EXPLICIT, {"batch": 2}), (AUTO, {"batch": 3})],
    ids=["explicit", "auto-uneven"],
)
def test_only_the_queries_need_be_sharded(axis_type, sizes):
    """There are fewer key heads than shards, too."""
    expected = jitted("xla")(inputs(**sizes))

    def function(arrays):
        move = jax.reshard if axis_type == EXPLICIT else jax.lax.with_sharding_constraint
        return attend("interpret", arrays | {"query": move(arrays["query"], SPECS["query"])})

    with jax.set_mesh(mesh := make_mesh((2, 4), axis_type)):
        arrays = placed(inputs(**sizes), mesh, {})
        assert_close(jax.jit(functools.partial(both, function))(arrays), expected)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(("axis_type", "implementation"), [(AUTO, "interpret"), (EXPLICIT, None)])
def test_mods_see_the_global_batch_and_head(axis_type, implementation):
    mods = {
        "score_mod": lambda table: lambda s, b, h, q, k: s * table[b, h],
        "mask_mod": lambda: lambda b, h, q, k: k <= q + b - h,
    }
    arrays = attention_inputs(4, 10, 10, 4, 2, 8) | {"table": normal(5, (4, 4))}
    ours = functools.partial(jax_fused.dot_product_attention, implementation=implementation)
    run, oracle = (with_gradients(closing_over(x, **mods)) for x in (ours, oracles.attention))
    expected = jax.jit(oracle)(arrays)
    with jax.set_mesh(mesh := make_mesh((2, 2), axis_type)):
        assert_close(jax.jit(run)(placed(arrays, mesh, SPECS)), expected)


@pytest.mark.parametrize(
    "mapped",
    [("query", "segment_ids", "sinks"), ("bias", "query_offset", "mask"), gpu_sized(tuple(SPECS))],
    ids=["ids", "bias", "all"],
)
def test_vmap_equals_a_loop(kernel, mapped):
    dtype, tolerance = ("float32", 1e-5) if kernel == "interpret" else ("float16", 1e-2)
    arrays = inputs(dtype, batch=1, heads=2)
    arrays |= {x: np.stack([np.roll(arrays[x], i) for i in range(COPIES)]) for x in mapped}
    axes = {name: 0 if name in mapped else None for name in arrays}

    def loop(arrays):
        elements = (arrays | {x: arrays[x][i] for x in mapped} for i in range(COPIES))
        return jnp.stack([attend("xla", element) for element in elements])

    run = jax.jit(both, static_argnums=0)
    actual = run(jax.vmap(functools.partial(attend, kernel), (axes,)), arrays)
    assert_close(actual, run(loop, arrays), tolerance)


def test_vmap_shares_one_queue_of_work(gpu_kernel):
    arrays = attention_inputs(2, 1100, 1100, 8, 8, 64, "float16")
    arrays["query"] = np.stack([np.roll(arrays["query"], i) for i in range(COPIES)])

    def run(implementation):
        options = {"is_causal": True, "implementation": implementation}
        one = functools.partial(both, lambda x: jax_fused.dot_product_attention(**x, **options))
        return jax.jit(jax.vmap(one, ({"query": 0, "key": None, "value": None},)))(arrays)

    assert_close(run(gpu_kernel), run("xla"), 1e-2)


def test_the_xla_path_takes_symbolic_shapes():
    sizes = dict(zip((4, 10), jax.export.symbolic_shape("b, t"), strict=True))
    arrays = inputs(heads=2)
    types = {
        n: jax.ShapeDtypeStruct([sizes.get(s, s) for s in x.shape], x.dtype)
        for n, x in arrays.items()
    }
    assert_close(jax.export.export(jitted(None))(types).call(arrays), jitted("xla")(arrays))


def test_nothing_is_expanded(calls_lowered):
    length = 4096
    arrays = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct([length if s == 10 else s for s in x.shape], x.dtype),
        inputs("bfloat16"),
    )
    arrays["bias"] = jax.ShapeDtypeStruct((1, 1, 1, length), "float32")
    arrays["mask"] = jax.ShapeDtypeStruct((4, 1, 1, length), bool)
    text = lowered_for("sm_80", jitted("triton"), arrays).as_text()
    assert len(calls_lowered) == 9
    assert f"{length}x{length}" not in text
