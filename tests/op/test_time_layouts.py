"""What ops send and keep when time is sharded, and how that combines with other transformations."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import accuracy
import jax_fused
import meshes
from accuracy import assert_close
from catalog import (
    ATTENTION,
    CONV,
    SCAN,
    SSD,
    TOY_CUMSUM,
    Layout,
    expected_from,
    for_each,
    with_gradients,
)
from harness.measure import bytes_on_a_device
from meshes import AUTO, EXPLICIT, make_mesh, placed
from planned import assert_plan_fits_binary
from programs import collectives, moved_shapes
from split_time import for_each_path, shards

pytestmark = pytest.mark.usefixtures("on_the_cpu")

# (batch, length, dtype=...) -> arrays
INPUTS = {
    TOY_CUMSUM: lambda b, t, dtype: {
        name: accuracy.normal(len(shape), shape, dtype)
        for name, shape in {"x": (b, t, 6, 2), "rate": (6,), "first": (b, 6)}.items()
    },
    ATTENTION: lambda b, t, dtype: accuracy.attention_inputs(b, t, t, 4, 2, 8, dtype),
    SCAN: functools.partial(accuracy.scan_inputs, channels=8, state=2),
    SSD: functools.partial(accuracy.ssd_inputs, heads=2, head_size=6, state=4),
    CONV: functools.partial(accuracy.conv_inputs, channels=8, width=3),
}


def _with_time(op):
    def inputs(dtype, batch=2, length=16):
        return INPUTS[op](batch, length, dtype=dtype)

    return dataclasses.replace(op, inputs=inputs)


TIMED = TOY, RING, TIMED_SCAN, TIMED_SSD, TIMED_CONV = [_with_time(op) for op in INPUTS]
for_each_op = for_each(TIMED)
# The ring has a loop and branches of its own, which the toy lacks.
for_toy_and_ring = for_each([TOY, RING])


def layout(op, time="data", others=None):
    """`others` shards the heads or channels."""
    split = dict.fromkeys("nk" if op is RING else "h" if op is TIMED_SSD else "d", others)
    return Layout("time", split | {"t": time, "s": time}, {}, {})


def sharded(op, mesh, layout, dtype="float32", **sizes):
    return placed(op.inputs(dtype, **sizes), mesh, meshes.input_specs(op, layout))


@pytest.mark.each_value
@for_each_op
@for_each_path
@pytest.mark.parametrize(
    ("time", "others"), [("data", "model"), (("model", "data"), None)], ids=["heads", "two-axes"]
)
def test_time_combines_with_other_axes(op, path, time, others):
    """Time's two axes are in another order than the mesh's, which ppermute would ignore."""
    split, mesh = layout(op, time, others), make_mesh((2, 2), EXPLICIT)
    arrays = sharded(op, mesh, split)
    compiled = jax.jit(with_gradients(op.using(path))).lower(arrays).compile()
    outputs, gradients = compiled(arrays)
    assert_close((outputs, gradients), expected_from(op))
    wanted = meshes.on(mesh, (meshes.output_specs(op, split), meshes.input_specs(op, split)))
    for x, sharding in zip(*map(jax.tree.leaves, ((outputs, gradients), wanted)), strict=True):
        assert x.sharding.is_equivalent_to(sharding, x.ndim)
    assert set(collectives(compiled)) <= {"collective-permute", "all-reduce"}


def _programs(op, count, length, batch=1, dtype="float32", **options):
    """Forward without the final state, and both passes. Neither runs."""

    def function(**arrays):
        return op.using("interpret")(**arrays, **options)[0]

    mesh = make_mesh((count, 1), EXPLICIT)
    arrays = sharded(op, mesh, layout(op), dtype=dtype, batch=batch, length=length)
    passes = (lambda arrays: function(**arrays), with_gradients(function))
    return [jax.jit(x).lower(arrays).compile() for x in passes]


def _sorted(moved):
    return {kind: sorted(shapes) for kind, shapes in moved.items()}


@pytest.mark.parametrize(("dtype", "to_measure"), [("float16", 0), ("float32", 2)])
def test_the_ring_sends_one_shard_of_keys_and_values_at_a_time(dtype, to_measure):
    forward, both = _programs(RING, 8, 512, dtype=dtype)
    shard = [1, 64, 2, 8]
    assert moved_shapes(forward) == {"collective-permute": [shard] * 2}  # In the loop.
    # The same again, their gradients in the loop and after it, and those on their way home.
    assert moved_shapes(both) == {"collective-permute": [shard] * (10 + to_measure)}


@pytest.mark.parametrize(
    ("options", "hops"),
    [
        ({}, 7),
        ({"local_window_size": 64}, 1),
        ({"local_window_size": 65}, 2),
        ({"local_window_size": 0}, 0),
        ({"local_window_size": 32, "balanced_order": True}, 3),
    ],
)
def test_a_window_shortens_the_ring(options, hops):
    def sent(jaxpr):
        """Elements, over all of a loop's rounds."""
        return sum(
            sum(x.aval.size for x in equation.invars) * (equation.primitive.name == "ppermute")
            + equation.params.get("length", 1)
            * sum(map(sent, jax.extend.core.jaxprs_in_params(equation.params)))
            for equation in jaxpr.eqns
        )

    with shards(8) as mesh:
        arrays = sharded(RING, mesh, layout(RING), batch=1, length=512)
        traced = jax.make_jaxpr(functools.partial(RING.using("xla"), **options))(**arrays)
    assert sent(traced.jaxpr) == hops * (arrays["key"].size + arrays["value"].size) // 8


