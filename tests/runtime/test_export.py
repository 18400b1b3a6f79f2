"""Programs are exported on this host, which needs no GPU, and run where there is no Triton."""

import functools

import jax
import pytest
from jax.sharding import AbstractMesh

import jax_fused
import meshes
from accuracy import assert_close
from catalog import (
    EVERY_OP,
    LORA,
    expected_from,
    for_each,
    for_each_op,
    for_each_toy,
    with_gradients,
)
from jax_fused._runtime.interpreter import INTERPRETER_TARGET
from meshes import AUTO, EXPLICIT
from programs import python


def by_position(function):
    return jax.jit(lambda arrays: function(**arrays))


def reloaded(exported):
    return jax.export.deserialize(exported.serialize(vjp_order=1))


def plans(exported):
    lines = [x for x in exported.mlir_module().splitlines() if "@jax_fused_launch" in x]
    return sorted(line.partition('plan = "')[2].partition('"')[0] for line in lines)


@pytest.mark.each_value
@for_each_toy
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_vjp_is_compiled_for_the_same_target(op, target):
    function = op.function
    export = jax_fused.export(by_position(function), target=target)
    program = reloaded(export(op.inputs("bfloat16")))
    assert len(plans(program)) == op.forward_launches
    assert len(plans(program.vjp())) >= op.launches(target == "sm_90") - op.forward_launches
    assert all(target in plan for plan in plans(program) + plans(program.vjp()))


@for_each_toy
def test_a_sharded_export_needs_no_devices_and_plans_for_one_shard(op):
    layout = op.square_layout
    mesh = AbstractMesh((2, 2), meshes.AXES, (EXPLICIT,) * 2)
    export = jax_fused.export(by_position(op.using("triton")), target="sm_90")
    sharded = reloaded(export(meshes.abstract_inputs(op, layout, mesh)))
    one_shard = reloaded(export(meshes.one_shard(op, layout, layout.mesh, "float16")))
    assert sharded.nr_devices == 4
    assert plans(sharded) == plans(one_shard)
    assert len(plans(one_shard.vjp())) >= op.launches(on_hopper=True) - op.forward_launches
    assert {*plans(sharded.vjp()), *plans(sharded)} == {*plans(one_shard.vjp()), *plans(one_shard)}


@pytest.mark.each_value
@for_each_toy
@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("mesh_kind", ["none", "explicit", "shard_map"])
def test_a_reloaded_program_and_its_vjp_run(op, mesh_kind):
    """With the interpreter in the kernel's place, since only a CPU has several devices here."""
    function, arrays = by_position(op.using("interpret")), op.inputs("float32")
    expected = with_gradients(op.oracle)(arrays)
    if mesh_kind != "none":
        layout = next(x for x in op.layouts[::-1] if not x.stored and not x.forward)
        mesh = meshes.make_mesh(layout.mesh, EXPLICIT if mesh_kind == "explicit" else AUTO)
        specs, out_specs = meshes.input_specs(op, layout), meshes.output_specs(op, layout)
        arrays = meshes.placed(arrays, mesh, specs)
    if mesh_kind == "shard_map":
        mapped = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=out_specs)
        function = jax.jit(mapped)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(INTERPRETER_TARGET)]
    export = jax.export.export(function, platforms=["cpu"], disabled_checks=allowed)
    program = reloaded(export(arrays))
    assert_close(jax.jit(with_gradients(lambda **arrays: program.call(arrays)))(arrays), expected)


@for_each_toy
def test_auto_axes_are_refused_with_the_fix(op):
    layout = op.layouts[0]
    mesh = meshes.make_mesh(layout.mesh, AUTO)
    for mesh_kind in (mesh, mesh.abstract_mesh):
        arrays = meshes.abstract_inputs(op, layout, mesh_kind)
        with pytest.raises(NotImplementedError, match=r"Auto mesh axes.*Use Explicit axes"):
            jax_fused.export(by_position(op.function), target="sm_90")(arrays)
    plain = jax_fused.export(by_position(op.using("xla")), target="sm_90")(arrays)
    assert plain.nr_devices == mesh.size


@pytest.mark.usefixtures("on_the_cpu")
def test_one_program_for_a_cpu_and_a_gpu():
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_fused_launch")]
    export = jax.export.export(
        by_position(LORA.function), platforms=["cpu", "cuda"], disabled_checks=allowed
    )
    arrays = LORA.inputs("float32")
    arrays["x"] = arrays["x"][:, :4]  # In float32, the default takes kernels only for few rows.
    with jax_fused.compile_for("sm_90"):
        program = reloaded(export(arrays))
    assert len(plans(program)) == 2
    assert_close(program.call(arrays), LORA.oracle(**arrays))


def symbolic(op, letters):
    """The inputs' types, where the dimensions with these letters are any multiple of their size."""
    letters = set(letters).difference(op.fixed)
    (multiple,) = jax.export.symbolic_shape("m")

    def widened(name, x):
        pairs = zip(op.dimensions[name], x.shape, strict=True)
        shape = [size * multiple if letter in letters else size for letter, size in pairs]
        return jax.ShapeDtypeStruct(shape, x.dtype)

    return {name: widened(name, x) for name, x in op.inputs("float32").items()}


@for_each([op for op in EVERY_OP if not op.variant])
@pytest.mark.usefixtures("on_the_cpu")
def test_symbolic_shapes_work_in_xla(op):
    export = jax.export.export(by_position(op.using("xla")), platforms=["cpu"])
    program, arrays = (
        reloaded(export(symbolic(op, "".join(op.dimensions.values())))),
        op.inputs("float32"),
    )
    actual = jax.jit(with_gradients(lambda **arrays: program.call(arrays)))(arrays)
    assert_close(actual, expected_from(op))


@for_each_op
def test_any_symbolic_dimension_is_refused_by_a_kernel(op):
    function = op.function
    export = functools.partial(jax_fused.export, target="sm_90")
    for letter in sorted(set(next(iter(op.dimensions.values()))).difference(op.fixed)):
        with pytest.raises(ValueError, match=r"has the symbolic shape .*[Ee]xport each"):
            export(by_position(function))(symbolic(op, letter))
    copies = jax.export.symbolic_shape("copies")
    stacked = {
        k: jax.ShapeDtypeStruct(copies + x.shape, x.dtype) for k, x in op.inputs("float32").items()
    }
    with pytest.raises(ValueError, match="has the symbolic shape"):
        export(by_position(jax.vmap(function)))(stacked)


@pytest.mark.gpu
def test_exported_without_a_gpu_and_run_without_triton(stored_folder):
    script = """
        import process_steps
        process_steps.run_stored(sys.argv[1], "no-mesh")
        process_steps.run_stored(sys.argv[1], "1x1")
        print("triton" in sys.modules)"""
    assert python(script, stored_folder) == "False\n"
