"""Sharding beyond the shared matrix: groups of heads or channels, FSDP weights and odd specs."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import accuracy
import meshes
from accuracy import assert_close
from catalog import ATTENTION, LORA, SCAN, expected_from, with_gradients
from jax_fused._op import dispatch
from meshes import AUTO, EXPLICIT, for_each_axis_type, make_mesh, placed
from programs import collectives, interpreted_launches, moved_shapes

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.mark.each_value
@for_each_axis_type
@pytest.mark.parametrize(
    ("shape", "key_heads", "local"),
    [
        ((8, 1), 8, (1, 128, 128, 8, 8)),
        ((1, 8), 8, (8, 128, 128, 1, 1)),
        ((2, 4), 2, (4, 128, 128, 2, 1)),
    ],
)
def test_attention_over_eight_devices_is_planned_for_one(axis_type, shape, key_heads, local):
    spec = P("data", None, "model")
    specs = {"query": spec} | dict.fromkeys(["key", "value"], spec if key_heads == 8 else P("data"))
    arrays = accuracy.attention_inputs(8, 128, 128, 8, key_heads, 32)
    function = jax.jit(with_gradients(ATTENTION.using("interpret")))
    compiled = function.lower(placed(arrays, make_mesh(shape, axis_type), specs)).compile()
    one_shard = function.lower(accuracy.attention_inputs(*local, 32)).compile()
    assert interpreted_launches(compiled) == interpreted_launches(one_shard)
    if key_heads == 8:
        assert collectives(compiled) == {}


@for_each_axis_type
def test_without_the_native_library_the_interpreter_is_a_host_callback(axis_type, monkeypatch):
    monkeypatch.setattr(dispatch, "register_interpreter", lambda: False)
    layout = LORA.layouts[2]
    mesh = make_mesh(layout.mesh, axis_type)
    arrays = placed(LORA.inputs("float32"), mesh, meshes.input_specs(LORA, layout))
    compiled = jax.jit(with_gradients(LORA.using("interpret"))).lower(arrays).compile()
    assert interpreted_launches(compiled) == []
    assert_close(compiled(arrays), expected_from(LORA))
    assert ("all-gather" in collectives(compiled)) == (axis_type == AUTO)


@pytest.mark.each_value
@for_each_axis_type
@pytest.mark.parametrize(
    ("op", "sizes", "names", "local_groups"),
    [
        (ATTENTION, (1, 5, 7, 8, 1, 8), ["query"], 1),
        (ATTENTION, (1, 5, 7, 8, 2, 8), ["query"], 1),
        (ATTENTION, (1, 5, 7, 16, 8, 8), ["query", "key", "value"], 2),
        (SCAN, (1, 3, 8, 2, 2), ["x", "dt", "z"], 1),
        (SCAN, (1, 3, 16, 2, 8), ["x", "dt", "z", "B", "C"], 2),
    ],
)
def test_each_shard_reads_its_own_groups(op, sizes, names, local_groups, axis_type):
    make = accuracy.attention_inputs if op is ATTENTION else accuracy.scan_inputs
    arrays, mesh = make(*sizes), make_mesh((1, 4), axis_type)
    sharded = placed(arrays, mesh, dict.fromkeys(names, P(None, None, "model")))
    with jax.set_mesh(mesh):
        forward = jax.jit(op.using("interpret")).lower(**sharded).compile()
        actual = jax.jit(with_gradients(op.using("interpret")))(sharded)
    assert_close(actual, jax.jit(with_gradients(op.oracle))(arrays))
    assert collectives(forward) == {}
    shared = "key" if op is ATTENTION else "B"
    local = [*arrays[shared].shape[:2], local_groups, arrays[shared].shape[3]]
    assert str(local) in interpreted_launches(forward)[0]


@pytest.mark.parametrize(("axis_type", "gathers"), [(AUTO, True), (EXPLICIT, False)])
def test_shards_that_cut_through_groups(axis_type, gathers):
    arrays, mesh = accuracy.attention_inputs(1, 5, 7, 12, 3, 8), make_mesh((1, 4), axis_type)
    sharded = placed(arrays, mesh, {"query": P(None, None, "model")})
    function = ATTENTION.using("interpret")
    with jax.set_mesh(mesh):
        forward = jax.jit(function).lower(**sharded).compile()
        actual = jax.jit(with_gradients(function))(sharded)
    assert_close(actual, jax.jit(with_gradients(ATTENTION.oracle))(arrays))
    assert bool(collectives(forward)) == gathers


@pytest.mark.parametrize(
    ("shape", "query", "key"),
    [
        ((2, 1), P(None, None, ("data", "model")), P(None, None, ("data", "model"))),
        ((2, 1), P("data", "model"), P("data", "model")),
        ((2, 2), P(("data", "model")), P("data")),
    ],
    ids=["heads-over-an-axis-of-1", "time-over-an-axis-of-1", "coarser-keys"],
)
def test_specs_that_need_no_gather_are_accepted(shape, query, key):
    specs = {"query": query, "key": key, "value": key}
    arrays = placed(ATTENTION.inputs("float32"), make_mesh(shape, EXPLICIT), specs)
    function = ATTENTION.using("interpret")
    assert_close(jax.jit(with_gradients(function))(arrays), expected_from(ATTENTION))
    assert collectives(jax.jit(function).lower(**arrays).compile()) == {}


def test_activations_that_disagree_are_refused_under_explicit_axes():
    specs = {"query": P("data"), "key": P("model")}
    arrays = placed(ATTENTION.inputs("float32"), make_mesh((2, 2), EXPLICIT), specs)
    with pytest.raises(ValueError, match=r"key .* other operands differ"):
        ATTENTION.function(**arrays)


@pytest.mark.parametrize("spec", [P("data"), P(None, "data"), P("model"), P(("model", "data"))])
def test_an_fsdp_weight_is_gathered_and_the_activations_are_not(spec):
    mesh = make_mesh((2, 2), EXPLICIT)
    arrays = placed(LORA.inputs("float32"), mesh, {"x": P("data"), "w": spec})
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(LORA.using("interpret"))).lower(arrays).compile()
    out, gradients = compiled(arrays)
    assert_close((out, gradients), expected_from(LORA))
    assert gradients["w"].sharding.is_equivalent_to(arrays["w"].sharding, 2)
    moved = moved_shapes(compiled)
    assert moved["all-gather"] == [list(arrays["w"].shape)]
    assert max(len(shape) for shapes in moved.values() for shape in shapes) == 2


def test_kv_heads_over_the_first_of_the_query_heads_axes():
    arrays, mesh = accuracy.attention_inputs(1, 5, 7, 8, 2, 8), make_mesh((2, 2), EXPLICIT)
    heads = {"key": "data", "value": "data", "query": ("data", "model")}
    sharded = placed(arrays, mesh, {name: P(None, None, axes) for name, axes in heads.items()})
    compiled = jax.jit(with_gradients(ATTENTION.using("interpret"))).lower(sharded).compile()
    assert_close(compiled(sharded), jax.jit(with_gradients(ATTENTION.oracle))(arrays))
    assert collectives(compiled) == {"all-reduce": 2}
    specs = {"key": P(None, None, "data"), "query": P(None, None, "model")}
    with pytest.raises(ValueError, match=r"key .* has 2 groups, each of which several shards"):
        ATTENTION.function(**placed(arrays, make_mesh((2, 4), EXPLICIT), specs))


def test_shards_of_one_operand_that_cut_through_groups():
    arrays, mesh = accuracy.scan_inputs(1, 3, 12, 2, 2), make_mesh((3, 1), EXPLICIT)
    function = jax.jit(with_gradients(SCAN.using("interpret")))
    actual = function(placed(arrays, mesh, {"A": P("data")}))
    assert_close(actual, jax.jit(with_gradients(SCAN.oracle))(arrays))
    with pytest.raises(ValueError, match="cut through its 2 groups"):
        function(placed(arrays, mesh, {"dt": P(None, None, "data")}))


def test_fsdp_keeps_only_its_shard_of_a_weight_between_the_passes():
    mesh = make_mesh((4, 1), EXPLICIT)
    arrays = placed(LORA.inputs("float32"), mesh, {"x": P("data"), "w": P("data")})
    with jax.set_mesh(mesh):
        _, pull_back = jax.vjp(lambda x: LORA.using("interpret")(**x), arrays)
    saved = [x for x in jax.tree.leaves(pull_back) if x.shape == arrays["w"].shape]
    assert [x.sharding.shard_shape(x.shape) for x in saved] == [(4, 32)]


def test_unreduced_activations_and_reduced_weights():
    """JAX's way to put off a gradient's sum until after several microbatches."""
    mesh, arrays = make_mesh((2, 2), EXPLICIT), LORA.inputs("float32")

    def function(x, w, **others):
        parts = jax.reshard(jnp.stack([x / 4, x * 3 / 4]), P("model", "data"))
        x = jnp.einsum(
            "p,pbtk->btk",
            jnp.ones(2, out_sharding=P("model")),
            parts,
            out_sharding=P("data", unreduced={"model"}),
        )
        return LORA.using("interpret")(x, jax.reshard(w, P(reduced={"data"})), **others)

    sharded = placed(arrays, mesh, {"x": P("data")})
    with jax.set_mesh(mesh):
        actual = jax.jit(with_gradients(function))(sharded)
    assert_close(actual, expected_from(LORA))