@pytest.mark.parametrize(
    ("op", "sent", "summed"),
    [
        (TIMED_SCAN, [[1, 1, 8, 2]] * 7, 4),
        (TIMED_SSD, [[1, 1, 2, 1, 1]] * 3 + [[1, 1, 2, 6, 4]] * 4, 4),
        (TIMED_CONV, [[1, 2, 8]], 3),
    ],
    ids=["selective", "ssd", "conv"],
)
def test_a_recurrence_sends_only_its_state(op, sent, summed):
    """Eight shards take four rounds, the last of which needs no decay."""
    forward, both = _programs(op, 8, 512)
    assert _sorted(moved_shapes(forward)) == {"collective-permute": sent}
    moved = moved_shapes(both)
    assert set(moved) == {"collective-permute", "all-reduce"}
    assert len(moved["all-reduce"]) == summed  # The gradients of the arrays without time.
    assert sorted(moved["collective-permute"]) == sorted(sent * 2)


@for_each(TIMED[1:])
def test_memory_falls_with_the_number_of_devices(op):
    """From four on, since a ring of two has no loop, and so none of a loop's copies."""
    four, eight = (bytes_on_a_device(_programs(op, count, 2**14)[1]) for count in (4, 8))
    assert eight < 0.54 * four


@pytest.mark.each_value
@for_toy_and_ring
@pytest.mark.parametrize("path", ["interpret", None])
def test_vmap_over_a_sharded_axis(op, path):
    """On the XLA path, JAX refuses the shard_map that the op then makes while it is traced."""
    arrays, mesh = op.inputs("float32"), make_mesh((2, 2), EXPLICIT)
    first, specs = next(iter(arrays)), meshes.input_specs(op, layout(op))
    arrays[first] = np.stack([arrays[first], -arrays[first] / 2])
    specs[first] = P("model", *specs[first])

    def mapped(function):
        def over_first(**arrays):
            return jax.vmap(lambda x: function(**arrays | {first: x}))(arrays[first])

        return jax.jit(with_gradients(over_first))

    with jax.set_mesh(mesh):
        on_mesh = placed(arrays, mesh, specs)
        compiled = mapped(op.using(path)).lower(on_mesh).compile()
        actual = compiled(on_mesh)
        with pytest.raises(ValueError, match="shard_map"):
            mapped(op.using("xla")).trace(on_mesh)
    assert_close(actual, mapped(op.oracle)(arrays))
    assert "all-gather" not in collectives(compiled)


