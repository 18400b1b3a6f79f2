"""What each process of test_processes.py does. The "data" axis runs across the processes."""

import jax
import numpy as np
from jax.sharding import Mesh

import cached_steps
import meshes
from accuracy import assert_close
from catalog import OPS, total, with_gradients


def spread(arrays, shardings):
    return {
        name: jax.make_array_from_callback(x.shape, shardings[name], x.__getitem__)
        for name, x in arrays.items()
    }


def assert_own_shards_close(actual, expected, tolerance=1e-5):
    def compare(actual, expected):
        assert not actual.is_fully_addressable
        for shard in actual.addressable_shards:
            assert_close(shard.data, np.asarray(expected)[shard.index], tolerance)

    jax.tree.map(compare, actual, expected)


def meshes_of(shape):
    devices = np.reshape(jax.devices(), shape)
    return [Mesh(devices, meshes.AXES, (kind,) * 2) for kind in (meshes.AUTO, meshes.EXPLICIT)]


def step(function):
    def descend(arrays):
        loss, gradients = jax.value_and_grad(lambda x: total(function(**x)))(arrays)
        return loss, gradients, jax.tree.map(lambda x, g: x - g / 1000, arrays, gradients)

    return jax.jit(descend)


def train_on_cpus():
    """Returns the loss before and after a step, for each op on each kind of mesh."""
    losses = []
    for op in OPS:
        layout = next(x for x in op.layouts if x.mesh == (2, 2))
        expected = jax.device_get(step(op.oracle)(op.inputs("float32")))
        for mesh in meshes_of(layout.mesh):
            arrays = spread(op.inputs("float32"), meshes.on(mesh, meshes.input_specs(op, layout)))
            sharded_step = step(op.using("interpret"))
            with jax.set_mesh(mesh):
                before, _, updated = results = sharded_step(arrays)
                after = sharded_step(updated)[0]
            assert_own_shards_close(results, expected)
            losses.append((float(before), float(after)))
    return losses


def run_shards_on_gpus(cache_folder):
    """Returns whether each program came from the cache."""
    hits, was_hit = cached_steps.use_cache(cache_folder), []
    for mesh in meshes_of((2, 1)):
        for op in OPS:
            arrays, specs = op.inputs("float16"), meshes.input_specs(op, op.layouts[0])
            batched = [name for name, spec in specs.items() if "data" in spec]

            def both(function, arrays, batched=batched):
                out, gradients = with_gradients(function)(arrays)
                return out, {name: gradients[name] for name in batched}

            sharded, run = spread(arrays, meshes.on(mesh, specs)), jax.jit(both, static_argnums=0)
            lowered, before = run.lower(op.using("triton"), sharded), len(hits)
            compiled = lowered.compile()
            was_hit.append(len(hits) > before)
            assert "jax_fused_launch" in compiled.as_text()
            with jax.default_matmul_precision("highest"):
                expected = both(op.oracle, {k: x.astype("float32") for k, x in arrays.items()})
            assert_own_shards_close(compiled(sharded), expected, 1e-2)
    return was_hit
