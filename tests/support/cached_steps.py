"""Runs every op's gradient with JAX's persistent cache on, and reports what the cache did."""

import dataclasses
import hashlib

import jax

import meshes
from accuracy import assert_close
from catalog import with_gradients
from programs import lowered_for

_HIT = "/jax/compilation_cache/cache_hits"


class WatchedCache:
    def __init__(self, folder):
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
        self.was_hit, self._events = [], []
        jax.monitoring.register_event_listener(lambda event, **_: self._events.append(event))

    def compile(self, lowered):
        self._events.clear()
        compiled = lowered.compile()
        self.was_hit.append(_HIT in self._events)
        return compiled


def inputs_on(op, mesh_kind, dtype):
    if mesh_kind == "none":
        return op.inputs(dtype)
    layout = op.square_layout
    mesh = meshes.make_mesh(layout.mesh, meshes.AUTO if mesh_kind == "auto" else meshes.EXPLICIT)
    return meshes.placed(op.inputs(dtype), mesh, meshes.input_specs(op, layout))


def run(op, mesh_kind, cache, implementation, **options):
    """Returns whether the program came from the cache, after checking its results."""
    op = dataclasses.replace(op, options=op.options | options)
    arrays = inputs_on(op, mesh_kind, "float32")
    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(with_gradients(op.using(implementation))).lower(arrays)
        expected = jax.jit(with_gradients(op.oracle))(op.inputs("float32"))
    assert_close(cache.compile(lowered)(arrays), expected, 1e-4)
    return cache.was_hit[-1]


def digest_for_gpu(op, mesh_kind):
    """Of all that JAX's cache key reads from a program: the text without source locations."""
    arrays = inputs_on(op, mesh_kind, "float16")
    text = lowered_for("sm_90", with_gradients(op.using("triton")), arrays).as_text()
    return hashlib.sha256(text.encode()).hexdigest()