@pytest.mark.each_value
@for_each_op
@pytest.mark.parametrize(
    ("path", "is_manual"), [("interpret", False), ("interpret", True), (None, True), ("xla", False)]
)
def test_a_checkpointed_loop_over_layers(op, path, is_manual):
    """The shard_map leaves the heads' axis Explicit."""
    function, split = op.using(path), layout(op, others="model")

    def layer(arrays):
        return function(**arrays, sequence_axis="data" if is_manual else None)

    if is_manual:
        specs = meshes.input_specs(op, layout(op)), meshes.output_specs(op, layout(op))
        layer = jax.shard_map(layer, in_specs=specs[:1], out_specs=specs[1], axis_names={"data"})

    def looped(**arrays):
        policy = jax.checkpoint_policies.save_only_these_names(f"fused_{op.name}")
        body = jax.checkpoint(lambda *_: (None, layer(arrays)), policy=policy)
        return jax.tree.map(lambda x: x.mean(0), jax.lax.scan(body, None, length=2)[1])

    with shards(2, 2) as mesh:
        actual = jax.jit(with_gradients(looped))(sharded(op, mesh, split))
    assert_close(actual, expected_from(op))


def test_the_xla_path_needs_all_axes_manual_or_none():
    def convolve(x):
        return jax_fused.causal_conv1d(x, x[0, :2], sequence_axis="data", implementation="xla")

    spec = P(None, "data")
    mapped = jax.shard_map(convolve, in_specs=spec, out_specs=spec, axis_names={"data"})
    with shards(2, 2), pytest.raises(NotImplementedError, match=r"leaves the axes \('model',\)"):
        jax.jit(mapped)(jax.device_put(np.ones((1, 8, 2), np.float32), spec))


@for_each([TOY])
def test_eager_calls_with_only_the_first_array_sharded(op):
    arrays = op.inputs("float32")
    with shards(2) as mesh:
        arrays = placed(arrays, mesh, {next(iter(arrays)): P(None, "data")})
        assert_close(with_gradients(op.using(None))(arrays), expected_from(op))


@for_toy_and_ring
def test_forward_mode_on_the_xla_path(op):
    def tangents(function, arrays):
        return jax.jvp(lambda arrays: function(**arrays), (arrays,), (arrays,))

    run = jax.jit(tangents, static_argnums=0)
    with shards(2) as mesh:
        actual = run(op.using("xla"), sharded(op, mesh, layout(op)))
    assert_close(actual, run(op.oracle, op.inputs("float32")))


@for_each([TOY])
def test_an_auto_axis_beside_sharded_time_needs_the_xla_path(op):
    mesh = make_mesh((2, 2), EXPLICIT, AUTO)
    arrays = sharded(op, mesh, layout(op, others="model"))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(with_gradients(op.using("xla")))(arrays), expected_from(op))
        with pytest.raises(NotImplementedError, match=r"axes \('model',\) are Auto"):
            op.function(**arrays)


@pytest.mark.targets
@pytest.mark.each_value
@for_each(TIMED[1:])
@pytest.mark.parametrize("target", ["sm_90", "sm_80", "gfx942"])
def test_both_passes_compile_for_a_gpu_without_devices(op, target, kernels_planned):
    mesh = AbstractMesh((8, 1), meshes.AXES, (EXPLICIT,) * 2)
    shardings = meshes.on(mesh, meshes.input_specs(op, layout(op)))
    arrays = {
        name: jax.ShapeDtypeStruct(x.shape, "bfloat16", sharding=shardings[name])
        for name, x in op.inputs("float32", length=8 * 300).items()
    }
    program = jax_fused.export(jax.jit(with_gradients(op.using("triton"))), target=target)(arrays)
    assert jax.export.deserialize(program.serialize()).nr_devices == 8
    assert len(kernels_planned) >= 2
    for launch in kernels_planned:
        assert_plan_fits_binary(launch.call, launch.plan)
