"""Sharding and vmap of the options that the shared tests cannot express."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_fused
import meshes
import oracles
from accuracy import assert_close, dora_inputs, dropout_factors, loha_inputs, lora_inputs
from catalog import ADAPTERS, LOHA, LORA, for_each, with_gradients
from meshes import for_each_axis_type, make_mesh, placed
from programs import collectives, moved_shapes
from transformed import stacked

pytestmark = pytest.mark.usefixtures("on_the_cpu")

DROPOUT = {"dropout_rate": 0.25, "dropout_key": jax.random.key(1)}
for_each_path = pytest.mark.parametrize("path", ["interpret", None, "xla"])


def dropping(path, shape):
    oracle = functools.partial(LORA.oracle, dropout_factors=dropout_factors(shape, **DROPOUT))
    return functools.partial(LORA.using(path), **DROPOUT), oracle


def compiled_for(function, arrays, mesh, specs):
    sharded = placed(arrays, mesh, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(sharded).compile()
    return compiled, compiled(sharded)


@pytest.mark.each_value
@for_each_axis_type
@pytest.mark.parametrize("layout", LORA.layouts, ids=lambda layout: layout.name)
@pytest.mark.parametrize("path", ["interpret", None])
def test_dropout_drops_the_same_inputs_in_every_layout(axis_type, layout, path):
    arrays, specs = LORA.inputs("float32"), meshes.input_specs(LORA, layout)
    function, oracle = dropping(path, arrays["x"].shape)
    mesh = make_mesh(layout.mesh, axis_type)
    compiled, actual = compiled_for(with_gradients(function), arrays, mesh, specs)
    assert_close(actual, with_gradients(oracle)(arrays))
    assert layout.stored or set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.each_value
@for_each_path
@pytest.mark.parametrize("mapped", [["x"], ["a"], ["b", "bias"]], ids="-".join)
def test_one_dropout_key_serves_every_element_of_a_vmap(path, mapped):
    arrays = LORA.inputs("float32")
    axes = {name: 0 if name in mapped else None for name in arrays}

    def run(function):
        over = jax.vmap(jax.checkpoint(lambda arrays: function(**arrays)), (axes,))
        return jax.jit(with_gradients(lambda **x: over(x)))(arrays | stacked(arrays, mapped))

    assert_close(*map(run, dropping(path, arrays["x"].shape)))


def test_the_cpu_runs_dropouts_batched_bfloat16_product():
    arrays = lora_inputs((600,), 64, 256, 32, "bfloat16")
    arrays |= stacked(arrays, ["bias"])

    def run(function):
        over = jax.vmap(lambda bias, others: function(**others, bias=bias), (0, None))
        return jax.jit(with_gradients(lambda bias, **others: over(bias, others)))(arrays)[1]["a"]

    assert_close(*map(run, dropping(None, arrays["x"].shape)), 3e-2)


@for_each_path
def test_a_vmap_over_dropout_keys_equals_a_loop(path):
    arrays, keys = LORA.inputs("float32"), jax.random.split(jax.random.key(0), 3)
    factors = np.stack([dropout_factors(arrays["x"].shape, 0.25, key) for key in keys])

    def run(function, name, each, **options):
        def over(**arrays):
            return jax.vmap(lambda x: function(**arrays, **options, **{name: x}))(each)

        return jax.jit(with_gradients(over))(arrays)

    actual = run(LORA.using(path), "dropout_key", keys, dropout_rate=0.25)
    assert_close(actual, run(LORA.oracle, "dropout_factors", factors))


@pytest.mark.each_value
@for_each_axis_type
@for_each_path
@pytest.mark.parametrize("int8_activations", [False, True])
def test_a_smoothed_base_with_its_inputs_split(axis_type, path, int8_activations):
    """A token's int8 scale must not depend on the mesh."""
    layout = LORA.layouts[3]

    def function(arrays):
        w = jax_fused.quantize(arrays["w"], activation_max=abs(arrays["x"]).max((0, 1)))
        return LORA.using(path)(**arrays | {"w": w}, int8_activations=int8_activations)

    arrays, specs = LORA.inputs("float32"), meshes.input_specs(LORA, layout)
    compiled, actual = compiled_for(function, arrays, make_mesh(layout.mesh, axis_type), specs)
    assert_close(actual, jax.jit(function)(arrays))
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.each_value
@for_each_axis_type
@pytest.mark.parametrize("layout", LOHA.layouts, ids=lambda layout: layout.name)
@pytest.mark.parametrize("ranks", [(9, 9), (11, 24)], ids=["dense", "factored"])
def test_a_loha_update_without_pairs(axis_type, layout, ranks):
    arrays, specs = loha_inputs((4, 6), 16, 32, ranks), meshes.input_specs(LOHA, layout)
    function = with_gradients(LOHA.using("interpret"))
    compiled, actual = compiled_for(function, arrays, make_mesh(layout.mesh, axis_type), specs)
    assert_close(actual, with_gradients(LOHA.oracle)(arrays))
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.each_value
@for_each_axis_type
@pytest.mark.parametrize("spec", [P("model"), P(None, "model"), P("data", "model")], ids=str)
def test_doras_norm_gathers_no_base(axis_type, spec):
    def norm(arrays):
        return jax_fused.dora_norm(*(arrays[name] for name in "wab"))

    arrays = LORA.inputs("float32")
    compiled, actual = compiled_for(norm, arrays, make_mesh((2, 2), axis_type), {"w": spec})
    assert_close(actual, np.linalg.norm(arrays["w"] + arrays["a"] @ arrays["b"], axis=0))
    assert set(collectives(compiled)) <= {"all-reduce"}


