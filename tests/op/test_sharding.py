"""The toy ops in each layout on each kind of mesh, over CPU devices.

XLA would partition plain JAX by itself, so the tests run the interpreter: like a GPU's kernel, it
is an opaque call that is planned for one size of buffer.
"""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import meshes
from accuracy import assert_close
from catalog import (
    ATTENTION,
    CONV,
    SSD,
    TOYS,
    expected_from,
    for_each_toy,
    total,
    with_gradients,
)
from meshes import AUTO, EXPLICIT, for_each_axis_type, for_each_layout, make_mesh, on, placed
from programs import collectives, interpreted_launches
from sharded import check_layout, launches_for_one_shard

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.mark.each_value
@for_each_layout(TOYS)
@pytest.mark.parametrize(
    ("axis_types", "is_set"),
    [
        pytest.param((AUTO,), True, id="auto"),
        pytest.param((AUTO,), False, id="auto-not-set"),
        pytest.param((EXPLICIT,), True, id="explicit"),
        pytest.param((EXPLICIT,), False, id="explicit-not-set"),
        pytest.param((AUTO, EXPLICIT), True, id="auto-explicit"),
        pytest.param((EXPLICIT, AUTO), True, id="explicit-auto"),
    ],
)
def test_layout(op, layout, axis_types, is_set):
    check_layout(op, layout, axis_types, is_set)


@pytest.mark.each_value
@for_each_layout(TOYS)
@pytest.mark.parametrize(
    ("axis_type", "implementation"), [(AUTO, None), (EXPLICIT, None), (EXPLICIT, "xla")]
)
def test_the_xla_path_takes_the_same_layouts(op, layout, axis_type, implementation):
    mesh = make_mesh(layout.mesh, axis_type)
    arrays = placed(op.inputs("float32"), mesh, meshes.input_specs(op, layout))
    with jax.set_mesh(mesh):
        actual = jax.jit(with_gradients(op.using(implementation)))(arrays)
    assert_close(actual, expected_from(op))


@pytest.mark.each_value
@for_each_toy
@for_each_axis_type
def test_eager_calls(op, axis_type):
    layout = op.layouts[1]
    mesh = make_mesh(layout.mesh, axis_type)
    arrays = placed(op.inputs("float32"), mesh, meshes.input_specs(op, layout))
    with jax.set_mesh(mesh):
        actual = with_gradients(op.using("interpret"))(arrays)
    assert_close(actual, expected_from(op))


@for_each_layout(TOYS, lambda layout: not layout.stored)
def test_uneven_shards(op, layout):
    """JAX allows them under Auto axes, and only inside a program."""
    mesh = make_mesh((3, 2) if "data" in layout.split.values() else (1, 3), AUTO)

    def plus_one(arrays, specs):  # XLA pads with zeros, which this turns into ones.
        arrays = jax.lax.with_sharding_constraint(arrays, on(mesh, specs))
        return jax.tree.map(lambda x: x + 1, arrays)

    def both(function, arrays):
        def shifted(**arrays):
            out = function(**plus_one(arrays, meshes.input_specs(op, layout)))
            return plus_one(out, meshes.output_specs(op, layout))

        return with_gradients(shifted)(arrays)

    arrays = placed({name: x - 1 for name, x in op.inputs("float32").items()}, mesh, {})
    compiled = jax.jit(both, static_argnums=0).lower(op.using("interpret"), arrays).compile()
    assert_close(compiled(arrays), jax.jit(both, static_argnums=0)(op.oracle, arrays))
    assert interpreted_launches(compiled) == launches_for_one_shard(op, layout, mesh.axis_sizes)


@pytest.mark.each_value
@for_each_layout(TOYS, lambda layout: not layout.stored and not layout.forward)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("in_scan", [False, True], ids=["direct", "in-scan"])
def test_inside_shard_map(op, layout, check_vma, in_scan):
    mesh, specs = make_mesh(layout.mesh, EXPLICIT), meshes.input_specs(op, layout)

    def loss(arrays):
        return jax.lax.psum(total(op.using("interpret")(**arrays)), tuple({*layout.split.values()}))

    def looped(arrays):
        body = jax.checkpoint(lambda *_: (None, loss(arrays)))
        return jax.lax.scan(body, None, length=2)[1].mean()

    per_shard = looped if in_scan else loss
    mapped = jax.shard_map(per_shard, in_specs=(specs,), out_specs=P(), check_vma=check_vma)
    arrays = placed(op.inputs("float32"), mesh, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.grad(mapped)).lower(arrays).compile()
        actual = compiled(arrays)
    assert_close(actual, expected_from(op)[1])
    assert set(collectives(compiled)) <= {"all-reduce"}


@for_each_toy
def test_grad_inside_shard_map_sums_for_shared_weights(op):
    layout = op.layouts[0]
    mesh, specs = make_mesh(layout.mesh, EXPLICIT), meshes.input_specs(op, layout)
    gradients = jax.grad(lambda x: jax.lax.psum(total(op.using("interpret")(**x)), "data"))
    mapped = jax.shard_map(gradients, mesh=mesh, in_specs=(specs,), out_specs=specs)
    assert_close(jax.jit(mapped)(placed(op.inputs("float32"), mesh, specs)), expected_from(op)[1])


