"""Steps that tests run in fresh processes. The "data" axis runs across the processes."""

import jax
import numpy as np
from jax.sharding import Mesh

import cached_steps
import jax_fused
import meshes
import stored_programs
from accuracy import assert_close
from catalog import OPS, total, with_gradients


def spread(arrays, shardings):
    return {
        name: jax.make_array_from_callback(x.shape, shardings[name], x.__getitem__)
        for name, x in arrays.items()
    }


def assert_own_shards_close(actual, expected, tolerance=1e-5):
    def compare(actual, expected):
        assert actual.is_fully_addressable == (jax.process_count() == 1)
        for shard in actual.addressable_shards:
            assert_close(shard.data, np.asarray(expected)[shard.index], tolerance)

    jax.tree.map(compare, actual, expected)


def meshes_of(shape):
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    return [Mesh(devices, meshes.AXES, (kind,) * 2) for kind in (meshes.AUTO, meshes.EXPLICIT)]


def step(function):
    def descend(arrays):
        loss, gradients = jax.value_and_grad(lambda x: total(function(**x)))(arrays)
        return loss, gradients, jax.tree.map(lambda x, g: x - g / 1000, arrays, gradients)

    return jax.jit(descend)


def train_on_cpus():
    """Returns the loss before and after a step, for each op. Auto and Explicit axes take turns."""
    losses = []
    for i, op in enumerate(OPS):
        layout = op.square_layout
        expected = jax.device_get(step(op.oracle)(op.inputs("float32")))
        mesh = meshes_of(layout.mesh)[i % 2]
        arrays = spread(op.inputs("float32"), meshes.on(mesh, meshes.input_specs(op, layout)))
        sharded_step = step(op.using("interpret"))
        with jax.set_mesh(mesh):
            before, _, updated = results = sharded_step(arrays)
            after = sharded_step(updated)[0]
        assert_own_shards_close(results, expected)
        losses.append((float(before), float(after)))
    return losses


def check_on_gpus(op, differentiated, mesh, compile_step=lambda lowered: lowered.compile()):
    """Splits the batch. Processes share one GPU, which NCCL refuses, so no sum may cross them."""
    arrays, specs = op.inputs("float16"), meshes.input_specs(op, op.layouts[0])
    wanted = [name for name in specs if "data" in specs[name] or jax.process_count() == 1]

    def both(differentiated, arrays):
        out, gradients = differentiated(arrays)
        return out, {name: gradients[name] for name in wanted}

    with jax.default_matmul_precision("highest"):
        expected = both(with_gradients(op.oracle), jax.tree.map(np.float32, arrays))
    arrays = spread(arrays, meshes.on(mesh, specs)) if mesh else arrays
    compiled = compile_step(jax.jit(both, static_argnums=0).lower(differentiated, arrays))
    assert "jax_fused_launch" in compiled.as_text()
    assert_own_shards_close(compiled(arrays), expected, 1e-2)


def run_shards_on_gpus(cache_folder):
    """Returns whether each program came from the cache."""
    cache = cached_steps.WatchedCache(cache_folder)
    for mesh in meshes_of((2, 1)):
        for op in OPS:
            check_on_gpus(op, with_gradients(op.using("triton")), mesh, cache.compile)
    return cache.was_hit


def run_stored(folder, name):
    jax_fused.register()
    shape = stored_programs.MESHES[name]
    for op in OPS:
        program = stored_programs.read(folder, op, name)
        if shape is None:
            check_on_gpus(op, with_gradients(program.call), None)
        else:
            check_on_gpus(op, stored_programs.with_stored_vjp(program), meshes_of(shape)[1])