@pytest.mark.each_value
@for_each_axis_type
@for_each([LORA, *ADAPTERS])
@pytest.mark.parametrize("path", ["interpret", None])
def test_replicated_adapters_gather_no_row_parallel_base(axis_type, op, path):
    arrays, specs = op.inputs("float32"), {"x": P("data", None, "model"), "w": P("model")}
    function = with_gradients(op.using(path))
    compiled, actual = compiled_for(function, arrays, make_mesh((2, 2), axis_type), specs)
    assert_close(actual, with_gradients(op.oracle)(arrays))
    assert list(arrays["w"].shape) not in moved_shapes(compiled).get("all-gather", [])


@for_each_axis_type
def test_an_activation_follows_the_sum_under_vmap(axis_type):
    arrays = LORA.inputs("float32")
    arrays |= stacked(arrays, ["bias"])

    def run(function):
        def over(bias, **others):
            return jax.vmap(lambda bias: function(**others, bias=bias, activation="silu"))(bias)

        return with_gradients(over)

    specs = {"x": P("data", None, "model"), "w": P("model")}
    _, actual = compiled_for(
        run(LORA.using("interpret")), arrays, make_mesh((2, 2), axis_type), specs
    )
    assert_close(actual, run(functools.partial(oracles.lora, scale=0.5))(arrays))


@for_each_path
def test_row_parallel_dora_in_a_shard_map_needs_its_norm(path):
    arrays = dora_inputs((6,), 16, 32, 5)
    specs = dict.fromkeys(arrays, P()) | {"x": P(None, "model"), "w": P("model"), "a": P("model")}

    def row_parallel(arrays, sums_norm):
        bias, weights = arrays.pop("bias"), [arrays[name] for name in "wab"]
        if sums_norm:
            squares = jax_fused.dora_norm(*weights) ** 2
            arrays["norm"] = jax.numpy.sqrt(jax.lax.psum(squares, "model"))
        return jax.lax.psum(jax_fused.dora_matmul(**arrays, implementation=path), "model") + bias

    def sharded(sums_norm, **arrays):
        body = functools.partial(row_parallel, sums_norm=sums_norm)
        mesh = make_mesh((1, 4), meshes.AUTO)
        return jax.shard_map(body, mesh=mesh, in_specs=(specs,), out_specs=P())(arrays)

    with pytest.raises(ValueError, match=r"norm=jnp.sqrt\(jax.lax.psum\(dora_norm"):
        jax.jit(functools.partial(sharded, False))(**arrays)
    actual = jax.jit(with_gradients(functools.partial(sharded, True)))(arrays)
    assert_close(actual, jax.jit(with_gradients(oracles.dora))(arrays))