@for_each_toy
def test_shard_map_may_leave_axes_explicit_but_not_auto(op):
    layout = op.square_layout
    specs = meshes.input_specs(op, layout)

    def only_data(specs):
        return jax.tree.map(lambda spec: P(*(x if x == "data" else None for x in spec)), specs)

    def run(axis_type):
        mapped = jax.shard_map(
            lambda arrays: op.using("interpret")(**arrays),
            in_specs=(only_data(specs),),
            out_specs=only_data(meshes.output_specs(op, layout)),
            axis_names={"data"},
        )
        mesh = make_mesh(layout.mesh, axis_type)
        arrays = placed(op.inputs("float32"), mesh, specs)
        with jax.set_mesh(mesh):
            return jax.jit(with_gradients(lambda **arrays: mapped(arrays)))(arrays)

    assert_close(run(EXPLICIT), expected_from(op))
    with pytest.raises(NotImplementedError, match=r"leaves the mesh axes \('model',\) Auto"):
        run(AUTO)


@pytest.mark.each_value
@for_each_toy
@for_each_axis_type
@pytest.mark.parametrize("implementation", ["interpret", None, "xla"])
def test_nested_vmap_over_sharded_axes(op, axis_type, implementation):
    """The other operands are shared, so their gradients are sums over both axes."""
    arrays, mesh = op.inputs("float32"), make_mesh((2, 2), axis_type)
    first = next(iter(arrays))
    x = arrays[first]
    arrays[first] = np.stack([[x, x / 2], [x / 3, -x]])

    def nested(function):
        def over_first(**arrays):
            return jax.vmap(jax.vmap(lambda x: function(**arrays | {first: x})))(arrays[first])

        return jax.jit(with_gradients(over_first))

    sharded = placed(arrays, mesh, {first: P("data", "model")})
    with jax.set_mesh(mesh):
        compiled = nested(op.using(implementation)).lower(sharded).compile()
        actual = compiled(sharded)
    assert_close(actual, nested(op.oracle)(arrays))
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.each_value
@for_each_toy
@for_each_axis_type
def test_a_checkpointed_scan_over_sharded_layers(op, axis_type):
    layout = op.square_layout
    mesh, specs = make_mesh(layout.mesh, axis_type), meshes.input_specs(op, layout)
    layers = {name: np.stack([x, x / 2]) for name, x in op.inputs("float32").items()}

    def looped(function):
        policy = jax.checkpoint_policies.save_only_these_names(f"fused_{op.name}")
        body = jax.checkpoint(lambda _, arrays: (None, function(**arrays)), policy=policy)
        return jax.jit(with_gradients(lambda **layers: jax.lax.scan(body, None, layers)[1]))

    sharded = placed(layers, mesh, {name: P(None, *spec) for name, spec in specs.items()})
    with jax.set_mesh(mesh):
        actual = looped(op.using("interpret"))(sharded)
    assert_close(actual, looped(op.oracle)(layers))


@pytest.mark.each_value
@for_each_toy
@for_each_axis_type
def test_per_example_gradients_over_a_sharded_batch(op, axis_type):
    layout = op.layouts[0]
    mesh, specs = make_mesh(layout.mesh, axis_type), meshes.input_specs(op, layout)
    axes = {name: 0 if "data" in spec else None for name, spec in specs.items()}

    def per_example(function):
        def one(arrays):
            return with_gradients(function)(
                {k: x[None] if axes[k] == 0 else x for k, x in arrays.items()}
            )

        return jax.jit(jax.vmap(one, (axes,), spmd_axis_name="data" if axis_type == AUTO else None))

    sharded = placed(op.inputs("float32"), mesh, specs)
    with jax.set_mesh(mesh):
        compiled = per_example(op.using("interpret")).lower(sharded).compile()
    assert_close(compiled(sharded), per_example(op.oracle)(op.inputs("float32")))
    assert collectives(compiled) == {}


@pytest.mark.parametrize(
    ("op", "name", "letter"),
    [
        pytest.param(op, name, letter, id=f"{op.name}-{name}-{letter}")
        for op in [*TOYS, ATTENTION, SSD, CONV]
        for name, letters in list(op.dimensions.items())[: 1 if op in (SSD, CONV) else 2]
        for letter in letters
        if letters[0] == "b" and not any(letter in layout.split for layout in op.layouts)
    ],
)
def test_another_dimension_is_gathered_under_auto_and_refused_under_explicit(op, name, letter):
    def even(name, x):  # So that two devices can share the dimension.
        sizes = zip(op.dimensions[name], x.shape, strict=True)
        return np.pad(x, [(0, size % 2 * (own == letter)) for own, size in sizes], "wrap")

    arrays = {name: even(name, x) for name, x in op.inputs("float32").items()}
    arrays = {k: x[:1] if op.dimensions[k][0] == "b" else x for k, x in arrays.items()}
    specs = {name: P(*("data" if x == letter else None for x in op.dimensions[name]))}
    function, sharded = (
        jax.jit(op.using("interpret")),
        placed(arrays, make_mesh((2, 1), AUTO), specs),
    )
    compiled = function.lower(**sharded).compile()
    assert_close(compiled(**sharded), jax.jit(op.oracle)(**arrays))
    assert "all-gather" in collectives(compiled)
    is_time = letter in "ts"
    if is_time and name == next(iter(arrays)):
        return  # Explicit axes split the first array's time, as test_time_layouts.py shows.
    why = "other operands differ" if is_time else "the op needs all of it"
    with pytest.raises(ValueError, match=f"^{name} .* {why}"):
        function(**placed(arrays, make_mesh((2, 1), EXPLICIT), specs))
